"""The one trainer. It opens a run, resumes or refuses it, plans its length, fits, and writes the result."""

import os
import time
from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from diptych import console
from diptych.data.dataset import Dataset
from diptych.data.splits.groups import rows_of
from diptych.data.splits.holdout import SPLIT_VERSION
from diptych.data.splits.seen import Seen
from diptych.distributed import current_world
from diptych.engine.callbacks import OnValidation, calling_back
from diptych.engine.checkpoints import LoopState
from diptych.engine.config import RunOptions, TrainOptions
from diptych.engine.loop import Loop
from diptych.engine.memory import explaining_memory
from diptych.engine.muon import check_optimizer
from diptych.engine.processes import joined
from diptych.engine.run_folder import RunFolder, RunRecord
from diptych.engine.timing import has_blocks, try_compiling
from diptych.errors import IdleOptionError, InputError
from diptych.models.config import DEFAULT_MODEL, SIGLIP
from diptych.models.runtime import Runtime, choose_runtime
from diptych.training.budget import TimeBudget
from diptych.training.costs import CostModel
from diptych.training.entry import MethodEntry
from diptych.training.length import Growth, ShortBudgetError, has_same_length, with_length
from diptych.training.lineage import inherited_group, seen_by_all
from diptych.training.loading import ModelOpener
from diptych.training.method import BaseMethod, DirectMethod, Method, Outcome, Precompute
from diptych.training.result import training_result, write_outcome
from diptych.training.run import Run
from diptych.training.summary import announce, describe_kept_start, loop_notes, run_facts

Result = dict[str, Any]
AnyMethod = TypeVar("AnyMethod", bound=BaseMethod[Any])
_FEWEST_STEPS_TO_COMPILE = 1000
_FEWEST_SECONDS_TO_COMPILE = 1800


def run_training(
    entry: MethodEntry, requested: RunOptions, models: ModelOpener, on_validation: OnValidation | None, started: float
) -> Result:
    """In this process, with the run folder held against other runs. `started` is by `time.monotonic`."""
    folder = RunFolder(requested.out or Path(os.devnull))
    with joined(requested), explaining_memory(requested), calling_back(on_validation):
        if requested.out is not None:
            current_world().on_main_process(folder.check_ours)
        with nullcontext() if requested.dry_run else folder.locked():
            record = folder.record()
            requested = _with_model(_with_split(requested, record), record)
            if record is not None:
                folder.refuse_changes(record, entry.name, requested, {})  # before any loading
            run = Run(requested, folder, record, _runtime_of(requested, record), models, started)
            method = entry.method(requested, run)
            trainer = DirectTrainer if isinstance(method, DirectMethod) else LoopTrainer
            return trainer(entry.name, method).train()


