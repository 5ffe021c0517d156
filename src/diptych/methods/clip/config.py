"""Options of `train clip`. Imports no torch."""

from typing import ClassVar, Literal, Self

from diptych.data.media.value_ranges import RangeText
from diptych.engine.config import ScheduleShape
from diptych.errors import InputError
from diptych.models.config import DEFAULT_MODEL
from diptych.options import Name, flag, section
from diptych.shared.contrastive.config import DualEvalOptions, DualOptions

SHAPE_OPTIONS = ("patch_size", "image_width", "image_depth", "text_width", "text_depth", "embed_width")
IMAGES_FOR_MUON = 512
_AT_SCALE = f"from scratch on {IMAGES_FOR_MUON} images or more"
_WITH_MUON = f"with Muon {_AT_SCALE}"

_base = section("Starting point")
_scratch = section("From scratch")
_tuning = section("What is trained")
_inputs = section("Images and text")


class ClipOptions(DualOptions):
    SOURCES: ClassVar[frozenset[str]] = DualOptions.SOURCES | {"from_", "image_tower", "text_tower", "tokenizer"}
    COMMON: ClassVar[tuple[str, ...]] = ("from_", *DualOptions.COMMON)
    PARENTS: ClassVar[tuple[str, ...]] = ("from_",)
    RIVALS: ClassVar[tuple[tuple[str, ...], ...]] = (*DualOptions.RIVALS, ("from_", "arch"))

    from_: Name | None = _base(
        None,
        "Base model to fine-tune: a run, checkpoint, model folder or hub name. Only its weights are used. "
        f"Default: {DEFAULT_MODEL}.",
    )
    arch: str | None = _base(
        None, "Train from scratch with this preset: tiny, small, B/32, B/16, L/16, L/14, H/14, or flip-B/16 etc."
    )
    image_tower: Name | None = _base(
        None, "ViT or DINOv2 checkpoint to use as the image tower, paired with --text-tower."
    )
    text_tower: Name | None = _base(
        None, "BERT or XLM-R checkpoint to use as the text tower, paired with --image-tower."
    )
    embed_width: int | None = _base(
        None,
        "Width of a new model's embeddings. Default: the --arch preset's, or 512 for paired towers.",
        ge=2,
        le=16384,
    )

    tokenizer: Name | None = _scratch(
        None, "Tokenizer for a model from scratch, as a folder or hub name. Default: one trained on the captions."
    )
    vocab_size: int | None = _scratch(
        None,
        "Maximum vocabulary size of the tokenizer that is trained on the captions. Default: 32,000.",
        ge=259,
        le=10**6,
    )
    patch_size: int | None = _scratch(
        None, "Side of an image patch in pixels. Default: the --arch preset's.", ge=2, le=256
    )
    image_width: int | None = _scratch(
        None, "Hidden width of the image tower. Default: the --arch preset's.", ge=8, le=16384
    )
    image_depth: int | None = _scratch(
        None, "Number of layers in the image tower. Default: the --arch preset's.", ge=1, le=200
    )
    text_width: int | None = _scratch(
        None, "Hidden width of the text tower. Default: the --arch preset's.", ge=8, le=16384
    )
    text_depth: int | None = _scratch(
        None, "Number of layers in the text tower. Default: the --arch preset's.", ge=1, le=200
    )
    image_pooling: Literal["first", "mean", "attention"] | None = _scratch(
        None, "How the image tower pools its tokens into one embedding. Default: the --arch preset's."
    )
    text_pooling: Literal["first", "last", "mean"] | None = _scratch(
        None, "How the text tower pools its tokens into one embedding. Default: the --arch preset's."
    )

    anchor: float | None = _tuning(
        None,
        "Weight of the loss that keeps the model's general ability; 0 turns it off. "
        "Default: 6 for a pretrained model of 10 million parameters or more.",
        ge=0,
    )
    blend: float = _tuning(
        0.0, "Fraction of the base model's weights to mix into the result, to limit forgetting.", ge=0, le=1
    )

    optimizer: Literal["adamw", "muon"] | None = section("Optimiser")(  # type: ignore[assignment]
        None,
        f"With muon, Muon updates the blocks' matrices, and AdamW the rest. Default: muon {_AT_SCALE}, "
        "unless --batch-size is small; otherwise adamw.",
    )
    schedule: ScheduleShape | None = section("Optimiser")(  # type: ignore[assignment]
        None, f"Learning rate schedule after the warm-up. Default: linear {_WITH_MUON}, otherwise cosine."
    )
    mask: float | None = section("Objective")(  # type: ignore[assignment]
        None,
        f"Fraction of each image's patches to drop in training (FLIP). Default: 0.5 {_WITH_MUON} for "
        "49 patches or more, otherwise 0.",
        ge=0,
        lt=1,
    )
    unmasked_share: float | None = section("Objective")(  # type: ignore[assignment]
        None,
        "Fraction of the steps, at the end of a masked run, that train without masks. Default: 0.1, or 0 if the run "
        "masks by default.",
        ge=0,
        lt=1,
    )
    captions_per_image: int | None = _inputs(  # type: ignore[assignment]
        None,
        "Number of an image's rows that are drawn together, so that it is embedded once for all of them. Streamed "
        f"rows come singly. Default: up to 5 {_WITH_MUON}, otherwise 1.",
        ge=1,
        le=1000,
    )

    image_size: int | None = _inputs(
        None,
        "Side of the model's input images in pixels. A pretrained model's position embeddings are resampled.",
        ge=2,
        le=4096,
    )
    fit: Literal["crop", "pad", "squash"] | None = _inputs(
        None, "How images are made square before they are embedded. Default: the model's."
    )
    value_range: RangeText | None = _inputs(
        None,
        "Pixel values that count as black and white in images of over 8 bits, such as 0,4095; or each, to scale every"
        " image by its own range. Default: the model's, or else fitted to the training images.",
    )
    max_tokens: int | None = _inputs(
        None, "Maximum number of tokens in a text, including the start and end tokens.", ge=3, le=8192
    )

    @property
    def may_mask(self) -> bool:
        return self.masks or (self.arch is not None and self.mask is None)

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

    def as_in_version_1(self) -> Self:
        return super().as_in_version_1().with_defaults(optimizer="adamw", anchor=0.0)

    def check(self) -> None:
        super().check()
        bases = [flag(name) for name in ("from_", "arch", "image_tower") if getattr(self, name) is not None]
        if len(bases) > 1:
            raise InputError(f"Give one starting point, not {' and '.join(bases)}.")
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
