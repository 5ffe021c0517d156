"""The order of training rows, as a pure function of the seed and the step: resuming needs no loader state."""

import math

import numpy as np
from numpy.typing import NDArray


class RowOrder:
    """Each epoch visits every row once, in batches that differ in size by one row at most."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self.rows, self.seed = rows, seed
        # Even batches leave no small last one, and the second bound rules out a batch of one.
        self.steps_per_epoch = max(1, min(math.ceil(rows / batch_size), rows // 2))
        self._shuffled: tuple[int, NDArray[np.int64]] | None = None

    @property
    def mean_batch_size(self) -> float:
        return self.rows / self.steps_per_epoch

    def rows_at(self, step: int) -> NDArray[np.int64]:
        """The rows of the batch that follows `step` finished steps."""
        epoch, place = divmod(step, self.steps_per_epoch)
        shuffled = self._shuffled
        if shuffled is None or shuffled[0] != epoch:
            shuffled = self._shuffled = epoch, np.random.default_rng([self.seed, epoch]).permutation(self.rows)
        return shuffled[1][self.samples_in(place) : self.samples_in(place + 1)]

    def samples_in(self, steps: int) -> int:
        return steps * self.rows // self.steps_per_epoch

    def steps_for(self, samples: float) -> int:
        """The fewest steps that see at least this many samples."""
        return max(1, -(-math.ceil(samples - 1e-6) * self.steps_per_epoch // self.rows))
