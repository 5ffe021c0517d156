"""Options for generating captions. Imports no torch."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from diptych.data.text.language_names import language_name
from diptych.errors import InputError
from diptych.options import Options, section

FramesAs = Literal["mean", "memory"]
Language = Annotated[str, Field(min_length=1, max_length=64), AfterValidator(language_name)]
FRAMES_AS = "How the decoder reads a video: 'mean' averages its frames, and 'memory' cross-attends to each frame."

_decoding = section("Decoding")


class DecodingOptions(Options):
    lang: Language | None = _decoding(None, "Language of the generated captions. Default: the model's first language.")
    beams: int | None = _decoding(
        None, "Number of beams in beam search; 1 is greedy decoding. Default: 3, or 10 for the consensus.", ge=1, le=64
    )
    length_penalty: float = _decoding(
        1.0,
        "Length penalty of beam search: a beam's log-probability is divided by its length to this power.",
        ge=0,
        le=9,
    )
    consensus: bool = _decoding(
        True,
        "With a captioner that keeps its sentences' tokens, return the beam that agrees most with the training "
        "sentences nearest to the image.",
    )
    rerank_beams: bool = _decoding(
        False, "Rerank the finished beams with the encoder, and return the caption most similar to the image."
    )
    sample: bool = _decoding(False, "Sample each token from the model's distribution instead of using beam search.")
    temperature: float = _decoding(
        1.0, "Softmax temperature for --sample. Lower values give more predictable captions.", ge=0.01, le=100
    )
    top_p: float = _decoding(
        0.9,
        "Nucleus sampling: --sample draws from the likeliest tokens whose probabilities sum to this value.",
        gt=0,
        le=1,
    )
    seed: int = _decoding(
        0,
        "Random seed for --sample. An image's draws depend only on this seed and on the image's content.",
        ge=0,
        lt=2**32,
    )
    min_length: int = _decoding(1, "Minimum caption length in tokens, including the prompt.", ge=1)
    max_length: int | None = _decoding(
        None,
        "Maximum caption length in tokens, including the prompt. Default: that of the longest training text; "
        "for a vision-language model, at least 256.",
        ge=1,
    )
    no_repeat: int = _decoding(
        4,
        "Size of the token n-grams that may not repeat within a caption; 0 allows any repetition. "
        "A vision-language model that is tuned, or has an --instruction, takes 0 unless this is given.",
        ge=0,
        le=100,
    )
    prompt: str = _decoding("", "Text that every generated caption begins with.", max_length=10_000)
    frames_as: FramesAs | None = _decoding(None, f"{FRAMES_AS} Default: as in training.")

    def check_decoding(self) -> None:
        self.require("it belongs to --sample", self.sample, "temperature", "top_p", "seed")
        self.require("--sample has no beams", not self.sample, "beams", "length_penalty", "rerank_beams", "consensus")
        self.require("there is one beam", self.beams != 1, "length_penalty", "rerank_beams", "consensus")
        self.require("--rerank-beams chooses instead", not self.rerank_beams, "consensus")
        if self.max_length is not None and self.min_length > self.max_length:
            raise InputError("--min-length is above --max-length.")
