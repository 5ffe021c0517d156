"""Options of every command that trains a dual encoder. Imports no torch."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from diptych.engine.config import TrainOptions
from diptych.errors import InputError
from diptych.options import Names, section
from diptych.training.config import TEMPLATES_HELP, EvalOptions, RankingOptions

Layers = Annotated[int, Field(ge=0)] | Literal["all"]

_tuning = section("What is trained")
_objective = section("Objective")
_inputs = section("Images and text")


class DualOptions(TrainOptions):
    SOURCES: ClassVar[frozenset[str]] = TrainOptions.SOURCES | {"templates"}

    layers: Layers | None = _tuning(
        None, "Top layers to train beside the heads, or all. Default: by the model, the data and the machine."
    )
    text_layers: Layers | None = _tuning(None, "The same for the text tower alone. Default: as --layers.")
    lock: Literal["image", "text"] | None = _tuning(None, "Leave this tower as it is.")
    lora: int | None = _tuning(None, "Train LoRA adapters of this rank; they are merged on saving.", ge=1, le=4096)
    lora_alpha: float | None = _tuning(None, "Adapters are scaled by alpha / rank. Default: twice the rank.", gt=0)
    layer_decay: float = _tuning(1.0, "Each layer's rate is this times that of the one above.", gt=0, le=1)
    head_lr_factor: float | None = _tuning(None, "Rate of the heads over --lr. Default: 10 for new heads, or 1.", gt=0)

    loss: Literal["softmax", "sigmoid"] = _objective("softmax", "CLIP's loss, or SigLIP's.")
    temperature: float | None = _objective(None, "One over the logit scale. Default: by the model.", ge=1e-3, le=100)
    learn_temperature: bool | None = _objective(None, "Default: yes from scratch, unless --temperature is given.")
    mask: float = _objective(0.0, "Share of each image's patches to drop (FLIP).", ge=0, lt=1)
    text_mask: float = _objective(0.0, "Share of each text's positions to drop.", ge=0, lt=1)
    text_mask_order: Literal["padding-first", "random"] = _objective("padding-first", "Which positions go first.")
    unmasked_share: float = _objective(0.1, "Share of the steps, at the end, that run without masks.", ge=0, lt=1)
    unmasked_lr_factor: float = _objective(0.1, "Peak rate of those steps over --lr.", gt=0)
    drop_path: float = _objective(0.0, "Chance that the top layer skips a branch; less below it.", ge=0, lt=1)

    random_crop: float = _inputs(1.0, "Smallest share of the area that a random crop keeps; 1 is off.", ge=0.01, le=1)
    crop_aspect: float = _inputs(4 / 3, "Most that a random crop changes the ratio of the sides.", ge=1, le=10)
    flip: bool = _inputs(False, "Mirror half of the training images.")
    templates: Names = _inputs(
        [],
        "How a class name becomes text: short, long, a sentence with {} in it, or a file of them. "
        "They are stored with the model. Default: the starting model's, or short.",
    )

    @property
    def masks(self) -> bool:
        return self.mask > 0 or self.text_mask > 0

    @property
    def has_new_projections(self) -> bool:
        """Whether pretrained towers end in random projections, which even a locked tower has to learn."""
        return False

    def check(self) -> None:
        super().check()
        if self.batch_size is not None and self.batch_size * self.accumulate < 2:
            raise InputError(
                "A batch of one has no negatives to learn from. Use --batch-size 2 or more; "
                "if memory is short, --chunk-size 1 gives the same gradients."
            )
        self.require("it belongs to --lora", self.lora, "lora_alpha")
        self.require("the text tower is locked", self.lock != "text", "text_layers", "text_mask")
        self.require("it belongs to --text-mask", self.text_mask, "text_mask_order")
        self.require("it belongs to --mask or --text-mask", self.masks, "unmasked_share", "unmasked_lr_factor")
        self.require("--unmasked-share is 0", self.unmasked_share, "unmasked_lr_factor")
        self.require("it belongs to --random-crop", self.random_crop < 1, "crop_aspect")


class DualEvalOptions(EvalOptions, RankingOptions):
    templates: Names = section("Scoring")([], TEMPLATES_HELP)
