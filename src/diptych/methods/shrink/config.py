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
warmup_start final_lr_share weight_decay betas eps clip_norm dropout ema patience weight optimizer
captions_per_image""".split()
FOR_PRUNING = """stages pick image_from text_from layer_choice word_rank gate prune_step ramp_steps gate_lr
multiplier_lr teacher teacher_tower lock image_precision text_precision""".split()
Pick = Literal["one-shot", "gates", "one-shot+gates", "manual"]
Precision = Literal["fp32", "bf16", "fp16"]
GateKind = Literal["hidden", "heads", "units", "branches"]

_size = section("Size")
_student = section("Picking the student")
_teaching = section("Distillation")
_machine = section("Machine")


class ShrinkOptions(DualOptions):
    SOURCES: ClassVar[frozenset[str]] = DualOptions.SOURCES | {"model", "teacher", "image_from", "text_from"}
    COMMON: ClassVar[tuple[str, ...]] = ("speedup", "keep", *DualOptions.COMMON)
    PARENTS: ClassVar[tuple[str, ...]] = ("model", "teacher", "image_from", "text_from")

    model: Name | None = Field(None, description="The model to shrink.")
    steps: int | None = section("Length")(
        None, "Total number of optimiser steps. With 0, the model is pruned and not trained.", ge=0, le=10**9
    )

    speedup: float | None = _size(
        None,
        "How many times as fast the model must embed images on this machine. It is reached by int8, then by token "
        "merging, and only then, if no size is given, by pruning.",
        gt=1,
        le=100,
    )
    int8: bool | None = _size(
        None,
        "Store the weights in int8, and compute in it on x86 CPUs. Default: on, unless a size is given for a model "
        "that computes in floats.",
    )
    merge: bool | None = _size(
        None,
        "Merge similar tokens, as far as costs nothing measurable or as --speedup needs. Default: on, unless a size is "
        "given.",
    )
    keep: float | None = _size(
        None,
        "Prune to this fraction of the parameters, counted over the towers that are shrunk. Default: no pruning, or "
        "0.5 if another pruning or distillation option is given.",
        gt=0,
        le=1,
    )
    image_keep: float | None = _size(
        None, "Fraction of the image tower's parameters to keep, as a budget separate from --keep.", gt=0, le=1
    )
    text_keep: float | None = _size(
        None, "Fraction of the text tower's parameters to keep, as a budget separate from --keep.", gt=0, le=1
    )
    image_width: int | None = _size(
        None, "Hidden width of the student's image tower, in place of a fraction to keep.", ge=2
    )
    image_depth: int | None = _size(
        None, "Number of layers in the student's image tower, in place of a fraction to keep.", ge=1
    )
    text_width: int | None = _size(
        None, "Hidden width of the student's text tower, in place of a fraction to keep.", ge=2
    )
    text_depth: int | None = _size(
        None, "Number of layers in the student's text tower, in place of a fraction to keep.", ge=1
    )
    stages: int = _size(
        1, "Number of equal pruning stages. Each starts from the previous stage's student.", ge=1, le=20
    )
    stage_steps: int | None = _size(
        None,
        "Optimiser steps in each stage but the last. Default: an even share of the run's steps, or two thirds of "
        "that under --minutes.",
        ge=0,
    )

    held_out_scored: int | None = section("Evaluation")(
        None,
        "Maximum number of images scored in each held-out split. Default: what --minutes allows; for a model of "
        "30 million parameters or more on a CPU with no length given, 250 if it is pruned and 128 if not; otherwise "
        "all.",
        ge=2,
    )

    pick: Pick | None = _student(
        None,
        "How the student is pruned: one-shot refits by least squares, gates learns what to drop, and manual keeps "
        "whole layers and the leading channels. Default: one-shot; manual if a width or depth is given; "
        "one-shot+gates if the blocks would keep under a tenth of their parameters (manual with --steps 0).",
    )
    image_from: Name | None = _student(None, "Model to take the student's image tower from. Default: MODEL.")
    text_from: Name | None = _student(None, "Model to take the student's text tower from. Default: MODEL.")
    layer_choice: Literal["even", "stride"] = _student(
        "even",
        "Which layers --pick manual keeps: even spreads them from the first to the last, and stride takes every n-th,"
        " as TinyCLIP does.",
    )
    calibration: int | None = _student(
        None,
        "Number of calibration images for one-shot pruning, which also uses twice as many texts, and for refitting the "
        "pooling after merging. Default: 512 for pruning, or what --minutes and the memory allow; otherwise 96.",
        ge=2,
        le=100_000,
    )
    word_rank: int | None = _student(
        None,
        "Rank at which the embeddings of tokens that are rare in the data are stored; 0 keeps them whole. Default: "
        "chosen by how much is pruned, and off with --pick gates or manual.",
        ge=0,
    )
    gate: Annotated[list[GateKind], BeforeValidator(as_list), Field(min_length=1)] = _student(
        ["hidden", "heads", "units"],
        "Kind of part that gets learned gates: hidden channels, attention heads, MLP neurons (units) or whole "
        "branches. May be repeated.",
    )
    prune_step: Annotated[list[Annotated[int, Field(ge=1)]], BeforeValidator(as_list)] = _student(
        [],
        "Number of steps that learn the gates before a stage is pruned: one number, or one for each stage. Default: "
        "half of the shortest stage, up to 3,000, and under --minutes up to a third of the last.",
    )
    ramp_steps: int | None = _student(
        None,
        "Number of steps over which the gates' sparsity target rises to its final value. Default: a third of the "
        "smallest --prune-step.",
        ge=1,
    )
    gate_lr: float | None = _student(
        None, "Learning rate of the gates. Default: 0.02, and more in short runs.", gt=0, le=100
    )
    multiplier_lr: float = _student(0.02, "Learning rate of the size loss's two Lagrange multipliers.", gt=0, le=100)

    teacher: Name | None = _teaching(
        None, "Model to distil from: any Transformers image-text model, or a Diptych dual encoder. Default: MODEL."
    )
    teacher_tower: Literal["image", "text"] | None = _teaching(
        None, "Use this tower of the teacher in the student, locked, and shrink only the other."
    )
    alpha: float | None = _teaching(
        None,
        "Fraction of the distillation loss that is affinity mimicking; the rest is the contrastive loss. Default: 1.",
        ge=0,
        le=1,
    )
    distill_weight: float | None = _teaching(
        None,
        "Weight of the distillation loss, which mixes affinity mimicking and the contrastive loss by --alpha. "
        "Default: 1, or 0 without texts.",
        ge=0,
    )
    match: float | None = _teaching(
        None,
        "Weight of the loss that pulls the student's embeddings to the teacher's. Default: 10 if both have the same "
        "embedding space, otherwise 0.",
        ge=0,
    )
    temperature: float | None = section("Objective")(
        None,
        "Temperature (one over the logit scale) of both the student and the teacher. With --learn-temperature, it is "
        "only the student's initial value. Default: 0.02, or the teacher's if it is learned.",
        ge=1e-3,
        le=100,
    )
    learn_temperature: bool | None = section("Objective")(
        None, "Train the student's temperature, while the teacher keeps its own."
    )

    image_precision: Precision | None = _machine(
        None, "Compute precision of the student's image tower. Default: --precision."
    )
    text_precision: Precision | None = _machine(
        None, "Compute precision of the student's text tower. Default: --precision."
    )
    teacher_precision: Precision | None = _machine(None, "Compute precision of the teacher. Default: --precision.")

    @property
    def has_shape(self) -> bool:
        return any(getattr(self, name) is not None for name in SHAPES)

    @property
    def has_size(self) -> bool:
        return self.has_shape or any(getattr(self, name) is not None for name in KEEPS)

    @property
    def asks_for_a_student(self) -> bool:
        """Whether an option is given that only pruning or distillation reads."""
        has_steps = self.steps or self.epochs or self.samples
        differs = any(getattr(self, name) != type(self).model_fields[name].default for name in FOR_PRUNING)
        return bool(has_steps or differs or self.asks_for_training)

    @property
    def compresses(self) -> bool:
        return bool(self.int8 or self.merge)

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
        keep_flags = [flag(name) for name in KEEPS if getattr(self, name) is not None]
        if self.has_shape and (keep_flags or self.pick not in (None, "manual")):
            rival = keep_flags[0] if keep_flags else f"--pick {self.pick}"
            raise InputError(f"A width or depth fixes the student's shape, so leave {rival} out.")
        self.require("each tower has its own", self.image_keep is None or self.text_keep is None, "keep")
        if self.teacher_tower is not None:
            if self.lock not in (None, self.teacher_tower):
                raise InputError(f"With --teacher-tower {self.teacher_tower} and --lock, nothing is left to shrink.")
            self.require("that tower is the teacher's", False, f"{self.teacher_tower}_from")
        if (locked := self.lock or self.teacher_tower) is not None:
            self.require(
                f"the {locked} tower is locked", False, *(f"{locked}_{what}" for what in ("keep", "width", "depth"))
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
        """Refuse what does not fit --pick, once that is known."""
        gates = "gate", "prune_step", "ramp_steps", "gate_lr", "multiplier_lr"
        self.require(f"--pick {self.pick} has no gates", self.has_gates, *gates)
        self.require("it belongs to --pick one-shot", self.has_one_shot or self.merge, "calibration")
        self.require("it belongs to --pick manual", self.pick == "manual", "layer_choice")
        self.require("--alpha 1 leaves the contrastive loss out", self.alpha != 1 and self.distill_weight, "loss")
        if self.has_gates and self.steps == 0:
            raise InputError("Gates are learned, so they need steps. With --steps 0, use --pick one-shot or manual.")


class ShrinkEvalOptions(DualEvalOptions):
    pass
