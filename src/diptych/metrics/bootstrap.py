"""Confidence intervals for a score before and after training, by a paired bootstrap over independent units."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

_RESAMPLES = 2000
_DRAWS_PER_BLOCK = 1 << 22


@dataclass(frozen=True)
class Tally:
    """For each image, how many queries belong to it and how many of those were hits.

    Arrays are [parts, images]. The score is the mean of the parts' hit rates, in percent.
    """

    hits: NDArray[np.float64]
    queries: NDArray[np.float64]

    def score(self) -> float:
        return float(self.weighted_scores(np.ones((1, self.hits.shape[1])))[0])

    def weighted_scores(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """[draws, images] -> [draws]"""
        rates = (weights @ self.hits.T) / np.maximum(weights @ self.queries.T, 1e-12)
        return np.asarray(100 * rates.mean(axis=1))


@dataclass(frozen=True)
class Interval:
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Comparison:
    before: Interval
    after: Interval
    gain: Interval


def compare(before: Tally, after: Tally, units: NDArray[np.int64]) -> Comparison:
    """`units` numbers each image's unit, from 0. The images of a unit are drawn together.

    Both models see the same draws, so what is hard for both cancels out of the gain.
    """
    scores = [[before.weighted_scores(weights), after.weighted_scores(weights)] for weights in _draws(units)]
    old, new = np.concatenate(scores, axis=1)
    tail = _tail(np.bincount(units, after.queries.sum(0)))
    return Comparison(
        _interval(before.score(), old, tail),
        _interval(after.score(), new, tail),
        _interval(after.score() - before.score(), new - old, tail),
    )


def estimate(tally: Tally, units: NDArray[np.int64], members: NDArray[np.int64]) -> Interval:
    """The score of the images at the places `members` alone."""

    def score(member_weights: NDArray[np.float64]) -> NDArray[np.float64]:
        weights = np.zeros((len(member_weights), len(units)))
        weights[:, members] = member_weights
        return tally.weighted_scores(weights)

    own_units = np.unique(units[members], return_inverse=True)[1]
    resampled = np.concatenate(list(map(score, _draws(own_units, len(units)))))
    queries = tally.queries.sum(0)[members]
    interval = _interval(float(score(np.ones((1, len(members))))[0]), resampled, _tail(np.bincount(own_units, queries)))
    if interval.low < interval.high:
        return interval
    # Where all units score alike, every draw agrees. That is no certainty: this is the exact binomial bound.
    doubt = 1 - 0.025 ** (1 / (int(own_units.max()) + 1))
    value = interval.value
    return Interval(value, round(value - doubt * value, 2), round(value + doubt * max(0, 100 - value), 2))


def _draws(units: NDArray[np.int64], widest: int = 0) -> Iterator[NDArray[np.float64]]:
    """Blocks of [draws, images]: how often each image is drawn."""
    count = int(units.max()) + 1
    random = np.random.default_rng(0)
    block = max(1, _DRAWS_PER_BLOCK // max(len(units), widest))
    for start in range(0, _RESAMPLES, block):
        size = min(block, _RESAMPLES - start)
        yield random.multinomial(count, np.full(count, 1 / count), size).astype(np.float64)[:, units]


def _tail(sizes: NDArray[np.number]) -> float:
    """The fraction to cut from each end. Over few units plain percentiles are too narrow (Hesterberg, 2015)."""
    count = max(float(sizes.sum() ** 2 / max((sizes**2).sum(), 1e-12)), 2.0)  # Unequal units count as fewer.
    z = NormalDist().inv_cdf(0.975)
    freedom = count - 1
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)  # Student's quantile
    return NormalDist().cdf(-t * (count / freedom) ** 0.5)


def _interval(value: float, resampled: NDArray[np.float64], tail: float) -> Interval:
    low, high = np.quantile(resampled, [tail, 1 - tail])
    return Interval(round(value, 2), round(float(low), 2), round(float(high), 2))
