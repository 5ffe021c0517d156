"""Options that every training command has. Imports no torch."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator

from diptych.data.config import DataOptions
from diptych.data.sources.names import is_hub_dataset, name_of
from diptych.errors import InputError
from diptych.models.config import SIGLIP
from diptych.options import Options, as_list, flag, section

LENGTHS = ("steps", "epochs", "samples", "minutes")
ScheduleShape = Literal["cosine", "linear", "step", "invsqrt", "constant"]
Beta = Annotated[float, Field(ge=0, lt=1)]


def _as_source(value: Any) -> Any:
    name_of(value)  # refuses any other type
    return value if is_hub_dataset(value) else os.fspath(value)


# A path, a pattern or a URL. Python callers may also pass a `datasets` object.
Data = Annotated[
    str,
    PlainValidator(_as_source),
    PlainSerializer(lambda source: source if isinstance(source, str) else name_of(source)),
]
DataList = Annotated[list[Data], BeforeValidator(as_list)]

_evaluation = section("Evaluation")
_length = section("Length")
_optimizer = section("Optimiser")
_machine = section("Machine")
_logs = section("Logs and checkpoints")


class MachineOptions(Options):
    device: Literal["auto", "cpu", "cuda", "mps"] = _machine(
        "auto", "Device to compute on. auto takes CUDA, then an Apple GPU, then the CPU."
    )
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = _machine(
        "auto",
        "Compute precision. Master weights stay in fp32. With int8, frozen layers compute in 8 bits on an x86 CPU.",
    )


class ProcessOptions(MachineOptions):
    FOR_SEVERAL_PROCESSES: ClassVar[tuple[str, ...]] = ("timeout",)

    processes: int = _machine(1, "Number of processes to start on this machine, one for each GPU.", ge=1, le=256)
    timeout: float = _machine(30.0, "Minutes to wait for another process before the run fails.", gt=0, le=10**5)


class RunOptions(ProcessOptions, DataOptions):
    """None stands for a choice that is made from the data and the machine when the run starts."""

    # These may change between the sittings of one run, since they leave the objective alone.
    HOW_TO_RUN: ClassVar[frozenset[str]] = frozenset(
        "processes timeout workers device feature_cache dry_run encoding".split()
    )
    # These name files, which may move: their content is compared instead.
    SOURCES: ClassVar[frozenset[str]] = frozenset({"data", "out", "val", "test", "watch", "images", "class_names"})
    # These name the models that the result is made from. What they have seen counts as seen.
    PARENTS: ClassVar[tuple[str, ...]] = ()
    # Of each group, a flag displaces whichever member the recipe has.
    RIVALS: ClassVar[tuple[tuple[str, ...], ...]] = ()

    data: DataList = Field([], description="The training data: one source or several.")
    out: Path | None = section("Run")(None, "The run folder. Repeating the command resumes the run in it.")
    dry_run: bool = section("Run")(False, "Estimate the run's time, memory and disk use, and write nothing.")
    seed: int = section("Run")(
        0, "Random seed for the initial weights, the data order and all other draws.", ge=0, lt=2**32
    )

    val: DataList = _evaluation(
        [], "Validation data; may repeat, and the first chooses the checkpoint. PATH:500 caps it at 500 images."
    )
    test: Data | None = _evaluation(
        None, "Test data, on which the gain is reported. Default: a held-out part, or half of the first --val."
    )
    watch: DataList = _evaluation(
        [], "Other data, scored before and after, to show what training made the model forget."
    )
    holdout: float | None = _evaluation(
        None, "Fraction of the images held out when there is no --val. Default: 0.2, up to 2,000 images.", ge=0, le=0.9
    )
    split_version: int | None = _evaluation(
        None,
        "Version of the rule that splits the data. 1 repeats the split of runs in format 1. Default: 2.",
        ge=1,
        le=2,
    )
    feature_cache: bool = _machine(True, "Cache the outputs of frozen layers on disk.")

    @property
    def parents(self) -> list[str]:
        return [model for name in self.PARENTS if (model := getattr(self, name)) is not None]

    @property
    def places(self) -> list[str]:
        """Of all that the run reads."""
        return [path for value in self.as_json(include=self.SOURCES - {"out"}).values() for path in as_list(value)]

    def unused(self) -> frozenset[str]:
        """Of the resolved options, those that this run has no use for, and that its recipe leaves out."""
        return frozenset({"out", "dry_run"})

    @property
    def open_model_option(self) -> str | None:
        """The option that takes the default model, if the run needs a model and names none."""
        return None

    def as_in_version_1(self) -> Self:
        """With the split, the model and the method that format 1 took without noting them."""
        model = {option: SIGLIP} if (option := self.open_model_option) else {}
        return self.with_defaults(split_version=1, label_level=1, **model)

    def check(self) -> None:
        """Refuse what cannot work, before anything is loaded."""
        if not self.data:
            raise InputError("Give the training data: as the first argument, or as `data` in the recipe.")
        if self.out is None and not self.dry_run:
            raise InputError("Give a run folder with --out.")
        self.require("--val replaces the held-out part", not self.val, "holdout")


class TrainOptions(RunOptions):
    """Of a method that trains in steps."""

    COMMON: ClassVar[tuple[str, ...]] = tuple("out val test epochs minutes batch_size lr images device dry_run".split())
    HOW_TO_RUN: ClassVar[frozenset[str]] = RunOptions.HOW_TO_RUN | frozenset(
        """strategy chunk_size compile activation_checkpointing val_every save_every log_every keep_checkpoints
        wandb""".split()
    )
    FOR_SEVERAL_PROCESSES: ClassVar[tuple[str, ...]] = ("timeout", "strategy")
    RIVALS: ClassVar[tuple[tuple[str, ...], ...]] = (LENGTHS,)

    weight: Annotated[list[Annotated[float, Field(gt=0)]], BeforeValidator(as_list)] = section("Reading data")(
        [], "A source's relative weight in each batch; give one for each source. Default: by their sizes."
    )
    val_every: int | None = _evaluation(
        None, "Number of steps between validations. Default: up to 10 validations in a run.", ge=1
    )
    patience: int | None = _evaluation(None, "Stop early after this many validations without a better score.", ge=1)

    steps: int | None = _length(None, "Length of the run in optimiser steps.", ge=1, le=10**9)
    epochs: float | None = _length(
        None, "Length of the run in passes over the data; may be a fraction. Default: by the data's size.", gt=0, le=1e6
    )
    samples: int | None = _length(None, "Length of the run in training rows seen.", ge=1, le=10**12)
    minutes: float | None = _length(
        None, "Length of the run in minutes, including caching and evaluation.", gt=0, le=1e6
    )

    batch_size: int | None = _optimizer(
        None, "Number of rows in a batch, over all processes. Default: by the data's size.", ge=1
    )
    accumulate: int = _optimizer(1, "Number of batches accumulated into one step. They share their negatives.", ge=1)
    optimizer: Literal["adamw", "muon"] = _optimizer(
        "adamw", "With muon, Muon updates the blocks' matrices, and AdamW the rest."
    )
    lr: float | None = _optimizer(None, "Peak learning rate. Default: by what is trained.", gt=0, le=1e6)
    schedule: ScheduleShape = _optimizer("cosine", "Learning rate schedule after the warm-up.")
    warmup_steps: int | None = _optimizer(
        None, "Number of linear warm-up steps. Default: a tenth of the run, up to 2,000.", ge=0
    )
    warmup_start: float = _optimizer(
        0.0, "Learning rate at the start of the warm-up, as a fraction of --lr.", ge=0, le=1
    )
    final_lr_share: float = _optimizer(0.0, "Learning rate at the end of the decay, as a fraction of --lr.", ge=0, le=1)
    decay_every: int | None = _optimizer(
        None, "Number of steps between the drops of --schedule step. Default: a third of the run.", ge=1
    )
    decay_factor: float = _optimizer(0.1, "Factor on the learning rate at each drop of --schedule step.", gt=0, le=1)
    weight_decay: float | None = _optimizer(
        None, "Decoupled weight decay, applied to matrices only. Default: by what is trained.", ge=0
    )
    betas: tuple[Beta, Beta] = _optimizer((0.9, 0.98), "AdamW's beta1 and beta2.")
    eps: float = _optimizer(1e-6, "AdamW's epsilon.", gt=0)
    clip_norm: float = _optimizer(1.0, "Maximum gradient norm; 0 turns clipping off.", ge=0)
    dropout: float = _optimizer(0.0, "Dropout probability in the blocks that are trained.", ge=0, lt=1)
    ema: float | None = _optimizer(
        None, "Validate and save an exponential moving average of the weights, with this decay.", gt=0, lt=1
    )
    max_bad_steps: int = _optimizer(
        20, "Stop the run after this many consecutive steps with a non-finite loss or gradient.", ge=1
    )

    strategy: Literal["ddp", "fsdp"] = _machine(
        "ddp", "Data parallelism: ddp replicates the model, and fsdp shards the trained blocks."
    )
    chunk_size: int | None = _machine(
        None, "Micro-batch size. It changes memory use, not the gradients. Default: by the memory.", ge=1
    )
    activation_checkpointing: bool = _machine(False, "Save memory by recomputing activations in the backward pass.")
    compile: bool | None = _machine(None, "Use torch.compile. Default: in long runs, if a trial shows that it pays.")

    save_every: int | None = _logs(None, "Number of steps between checkpoints. Default: every 5 minutes.", ge=1)
    keep_checkpoints: int = _logs(2, "Number of latest checkpoints to keep beside the best; 0 keeps all.", ge=0)
    log_every: int | None = _logs(
        None, "Number of steps between lines of metrics.jsonl. Default: by the run's length.", ge=1
    )
    wandb: str | None = _logs(None, "Also log to this Weights & Biases project.")

    def checkpoints_kept(self, steps: int) -> int:
        """At most, at the end of a run."""
        every = min(self.save_every or steps, self.val_every or steps)
        return min(self.keep_checkpoints + 1 if self.keep_checkpoints else steps, -(-steps // every))

    @property
    def has_length(self) -> bool:
        return any(getattr(self, name) is not None for name in LENGTHS)

    @property
    def schedules(self) -> set[ScheduleShape]:
        return {self.schedule}

    def check_weights(self, sources: int) -> None:
        if self.weight and len(self.weight) != sources:
            raise InputError(f"Give a --weight for each of the {sources} sources, not {len(self.weight)} in all.")

    def check(self) -> None:
        super().check()
        lengths = [flag(name) for name in LENGTHS if getattr(self, name) is not None]
        if len(lengths) > 1:
            raise InputError(f"Give one length, not {' and '.join(lengths)}.")
        self.require("there is one source", len(self.data) > 1, "weight")
        self.require("it belongs to --schedule step", "step" in self.schedules, "decay_every", "decay_factor")
        self.require("the constant schedule does not decay", self.schedules != {"constant"}, "final_lr_share")
        self.require("--holdout 0 leaves nothing to validate on", self.holdout != 0, "patience", "val_every")
