"""The area under the ROC curve, with weights on the images so that it can be bootstrapped."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from diptych.metrics.bootstrap import Tally
from diptych.metrics.ranks import Indices


@dataclass(frozen=True)
class Auroc(Tally):
    """Each class against the rest, averaged over those that the rows have and lack. A tie counts as half."""

    probabilities: NDArray[np.floating]  # [rows,classes]
    truths: Indices  # [rows]
    owners: Indices  # [rows] their images

    @classmethod
    def of(cls, probabilities: NDArray[np.floating], truths: Indices, owners: Indices) -> "Auroc":
        counts = np.bincount(owners)[None].astype(np.float64)
        return cls(counts, counts, probabilities, truths, owners)

    def weighted_scores(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        present = np.unique(self.truths[self.truths >= 0])
        if self.probabilities.shape[1] == 2:
            present = present[-1:]  # Both classes have the same area.
        areas = []
        for label in present:
            order = np.argsort(self.probabilities[:, label], kind="stable")
            tie_starts = np.flatnonzero(np.diff(self.probabilities[order, label], prepend=-np.inf))
            row_weights = weights[:, self.owners[order]]
            is_true = self.truths[order] == label
            positives = np.add.reduceat(row_weights * is_true, tie_starts, axis=1)
            negatives = np.add.reduceat(row_weights * ~is_true, tie_starts, axis=1)
            pairs = positives.sum(1) * negatives.sum(1)
            won = (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)
            areas.append(np.where(pairs > 0, won / np.maximum(pairs, 1), 0.5))
        return np.asarray(100 * np.mean(areas, axis=0))