class Trainer(ABC, Generic[AnyMethod]):
    """What every run goes through, however it is fitted."""

    def __init__(self, name: str, method: AnyMethod) -> None:
        self._name = name
        self._method = method
        self._run = method.run
        self._requested = method.requested
        self._inputs = method.splits.fingerprints() | method.fingerprints()
        self._world = current_world()

    def train(self) -> Result:
        self._refuse_changed_inputs()
        return self._finished_result() or self._train(self._resolved_options())

    @abstractmethod
    def _train(self, options: Any) -> Result: ...

    def _refuse_changed_inputs(self) -> None:
        """Those that differ between the processes, or from the run's."""
        for theirs in self._world.gather(self._inputs):
            if differing := [name for name, own in self._inputs.items() if theirs[name] != own]:
                raise InputError(f"The processes disagree on {differing[0]}. Give every machine the same files.")
        if self._run.record is not None:
            self._run.folder.refuse_changes(self._run.record, self._name, self._requested, self._inputs)

    def _finished_result(self) -> Result | None:
        folder = self._run.folder
        record = self._run.record
        if record is None or self._requested.dry_run:
            return None
        if isinstance(self._requested, TrainOptions) and not has_same_length(self._requested, record):
            return None
        if (result := folder.result()) is None:
            return None
        advice = " Give a longer length to go on with it." if isinstance(self._requested, TrainOptions) else ""
        console.note(f"The run in {folder.path} is finished.{advice}")
        return result | {"model": str(folder.model), "report": str(folder.report)}

    def _resolved_options(self) -> Any:
        requested = self._requested
        record = self._run.record
        if record is not None:
            # The stored choices, under today's paths and today's way to run.
            current = {name: getattr(requested, name) for name in requested.HOW_TO_RUN | requested.SOURCES}
            given = {name: value for name, value in current.items() if value is not None}
            return type(requested).parse(record.resolved | given)
        options: RunOptions = self._method.resolve_defaults()
        if isinstance(options, TrainOptions) and options.chunk_size is not None:
            options = options.replace(chunk_size=min(self._world.gather(options.chunk_size)))  # Memory may differ.
        if options.precision == "int8" and self._run.runtime.offers_int8:
            return options
        return options.replace(precision=self._run.runtime.precision)

    def _write_record(self, options: RunOptions) -> None:
        folder = self._run.folder
        self._world.on_main_process(lambda: folder.write_record(self._name, self._requested, options, self._inputs))

    def _write_seen(self) -> None:
        """Checkpoints are models too, and what they have seen is kept beside them."""
        splits = self._method.splits
        streams = any(isinstance(source, Dataset) and source.stream for source in splits.sources)
        (splits.seen | Seen(is_complete=not streams)).write(self._run.folder.path)

    def _write(
        self, options: RunOptions, outcome: Outcome, facts: dict[str, str], state: LoopState, began: float
    ) -> Result:
        method = self._method
        folder = self._run.folder
        facts = facts | outcome.facts
        result = training_result(outcome.changes, method.splits, outcome.baseline, outcome.notes, state)
        result |= outcome.entries

        def write() -> Result:
            method.save(folder.model, method.card().text(result, facts, options.places))
            method.seen(state).write(folder.model)
            return write_outcome(folder, result, outcome.changes, facts, method.splits, began, outcome.plot)

        return self._world.on_main_process(write)


class DirectTrainer(Trainer[DirectMethod[Any]]):
    def _train(self, options: RunOptions) -> Result:
        method = self._method
        plan = method.describe(options)
        announce(plan)
        if options.dry_run:
            return method.estimate(options).result(steps=0)
        self._write_record(options)
        state = LoopState()
        outcome = method.fit(options, loop_notes(options, method.splits, state))
        return self._write(options, outcome, plan, state, self._run.started)


