"""Counting a run's steps and what it had to skip, and ending it when that is too much."""

from dataclasses import asdict

from diptych import console
from diptych.distributed import current_world
from diptych.engine.checkpoints import LoopState
from diptych.engine.config import TrainOptions
from diptych.engine.optimizer import StepResult
from diptych.errors import InputError, TrainingError
from diptych.models.runtime import Runtime

_SKIPPED_NAMED = 1000
_FEWEST_SKIPPED_TO_FAIL = 20_000  # so that one lost shard does not end a run


def count_step(state: LoopState, result: StepResult) -> None:
    state.step += 1
    state.samples += result.samples
    state.skipped_steps += not result.applied
    state.bad_in_a_row = 0 if result.applied else state.bad_in_a_row + 1
    skipped = [entry for part in current_world().gather(list(map(asdict, result.skipped))) for entry in part]
    if skipped and not state.skipped_rows:
        first = console.one_line(f"{skipped[0]['source']}: {skipped[0]['reason']}")
        console.warn(f"skipping {first}. Any further rows are counted, and named in the result.")
    state.skipped_rows += len(skipped)
    state.first_skipped += skipped[: _SKIPPED_NAMED - len(state.first_skipped)]
    if state.skipped_rows > max(state.samples, _FEWEST_SKIPPED_TO_FAIL):
        raise InputError(
            f"{state.skipped_rows:,} rows were unusable so far, and only {state.samples:,} usable. "
            "`diptych check` lists the reasons. Mend or leave out those shards."
        )


def stop_if_diverged(state: LoopState, options: TrainOptions, runtime: Runtime) -> None:
    if state.bad_in_a_row >= options.max_bad_steps or state.skipped_steps == options.steps:
        advice = "Lower --lr" + (", or use --precision bf16 or fp32" if runtime.precision == "fp16" else "")
        raise TrainingError(
            f"Training diverged: the loss or its gradient was not finite for {state.bad_in_a_row} steps in a "
            f"row, up to step {state.step}. {advice}, with a new --out."
        )
