"""Decision thresholds fitted on labelled examples."""

import numpy as np
from numpy.typing import NDArray


def best_f1_threshold(scores: NDArray[np.float64], is_true: NDArray[np.bool_]) -> float:
    """The threshold with the best F1, placed halfway between the two scores that it separates."""
    distinct, places = np.unique(scores, return_inverse=True)
    # Counts of examples at or above each distinct score.
    accepted = np.cumsum(np.bincount(places)[::-1])[::-1]
    correct = np.cumsum(np.bincount(places, weights=is_true)[::-1])[::-1]
    best = int(np.argmax(2 * correct / (accepted + is_true.sum())))
    return float((distinct[best] + distinct[max(best - 1, 0)]) / 2)
