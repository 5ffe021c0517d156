"""What a caption run costs, and so how much of its corpus it has time for."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from diptych import console
from diptych.data.corpus import Corpus
from diptych.data.corpus_split import in_hash_order
from diptych.data.images import is_video, open_image
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.engine.task import Phase, trainable_parameters
from diptych.engine.timing import default_intervals, seconds_per_call, seconds_per_step
from diptych.methods.caption.task import CaptionTask
from diptych.team import current_team
from diptych.workflows.caption_sets import CaptionSets

_SHARE_FOR_ENCODING = 0.72  # of the time
_FEWEST_ENCODED = 200
_PLANNED = 0.93  # of the time that is left; a long job runs a little slower than a short measurement of it
# Scoring, in training rows.
_ROWS_FOR_A_CAPTION, _ROWS_FOR_A_SENTENCE = 4, 2
_SECONDS_FOR_THE_REPORT, _DISK_BYTES_PER_SECOND = 3.0, 300e6


class EncoderCosts:
    def __init__(
        self, encoder: FrozenEncoder, sets: CaptionSets, others: Sequence[Any], concepts: int, frames: int
    ) -> None:
        """`others` are pictures that are embedded beside the sets' own."""
        self._encoder, self._sets, self._concepts, self._frames = encoder, sets, concepts, frames
        self._fixed = [*others, *(item for part in sets.scored for item in part.inputs.values())]
        self._speeds: dict[bool, float] = {}

    def seconds(self) -> float:
        return self._fixed_seconds() + sum(map(self._seconds_for, self._sets.train.inputs.values()))

    def cache_bytes(self) -> int:
        vectors = sum(map(self._passes, (*self._fixed, *self._sets.train.inputs.values()))) + self._concepts
        return 2 * self._encoder.width * vectors * (self._encoder.texts.store is not None)

    def most_within(self, seconds: float) -> int | None:
        """Of the training inputs, in their fixed order; None if all fit. What is cached costs nothing."""
        train, room = self._sets.train, _SHARE_FOR_ENCODING * seconds - self._fixed_seconds()
        totals = accumulate(self._seconds_for(train.inputs[key]) for key in in_hash_order(train))
        most = max(_FEWEST_ENCODED, min(current_team().gather(sum(total <= room for total in totals))))
        return most if most < len(train.inputs) else None

    def _fixed_seconds(self) -> float:
        return sum(map(self._seconds_for, self._fixed)) + (self._concepts and self._concepts * self._speed(True))

    def _seconds_for(self, item: Any) -> float:
        passes = self._passes(item)
        return passes and passes * self._speed(isinstance(item, str)) / current_team().size

    def _passes(self, item: Any) -> int:
        is_text = isinstance(item, str)
        return (
            0
            if self._encoder.sides[is_text].has(item, self._frames)
            else self._frames
            if not is_text and is_video(item)
            else 1
        )

    def _speed(self, is_text: bool) -> float:
        """Seconds for one sentence or picture."""
        if is_text not in self._speeds:
            every = (*self._sets.train.inputs.values(), *self._fixed)
            items: list[Any] = [one.sentence for one in self._sets.train.examples[:1000:20]]
            if not is_text:
                items = [one for one in every if not isinstance(one, str)][:8]
            tries = []
            with console.silenced():
                for _ in range(2):  # The first sets the libraries up.
                    began = time.monotonic()
                    self._encoder.sides[is_text].live(
                        [open_image(one) if is_video(one) and not is_text else one for one in items]
                    )
                    tries.append(time.monotonic() - began)
            self._speeds[is_text] = min(tries) / len(set(items))
        return self._speeds[is_text]


class TrainingCosts:
    def __init__(self, task: CaptionTask, sets: CaptionSets) -> None:
        self._task, self._sets = task, sets
        self._trained_bytes = sum(parameter.nbytes for parameter in trainable_parameters(task.module).values())
        self.validated = sum(map(_rows_to_score, sets.val))

    def probe(self) -> Any:
        return self._task.batch(0, Phase("main", 0, 1, 0))

    @cached_property
    def step_seconds(self) -> float:
        task = self._task
        return seconds_per_step(task, self.probe(), task.options, task.runtime) + seconds_per_call(
            self.probe, task.runtime
        )

    def intervals(self, steps: int) -> dict[str, int]:
        return default_intervals(steps, self._task.order.samples_in(steps), 4 * self.validated)

    def seconds(self, steps: int) -> float:
        task = self._task
        validations = -(-steps // (task.options.val_every or self.intervals(steps)["val_every"]))
        rows = validations * self.validated + 2 * sum(map(_rows_to_score, self._sets.scored))
        written = 3 * validations * self._trained_bytes / _DISK_BYTES_PER_SECOND
        return (steps + rows / task.order.mean_batch_size) * self.step_seconds + written + _SECONDS_FOR_THE_REPORT

    def measured(self) -> Callable[[float], int]:
        """Takes the measurement, so that the time which is left afterwards can be divided."""
        self.seconds(1)
        return self._most_steps_within

    def _most_steps_within(self, seconds: float) -> int:
        most = max(1, int(_PLANNED * seconds / self.step_seconds))
        return max(1, most - int((self.seconds(most) - _PLANNED * seconds) / self.step_seconds))

    def run_bytes(self, steps: int) -> int:
        options = self._task.options
        every = min(options.save_every or steps, options.val_every or steps)
        kept = min(options.keep_checkpoints + 1 if options.keep_checkpoints else steps, -(-steps // every))
        model = sum(tensor.nbytes for tensor in self._task.module.state_dict().values())
        return 2 * model + kept * self._trained_bytes * (4 if options.ema else 3)


def _rows_to_score(part: Corpus) -> int:
    return len(part.inputs) * (_ROWS_FOR_A_CAPTION if part.has_pictures else _ROWS_FOR_A_SENTENCE)
