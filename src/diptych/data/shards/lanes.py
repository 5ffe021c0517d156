"""The order of streamed samples, as a pure function of the seed and the position.

Each epoch shuffles the shards, lays them end to end, and cuts the whole into lanes of equal length.
Batches take from the lanes in turn, and each lane is shuffled block by block. Nothing depends on the
number of processes: each reads the lanes that its part of a batch comes from, from front to back.
"""

import itertools
import threading
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from diptych.data.config import DataOptions
from diptych.data.rows import Row
from diptych.data.shards.listing import Stretch

_FEWEST_LANES = 16
_MOST_LANES = 64
_ROWS_PER_LANE = 64
# In the blocks of all lanes together.
_SHUFFLED_SAMPLES = 8192
_SHUFFLED_BYTES = 1 << 29

Place = tuple[int, int, int]  # an epoch, a lane, and a position in the lane


@dataclass
class _Cursor:
    epoch: int
    next_block: int
    samples: Generator[list[Row], None, None]
    block: list[list[Row]] = field(default_factory=list)


class Lanes:
    def __init__(
        self, stretches: Sequence[Stretch], options: DataOptions, batch_size: int, sample_bytes: int, seed: list[int]
    ) -> None:
        self._stretches = stretches
        self._options = options
        self._seed = seed
        self.rows = sum(map(len, stretches))
        # A lane that starts inside a shard has to read its way there, so there are no more lanes than shards.
        self._lanes = min(len(stretches), max(_FEWEST_LANES, min(_MOST_LANES, batch_size // _ROWS_PER_LANE)))
        shuffled = min(max(_SHUFFLED_SAMPLES, 4 * batch_size), _SHUFFLED_BYTES // max(sample_bytes, 1))
        self._block = max(1, shuffled // self._lanes)
        self._cursors: dict[int, _Cursor] = {}
        self._lock = threading.Lock()

    def places(self, start: int, stop: int) -> list[Place]:
        """The places of these positions in the endless sequence, lane by lane."""
        epochs, within = np.divmod(np.arange(start, stop), self.rows)
        positions, lanes = np.divmod(within, self._lanes)
        return sorted(zip(epochs.tolist(), lanes.tolist(), positions.tolist(), strict=True))

    def read(self, place: Place) -> Row:
        """Cheap if places come in rising order. A sample with several captions gives another in each epoch."""
        epoch, lane, position = place
        block, within = divmod(position, self._block)
        with self._lock:
            cursor = self._cursors.pop(lane, None)
            if cursor is None or cursor.epoch != epoch or block < cursor.next_block - 1:
                cursor = _Cursor(epoch, block, self._samples(epoch, lane, block * self._block))
            while cursor.next_block <= block:
                cursor.block = []  # Two blocks need not be in memory at once.
                samples = list(itertools.islice(cursor.samples, self._block))
                order = np.random.default_rng([*self._seed, epoch, lane, cursor.next_block]).permutation(len(samples))
                cursor.block = [samples[number] for number in order]
                cursor.next_block += 1
            self._cursors[lane] = cursor
        rows = cursor.block[within]
        return rows[(epoch + position) % len(rows)]

    def _samples(self, epoch: int, lane: int, skipped: int) -> Generator[list[Row], None, None]:
        short, longer = divmod(self.rows, self._lanes)
        start, stop = (number * short + min(number, longer) for number in (lane, lane + 1))
        start += skipped
        for number in np.random.default_rng([*self._seed, epoch]).permutation(len(self._stretches)):
            stretch = self._stretches[number]
            first = max(start, 0)
            last = min(stop, len(stretch))
            if first < last:
                yield from replace(stretch, start=stretch.start + first, stop=stretch.start + last).read(self._options)
            start -= len(stretch)
            stop -= len(stretch)
