"""What the parts of a task's work cost, from short measurements. The cost model adds them up."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from diptych.engine.task import Phase, Task
from diptych.engine.timing import seconds_per_fresh_step
from diptych.models.copies import weight_bytes
from diptych.models.dual_encoder import count_parameters
from diptych.models.hub import is_local
from diptych.training.evaluator import Evaluator

_ITEMS_FOR_A_ROW = 4  # so that validation stays about a tenth of the work


@dataclass(frozen=True)
class Remaining:
    """The part of a run that is still to come."""

    phases: list[Phase]  # cut to their remaining steps
    validations: int
    has_baseline: bool = False

    @property
    def steps(self) -> int:
        return sum(phase.stop - phase.start for phase in self.phases)


class Workload:
    """This one fits a task whose steps are all alike, and whose evaluator counts its work in training rows.

    Times are in seconds, for the whole job. Nothing is measured before it is asked for.
    """

    def __init__(self, task: Task[Any], evaluator: Evaluator[Any], frozen_models: Sequence[str] = ()) -> None:
        """Those of the `frozen_models` that are local will be copied into the model folder."""
        self._task = task
        self._evaluator = evaluator
        self._frozen_models = frozen_models

    @property
    def validation_items(self) -> int:
        """The more there are, the less often a run validates by default."""
        return round(_ITEMS_FOR_A_ROW * self._evaluator.validation_work())

    def probe_batch(self, step: int = 0) -> Any:
        return self._task.batch(step, Phase("main", 0, step + 1, 0))

    def step_seconds(self, phase: Phase) -> float:
        return self._step_seconds

    def baseline_seconds(self) -> float:
        return self._seconds_for(self._evaluator.baseline_work())

    def validation_seconds(self) -> float:
        return self._seconds_for(self._evaluator.validation_work())

    def closing_seconds(self) -> float:
        """For all that follows the last validation."""
        return self._seconds_for(self._evaluator.closing_work())

    def other_seconds(self, rest: Remaining) -> float:
        """For what is no part of the above, such as filling the feature cache."""
        return 0.0

    def cache_bytes(self, rest: Remaining) -> int:
        return 0

    def model_bytes(self, rest: Remaining) -> int:
        """Of the run folder, without its checkpoints. It holds the initial model and the trained one."""
        own = sum(tensor.nbytes for tensor in self._task.module.state_dict().values())
        return 2 * own + sum(map(weight_bytes, filter(is_local, self._frozen_models)))

    def memory_bytes(self) -> int:
        """The steps that were timed have set the peak."""
        return self._task.runtime.peak_memory()

    def parameter_counts(self) -> dict[str, int]:
        return {"parameters": count_parameters(self._task.module)}

    @cached_property
    def _step_seconds(self) -> float:
        task = self._task
        with task.rehearsing():
            return seconds_per_fresh_step(task, map(self.probe_batch, itertools.count()), task.options, task.runtime)

    def _seconds_for(self, rows: float) -> float:
        return rows / self._task.order.mean_batch_size * self._step_seconds
