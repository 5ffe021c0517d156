"""Options of a reply's text. Imports no torch."""

from diptych.errors import InputError
from diptych.options import Options, section

_decoding = section("Decoding")


class TextReplyOptions(Options):
    sample: bool = _decoding(False, "Sample each token of the reply instead of taking the likeliest.")
    temperature: float = _decoding(
        1.0, "Softmax temperature for --sample; lower values give more predictable text.", ge=0.01, le=100
    )
    top_p: float = _decoding(
        0.9, "Nucleus sampling: draw from the likeliest tokens whose probabilities add up to this.", gt=0, le=1
    )
    seed: int = _decoding(
        0, "Random seed for sampling and image generation, which also depend on the conversation.", ge=0, lt=2**32
    )
    min_length: int = _decoding(0, "Minimum number of tokens before the reply may end or show an image.", ge=0, le=4096)
    max_length: int | None = _decoding(
        None,
        "Maximum number of text tokens in a reply. Default: 256, or 48 for a grounded text-only language model.",
        ge=0,
        le=4096,
    )
    no_repeat: int | None = _decoding(
        None,
        "Block repeated n-grams of this many tokens; 0 turns the block off. Default: 0, or 4 for a grounded "
        "text-only language model.",
        ge=0,
        le=100,
    )
    max_context: int | None = _decoding(
        None,
        "Maximum number of tokens of history and reply, capped at the language model's context length. "
        "Default: 8,192, or 2,048 for a grounded text-only language model.",
        ge=8,
        le=10**6,
    )
    system: str = _decoding("", "A system prompt for a vision-language model.", max_length=100_000)

    def check_reply(self) -> None:
        if self.max_length is not None and self.min_length > self.max_length:
            raise InputError("--min-length is above --max-length.")
        self.require("it belongs to --sample", self.sample, "temperature", "top_p")