class LoopTrainer(Trainer[Method[Any]]):
    def __init__(self, name: str, method: Method[Any]) -> None:
        super().__init__(name, method)
        self._all_rows = len(rows_of(method.splits.train))  # before the method cuts any
        self._growth = Growth()

    def _train(self, options: TrainOptions) -> Result:
        method = self._method
        precompute = self._announce_precompute(options)
        options, unspent = self._before_building(options, precompute)

        try:
            method.task, method.evaluator = method.build(options)
            task = method.task
            check_optimizer(task.module, options)
            costs = CostModel(task, method.workload(), validates=bool(method.splits.val))
            task.options = with_length(method, costs, self._growth, unspent)
        except (ShortBudgetError, IdleOptionError):
            # A new run's record would stand in the way of the command that the error advises.
            if not options.dry_run and (self._run.record is None or self._run.record.resolved["steps"] is None):
                self._world.on_main_process(self._run.folder.withdraw)
            raise
        announce(method.describe(), method.warnings())
        if self._requested.dry_run:
            cache_bytes = precompute.cache_bytes() if precompute else 0
            return costs.estimate(task.options.steps, self._run.elapsed + unspent, cache_bytes)
        state = self._fit(costs)
        with task.sharding.whole():
            return self._finish(state, precompute.plan if precompute else {})

    def _announce_precompute(self, options: TrainOptions) -> Precompute | None:
        precompute = self._method.precompute(options)
        if precompute is not None and precompute.plan:
            announce(precompute.plan)
        return precompute

    def _before_building(self, options: TrainOptions, precompute: Precompute | None) -> tuple[TrainOptions, float]:
        """Returns the options to build with, and the seconds that building will leave out."""
        if precompute is None:
            return options, 0.0
        is_new = self._run.record is None
        if options.dry_run or (is_new and self._requested.minutes is not None):
            seconds = max(self._world.gather(precompute.seconds()))
            kept_rows = max(1, len(rows_of(self._method.splits.train)))
            self._growth = Growth(precompute.fraction, seconds * max(0, self._all_rows / kept_rows - 1))
            left = self._run.seconds_left
            # A budget that this work alone would use up is refused after a dry run, which tells the least that can do.
            if options.dry_run or (left is not None and seconds > min(self._world.gather(left))):
                return options.replace(dry_run=True), seconds
        if is_new:
            # This work takes minutes, so the run is on record before its length is known.
            self._write_record(options.replace(steps=0 if options.steps == 0 else None))
        return options, 0.0

    def _fit(self, costs: CostModel) -> LoopState:
        method = self._method
        task = self._method.task
        folder = self._run.folder
        task.options = task.options.replace(compile=self._compiles(costs))
        self._write_record(task.options)
        self._world.on_main_process(self._write_seen)
        folder.check_shared()
        minutes = self._requested.minutes
        pacer = TimeBudget(minutes, costs) if minutes and task.options.steps else None
        with task.sharding.whole(), pacer.timing_baseline() if pacer else nullcontext():
            before = method.score_before()
        validate = method.evaluator.validate if method.splits.val else None
        loop = Loop(task, task.options, task.runtime, folder.path, validate, self._run.started, pacer)
        state = loop.run(before, method.starts_as_baseline())
        if loop.options.steps != task.options.steps:
            task.options = task.options.replace(steps=loop.options.steps)
            self._write_record(task.options)
        return state

    def _compiles(self, costs: CostModel) -> bool:
        task = self._method.task
        options = task.options
        runtime = task.runtime
        if options.compile is False or not options.steps or not has_blocks(task):
            return False
        if options.compile is None:
            if options.steps < _FEWEST_STEPS_TO_COMPILE or runtime.device.type == "mps":
                return False
            if costs.step_seconds(costs.rest(options.steps)) < _FEWEST_SECONDS_TO_COMPILE:
                return False
        with task.rehearsing():
            return try_compiling(task, costs.workload.probe_batch(), options, runtime, must_pay=not options.compile)

    def _finish(self, state: LoopState, early_plan: dict[str, str]) -> Result:
        method = self._method
        began = time.monotonic() - state.seconds
        plan = early_plan | method.describe()
        outcome = method.finalize(state, loop_notes(method.task.options, method.splits, state))
        if outcome.fallback or state.keeps_start:
            fallback = outcome.fallback or describe_kept_start(method.splits.val[0].name)
            outcome.changes[0] = replace(outcome.changes[0], fallback=fallback)
        return self._write(method.task.options, outcome, run_facts(plan, method.splits, state), state, began)


def _with_split(requested: RunOptions, record: RunRecord | None) -> RunOptions:
    """A stored run keeps its split. A new one groups its rows as the runs of its parents did."""
    if record is None:
        group = inherited_group(seen_by_all(requested.parents)[0], requested.data, requested)
        return requested.with_defaults(split_version=SPLIT_VERSION, group=group)
    group = record.requested.get("group")
    is_inherited = group and seen_by_all(requested.parents)[0].column == group
    kept = {name: record.resolved.get(name) for name in ("split_version", "label_level")}
    return requested.with_defaults(group=group if is_inherited else None, **kept)


def _with_model(requested: RunOptions, record: RunRecord | None) -> RunOptions:
    """A stored run keeps its own, which was SigLIP if it has not noted any."""
    if (option := requested.open_model_option) is None:
        return requested
    return requested.replace(**{option: DEFAULT_MODEL if record is None else record.resolved.get(option) or SIGLIP})


def _runtime_of(requested: RunOptions, record: RunRecord | None) -> Runtime:
    """The precision is that of the run's first sitting, and of its first process."""
    wanted = requested.precision if record is None else record.resolved["precision"]
    precision = current_world().on_main_process(lambda: choose_runtime(requested.device, wanted).precision_option)
    runtime = choose_runtime(requested.device, precision)
    first_given = requested.precision if record is None else record.requested.get("precision")
    if first_given == "auto" and runtime.device.type == "cpu" and not runtime.int8:
        return runtime.with_int8(None)  # A frozen model computes as it will in use.
    return runtime
