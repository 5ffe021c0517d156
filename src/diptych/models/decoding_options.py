"""Options of writing captions. Imports no torch."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from diptych.data.text.language_names import language_name
from diptych.errors import InputError
from diptych.options import Options, section

FramesAs = Literal["mean", "memory"]
Language = Annotated[str, Field(min_length=1, max_length=64), AfterValidator(language_name)]
FRAMES_AS = "Average a video's frames, or let cross-attention read each."

_decoding = section("Decoding")


class DecodingOptions(Options):
    lang: Language | None = _decoding(None, "The language to write. Default: the model's first.")
    beams: int | None = _decoding(None, "Width of the beam search; 1 is greedy. Default: 3.", ge=1, le=64)
    length_penalty: float = _decoding(1.0, "Beams are ranked by log-probability over length to this power.", ge=0, le=9)
    rerank_beams: bool = _decoding(False, "Take the beam that the encoder finds nearest to the image.")
    sample: bool = _decoding(False, "Draw each token at random, in place of a search.")
    temperature: float = _decoding(1.0, "Of sampling; lower is safer.", ge=0.01, le=100)
    top_p: float = _decoding(0.9, "Sample from the likeliest tokens that have this much of the chance.", gt=0, le=1)
    seed: int = _decoding(0, "Of sampling. An image's draws depend on this and on its content.", ge=0, lt=2**32)
    min_length: int = _decoding(1, "Fewest tokens.", ge=1)
    max_length: int | None = _decoding(None, "Most tokens. Default: as many as the longest training text had.", ge=1)
    no_repeat: int = _decoding(4, "No run of this many tokens comes twice; 0 is off.", ge=0, le=100)
    prompt: str = _decoding("", "Words that every caption begins with.", max_length=10_000)
    frames_as: FramesAs | None = _decoding(None, f"{FRAMES_AS} Default: as in training.")

    def check_decoding(self) -> None:
        self.require("it belongs to --sample", self.sample, "temperature", "top_p", "seed")
        self.require("--sample has no beams", not self.sample, "beams", "length_penalty", "rerank_beams")
        self.require("there is one beam", self.beams != 1, "length_penalty", "rerank_beams")
        if self.max_length is not None and self.min_length > self.max_length:
            raise InputError("--min-length is above --max-length.")
