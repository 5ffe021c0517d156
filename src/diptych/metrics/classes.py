"""Scores of labels that weigh every class alike, and how well confidence matches accuracy."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from diptych.metrics.bootstrap import Tally
from diptych.metrics.ranks import Indices

_BINS = 15


@dataclass(frozen=True)
class BalancedAccuracy(Tally):
    """The mean of the recalls of those classes that have an image."""

    owners: Indices  # [L] the image of each true label, in the order of the classes
    starts: Indices  # of each class among them
    is_found: NDArray[np.bool_]  # [L]

    @classmethod
    def of(cls, truths: Indices, is_found: NDArray[np.bool_], images: int) -> "BalancedAccuracy":
        order = np.argsort(truths[:, 1], kind="stable")
        starts = np.flatnonzero(np.diff(truths[order, 1], prepend=-1))
        counts = np.bincount(truths[:, 0], minlength=images)[None].astype(np.float64)
        return cls(counts, counts, truths[order, 0], starts, is_found[order])

    def weighted_scores(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        own = weights[:, self.owners]
        totals = np.add.reduceat(own, self.starts, axis=1)
        recalls = np.add.reduceat(own * self.is_found, self.starts, axis=1) / np.maximum(totals, 1e-12)
        return np.asarray(100 * recalls.sum(1) / np.maximum((totals > 0).sum(1), 1))


def calibration_error(confidences: NDArray[np.floating], is_right: NDArray[np.bool_]) -> float:
    """The expected calibration error in points, over bins of equal width (Guo et al., 2017)."""
    bins = np.minimum((confidences * _BINS).astype(np.int64), _BINS - 1)
    return float(100 * np.abs(np.bincount(bins, confidences - is_right)).sum() / max(len(bins), 1))
