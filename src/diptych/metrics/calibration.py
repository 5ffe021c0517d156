"""Score scales and decision thresholds, fitted on labelled examples."""

import math

import numpy as np
from numpy.typing import NDArray

from diptych.metrics.ranks import Embeddings, Indices

_SCALES = np.geomspace(2, 128, 25)
_SCORES_FITTED = 4_000_000


def best_softmax_scale(queries: Embeddings, candidates: Embeddings, links: Indices) -> float:
    """The scale of the cosines under which the queries' true candidates are likeliest. `links` is [L,2]."""
    chosen = np.unique(links[:, 0])
    stride = math.ceil(len(chosen) * len(candidates) / _SCORES_FITTED)
    chosen = chosen[::stride]
    links = links[np.isin(links[:, 0], chosen)]
    scores = queries[chosen] @ candidates.T
    scores -= scores.max(axis=1, keepdims=True)
    is_true = np.zeros(scores.shape, dtype=bool)
    is_true[np.searchsorted(chosen, links[:, 0]), links[:, 1]] = True

    # A few examples that are all right prove no certainty, so the target is (n + 1) / (n + 2) (Platt, 1999).
    smoothing = 1 / (len(chosen) + 2)

    def loss(scale: float) -> float:
        weights = np.exp(np.float32(scale) * scores)
        right = np.log((weights * is_true).sum(1) / weights.sum(1) + 1e-30)
        wrong = np.log((weights * ~is_true).sum(1) / weights.sum(1) + 1e-30)
        return -float(((1 - smoothing) * right + smoothing * wrong).mean())

    return float(min(_SCALES, key=loss))


def best_f1_threshold(scores: NDArray[np.float64], is_true: NDArray[np.bool_]) -> float:
    """The threshold with the best F1, placed halfway between the two scores that it separates."""
    distinct, places = np.unique(scores, return_inverse=True)
    # Counts of examples at or above each distinct score.
    accepted = np.cumsum(np.bincount(places)[::-1])[::-1]
    correct = np.cumsum(np.bincount(places, weights=is_true)[::-1])[::-1]
    best = int(np.argmax(2 * correct / (accepted + is_true.sum())))
    return float((distinct[best] + distinct[max(best - 1, 0)]) / 2)
