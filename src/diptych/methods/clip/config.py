"""Options of `train clip`. Imports no torch."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from diptych.engine.config import TrainOptions
from diptych.errors import InputError
from diptych.options import Name, Names, flag, section

DEFAULT_MODEL = "google/siglip-base-patch16-224"
SHAPE_OPTIONS = ("patch_size", "image_width", "image_depth", "text_width", "text_depth", "embed_width")
Layers = Annotated[int, Field(ge=0)] | Literal["all"]

_start = section("Starting point")
_scratch = section("From scratch")
_tuning = section("What is trained")
_objective = section("Objective")
_inputs = section("Pictures and text")


class ClipOptions(TrainOptions):
    SOURCES: ClassVar[frozenset[str]] = TrainOptions.SOURCES | {
        "from_",
        "image_tower",
        "text_tower",
        "tokenizer",
        "templates",
    }
    RIVALS: ClassVar[tuple[tuple[str, ...], ...]] = (*TrainOptions.RIVALS, ("from_", "arch"))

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

    layers: Layers | None = _tuning(
        None, "Top layers to train beside the heads, or all. Default: by the model, the data and the machine."
    )
    text_layers: Layers | None = _tuning(None, "The same for the text tower alone. Default: as --layers.")
    lock: Literal["image", "text"] | None = _tuning(None, "Leave this tower as it is.")
    lora: int | None = _tuning(None, "Train LoRA adapters of this rank; they are merged on saving.", ge=1, le=4096)
    lora_alpha: float | None = _tuning(None, "Adapters are scaled by alpha / rank. Default: twice the rank.", gt=0)
    layer_decay: float = _tuning(1.0, "Each layer's rate is this times that of the one above.", gt=0, le=1)
    head_lr_factor: float | None = _tuning(None, "Rate of the heads over --lr. Default: 10 for new heads, or 1.", gt=0)
    blend: float = _tuning(0.0, "Share of the starting weights to mix into the result, against forgetting.", ge=0, le=1)

    loss: Literal["softmax", "sigmoid"] = _objective("softmax", "CLIP's loss, or SigLIP's.")
    temperature: float | None = _objective(None, "One over the logit scale. Default: by the model.", ge=1e-3, le=100)
    learn_temperature: bool | None = _objective(None, "Default: yes from scratch, unless --temperature is given.")
    mask: float = _objective(0.0, "Share of each picture's patches to drop (FLIP).", ge=0, lt=1)
    text_mask: float = _objective(0.0, "Share of each text's positions to drop.", ge=0, lt=1)
    text_mask_order: Literal["padding-first", "random"] = _objective("padding-first", "Which positions go first.")
    unmasked_share: float = _objective(0.1, "Share of the steps, at the end, that run without masks.", ge=0, lt=1)
    unmasked_lr_factor: float = _objective(0.1, "Peak rate of those steps over --lr.", gt=0)
    drop_path: float = _objective(0.0, "Chance that the top layer skips a branch; less below it.", ge=0, lt=1)

    image_size: int | None = _inputs(
        None, "Side in pixels. A pretrained model's positions are resampled.", ge=2, le=4096
    )
    fit: Literal["crop", "pad", "squash"] | None = _inputs(None, "How pictures become square. Default: the model's.")
    random_crop: float = _inputs(1.0, "Smallest share of the area that a random crop keeps; 1 is off.", ge=0.01, le=1)
    crop_aspect: float = _inputs(4 / 3, "Most that a random crop changes the ratio of the sides.", ge=1, le=10)
    flip: bool = _inputs(False, "Mirror half of the training pictures.")
    max_text_length: int | None = _inputs(None, "Tokens of a text, start and end included.", ge=3, le=8192)
    templates: Names = _inputs(
        ["short"], "For labelled data: short, long, a sentence with {} in it, or a file of them."
    )

    @property
    def masks(self) -> bool:
        return self.mask > 0 or self.text_mask > 0

    @property
    def trains_tokenizer(self) -> bool:
        return self.arch is not None and self.tokenizer is None

    @property
    def has_new_heads(self) -> bool:
        return self.arch is not None or self.image_tower is not None

    def check(self) -> None:
        super().check()
        if self.batch_size is not None and self.batch_size * self.accumulate < 2:
            raise InputError(
                "A batch of one has no negatives to learn from. Use --batch-size 2 or more; "
                "if memory is short, --chunk-size 1 gives the same gradients."
            )
        starts = [flag(name) for name in ("from_", "arch", "image_tower") if getattr(self, name) is not None]
        if len(starts) > 1:
            raise InputError(f"Give one starting point, not {' and '.join(starts)}.")
        if (self.image_tower is None) != (self.text_tower is None):
            raise InputError("Give both --image-tower and --text-tower.")
        from_scratch = ("tokenizer", "vocab_size", *SHAPE_OPTIONS[:-1], "image_pooling", "text_pooling")
        self.require("it belongs to --arch", self.arch, *from_scratch)
        self.require("a pretrained model has its own", self.has_new_heads, "embed_width")
        self.require("--tokenizer has its own", not self.tokenizer, "vocab_size")
        self.require("it belongs to --lora", self.lora, "lora_alpha")
        self.require("the text tower is locked", self.lock != "text", "text_layers", "text_mask")
        self.require("it belongs to --text-mask", self.text_mask, "text_mask_order")
        self.require("it belongs to --mask or --text-mask", self.masks, "unmasked_share", "unmasked_lr_factor")
        self.require("--unmasked-share is 0", self.unmasked_share, "unmasked_lr_factor")
        self.require("it belongs to --random-crop", self.random_crop < 1, "crop_aspect")
        if self.blend and self.has_new_heads:
            raise InputError("--blend mixes the starting weights back in, and these are partly random. Leave it out.")
