"""What every command that trains a dual encoder does around its loop."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

from diptych import console
from diptych.data.templates import fill
from diptych.dual.costs import Costs, Scored, probe_batch
from diptych.dual.task import DualTask
from diptych.engine.checkpoints import Checkpoints, LoopState
from diptych.engine.config import TrainOptions
from diptych.engine.launching import launch, must_launch
from diptych.engine.logs import import_wandb
from diptych.engine.memory import explaining_memory
from diptych.engine.processes import joined
from diptych.engine.run_folder import RunFolder, RunRecord
from diptych.engine.timing import try_compiling
from diptych.errors import InputError
from diptych.models.encoder import text_key
from diptych.models.runtime import Runtime, choose_runtime, keep_freed_memory
from diptych.team import current_team
from diptych.workflows.lengths import has_same_length, plan_steps
from diptych.workflows.sets import RunSets

Config = TypeVar("Config", bound=TrainOptions)
Result = dict[str, Any]
# Compiling takes a minute or so, and wins a fraction of each step.
_FEWEST_STEPS_TO_COMPILE, _FEWEST_SECONDS_TO_COMPILE = 1000, 1800


def run_training(
    command: Callable[..., Result], asked: Config, train: Callable[[Config, RunFolder, float], Result]
) -> Result:
    """Start `command` in several processes, or else `train` with the run folder held against other runs."""
    started = time.monotonic()
    if asked.wandb is not None:
        import_wandb()  # A missing package should not wait for the data to be read.
    if must_launch(asked):
        return launch(command, asked)
    keep_freed_memory()
    run = RunFolder(asked.out or Path(os.devnull))
    with joined(asked), explaining_memory(asked):
        if asked.out is not None:
            current_team().leader_does(run.check_ours)
        with nullcontext() if asked.dry_run else run.locked():
            return train(asked, run, started)


def runtime_for(asked: TrainOptions, record: RunRecord | None) -> Runtime:
    """In the precision that the run began with, and that its first process chooses."""
    precision = asked.precision if record is None else record.resolved["precision"]
    return choose_runtime(
        asked.device, current_team().leader_does(lambda: choose_runtime(asked.device, precision).precision)
    )


def check_agreement(inputs: dict[str, str]) -> None:
    if differing := [name for other in current_team().gather(inputs) for name in inputs if other[name] != inputs[name]]:
        raise InputError(f"The processes disagree on {differing[0]}. Give every machine the same files.")


def finished_result(asked: TrainOptions, run: RunFolder, record: RunRecord) -> dict[str, Any] | None:
    if not has_same_length(asked, record) or asked.dry_run or (result := run.result()) is None:
        return None
    console.note(f"The run in {run.path} is finished. Give a longer length to go on with it.")
    return result | {"model": str(run.model), "report": str(run.report)}


def with_length(
    asked: TrainOptions,
    task: DualTask[Any],
    costs: Callable[[], Costs],
    sets: RunSets,
    record: RunRecord | None,
    started: float,
    default_epochs: float,
) -> Any:
    """The task's options with a number of steps, and the intervals that follow from it."""

    def steps_within(seconds: float) -> int:
        measured = costs()  # Measuring takes some of the time, too.
        return min(current_team().gather(measured.most_steps_within(seconds - (time.monotonic() - started))))

    progress = Checkpoints(asked.out, keep=0).progress() if asked.out is not None else LoopState()
    steps = plan_steps(asked, task.order, default_epochs, steps_within, record, progress)
    intervals = task.intervals(steps, sum(len(one.pictures) for one in sets.val))
    if not sets.val:
        del intervals["val_every"]
    options = task.options.replace(steps=steps, epochs=None, samples=None, minutes=None)
    if record is not None and steps != record.resolved["steps"]:
        # Intervals that were chosen for the shorter run would be far too frequent now.
        options = options.replace(
            **{name: getattr(asked, name) or record.asked[name] for name in ("val_every", "log_every")}
        )
    return options.with_defaults(**intervals)


def scored_keys(sets: RunSets, task: DualTask[Any], is_scored_before: bool, is_scored_apart: bool) -> list[Scored]:
    scored = []
    for dataset in sets.scored:
        texts = {sample.caption for sample in dataset.samples if sample.caption}
        texts |= {fill(template, name) for name in dataset.classes for template in task.templates}
        text_keys = {text_key(ids) for ids in task.encoder.tokenizer.encode(sorted(texts)).ids}
        keys = [picture.key for picture in dataset.pictures], sorted(text_keys)
        scored.append(Scored(keys, any(dataset is one for one in sets.val), is_scored_before, is_scored_apart))
    return scored


def remember_scored(task: DualTask[Any], scored: Sequence[Scored]) -> None:
    for one in scored:
        if one.is_validated or one.is_scored_before:
            for feed, keys in zip(task.feeds, one.keys, strict=True):
                feed.expect_again(keys)


def compiles(task: DualTask[Any], costs: Callable[[], Costs]) -> bool:
    options, runtime = task.options, task.encoder.runtime
    if options.compile is None:
        is_long = options.steps >= _FEWEST_STEPS_TO_COMPILE and runtime.device.type != "mps"
        if not (is_long and costs().training_seconds(options.steps) >= _FEWEST_SECONDS_TO_COMPILE):
            return False
    elif not options.compile:
        return False
    batch = probe_batch(task, task.phases(options.steps, 0)[0])
    return try_compiling(task, batch, options, runtime, must_pay=options.compile is None)
