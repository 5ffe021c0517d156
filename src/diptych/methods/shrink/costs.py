"""What shrinking adds to the costs of a run: the teacher, and pruning between the phases."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from diptych import console
from diptych.data.dataset import Dataset
from diptych.dual.costs import Costs, Scored
from diptych.dual.task import UNMASKED
from diptych.engine.task import Phase
from diptych.methods.shrink.config import ShrinkOptions
from diptych.methods.shrink.picking import TEXTS_PER_PICTURE
from diptych.methods.shrink.stages import Stage
from diptych.methods.shrink.task import ShrinkTask
from diptych.models.dual_encoder import count_parameters
from diptych.models.encoder import Encoder
from diptych.models.foreign import ForeignEncoder
from diptych.team import current_team

# One-shot pruning takes about as long for a sample as embedding it this many times.
_PASSES_TO_PRUNE = 8
_SHARE_FOR_PRUNING = 0.35  # of the run's time
_FEWEST_PICTURES, _MOST_PICTURES = 64, 1024
_PASSES_TO_MEASURE = 60  # for the report's speeds


def seconds_per_item(model: Encoder | ForeignEncoder, train: Dataset) -> tuple[float, float]:
    """To embed a picture, and a text."""
    texts = [sample.caption or sample.label for sample in train.samples[:: max(1, len(train.samples) // 24)]][:24]
    seconds = []
    with console.silenced():
        for embed, items in ((model.embed_images, train.pictures[:8]), (model.embed_texts, texts)):
            embed(items[:1])  # type: ignore[arg-type]
            began = time.monotonic()
            embed(items)  # type: ignore[arg-type]
            seconds.append(max(current_team().gather(time.monotonic() - began)) / len(items))
    return seconds[0], seconds[1]


def pruning_seconds(options: ShrinkOptions, stage: Stage, speeds: tuple[float, float], pictures: int) -> float:
    """Of one stage, given the seconds for an item."""
    towers = {name for budget in stage.budgets for name in budget.towers} if options.has_one_shot else set()
    each = speeds[0] * ("image" in towers) + TEXTS_PER_PICTURE * speeds[1] * ("text" in towers)
    return _PASSES_TO_PRUNE * each * pictures


def calibration_within(options: ShrinkOptions, stages: list[Stage], speeds: tuple[float, float], seconds: float) -> int:
    each = sum(pruning_seconds(options, stage, speeds, 1) for stage in stages)
    pictures = _SHARE_FOR_PRUNING * seconds / max(each, 1e-9)
    return int(min(max(pictures, _FEWEST_PICTURES), _MOST_PICTURES)) // 16 * 16


class ShrinkCosts(Costs):
    def __init__(self, task: ShrinkTask, scored: Sequence[Scored], speeds: tuple[float, float]) -> None:
        """`speeds` are the seconds for an item of the model that is being shrunk."""
        self._shrinking, self._speeds = task, speeds
        is_same = task.teacher.encoder is task.start.encoder
        self._teacher_speeds = (
            speeds if is_same else seconds_per_item(task.teacher.encoder, Dataset("", task.order.held))
        )
        # The pruned student is validated before its training too; the starting model has been scored already.
        again = [replace(one, is_validated=False) for one in scored if one.is_validated][:1]
        super().__init__(task, [*scored, *again])

    def seconds(self, steps: int) -> float:
        task, pictures = self._shrinking, self._shrinking.options.calibration or 0
        later = sum(pruning_seconds(task.options, stage, self._speeds, pictures) for stage in task.stages[1:])
        teaching = sum(count * each for count, each in zip(self._taught(steps), self._teacher_speeds, strict=True))
        return super().seconds(steps) + later + teaching / current_team().size + _PASSES_TO_MEASURE * sum(self._speeds)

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
