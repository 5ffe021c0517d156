"""What shrinking adds to the costs of a run: the teacher, and pruning between the phases."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from diptych.data.dataset import Dataset
from diptych.distributed import current_world
from diptych.engine.task import Phase
from diptych.methods.shrink.budgeting import Times, seconds_per_item
from diptych.methods.shrink.task import ShrinkTask
from diptych.models.dual_encoder import count_parameters
from diptych.shared.contrastive.evaluator import MatchingEvaluator
from diptych.shared.contrastive.task import UNMASKED
from diptych.shared.contrastive.workload import ContrastiveWorkload, Scored
from diptych.training.workload import Remaining

_VALIDATION_COST = 4  # against fine-tuning, where the validation split is mostly cached


class ShrinkWorkload(ContrastiveWorkload):
    _task: ShrinkTask

    def __init__(
        self, task: ShrinkTask, evaluator: MatchingEvaluator, scored: Sequence[Scored], times: Callable[[], Times]
    ) -> None:
        super().__init__(task, evaluator, scored)
        self._times = times

    @property
    def validation_items(self) -> int:
        return _VALIDATION_COST * super().validation_items

    def step_seconds(self, phase: Phase) -> float:
        return self._seconds_by_name[phase.name]

    def baseline_seconds(self) -> float:
        """The original's embeddings may be in the cache."""
        task = self._task
        parts = self._evaluator.parts
        images = [image for part in parts for image in part.images]
        is_teacher = task.teacher.encoder is task.base.model
        missing = sum(not (is_teacher and task.teacher.images.has(image)) for image in images)
        return self._times().scoring(parts) * missing / len(images)

    def closing_seconds(self) -> float:
        times = self._times()
        return super().closing_seconds() + times.finishing + times.compressing(self._task.options)

    def other_seconds(self, rest: Remaining) -> float:
        task = self._task
        begun = {phase.name for phase in rest.phases[:1]}
        coming = {phase.name for phase in rest.phases[1:]}
        later = [stage for stage in task.stages[1:] if stage.pruned in coming and stage.gated not in begun]
        pruning = sum(self._times().pruning(task.options, stage, task.options.calibration or 0) for stage in later)
        teaching = sum(
            count * seconds for count, seconds in zip(self._teacher_items(rest), self._teacher_speeds, strict=True)
        )
        return super().other_seconds(rest) + pruning + teaching / current_world().size

    def model_bytes(self, rest: Remaining) -> int:
        students = max(1, sum(phase.replaces_model for phase in rest.phases))
        return super().model_bytes(rest) + students * 4 * count_parameters(self._task.model)

    def cache_bytes(self, rest: Remaining) -> int:
        task = self._task
        if not task.options.feature_cache:
            return super().cache_bytes(rest)
        stored = sum(count for side, count in enumerate(self._teacher_items(rest)) if task.caches_teacher(side))
        return super().cache_bytes(rest) + stored * 2 * task.teacher.width

    @cached_property
    def _teacher_speeds(self) -> tuple[float, float]:
        task = self._task
        if task.teacher.encoder is task.base.encoder:
            return self._times().per_item
        return seconds_per_item(task.teacher.encoder, Dataset("", task.order.held))

    def _teacher_items(self, rest: Remaining) -> list[int]:
        """How many images and texts the teacher has yet to embed."""
        if not rest.phases:
            return [0, 0]
        task = self._task
        counts = []
        steps = Phase("", rest.phases[0].start, rest.phases[-1].stop, 0)
        drawn, recurring = task.order.streamed(steps.start, steps.stop)
        held = task.inventory.images, task.inventory.strings
        for side, (_, uses) in enumerate(task.uses(steps)):
            teacher = task.teacher.sides[side]
            if not task.asks_teacher(side):
                counts.append(0)
            elif teacher.store is None or not task.caches_teacher(side):
                counts.append(task.order.samples_in(rest.steps))
            else:
                new = sum(teacher.key(held[side][place]) not in teacher.store for place in np.flatnonzero(uses))
                counts.append(new + min(drawn, drawn - recurring, task.order.rows))
        return counts

    @cached_property
    def _seconds_by_name(self) -> dict[str, float]:
        """The first phase is timed. The others take time by the parameters that they compute with."""
        task = self._task
        first = task.phases(10**6, 0)[0]
        now = before = count_parameters(task.model)
        ratios = {}
        for stage in task.stages:
            cut = sum(budget.original - budget.parameters for budget in stage.budgets)
            after = min(now, count_parameters(task.base.encoder.model) - cut)
            ratios[stage.gated] = before / now
            ratios[stage.pruned] = after / now
            before = after
        ratios[first.name] = 1.0
        ratios[UNMASKED] = ratios[task.stages[-1].pruned] / (1 - task.options.mask)
        seconds = self._measure_step(first)
        return {name: seconds * ratio for name, ratio in ratios.items()}
