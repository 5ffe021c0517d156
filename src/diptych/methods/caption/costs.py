"""What a caption run's encoder costs, and so how much of its corpus it has time for."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from diptych.data.media.images import is_video
from diptych.data.splits.corpus_holdout import in_hash_order
from diptych.distributed import current_world
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.methods.caption.data import CaptionSplits
from diptych.methods.caption.space import search_seconds
from diptych.training.splits import FEWEST_ENCODED

ENCODING_FRACTION = 0.72  # of --minutes


class EncoderCosts:
    def __init__(
        self,
        encoder: FrozenEncoder,
        splits: CaptionSplits,
        others: Sequence[Any],
        concepts: int,
        frames: int,
        searches: bool,
    ) -> None:
        """`others` are images that are embedded beside the sets' own. A run that `searches` finds neighbours."""
        self._encoder, self._splits, self._concepts, self._frames = encoder, splits, concepts, frames
        self._fixed = [*others, *(item for part in splits.scored for item in part.inputs.values())]
        self._speeds: dict[bool, float] = {}
        self._search = (
            search_seconds(len(splits.train.inputs), encoder.width, encoder.encoder.runtime.device) * searches
        )

    def seconds(self) -> float:
        return self._fixed_seconds() + sum(
            self._seconds_for(one) + self._search for one in self._splits.train.inputs.values()
        )

    def cache_bytes(self) -> int:
        embeddings = sum(map(self._passes, (*self._fixed, *self._splits.train.inputs.values()))) + self._concepts
        return 2 * self._encoder.width * embeddings * (self._encoder.texts.store is not None)

    def most_within(self, seconds: float) -> int | None:
        """Of the training inputs, in their fixed order; None if all fit."""
        train, room = self._splits.train, ENCODING_FRACTION * seconds - self._fixed_seconds()
        totals = accumulate(self._seconds_for(train.inputs[key]) + self._search for key in in_hash_order(train))
        most = max(FEWEST_ENCODED, min(current_world().gather(sum(total <= room for total in totals))))
        return most if most < len(train.inputs) else None

    def _fixed_seconds(self) -> float:
        return sum(map(self._seconds_for, self._fixed)) + (self._concepts and self._concepts * self._speed(True))

    def _seconds_for(self, item: Any) -> float:
        passes = self._passes(item)
        return passes and passes * self._speed(isinstance(item, str)) / current_world().size

    def _passes(self, item: Any) -> int:
        is_text = isinstance(item, str)
        if self._encoder.sides[is_text].has(item, self._frames):
            return 0
        return self._frames if not is_text and is_video(item) else 1

    def _speed(self, is_text: bool) -> float:
        """Seconds for one sentence or image."""
        if is_text not in self._speeds:
            every = (*self._splits.train.inputs.values(), *self._fixed)
            sentences = [one.sentence for one in self._splits.train.examples[:1000]]
            items = sentences if is_text else [one for one in every if not isinstance(one, str)]
            self._speeds[is_text] = self._encoder.sides[is_text].seconds_each(items)
        return self._speeds[is_text]
