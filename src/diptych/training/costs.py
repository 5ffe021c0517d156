"""What the steps of a run over cached features cost, and how many of them it has time for."""

import itertools
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeVar

from diptych.data.sampling.order import Pace
from diptych.engine.config import LENGTHS, USUAL_MINUTES, TrainOptions
from diptych.engine.run_folder import RunRecord
from diptych.engine.task import Phase, Task, trainable_parameters
from diptych.engine.timing import DISK_BYTES_PER_SECOND, default_intervals, seconds_per_fresh_step
from diptych.models.copies import weight_bytes
from diptych.models.dual_encoder import count_parameters
from diptych.models.hub import is_local
from diptych.models.runtime import Runtime
from diptych.training.length import with_steps

Config = TypeVar("Config", bound=TrainOptions)
_PLANNED = 0.93  # of the time that is left; a long job runs a little slower than a short measurement of it
_SECONDS_FOR_THE_REPORT = 3.0


def minutes_of(asked: TrainOptions, runtime: Runtime) -> float | None:
    is_open = all(getattr(asked, name) is None for name in LENGTHS)
    return USUAL_MINUTES if is_open and runtime.device.type == "cpu" else asked.minutes


class StepCosts:
    def __init__(
        self, task: Task[Any], options: TrainOptions, runtime: Runtime, order: Pace, validated: float, scored: float
    ) -> None:
        """One validation is as much work as `validated` training rows, and the scoring at the end as `scored`."""
        self._task, self._options, self._runtime, self._order = task, options, runtime, order
        self._validated, self._scored = validated, scored
        self._trained_bytes = sum(parameter.nbytes for parameter in trainable_parameters(task.module).values())

    def probe(self, step: int = 0) -> Any:
        return self._task.batch(step, Phase("main", 0, step + 1, 0))

    @cached_property
    def step_seconds(self) -> float:
        return seconds_per_fresh_step(self._task, map(self.probe, itertools.count()), self._options, self._runtime)

    def seconds(self, steps: int) -> float:
        validations = -(-steps // (self._options.val_every or self._intervals(steps)["val_every"]))
        rows = validations * self._validated + self._scored
        written = 3 * validations * self._trained_bytes / DISK_BYTES_PER_SECOND
        return (steps + rows / self._order.mean_batch_size) * self.step_seconds + written + _SECONDS_FOR_THE_REPORT

    def run_bytes(self, options: TrainOptions) -> int:
        kept = options.checkpoints_kept(options.steps or 1)
        model = sum(tensor.nbytes for tensor in self._task.module.state_dict().values())
        return 2 * model + kept * self._trained_bytes * (4 if options.ema else 3)

    def dry_run(self, options: TrainOptions, spent: float, copied: Iterable[str], cache_bytes: int) -> dict[str, Any]:
        """The models that are `copied` go into the model folder if they are local."""
        steps = options.steps or 0
        return {
            "dry_run": True,
            "steps": steps,
            "estimated_seconds": round(spent + self.seconds(steps), 1),
            "estimated_memory_bytes": self._runtime.peak_memory(),
            "estimated_disk_bytes": self.run_bytes(options) + sum(map(weight_bytes, filter(is_local, copied))),
            "estimated_cache_bytes": cache_bytes,
            "parameters": count_parameters(self._task.module),
        }

    def with_length(
        self, asked: TrainOptions, options: Config, epochs: float, record: RunRecord | None, started: float
    ) -> Config:
        """Without a length, the run has so many `epochs`, or what fits into the usual time."""
        planned = record if record is not None and record.resolved["steps"] is not None else None
        validates = self._validated > 0

        def of(length: TrainOptions) -> Config:
            return with_steps(
                length, options, self._order, epochs, self._measured, self._intervals, validates, planned, started
            )

        chosen, minutes = of(asked), minutes_of(asked, self._runtime)
        if planned is None and minutes != asked.minutes:
            return min(chosen, of(asked.replace(minutes=minutes)), key=lambda one: one.steps or 0)
        return chosen

    def _intervals(self, steps: int) -> dict[str, int]:
        return default_intervals(steps, self._order.samples_in(steps), round(4 * self._validated))

    def _measured(self) -> Callable[[float], int]:
        """Takes the measurement, so that the time which is left afterwards can be divided."""
        self.seconds(1)
        return self._most_steps_within

    def _most_steps_within(self, seconds: float) -> int:
        most = max(1, int(_PLANNED * seconds / self.step_seconds))
        return max(1, most - int((self.seconds(most) - _PLANNED * seconds) / self.step_seconds))
