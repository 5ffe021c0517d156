"""Options of `train clip`. Imports no torch."""

from typing import ClassVar, Literal

from diptych.data.media.value_ranges import RangeText
from diptych.errors import InputError
from diptych.models.config import DEFAULT_MODEL
from diptych.options import Name, flag, section
from diptych.shared.contrastive.config import DualEvalOptions, DualOptions

SHAPE_OPTIONS = ("patch_size", "image_width", "image_depth", "text_width", "text_depth", "embed_width")

_start = section("Starting point")
_scratch = section("From scratch")
_tuning = section("What is trained")
_inputs = section("Images and text")


class ClipOptions(DualOptions):
    SOURCES: ClassVar[frozenset[str]] = DualOptions.SOURCES | {"from_", "image_tower", "text_tower", "tokenizer"}
    PARENTS: ClassVar[tuple[str, ...]] = ("from_",)
    RIVALS: ClassVar[tuple[tuple[str, ...], ...]] = (*DualOptions.RIVALS, ("from_", "arch"))

    from_: Name | None = _start(
        None, f"A run, checkpoint, model folder or hub name; only its weights. Default: {DEFAULT_MODEL}."
    )
    arch: str | None = _start(None, "Train from scratch: tiny, small, B/32, B/16, L/16, L/14, H/14, or flip-B/16 etc.")
    image_tower: Name | None = _start(None, "A ViT or DINOv2 checkpoint, to pair with --text-tower.")
    text_tower: Name | None = _start(None, "A BERT or XLM-R checkpoint, to pair with --image-tower.")
    embed_width: int | None = _start(None, "Width of a new embedding space.", ge=2, le=16384)

    tokenizer: Name | None = _scratch(None, "A folder or hub name. Default: one trained on the captions.")
    vocab_size: int | None = _scratch(None, "Most tokens of a trained tokenizer. Default: 32,000.", ge=259, le=10**6)
    patch_size: int | None = _scratch(None, "Replaces the preset's.", ge=2, le=256)
    image_width: int | None = _scratch(None, "Replaces the preset's.", ge=8, le=16384)
    image_depth: int | None = _scratch(None, "Replaces the preset's.", ge=1, le=200)
    text_width: int | None = _scratch(None, "Replaces the preset's.", ge=8, le=16384)
    text_depth: int | None = _scratch(None, "Replaces the preset's.", ge=1, le=200)
    image_pooling: Literal["first", "mean", "attention"] | None = _scratch(None, "Replaces the preset's.")
    text_pooling: Literal["first", "last", "mean"] | None = _scratch(None, "Replaces the preset's.")

    anchor: float | None = _tuning(
        None,
        "Weight of the loss that keeps the model's general ability; 0 turns it off. "
        "Default: 6 for a pretrained model of 10 million parameters or more.",
        ge=0,
    )
    blend: float = _tuning(0.0, "Share of the starting weights to mix into the result, against forgetting.", ge=0, le=1)

    image_size: int | None = _inputs(
        None, "Side in pixels. A pretrained model's positions are resampled.", ge=2, le=4096
    )
    fit: Literal["crop", "pad", "squash"] | None = _inputs(None, "How images become square. Default: the model's.")
    value_range: RangeText | None = _inputs(
        None,
        "The values that are black and white in images of over 8 bits, such as 0,4095; or each, to scale every "
        "image by its own. Default: the model's, or else fitted to the training images.",
    )
    max_tokens: int | None = _inputs(None, "Tokens of a text, start and end included.", ge=3, le=8192)

    @property
    def trains_tokenizer(self) -> bool:
        return self.arch is not None and self.tokenizer is None

    @property
    def has_new_heads(self) -> bool:
        return self.arch is not None or self.image_tower is not None

    @property
    def has_new_projections(self) -> bool:
        return self.image_tower is not None

    @property
    def open_model_option(self) -> str | None:
        return None if self.has_new_heads or self.from_ else "from_"

    def check(self) -> None:
        super().check()
        starts = [flag(name) for name in ("from_", "arch", "image_tower") if getattr(self, name) is not None]
        if len(starts) > 1:
            raise InputError(f"Give one starting point, not {' and '.join(starts)}.")
        if (self.image_tower is None) != (self.text_tower is None):
            raise InputError("Give both --image-tower and --text-tower.")
        from_scratch = ("tokenizer", "vocab_size", *SHAPE_OPTIONS[:-1], "image_pooling", "text_pooling")
        self.require("it belongs to --arch", self.arch, *from_scratch)
        self.require("a pretrained model has its own", self.has_new_heads, "embed_width")
        self.require("--tokenizer has its own", not self.tokenizer, "vocab_size")
        if self.anchor and self.has_new_heads:
            raise InputError(
                "--anchor holds a model to its starting weights, and these are partly random. Leave it out."
            )
        if self.blend and self.has_new_heads:
            raise InputError("--blend mixes the starting weights back in, and these are partly random. Leave it out.")


class ClipEvalOptions(DualEvalOptions):
    pass
