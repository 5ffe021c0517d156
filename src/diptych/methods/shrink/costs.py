"""What shrinking adds to the costs of a run: the teacher, and pruning between the phases."""

from collections.abc import Sequence

import numpy as np

from diptych.data.dataset import Dataset
from diptych.shared.contrastive.costs import Costs, Scored
from diptych.shared.contrastive.task import UNMASKED
from diptych.engine.task import Phase
from diptych.methods.shrink.budgeting import Times, seconds_per_item
from diptych.methods.shrink.task import ShrinkTask
from diptych.models.dual_encoder import count_parameters
from diptych.distributed import current_team


class ShrinkCosts(Costs):
    def __init__(self, task: ShrinkTask, scored: Sequence[Scored], times: Times) -> None:
        self._shrinking, self._times = task, times
        is_same = task.teacher.encoder is task.start.encoder
        self._teacher_speeds = (
            times.per_item if is_same else seconds_per_item(task.teacher.encoder, Dataset("", task.order.held))
        )
        super().__init__(task, scored)

    def seconds(self, steps: int) -> float:
        task, pictures = self._shrinking, self._shrinking.options.calibration or 0
        later = sum(self._times.pruning(task.options, stage, pictures) for stage in task.stages[1:])
        teaching = sum(count * each for count, each in zip(self._taught(steps), self._teacher_speeds, strict=True))
        return super().seconds(steps) + later + teaching / current_team().size + self._times.finishing

    def run_bytes(self, steps: int) -> int:
        stored = sum(phase.replaces_model for phase in self._task.phases(steps, 0))
        return super().run_bytes(max(steps, 1)) + stored * 4 * count_parameters(self._task.model)

    def cache_bytes(self, steps: int) -> int:
        task = self._shrinking
        stored = sum(count for side, count in enumerate(self._taught(steps)) if task.caches_teacher(side))
        return super().cache_bytes(steps) + task.options.feature_cache * stored * 2 * task.teacher.width

    def _taught(self, steps: int) -> list[int]:
        """How many pictures and texts the teacher has yet to embed."""
        task, counts = self._shrinking, []
        drawn, recurring = task.order.streamed(0, steps)
        held = task.inventory.pictures, task.inventory.strings
        for side, (_, uses) in enumerate(task.uses(Phase("", 0, steps, 0))):
            teacher = task.teacher.sides[side]
            if not task.asks_teacher(side):
                counts.append(0)
            elif teacher.store is None or not task.caches_teacher(side):
                counts.append(task.order.samples_in(steps))
            else:
                new = sum(teacher.key(held[side][place]) not in teacher.store for place in np.flatnonzero(uses))
                counts.append(new + min(drawn, drawn - recurring, task.order.rows))
        return counts

    def _measure_steps(self) -> dict[str, float]:
        """The first phase is timed. The others take time by the parameters that they compute with."""
        task = self._shrinking
        first = task.phases(10**6, 0)[0]
        seconds, now = self._measure_step(first), count_parameters(task.model)
        before, shares = now, {}
        for stage in task.stages:
            cut = sum(budget.original - budget.parameters for budget in stage.budgets)
            after = min(now, count_parameters(task.start.encoder.model) - cut)
            shares[stage.gated], shares[stage.pruned], before = before / now, after / now, after
        shares[first.name] = 1.0
        shares[UNMASKED] = shares[task.stages[-1].pruned] / (1 - task.options.mask)
        return {name: seconds * share for name, share in shares.items()}
