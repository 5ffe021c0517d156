"""What every command that trains does around its loop."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from diptych import console
from diptych.data.templates import fill
from diptych.dual.costs import Costs, Scored, probe_batch
from diptych.dual.task import DualTask
from diptych.engine.config import TrainOptions
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.engine.launching import launch, must_launch
from diptych.engine.listening import OnValidation, listening
from diptych.engine.logs import import_wandb
from diptych.engine.memory import explaining_memory
from diptych.engine.processes import joined
from diptych.engine.run_folder import RunFolder, RunRecord
from diptych.engine.task import Task
from diptych.engine.timing import try_compiling
from diptych.errors import InputError
from diptych.models.encoder import text_key
from diptych.models.runtime import Runtime, choose_runtime, keep_freed_memory
from diptych.team import current_team
from diptych.workflows.lengths import has_same_length, with_steps
from diptych.workflows.loading import open_frozen
from diptych.workflows.sets import RunSets

Config = TypeVar("Config", bound=TrainOptions)
Result = dict[str, Any]
# Compiling takes a minute or so, and wins a fraction of each step.
_FEWEST_STEPS_TO_COMPILE, _FEWEST_SECONDS_TO_COMPILE = 1000, 1800


def run_training(
    command: Callable[..., Result],
    asked: Config,
    train: Callable[[Config, RunFolder, float], Result],
    on_validation: OnValidation | None = None,
) -> Result:
    """Start `command` in several processes, or else `train` with the run folder held against other runs."""
    started = time.monotonic()
    if asked.wandb is not None:
        import_wandb()  # A missing package should not wait for the data to be read.
    if not (on_validation is None or callable(on_validation)):
        raise InputError("on_validation must be a function of one argument.")
    if must_launch(asked):
        with listening(on_validation):
            return launch(command, asked)
    keep_freed_memory()
    run = RunFolder(asked.out or Path(os.devnull))
    with joined(asked), explaining_memory(asked), listening(on_validation):
        if asked.out is not None:
            current_team().leader_does(run.check_ours)
        with nullcontext() if asked.dry_run else run.locked():
            return train(asked, run, started)


def open_run(asked: TrainOptions, run: RunFolder, method: str) -> tuple[RunRecord | None, Runtime]:
    """A changed option is refused before any loading. The precision is the run's first, or its first process's."""
    if (record := run.record()) is not None:
        run.refuse_changes(record, method, asked, {})
    wanted = asked.precision if record is None else record.resolved["precision"]
    precision = current_team().leader_does(lambda: choose_runtime(asked.device, wanted).precision)
    return record, choose_runtime(asked.device, precision)


def encoder_opener(asked: TrainOptions, runtime: Runtime) -> Callable[[str], FrozenEncoder]:
    return partial(open_frozen, runtime=runtime, workers=asked.workers, is_cached=asked.feature_cache)


def record_early(
    asked: Config, options: Config, run: RunFolder, record: RunRecord | None, method: str, inputs: dict[str, str]
) -> None:
    """Encoding takes minutes, so a new run is on record before its length is known."""
    if record is None and not asked.dry_run:
        current_team().leader_does(lambda: run.write_record(method, asked, options.replace(steps=None), inputs))


def finished_result(
    asked: TrainOptions, run: RunFolder, record: RunRecord | None, method: str, inputs: dict[str, str]
) -> Result | None:
    """Refuses `inputs` that differ between the processes, or from the run's."""
    if differing := [name for other in current_team().gather(inputs) for name in inputs if other[name] != inputs[name]]:
        raise InputError(f"The processes disagree on {differing[0]}. Give every machine the same files.")
    if record is None:
        return None
    run.refuse_changes(record, method, asked, inputs)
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
    intervals = partial(task.intervals, validated_pictures=sum(len(one.pictures) for one in sets.val))
    return with_steps(
        asked,
        task.options,
        task.order,
        default_epochs,
        lambda: costs().most_steps_within,
        intervals,
        bool(sets.val),
        record,
        started,
    )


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
    def batch() -> Any:
        return probe_batch(task, task.phases(task.options.steps, 0)[0])

    return should_compile(
        task, task.options, task.encoder.runtime, lambda steps: costs().training_seconds(steps), batch
    )


def should_compile(
    task: Task[Any], options: TrainOptions, runtime: Runtime, seconds: Callable[[int], float], batch: Callable[[], Any]
) -> bool:
    if options.compile is None:
        is_long = (options.steps or 0) >= _FEWEST_STEPS_TO_COMPILE and runtime.device.type != "mps"
        if not (is_long and seconds(options.steps or 0) >= _FEWEST_SECONDS_TO_COMPILE):
            return False
    elif not options.compile:
        return False
    return try_compiling(task, batch(), options, runtime, must_pay=options.compile is None)
