"""The weight of a reranker's logit beside the first stage's cosine, fitted on validation data."""

from collections.abc import Sequence

import numpy as np

from diptych.evaluation.reranking import Shortlists

_SCALES = np.geomspace(4, 1024, 33)
_WEIGHTS = np.append(0, np.geomspace(1e-4, 10, 41))


def shortlist_loss(lists: Sequence[Shortlists], weight: float) -> float:
    """Minus the log-likelihood of a true candidate among those listed, at the scale that suits the weight best."""
    totals, count = np.zeros(len(_SCALES)), 0
    for one in lists:
        listed = one.is_true.any(1)
        scores = one.scores(weight)[listed] / (1 + 100 * weight)  # so that one range of scales serves every weight
        powers = np.exp(_SCALES[:, None, None] * (scores - scores.max(1, keepdims=True)))
        totals -= np.log((powers * one.is_true[listed]).sum(2) / powers.sum(2) + 1e-30).sum(1)
        count += len(scores)
    return float(totals.min() / max(count, 1))


def likeliest_weight(lists: Sequence[Shortlists]) -> float:
    """A likelihood uses every candidate, so it is far steadier than recall on a small set."""
    return float(f"{min(_WEIGHTS, key=lambda weight: shortlist_loss(lists, weight)):.3g}")


def is_a_gain(lists: Sequence[Shortlists], weight: float) -> bool:
    """Whether the weight wins more first places than it loses, by over a standard error."""
    changes = np.concatenate([(one.ranks(weight) == 1).astype(int) - (one.ranks(0.0) == 1) for one in lists])
    return bool(changes.sum() > np.sqrt(np.abs(changes).sum()))


def fitted_weight(lists: Sequence[Shortlists]) -> float:
    """0 leaves the first stage's order alone."""
    weight = likeliest_weight(lists)
    return weight if is_a_gain(lists, weight) else 0.0


def midpoint(lists: Sequence[Shortlists]) -> float:
    """The logit halfway between the mean of the true pairs and that of the wrong ones."""
    sides = [np.concatenate([np.asarray(one.logits)[one.is_true == side] for one in lists]) for side in (True, False)]
    return float(np.mean([side.mean() for side in sides if len(side)]))
