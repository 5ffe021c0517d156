"""What every command that trains does around its loop."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from diptych import console
from diptych.data.dataset import Dataset
from diptych.data.media.images import Picture
from diptych.data.splits.seen import Seen, Traces
from diptych.data.splits.holdout import SPLIT_VERSION
from diptych.data.text.templates import fill, resolve_templates
from diptych.shared.contrastive.config import DualOptions
from diptych.shared.contrastive.costs import Costs, Scored, probe_batch
from diptych.shared.contrastive.task import DualTask
from diptych.engine.config import TrainOptions
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.engine.launching import launch, must_launch
from diptych.engine.callbacks import OnValidation, listening
from diptych.engine.logs import import_wandb
from diptych.engine.memory import explaining_memory
from diptych.engine.processes import joined
from diptych.engine.run_folder import RunFolder, RunRecord
from diptych.engine.task import Task
from diptych.engine.timing import try_compiling
from diptych.errors import InputError
from diptych.models.config import DEFAULT_MODEL, SIGLIP
from diptych.models.encoder import text_key
from diptych.models.runtime import Runtime, choose_runtime
from diptych.distributed import current_team
from diptych.training.length import has_same_length, with_steps
from diptych.training.lineage import inherited_group, seen_by_all, templates_of
from diptych.commands.loading import open_frozen
from diptych.training.splits import RunSets, Sets

Config = TypeVar("Config", bound=TrainOptions)
Dual = TypeVar("Dual", bound=DualOptions)
Result = dict[str, Any]
# Compiling takes a minute or so, and wins a fraction of each step.
_FEWEST_STEPS_TO_COMPILE, _FEWEST_SECONDS_TO_COMPILE = 1000, 1800
_MOST_STREAMED_REMEMBERED = 100_000  # rows, which take a minute or two to read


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
    run = RunFolder(asked.out or Path(os.devnull))
    with joined(asked), explaining_memory(asked), listening(on_validation):
        if asked.out is not None:
            current_team().leader_does(run.check_ours)
        with nullcontext() if asked.dry_run else run.locked():
            return train(_with_split(asked, run.record()), run, started)


def _with_split(asked: Config, record: RunRecord | None) -> Config:
    """A stored run keeps its split. A new one groups its rows as the runs of its parents did."""
    if record is not None:
        is_inherited = record.asked.get("group") and seen_by_all(asked.parents)[0].column == record.asked["group"]
        group = record.asked["group"] if is_inherited else None
        kept = {name: record.resolved.get(name) for name in ("split_version", "label_level")}
        return asked.with_defaults(group=group, **kept)
    group = inherited_group(seen_by_all(asked.parents)[0], asked.data, asked)
    return asked.with_defaults(split_version=SPLIT_VERSION, group=group)


def with_templates(asked: Dual, record: RunRecord | None, start: str | None) -> tuple[Dual, list[str]]:
    """With their sentences. A stored run has its own, and a new one takes the starting model's unless given any."""
    if record is not None and asked.templates in ([], record.asked["templates"]):
        asked = asked.replace(templates=record.resolved["templates"])
    asked = asked.replace(templates=asked.templates or templates_of(start))
    return asked, resolve_templates(asked.templates)


def open_run(asked: TrainOptions, run: RunFolder, method: str) -> tuple[RunRecord | None, Runtime]:
    """A changed option is refused before any loading. The precision is the run's first, or its first process's."""
    if (record := run.record()) is not None:
        run.refuse_changes(record, method, asked, {})
    wanted = asked.precision if record is None else record.resolved["precision"]
    precision = current_team().leader_does(lambda: choose_runtime(asked.device, wanted).precision)
    return record, choose_runtime(asked.device, precision)


def default_model(record: RunRecord | None, option: str) -> str:
    """For a run that names none. A stored run keeps its own, which was SigLIP if it has not noted any."""
    return DEFAULT_MODEL if record is None else record.resolved.get(option) or SIGLIP


def encoder_opener(asked: TrainOptions, runtime: Runtime) -> Callable[[str], FrozenEncoder]:
    return partial(open_frozen, runtime=runtime, workers=asked.workers, is_cached=asked.feature_cache)


def record_early(
    asked: Config, options: Config, run: RunFolder, record: RunRecord | None, method: str, inputs: dict[str, str]
) -> None:
    """Encoding takes minutes, so a new run is on record before its length is known."""
    if record is None and not asked.dry_run:
        current_team().leader_does(lambda: run.write_record(method, asked, options.replace(steps=None), inputs))


def record_run(
    run: RunFolder, method: str, asked: Config, options: Config, inputs: dict[str, str], sets: Sets[Any]
) -> None:
    """Just before the steps. Checkpoints are models too, and what they have seen is kept beside them."""

    def write() -> None:
        run.write_record(method, asked, options, inputs)
        streams = any(isinstance(source, Dataset) and source.stream for source in sets.sources)
        (sets.seen | Seen(is_complete=not streams)).write(run.path)

    current_team().leader_does(write)


def with_streamed(sets: RunSets, task: DualTask[Any], steps: int) -> RunSets:
    """Sets whose record has the streamed rows of these steps, which are read once more for that."""
    if not any(source.stream for source in sets.sources):
        return sets
    drawn = task.order.streamed_samples(steps, task.encoder.workers)
    traces = Traces.of(list(islice(drawn, _MOST_STREAMED_REMEMBERED)), sets.group)
    return replace(sets, inherited=sets.inherited | Seen(traces, is_complete=next(drawn, None) is None))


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
        is_validated = any(dataset is one for one in sets.val)
        scored.append(Scored(keys_of(task, dataset.pictures, texts), is_validated, is_scored_before, is_scored_apart))
    return scored


def keys_of(task: DualTask[Any], pictures: Sequence[Picture], texts: Iterable[str]) -> tuple[list[str], list[str]]:
    text_keys = {text_key(ids) for ids in task.encoder.tokenizer.encode(sorted(texts)).ids}
    return [picture.cache_key for picture in pictures], sorted(text_keys)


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
