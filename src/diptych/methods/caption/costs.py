"""What a caption run's encoder costs, and so how much of its corpus it has time for."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from diptych.data.media.images import is_video
from diptych.data.splits.corpus_holdout import in_hash_order
from diptych.distributed import current_world
from diptych.engine.frozen_encoder import FrozenEncoder, FrozenSide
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
        """`others` are images that are embedded beside the splits' own. A run that `searches` finds neighbours."""
        self._encoder = encoder
        self._splits = splits
        self._concepts = concepts
        self._frames = frames
        self._fixed = [*others, *(item for part in splits.scored for item in part.inputs.values())]
        self._speeds: dict[bool, float] = {}
        self._search = 0.0  # seconds for each training input
        if searches:
            self._search = search_seconds(len(splits.train.inputs), encoder.width, encoder.encoder.runtime.device)

    def seconds(self) -> float:
        return self._fixed_seconds() + sum(
            self._seconds_for(item) + self._search for item in self._splits.train.inputs.values()
        )

    def cache_bytes(self) -> int:
        if self._encoder.texts.store is None:
            return 0
        embeddings = sum(map(self._passes, (*self._fixed, *self._splits.train.inputs.values()))) + self._concepts
        return 2 * self._encoder.width * embeddings

    def most_within(self, seconds: float) -> int | None:
        """How many training inputs, in their fixed order, can be encoded in time; None if all can."""
        train = self._splits.train
        room = ENCODING_FRACTION * seconds - self._fixed_seconds()
        totals = accumulate(self._seconds_for(train.inputs[key]) + self._search for key in in_hash_order(train))
        fitting = sum(total <= room for total in totals)
        most = max(FEWEST_ENCODED, min(current_world().gather(fitting)))
        return most if most < len(train.inputs) else None

    def _fixed_seconds(self) -> float:
        seconds = sum(map(self._seconds_for, self._fixed))
        if self._concepts:
            seconds += self._concepts * self._speed(is_text=True)
        return seconds

    def _seconds_for(self, item: Any) -> float:
        passes = self._passes(item)
        if not passes:
            return 0
        return passes * self._speed(isinstance(item, str)) / current_world().size

    def _passes(self, item: Any) -> int:
        is_text = isinstance(item, str)
        if self._side(is_text).has(item, self._frames):
            return 0
        return self._frames if not is_text and is_video(item) else 1

    def _side(self, is_text: bool) -> FrozenSide:
        return self._encoder.texts if is_text else self._encoder.images

    def _speed(self, is_text: bool) -> float:
        """Seconds for one sentence or image."""
        if is_text not in self._speeds:
            all_items = (*self._splits.train.inputs.values(), *self._fixed)
            sentences = [example.sentence for example in self._splits.train.examples[:1000]]
            items = sentences if is_text else [item for item in all_items if not isinstance(item, str)]
            self._speeds[is_text] = self._side(is_text).seconds_each(items)
        return self._speeds[is_text]
