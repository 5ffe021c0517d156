"""Confidence intervals for a score before and after training, by a paired bootstrap over pictures."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_RESAMPLES = 2000
_DRAWS_PER_BLOCK = 1 << 22


@dataclass(frozen=True)
class Tally:
    """For each picture, how many queries belong to it and how many of those were hits.

    Arrays are [parts, pictures]. The score is the mean of the parts' hit rates, in percent.
    """

    hits: NDArray[np.float64]
    queries: NDArray[np.float64]

    def score(self) -> float:
        return float(self.weighted_scores(np.ones((1, self.hits.shape[1])))[0])

    def weighted_scores(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """[draws, pictures] -> [draws]"""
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


def compare(before: Tally, after: Tally) -> Comparison:
    """Both models see the same resampled pictures, so what is hard for both cancels out of the gain."""
    pictures = before.hits.shape[1]
    random = np.random.default_rng(0)
    block = max(1, _DRAWS_PER_BLOCK // pictures)
    scores = []
    for start in range(0, _RESAMPLES, block):
        size = min(block, _RESAMPLES - start)
        weights = random.multinomial(pictures, np.full(pictures, 1 / pictures), size).astype(np.float64)
        scores.append([before.weighted_scores(weights), after.weighted_scores(weights)])
    old, new = np.concatenate(scores, axis=1)
    return Comparison(
        _interval(before.score(), old),
        _interval(after.score(), new),
        _interval(after.score() - before.score(), new - old),
    )


def _interval(value: float, resampled: NDArray[np.float64]) -> Interval:
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Interval(round(value, 2), round(float(low), 2), round(float(high), 2))
