"""The one cost model: a run's time, memory and disk, from its workload."""

from collections.abc import Callable
from typing import Any, NamedTuple

from diptych.engine.pacing import remaining
from diptych.engine.task import Task, trainable_parameters
from diptych.engine.timing import DISK_BYTES_PER_SECOND, default_intervals
from diptych.training.workload import Remaining, Workload

_SECONDS_FOR_THE_REPORT = 2.0
_PRECISION_OF_SEARCH = 0.01


class Estimate(NamedTuple):
    seconds: float
    memory_bytes: int
    disk_bytes: int
    cache_bytes: int

    def result(self, steps: int) -> dict[str, Any]:
        costs = self._replace(seconds=round(self.seconds, 1))._asdict()
        return {"dry_run": True, "steps": steps} | {f"estimated_{name}": cost for name, cost in costs.items()}


class CostModel:
    def __init__(self, task: Task[Any], workload: Workload, validates: bool) -> None:
        self.workload = workload
        self._task = task
        self._validates = validates
        trained = sum(parameter.nbytes for parameter in trainable_parameters(task.module).values())
        self._checkpoint_bytes = trained * (4 if task.options.ema else 3)

    def intervals(self, steps: int) -> dict[str, int]:
        """The default warm-up, logging and validation for a run of this length."""
        intervals = default_intervals(steps, self._task.order.samples_in(steps), self.workload.validation_items)
        if not self._validates:
            del intervals["val_every"]
        return intervals

    def validations(self, step: int, steps: int) -> int:
        """After `step`, in a run of `steps`."""
        if not self._validates or step >= steps:
            return 0
        every = self._task.options.val_every or self.intervals(steps)["val_every"]
        return -(-steps // every) - max(step, 0) // every

    def rest(self, steps: int, step: int = 0) -> Remaining:
        """Of a sitting that begins after `step`."""
        return Remaining(remaining(self._task.phases(steps, 0), step), self.validations(step, steps), has_baseline=True)

    def step_seconds(self, rest: Remaining) -> float:
        return sum((phase.stop - phase.start) * self.workload.step_seconds(phase) for phase in rest.phases)

    def training_seconds(self, rest: Remaining) -> float:
        """Of the steps and all that comes with them, but validation."""
        saves = rest.validations + (rest.steps // self._task.options.save_every if self._task.options.save_every else 0)
        writing = saves * self._checkpoint_bytes / DISK_BYTES_PER_SECOND
        return self.step_seconds(rest) + self.workload.other_seconds(rest) + writing

    def scoring_seconds(self, rest: Remaining) -> float:
        baseline = self.workload.baseline_seconds() if rest.has_baseline else 0.0
        return baseline + rest.validations * self.workload.validation_seconds() + self.workload.closing_seconds()

    def saving_seconds(self) -> float:
        model_bytes = sum(parameter.nbytes for parameter in self._task.module.parameters())
        return model_bytes / DISK_BYTES_PER_SECOND + _SECONDS_FOR_THE_REPORT

    def seconds(self, steps: int, step: int = 0) -> float:
        rest = self.rest(steps, step)
        return self.training_seconds(rest) + self.scoring_seconds(rest) + self.saving_seconds()

    def estimate(self, steps: int, seconds_before: float, cache_bytes: int) -> dict[str, Any]:
        """The result of a dry run. The last two are the costs of what comes before the baseline."""
        rest = self.rest(steps)
        seconds = seconds_before + self.seconds(steps)
        checkpoints = self._task.options.checkpoints_kept(steps) * self._checkpoint_bytes if steps else 0
        disk_bytes = self.workload.model_bytes(rest) + checkpoints
        cache_bytes += self.workload.cache_bytes(rest)
        estimate = Estimate(seconds, self.workload.memory_bytes(), disk_bytes, cache_bytes)
        return estimate.result(steps) | self.workload.parameter_counts()


def most_steps_within(seconds: float, seconds_for: Callable[[int], float], fewest: int) -> int:
    """The longest run, of at least `fewest` steps, that `seconds_for` says will fit."""
    low, high = fewest, 2 * fewest + 1
    while seconds_for(high) <= seconds and high < 10**9:
        low, high = high, 4 * high
    while high - low > max(1, _PRECISION_OF_SEARCH * (low - fewest)):
        middle = (low + high) // 2
        if seconds_for(middle) <= seconds:
            low = middle
        else:
            high = middle
    return low
