"""Options of every command that trains a dual encoder. Imports no torch."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from diptych.data.text.templates import from_version_1
from diptych.engine.config import TrainOptions
from diptych.errors import InputError
from diptych.options import Names, section
from diptych.training.config import HUBS_HELP, TEMPLATES_HELP, EvalOptions, RankingOptions

Layers = Annotated[int, Field(ge=0)] | Literal["all"]
USUAL_UNMASKED_SHARE = 0.1

_tuning = section("What is trained")
_objective = section("Objective")
_inputs = section("Images and text")


class DualOptions(TrainOptions):
    SOURCES: ClassVar[frozenset[str]] = TrainOptions.SOURCES | {"templates"}

    layers: Layers | None = _tuning(
        None,
        "Number of top layers to train in each tower beside its head, or all. Default: by the model, the data and the"
        " machine.",
    )
    text_layers: Layers | None = _tuning(
        None, "Number of top layers to train in the text tower beside its head, or all. Default: as --layers."
    )
    lock: Literal["image", "text"] | None = _tuning(None, "Freeze this tower, and train only the other.")
    lora: int | None = _tuning(None, "Train LoRA adapters of this rank; they are merged on saving.", ge=1, le=4096)
    lora_alpha: float | None = _tuning(
        None, "LoRA's alpha: the adapters are scaled by alpha / rank. Default: twice the rank.", gt=0
    )
    layer_decay: float = _tuning(
        1.0,
        "Layer-wise learning rate decay: each layer's learning rate is this times that of the layer above.",
        gt=0,
        le=1,
    )
    head_lr_factor: float | None = _tuning(
        None,
        "Learning rate of the heads and the temperature, as a multiple of --lr. Default: 10 for newly paired towers "
        "without LoRA, otherwise 1.",
        gt=0,
    )

    loss: Literal["softmax", "sigmoid"] = _objective(
        "softmax", "Contrastive loss: softmax as in CLIP, or sigmoid as in SigLIP."
    )
    temperature: float | None = _objective(
        None, "Temperature of the contrastive loss (one over the logit scale). Default: by the model.", ge=1e-3, le=100
    )
    learn_temperature: bool | None = _objective(
        None,
        "Train the temperature along with the weights. Default: yes from scratch, for newly paired towers and with "
        "the sigmoid loss, unless --temperature is given.",
    )
    mask: float = _objective(0.0, "Fraction of each image's patches to drop in training (FLIP).", ge=0, lt=1)
    text_mask: float = _objective(0.0, "Fraction of each text's token positions to drop in training.", ge=0, lt=1)
    text_mask_order: Literal["padding-first", "random"] = _objective(
        "padding-first", "Which positions --text-mask drops: padding before any token, or any at random."
    )
    unmasked_share: float = _objective(
        USUAL_UNMASKED_SHARE, "Fraction of the steps, at the end of a masked run, that train without masks.", ge=0, lt=1
    )
    unmasked_lr_factor: float = _objective(
        0.1, "Peak learning rate of the closing steps without masks, as a multiple of --lr.", gt=0
    )
    drop_path: float = _objective(
        0.0,
        "Stochastic depth: the probability that the top layer skips a residual branch. It falls linearly to 0 at the "
        "first layer.",
        ge=0,
        lt=1,
    )

    captions_per_image: int = _inputs(
        1,
        "Number of an image's rows that are drawn together, so that it is embedded once for all of them. Streamed "
        "rows come singly.",
        ge=1,
        le=1000,
    )
    random_crop: float = _inputs(
        1.0, "Smallest fraction of an image's area that a random crop keeps; 1 turns cropping off.", ge=0.01, le=1
    )
    crop_aspect: float = _inputs(4 / 3, "Largest factor by which a random crop changes the aspect ratio.", ge=1, le=10)
    flip: bool = _inputs(False, "Flip each training image horizontally with probability 0.5.")
    templates: Names = _inputs(
        [],
        "How a class name becomes text: short, long, a sentence with {} in it, or a file of them. "
        "They are stored with the model. Default: the base model's, or short.",
    )

    @property
    def masks(self) -> bool:
        return bool(self.mask or self.text_mask)

    @property
    def may_mask(self) -> bool:
        """Also if that is still left to an automatic choice."""
        return self.masks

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
        self.check_closing_phase()
        self.require("it belongs to --random-crop", self.random_crop < 1, "crop_aspect")

    def as_in_version_1(self) -> Self:
        return super().as_in_version_1().replace(templates=from_version_1(self.templates))

    def check_closing_phase(self) -> None:
        reason = "it belongs to --mask or --text-mask"
        # A run's recipe has one of these two, with masks or without.
        self.require(reason, self.may_mask or self.unmasked_share in (0, USUAL_UNMASKED_SHARE), "unmasked_share")
        self.require(reason, self.may_mask, "unmasked_lr_factor")
        self.require("--unmasked-share is 0", self.unmasked_share != 0, "unmasked_lr_factor")


class DualEvalOptions(EvalOptions, RankingOptions):
    templates: Names = section("Scoring")([], TEMPLATES_HELP)
    hubs: bool = section("Scoring")(True, HUBS_HELP)
    report: Path | None = section("Output")(
        None, "Write a new .html page with each class's scores, the confusion matrix and the most confident errors."
    )
