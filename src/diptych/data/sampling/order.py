"""The order of training rows, as a pure function of the seed and the step: resuming needs no loader state."""

import math
from collections.abc import Iterator, Sequence, Sized
from fractions import Fraction
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item", bound=Sized)


class Pace:
    """How many rows each step takes. An epoch's batches differ in size by one row at most."""

    def __init__(self, rows: int, batch_size: int) -> None:
        self.rows = rows
        # Even batches leave no small last one, and the second bound rules out a batch of one.
        self.steps_per_epoch = max(1, min(math.ceil(rows / batch_size), rows // 2))

    @property
    def mean_batch_size(self) -> float:
        return self.rows / self.steps_per_epoch

    def samples_in(self, steps: int) -> int:
        return steps * self.rows // self.steps_per_epoch

    def steps_for(self, samples: float) -> int:
        """The fewest steps that see at least this many samples."""
        return max(1, -(-math.ceil(samples - 1e-6) * self.steps_per_epoch // self.rows))


class Shuffle:
    """An endless sequence of rows: all of them in a random order, then all in another, and so on."""

    def __init__(self, rows: int, seed: list[int]) -> None:
        self.rows = rows
        self._seed = seed
        self._latest: tuple[int, NDArray[np.int64]] | None = None

    def between(self, start: int, stop: int) -> NDArray[np.int64]:
        epochs = range(start // self.rows, -(-stop // self.rows))
        parts = [self._epoch(epoch)[max(start - epoch * self.rows, 0) : stop - epoch * self.rows] for epoch in epochs]
        return np.concatenate([np.empty(0, np.int64), *parts])

    def visits(self, start: int, stop: int) -> NDArray[np.int64]:
        """How often each row is between two positions."""
        first_whole = min(-(-start // self.rows) * self.rows, stop)
        whole = (stop - first_whole) // self.rows
        ends = self.between(start, first_whole), self.between(first_whole + whole * self.rows, stop)
        return whole + np.bincount(np.concatenate(ends), minlength=self.rows)

    def _epoch(self, epoch: int) -> NDArray[np.int64]:
        latest = self._latest
        if latest is None or latest[0] != epoch:
            latest = epoch, self._shuffled(np.random.default_rng([*self._seed, epoch]))
            self._latest = latest
        return latest[1]

    def _shuffled(self, random: np.random.Generator) -> NDArray[np.int64]:
        return random.permutation(self.rows)


class BundledShuffle(Shuffle):
    """Rows with one owner come in bundles of up to `most`, which are drawn anew in each epoch."""

    def __init__(self, owners: NDArray[np.int64], most: int, seed: list[int]) -> None:
        super().__init__(len(owners), seed)
        self._owners = owners
        self._most = most

    def _shuffled(self, random: np.random.Generator) -> NDArray[np.int64]:
        rows = np.lexsort((random.random(self.rows), self._owners))
        owners = self._owners[rows]
        ranks = np.arange(self.rows) - owners.searchsorted(owners)  # among their owner's rows
        bundles = (ranks % self._most == 0).cumsum() - 1
        return rows[random.permutation(bundles[-1] + 1)[bundles].argsort(kind="stable")]


class WeightedRows(Pace):
    """Sources that are in memory, laid end to end. With weights, each has its fraction of every batch."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], batch_size: int, seed: int) -> None:
        super().__init__(sum(sizes), batch_size)
        self._shuffles = [Shuffle(size, [seed, number]) for number, size in enumerate(sizes)]
        self._weights = list(map(Fraction, weights or sizes))
        self._firsts = np.cumsum([0, *sizes[:-1]])

    def rows_at(self, step: int) -> NDArray[np.int64]:
        starts, stops = (apportion(self.samples_in(done), self._weights) for done in (step, step + 1))
        parts = zip(self._firsts, self._shuffles, starts, stops, strict=True)
        return np.concatenate([first + shuffle.between(start, stop) for first, shuffle, start, stop in parts])


def apportion(count: int, weights: Sequence[Fraction]) -> list[int]:
    """Integer parts that add up to `count`. None shrinks as `count` grows, and exact ones are met exactly."""
    parts = []
    rest = sum(weights)
    for weight in weights:
        parts.append(count * weight // rest)
        count -= parts[-1]
        rest -= weight
    return parts


class TokenBudget(Pace):
    """Batches of packed rows with at most `budget` tokens. An epoch has every row once, and always as many steps.

    Its shuffled rows are laid end to end, and cut at even marks. A row goes with the batch in which it ends.
    """

    def __init__(self, lengths: NDArray[np.int64], budget: int, seed: int) -> None:
        self.rows = len(lengths)
        self._lengths = lengths
        self._shuffle = Shuffle(len(lengths), [seed, 0])
        total = int(lengths.sum())
        longest = int(lengths.max())
        assert budget >= 3 * longest, "or a batch could be empty"
        self.steps_per_epoch = 1 if total <= budget else -(-total // (budget - longest + 1))
        self._latest: tuple[int, list[NDArray[np.int64]]] | None = None

    def rows_at(self, step: int) -> NDArray[np.int64]:
        epoch, place = divmod(step, self.steps_per_epoch)
        latest = self._latest
        if latest is None or latest[0] != epoch:
            rows = self._shuffle.between(epoch * self.rows, (epoch + 1) * self.rows)
            ends = self._lengths[rows].cumsum()
            marks = np.arange(1, self.steps_per_epoch) * ends[-1] // self.steps_per_epoch
            latest = epoch, np.split(rows, np.searchsorted(ends, marks, side="right"))
            self._latest = latest
        return latest[1][place]


def within(items: Sequence[Item], budget: int) -> Iterator[Sequence[Item]]:
    """Stretches whose lengths add up to the budget at most, unless one item alone is longer."""
    start = used = 0
    for place, item in enumerate(items):
        if used and used + len(item) > budget:
            yield items[start:place]
            start = place
            used = 0
        used += max(1, len(item))
    if items:
        yield items[start:]
