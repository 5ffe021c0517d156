"""A run's length in steps, from however the user gave it, for a new run or one that goes on."""

import math
from typing import Any, NamedTuple

from diptych.distributed import current_world
from diptych.engine.checkpoints import Checkpoints, LoopState
from diptych.engine.config import LENGTHS, TrainOptions
from diptych.engine.run_folder import RunRecord
from diptych.errors import InputError
from diptych.training.costs import CostModel, most_steps_within
from diptych.training.method import Method

_OVERRUN = 1.05  # of --minutes, that the shortest run may be predicted to take
_STEPS_WITH_EVERY_PHASE = 1000
_MARGIN = 1.15  # on the least time that a refusal names, since the next measurement will differ


class ShortBudgetError(InputError):
    pass


class Growth(NamedTuple):
    """How the work before the first step grows with --minutes."""

    fraction: float = 0.0  # of the budget that it fills
    most_seconds: float = 0.0  # that the data which is now left out would add


def has_same_length(requested: TrainOptions, record: RunRecord) -> bool:
    if requested.steps is not None and requested.steps == record.resolved["steps"]:
        return True
    return all(getattr(requested, name) == record.requested.get(name) for name in LENGTHS)


def with_length(method: Method[Any], costs: CostModel, growth: Growth, unspent: float) -> TrainOptions:
    """The task's options with a number of steps. `unspent` are seconds that only a dry run has left out."""
    requested = method.requested
    record = method.run.record
    if record is not None and record.resolved["steps"] is None:
        record = None  # It was interrupted before it had a length.
    steps = _planned_steps(method, costs, record, growth, unspent)
    options = method.task.options.replace(steps=steps, epochs=None, samples=None, minutes=None)
    if record is not None and not has_same_length(requested, record):
        # Intervals that were chosen for the shorter run would be far too frequent now.
        given = {name: getattr(requested, name) or record.requested[name] for name in ("val_every", "log_every")}
        options = options.replace(**given)
    return method.scheduled(options.with_defaults(**costs.intervals(steps)))


def _planned_steps(
    method: Method[Any], costs: CostModel, record: RunRecord | None, growth: Growth, unspent: float
) -> int:
    requested = method.requested
    order = method.task.order
    progress = Checkpoints(requested.out, keep=0).progress() if requested.out is not None else LoopState()
    earlier = 0
    if record is not None:
        is_replanned = progress.plan and progress.planned_minutes == record.requested.get("minutes")
        earlier = progress.plan[-1] if is_replanned else int(record.resolved["steps"])
        if has_same_length(requested, record):
            return earlier
        _refuse_extension(method, record, progress)
    if record is None and requested.minutes is not None:
        _refuse_short_budget(method, costs, growth, unspent)
    if record is None and method.task.options.steps == 0:
        steps = 0  # The method has found that it needs none.
    elif requested.minutes is not None:
        steps = max(earlier, _steps_in_time(method, costs, progress, unspent))
    elif requested.steps is not None:
        steps = requested.steps
    elif requested.has_length:
        steps = max(method.fewest_steps(), order.steps_for(requested.samples or requested.epochs * order.rows))
    else:
        steps = max(method.fewest_steps(), method.default_steps())
    if steps < earlier:
        raise InputError(
            f"{requested.out} holds a run of {earlier:,} steps, and this command asks for {steps:,}. "
            "A run can only be made longer. Give a new --out for a shorter one."
        )
    return steps


def _refuse_extension(method: Method[Any], record: RunRecord, progress: LoopState) -> None:
    requested = method.requested
    if requested.patience is not None and progress.stale_validations >= requested.patience:
        raise InputError(f"The run in {requested.out} has stopped early. To go on, start a new one --from it.")
    if record.resolved["steps"] and not progress.step and method.run.folder.model.exists():
        raise InputError(f"The run in {requested.out} has no checkpoint left. To go on, start a new one --from it.")
    minutes_so_far = record.requested.get("minutes") or progress.seconds / 60
    if requested.minutes is not None and requested.minutes < minutes_so_far:
        raise InputError(f"--minutes {requested.minutes:g} is shorter than this run. It can only be made longer.")


def _steps_in_time(method: Method[Any], costs: CostModel, progress: LoopState, unspent: float) -> int:
    fewest = max(method.fewest_steps(), progress.step + 1)
    costs.seconds(fewest, progress.step)  # Measuring takes some of the time, too.
    left = (method.run.seconds_left or 0) - progress.seconds - unspent
    return min(
        current_world().gather(most_steps_within(left, lambda steps: costs.seconds(steps, progress.step), fewest))
    )


def _refuse_short_budget(method: Method[Any], costs: CostModel, growth: Growth, unspent: float) -> None:
    fewest = 0 if method.task.options.steps == 0 else method.fewest_steps()
    if fewest:
        costs.seconds(_STEPS_WITH_EVERY_PHASE)  # Measuring takes some of the time, too.
    to_come = max(current_world().gather(costs.seconds(fewest)))
    least = max(current_world().gather(method.run.elapsed + unspent)) + to_come
    minutes = method.requested.minutes
    is_for_refusal = method.task.options.dry_run and not method.requested.dry_run
    if least <= _OVERRUN * 60 * minutes and not is_for_refusal:
        return
    # With more time, the work before the first step takes its fraction of that, too.
    least = max(least, min(to_come / (1 - growth.fraction), least + growth.most_seconds))
    raise ShortBudgetError(
        f"--minutes {minutes:g} is too short: loading, evaluation and the fewest steps take about "
        f"{math.ceil(_MARGIN * least / 6) / 10:g} minutes. Give at least that, or evaluate on fewer images, as with "
        "--test test.csv:200 and --val val.csv:200, or with a smaller --holdout."
    )
