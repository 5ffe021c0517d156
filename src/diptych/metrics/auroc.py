"""The area under the ROC curve, with weights on the images so that it can be bootstrapped."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from diptych.metrics.bootstrap import Tally
from diptych.metrics.ranks import Indices


@dataclass(frozen=True)
class Auroc(Tally):
    """Each class against the rest, averaged over those that the rows have and lack. A tie counts as half."""

    chances: NDArray[np.floating]  # [rows,classes]
    truths: Indices  # [rows]
    owners: Indices  # [rows] their images

    @classmethod
    def of(cls, chances: NDArray[np.floating], truths: Indices, owners: Indices) -> "Auroc":
        counts = np.bincount(owners)[None].astype(np.float64)
        return cls(counts, counts, chances, truths, owners)

    def weighted_scores(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        present = np.unique(self.truths[self.truths >= 0])
        areas = []
        for label in present[-1:] if self.chances.shape[1] == 2 else present:
            order = np.argsort(self.chances[:, label], kind="stable")
            ties = np.flatnonzero(np.diff(self.chances[order, label], prepend=-np.inf))
            rows, is_true = weights[:, self.owners[order]], self.truths[order] == label
            true, other = (np.add.reduceat(rows * side, ties, axis=1) for side in (is_true, ~is_true))
            pairs = true.sum(1) * other.sum(1)
            won = (true * (other.cumsum(1) - other / 2)).sum(1)
            areas.append(np.where(pairs > 0, won / np.maximum(pairs, 1), 0.5))
        return np.asarray(100 * np.mean(areas, axis=0))
