"""Options that every training command has. Imports no torch."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator

from diptych.data.config import DataOptions
from diptych.data.sources.names import is_hub_dataset, name_of
from diptych.errors import InputError
from diptych.options import Options, as_list, flag, section

LENGTHS = ("steps", "epochs", "samples", "minutes")
Beta = Annotated[float, Field(ge=0, lt=1)]


def _as_source(value: Any) -> Any:
    name_of(value)  # refuses any other type
    return value if is_hub_dataset(value) else os.fspath(value)


# A path, a pattern or a URL. Python callers may also pass a `datasets` object.
Data = Annotated[
    str, PlainValidator(_as_source), PlainSerializer(lambda one: one if isinstance(one, str) else name_of(one))
]
DataList = Annotated[list[Data], BeforeValidator(as_list)]

_evaluation = section("Evaluation")
_length = section("Length")
_optimizer = section("Optimiser")
_machine = section("Machine")
_logs = section("Logs and checkpoints")


class MachineOptions(Options):
    device: Literal["auto", "cpu", "cuda", "mps"] = _machine("auto", "The kind of device.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = _machine("auto", "Of the arithmetic. Weights stay in fp32.")


class ProcessOptions(MachineOptions):
    FOR_SEVERAL_PROCESSES: ClassVar[tuple[str, ...]] = ("timeout",)

    processes: int = _machine(1, "Processes to start on this machine, one for each GPU.", ge=1, le=256)
    timeout: float = _machine(30.0, "Minutes to wait for another process before giving it up.", gt=0, le=10**5)


class TrainOptions(ProcessOptions, DataOptions):
    """None stands for a choice that is made from the data and the machine when the run starts."""

    # These may change between the sittings of one run, since they leave the objective alone.
    HOW_TO_RUN: ClassVar[frozenset[str]] = frozenset(
        """processes strategy timeout workers chunk_size device compile activation_checkpointing feature_cache
        val_every save_every log_every keep_checkpoints wandb dry_run encoding""".split()
    )
    FOR_SEVERAL_PROCESSES: ClassVar[tuple[str, ...]] = ("timeout", "strategy")
    # These name files, which may move: their content is compared instead.
    SOURCES: ClassVar[frozenset[str]] = frozenset({"data", "out", "val", "test", "watch", "images", "class_names"})
    # These name the models that the result is made from. What they have seen counts as seen.
    PARENTS: ClassVar[tuple[str, ...]] = ()
    # Of each group, a flag displaces whichever member the recipe has.
    RIVALS: ClassVar[tuple[tuple[str, ...], ...]] = (LENGTHS,)

    data: DataList = Field([], description="The training data: one source or several.")
    weight: Annotated[list[Annotated[float, Field(gt=0)]], BeforeValidator(as_list)] = section("Reading data")(
        [], "A source's share of each batch; give one for each source. Default: by their sizes."
    )
    out: Path | None = section("Run")(None, "The run folder. The same command resumes it.")
    dry_run: bool = section("Run")(False, "Estimate time, memory and disk, and write nothing.")
    seed: int = section("Run")(0, "Seed of the initial weights, the order and all random draws.", ge=0, lt=2**32)

    val: DataList = _evaluation(
        [], "Validation data; may repeat, and the first chooses the checkpoint. PATH:500 caps it at 500 images."
    )
    test: Data | None = _evaluation(
        None, "Data on which the gain is reported. Default: a held-out part, or half of the first --val."
    )
    watch: DataList = _evaluation(
        [], "Other data, scored before and after, to show what training made the model forget."
    )
    holdout: float | None = _evaluation(
        None, "Share of the images held out when there is no --val. Default: 0.2, up to 2,000.", ge=0, le=0.9
    )
    split_version: int | None = _evaluation(
        None, "The rule that divides the data. 1 repeats the split of runs in format 1. Default: 2.", ge=1, le=2
    )
    val_every: int | None = _evaluation(None, "Steps between validations. Default: up to 10 in a run.", ge=1)
    patience: int | None = _evaluation(None, "Stop after this many validations without a better score.", ge=1)

    steps: int | None = _length(None, "Optimiser steps.", ge=1, le=10**9)
    epochs: float | None = _length(
        None, "Visits to each row; fractions too. Default: by the data's size.", gt=0, le=1e6
    )
    samples: int | None = _length(None, "Rows seen in all.", ge=1, le=10**12)
    minutes: float | None = _length(
        None, "Wall-clock budget for the whole run, including caching and evaluation.", gt=0, le=1e6
    )

    batch_size: int | None = _optimizer(None, "Rows in a step. Default: by the data's size.", ge=1)
    accumulate: int = _optimizer(1, "Batches joined into one step. They share their negatives.", ge=1)
    lr: float | None = _optimizer(None, "Peak learning rate. Default: by what is trained.", gt=0, le=1e6)
    schedule: Literal["cosine", "linear", "step", "invsqrt", "constant"] = _optimizer(
        "cosine", "The rate's decay after warm-up."
    )
    warmup_steps: int | None = _optimizer(None, "Steps of linear warm-up. Default: a tenth, up to 2,000.", ge=0)
    warmup_start: float = _optimizer(0.0, "Share of the peak rate that warm-up starts from.", ge=0, le=1)
    final_lr_share: float = _optimizer(0.0, "Share of the peak rate that the decay ends at.", ge=0, le=1)
    decay_every: int | None = _optimizer(None, "Steps between the step schedule's drops. Default: a third.", ge=1)
    decay_factor: float = _optimizer(0.1, "Factor of each drop of the step schedule.", gt=0, le=1)
    weight_decay: float | None = _optimizer(None, "On matrices only. Default: by what is trained.", ge=0)
    betas: tuple[Beta, Beta] = _optimizer((0.9, 0.98), "AdamW's two decay rates.")
    eps: float = _optimizer(1e-6, "AdamW's epsilon.", gt=0)
    clip_norm: float = _optimizer(1.0, "Largest gradient norm; 0 turns clipping off.", ge=0)
    dropout: float = _optimizer(0.0, "Dropout in the blocks that are trained.", ge=0, lt=1)
    ema: float | None = _optimizer(
        None, "Validate and save a moving average of the weights, with this decay.", gt=0, lt=1
    )
    max_bad_steps: int = _optimizer(20, "Non-finite steps in a row that stop the run.", ge=1)

    strategy: Literal["ddp", "fsdp"] = _machine("ddp", "fsdp divides the trained blocks among the processes.")
    chunk_size: int | None = _machine(None, "Rows in memory at once; same gradients. Default: by the memory.", ge=1)
    activation_checkpointing: bool = _machine(False, "Compute activations again instead of keeping them.")
    compile: bool | None = _machine(None, "Use torch.compile. Default: in long runs, if a trial shows that it pays.")
    feature_cache: bool = _machine(True, "Keep the outputs of locked layers on disk.")

    save_every: int | None = _logs(None, "Steps between checkpoints. Default: every 5 minutes.", ge=1)
    keep_checkpoints: int = _logs(2, "Latest checkpoints to keep beside the best; 0 keeps all.", ge=0)
    log_every: int | None = _logs(None, "Steps between lines of metrics.jsonl. Default: by the run's length.", ge=1)
    wandb: str | None = _logs(None, "Also log to this Weights & Biases project.")

    @property
    def parents(self) -> list[str]:
        return [model for name in self.PARENTS if (model := getattr(self, name)) is not None]

    @property
    def places(self) -> list[str]:
        """Of all that the run reads."""
        return [one for value in self.as_json(include=self.SOURCES - {"out"}).values() for one in as_list(value)]

    def unused(self) -> frozenset[str]:
        """Of the resolved options, those that this run has no use for, and that its recipe leaves out."""
        return frozenset({"out", "dry_run"})

    def checkpoints_kept(self, steps: int) -> int:
        """At most, at the end of a run."""
        every = min(self.save_every or steps, self.val_every or steps)
        return min(self.keep_checkpoints + 1 if self.keep_checkpoints else steps, -(-steps // every))

    @property
    def open_model_option(self) -> str | None:
        """The option that takes the default model, if the run needs a model and names none."""
        return None

    @property
    def has_length(self) -> bool:
        return any(getattr(self, name) is not None for name in LENGTHS)

    def check_weights(self, sources: int) -> None:
        if self.weight and len(self.weight) != sources:
            raise InputError(f"Give a --weight for each of the {sources} sources, not {len(self.weight)} in all.")

    def check(self) -> None:
        """Refuse what cannot work, before anything is loaded."""
        if not self.data:
            raise InputError("Give the training data: as the first argument, or as `data` in the recipe.")
        if self.out is None and not self.dry_run:
            raise InputError("Give a run folder with --out.")
        lengths = [flag(name) for name in LENGTHS if getattr(self, name) is not None]
        if len(lengths) > 1:
            raise InputError(f"Give one length, not {' and '.join(lengths)}.")
        self.require("there is one source", len(self.data) > 1, "weight")
        self.require("--val replaces the held-out part", not self.val, "holdout")
        self.require("it belongs to --schedule step", self.schedule == "step", "decay_every", "decay_factor")
        self.require("the constant schedule does not decay", self.schedule != "constant", "final_lr_share")
        self.require("--holdout 0 leaves nothing to validate on", self.holdout != 0, "patience", "val_every")
