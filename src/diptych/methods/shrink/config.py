"""Options of `shrink`. Imports no torch."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from diptych.errors import InputError
from diptych.options import Name, as_list, flag, section
from diptych.shared.contrastive.config import DualEvalOptions, DualOptions

TOWERS = ("image", "text")
SHAPES = ("image_width", "image_depth", "text_width", "text_depth")
KEEPS = ("keep", "image_keep", "text_keep")
FOR_TRAINING = """stage_steps alpha distill_weight match temperature learn_temperature loss layers text_layers lora
layer_decay head_lr_factor mask text_mask drop_path random_crop flip batch_size accumulate lr schedule warmup_steps
warmup_start final_lr_share weight_decay betas eps clip_norm dropout ema patience weight""".split()
Pick = Literal["one-shot", "gates", "one-shot+gates", "manual"]
Precision = Literal["fp32", "bf16", "fp16"]
GateKind = Literal["hidden", "heads", "units", "branches"]

_size = section("Size")
_student = section("Picking the student")
_teaching = section("Distillation")
_machine = section("Machine")


class ShrinkOptions(DualOptions):
    SOURCES: ClassVar[frozenset[str]] = DualOptions.SOURCES | {"model", "teacher", "image_from", "text_from"}
    PARENTS: ClassVar[tuple[str, ...]] = ("model", "teacher", "image_from", "text_from")

    model: Name | None = Field(None, description="The model to shrink.")
    steps: int | None = section("Length")(None, "Optimiser steps; 0 only prunes.", ge=0, le=10**9)

    keep: float | None = _size(None, "Share of the shrunk towers' parameters to keep. Default: 0.5.", gt=0, le=1)
    image_keep: float | None = _size(None, "The same for the image tower, on a budget of its own.", gt=0, le=1)
    text_keep: float | None = _size(None, "The same for the text tower.", gt=0, le=1)
    image_width: int | None = _size(None, "Inherit by hand to this width, in place of a share.", ge=2)
    image_depth: int | None = _size(None, "Inherit by hand to this many layers.", ge=1)
    text_width: int | None = _size(None, "The same for the text tower.", ge=2)
    text_depth: int | None = _size(None, "The same for the text tower.", ge=1)
    stages: int = _size(1, "Go down in this many even stages, each from the last one's student.", ge=1, le=20)
    stage_steps: int | None = _size(None, "Steps of each stage but the last. Default: an even share.", ge=0)

    held_out_scored: int | None = section("Evaluation")(
        None, "Most images to score in each held-out part. Default: by the time, or all.", ge=2
    )

    pick: Pick | None = _student(None, "Default: one-shot; manual for a given shape; gates for very small sizes.")
    image_from: Name | None = _student(None, "Take the image tower from this model instead.")
    text_from: Name | None = _student(None, "Take the text tower from this model instead.")
    layer_choice: Literal["even", "stride"] = _student("even", "Which layers manual keeps; stride is the paper's.")
    calibration: int | None = _student(
        None, "Images for one-shot, with twice as many texts. Default: by the time.", ge=2, le=100_000
    )
    word_rank: int | None = _student(
        None, "Store the words that the data rarely uses at this rank; 0 is off. Default: by the cut's depth.", ge=0
    )
    gate: Annotated[list[GateKind], BeforeValidator(as_list), Field(min_length=1)] = _student(
        ["hidden", "heads", "units"], "What gets gates; may repeat."
    )
    prune_step: Annotated[list[Annotated[int, Field(ge=1)]], BeforeValidator(as_list)] = _student(
        [], "Steps with gates: one number, or one for each stage. Default: half of a stage, up to 3,000."
    )
    ramp_steps: int | None = _student(None, "Steps until the target is the stage's. Default: a third of those.", ge=1)
    gate_lr: float | None = _student(None, "Rate of the gates. Default: 0.02, and more in short runs.", gt=0, le=100)
    multiplier_lr: float = _student(0.02, "Rate at which the size loss's two multipliers rise.", gt=0, le=100)

    teacher: Name | None = _teaching(None, "Any Transformers image-text model, or one of ours. Default: MODEL.")
    teacher_tower: Literal["image", "text"] | None = _teaching(None, "Use this tower of the teacher, locked.")
    alpha: float | None = _teaching(
        None, "Share of affinity mimicking; the rest is the contrastive loss. Default: 1.", ge=0, le=1
    )
    distill_weight: float | None = _teaching(None, "Weight of that mix. Default: 1, or 0 without texts.", ge=0)
    match: float | None = _teaching(
        None, "Weight of matching the teacher's embeddings. Default: 10 if its space is the student's.", ge=0
    )
    temperature: float | None = section("Objective")(
        None, "One over the logit scale, for both models. Default: 0.02.", ge=1e-3, le=100
    )
    learn_temperature: bool | None = section("Objective")(
        None, "The student learns its own, and the teacher keeps its."
    )

    image_precision: Precision | None = _machine(None, "Of the student's image tower. Default: --precision.")
    text_precision: Precision | None = _machine(None, "Of the student's text tower.")
    teacher_precision: Precision | None = _machine(None, "Of the teacher.")

    @property
    def has_shape(self) -> bool:
        return any(getattr(self, name) is not None for name in SHAPES)

    @property
    def has_gates(self) -> bool:
        return self.pick in ("gates", "one-shot+gates")

    @property
    def has_one_shot(self) -> bool:
        return self.pick in ("one-shot", "one-shot+gates")

    @property
    def asks_for_training(self) -> bool:
        return any(getattr(self, name) != type(self).model_fields[name].default for name in FOR_TRAINING)

    def unused(self) -> frozenset[str]:
        return super().unused().union(FOR_TRAINING if self.steps == 0 else ())

    def source_of(self, tower: str) -> str:
        name = (self.teacher if self.teacher_tower == tower else getattr(self, f"{tower}_from")) or self.model
        assert name is not None
        return name

    def check(self) -> None:
        if self.model is None:
            raise InputError("Give the model to shrink: as the first argument, or as `model` in the recipe.")
        super().check()
        shares = [flag(name) for name in KEEPS if getattr(self, name) is not None]
        if self.has_shape and (shares or self.pick not in (None, "manual")):
            rival = shares[0] if shares else f"--pick {self.pick}"
            raise InputError(f"A width or depth fixes the student's shape, so leave {rival} out.")
        self.require("each tower has its own", self.image_keep is None or self.text_keep is None, "keep")
        if self.teacher_tower is not None:
            if self.lock not in (None, self.teacher_tower):
                raise InputError(f"With --teacher-tower {self.teacher_tower} and --lock, nothing is left to shrink.")
            self.require("that tower is the teacher's", False, f"{self.teacher_tower}_from")
        if (locked := self.lock or self.teacher_tower) is not None:
            self.require(
                f"the {locked} tower is locked", False, *(f"{locked}_{one}" for one in ("keep", "width", "depth"))
            )
        self.require("--val replaces the held-out part", not self.val, "held_out_scored")
        self.require("there is one stage", self.stages > 1, "stage_steps")
        if len(self.prune_step) not in (0, 1, self.stages):
            raise InputError(f"Give one --prune-step, or one for each of the {self.stages} stages.")
        if self.prune_step and (self.ramp_steps or 0) > min(self.prune_step):
            raise InputError("--ramp-steps is longer than --prune-step, so the target would never be reached.")
        mimicking = "alpha", "temperature", "learn_temperature"
        self.require("--distill-weight is 0", self.distill_weight != 0, *mimicking)
        if self.steps == 0:
            self.require("--steps 0 trains nothing", False, *FOR_TRAINING)

    def check_choices(self) -> None:
        """Refuse what does not fit the way of picking, once that is known."""
        gates = "gate", "prune_step", "ramp_steps", "gate_lr", "multiplier_lr"
        self.require(f"--pick {self.pick} has no gates", self.has_gates, *gates)
        self.require("it belongs to --pick one-shot", self.has_one_shot, "calibration")
        self.require("it belongs to --pick manual", self.pick == "manual", "layer_choice")
        self.require("--alpha 1 leaves the contrastive loss out", self.alpha != 1 and self.distill_weight, "loss")
        if self.has_gates and self.steps == 0:
            raise InputError("Gates are learned, so they need steps. With --steps 0, use --pick one-shot or manual.")


class ShrinkEvalOptions(DualEvalOptions):
    pass
