"""A run's length in steps, from however the user gave it, for a new run or one that goes on."""

import time
from collections.abc import Callable
from typing import TypeVar

from diptych import console
from diptych.data.sampling.order import Pace
from diptych.engine.checkpoints import Checkpoints, LoopState
from diptych.engine.config import LENGTHS, TrainOptions
from diptych.engine.run_folder import RunFolder, RunRecord
from diptych.errors import InputError
from diptych.distributed import current_team

Config = TypeVar("Config", bound=TrainOptions)


def resumed_options(asked: Config, record: RunRecord) -> Config:
    """The run's stored choices, under today's paths and today's way to run."""
    current = {name: getattr(asked, name) for name in asked.HOW_TO_RUN | asked.SOURCES}
    return type(asked).parse(record.resolved | {name: value for name, value in current.items() if value is not None})


def has_same_length(asked: TrainOptions, record: RunRecord) -> bool:
    return (asked.steps is not None and asked.steps == record.resolved["steps"]) or all(
        getattr(asked, name) == record.asked.get(name) for name in LENGTHS
    )


def with_steps(
    asked: TrainOptions,
    options: Config,
    order: Pace,
    default_epochs: float,
    measure: Callable[[], Callable[[float], int]],
    intervals_for: Callable[[int], dict[str, int]],
    validates: bool,
    record: RunRecord | None,
    started: float,
) -> Config:
    """`options` with a number of steps, and its intervals. `measure` tells how many steps fit into some seconds."""

    def steps_within(seconds: float) -> int:
        most_steps_within = measure()  # Measuring takes some of the time, too.
        return min(current_team().gather(most_steps_within(seconds - (time.monotonic() - started))))

    progress = Checkpoints(asked.out, keep=0).progress() if asked.out is not None else LoopState()
    steps = plan_steps(asked, order, default_epochs, steps_within, record, progress)
    intervals = intervals_for(steps)
    if not validates:
        del intervals["val_every"]
    options = options.replace(steps=steps, epochs=None, samples=None, minutes=None)
    if record is not None and steps != record.resolved["steps"]:
        # Intervals that were chosen for the shorter run would be far too frequent now.
        options = options.replace(
            **{name: getattr(asked, name) or record.asked[name] for name in ("val_every", "log_every")}
        )
    return options.with_defaults(**intervals)


def plan_steps(
    asked: TrainOptions,
    order: Pace,
    default_epochs: float,
    steps_within: Callable[[float], int],
    record: RunRecord | None,
    progress: LoopState,
) -> int:
    """`steps_within` measures how many steps fit into some seconds of this sitting."""
    if record is not None and has_same_length(asked, record):
        return int(record.resolved["steps"])
    earlier = record.resolved["steps"] if record is not None else 0
    if record is not None and asked.patience is not None and progress.stale_validations >= asked.patience:
        raise InputError(f"The run in {asked.out} has stopped early. To go on, start a new one --from it.")
    if asked.out is not None and earlier and not progress.step and RunFolder(asked.out).model.exists():
        raise InputError(f"The run in {asked.out} has no checkpoint left. To go on, start a new one --from it.")
    if asked.minutes is not None:
        if record is not None and asked.minutes < (record.asked.get("minutes") or progress.seconds / 60):
            raise InputError(f"--minutes {asked.minutes:g} is shorter than this run. It can only be made longer.")
        steps = max(earlier, progress.step + steps_within(60 * asked.minutes - progress.seconds))
        if steps == 1:
            console.warn(f"Loading and scoring take about all of --minutes {asked.minutes:g}, so the run has one step.")
    elif asked.steps is not None:
        steps = asked.steps
    else:
        steps = order.steps_for(asked.samples or (asked.epochs or default_epochs) * order.rows)
    if steps < earlier:
        raise InputError(
            f"{asked.out} holds a run of {earlier:,} steps, and this command asks for {steps:,}. "
            "A run can only be made longer. Give a new --out for a shorter one."
        )
    return steps
