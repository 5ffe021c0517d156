"""Keeping a run within --minutes, by comparing the cost model with the clock as the run goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from diptych.distributed import current_world
from diptych.engine.pacing import ending_at, remaining
from diptych.engine.task import Phase
from diptych.training.costs import CostModel, most_steps_within
from diptych.training.workload import Remaining

_BETWEEN_LOOKS = 0.04  # of the budget
_TOLERANCE = 0.02  # of the budget; a plan that ends within this of it stands
_LEAST_BASELINE = 0.02  # of the budget; a shorter one is mostly fixed costs
_AIM = 0.99  # of the budget


class TimeBudget:
    """The loop's pacer."""

    def __init__(self, minutes: float, costs: CostModel) -> None:
        self.minutes = minutes
        self._seconds = 60 * minutes
        self._costs = costs
        self._training_scale: float | None = None  # measured over predicted time
        self._scoring_scale: float | None = None
        self._first_step = 0
        self._last_step = 0
        # As of the last look:
        self._elapsed = 0.0
        self._predicted = 0.0  # for the training that was left
        self._validating = 0.0  # the seconds since then

    @contextmanager
    def timing_baseline(self) -> Iterator[None]:
        """A run may have no validation before its end, and so nothing else to learn the speed of scoring from."""
        predicted = self._costs.workload.baseline_seconds()
        began = time.monotonic()
        yield
        if predicted > _LEAST_BASELINE * self._seconds:
            self._scoring_scale = (time.monotonic() - began) / predicted

    def start(self, phases: list[Phase], step: int, elapsed: float) -> None:
        self._first_step = step
        self._remember(phases, step, elapsed)

    def is_due(self, step: int, elapsed: float) -> bool:
        """Often at first, so that a poor first plan is mended while the learning rate is still high."""
        is_early = (step - self._first_step).bit_count() == 1 and step - self._first_step >= 4
        return is_early or step == self._last_step or elapsed - self._elapsed > _BETWEEN_LOOKS * self._seconds

    def validated(self, seconds: float) -> None:
        self._validating += seconds
        if predicted := self._costs.workload.validation_seconds():
            self._scoring_scale = seconds / predicted

    def replanned(self, phases: list[Phase], step: int, elapsed: float) -> list[Phase]:
        self._learn_speed(phases, step, elapsed)

        def seconds_for(end: int) -> float:
            return self._seconds_for(self._rest(ending_at(phases, step, end), step))

        end = phases[-1].stop
        left = _AIM * self._seconds - elapsed
        # Going on after the last step raises the learning rate again, which only much spare time is worth.
        tolerance = _TOLERANCE * (4 if step == end else 1)
        if abs(seconds_for(end) - left) > tolerance * self._seconds:
            end = most_steps_within(left, seconds_for, step)
        phases = ending_at(phases, step, min(current_world().gather(end)))
        self._remember(phases, step, elapsed)
        return phases

    def _learn_speed(self, phases: list[Phase], step: int, elapsed: float) -> None:
        measured = elapsed - self._elapsed - self._validating
        predicted = self._predicted - self._costs.training_seconds(self._rest(phases, step))
        if predicted <= 0:
            return
        scale = measured / predicted
        if self._training_scale is not None:
            scale = (scale + self._training_scale) / 2
        self._training_scale = scale

    def _seconds_for(self, rest: Remaining) -> float:
        costs = self._costs
        scale = self._training_scale or 1.0
        scoring = costs.scoring_seconds(rest)
        if self._scoring_scale is not None:
            scoring *= self._scoring_scale
        return scale * costs.training_seconds(rest) + scoring + costs.saving_seconds()

    def _rest(self, phases: list[Phase], step: int) -> Remaining:
        """A run that ends at this very step has yet to validate it."""
        end = phases[-1].stop
        return Remaining(remaining(phases, step), self._costs.validations(step - 1, end))

    def _remember(self, phases: list[Phase], step: int, elapsed: float) -> None:
        self._last_step = phases[-1].stop
        self._elapsed = elapsed
        self._predicted = self._costs.training_seconds(self._rest(phases, step))
        self._validating = 0.0
