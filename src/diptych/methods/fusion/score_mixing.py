"""The weight of a reranker's logit beside the first stage's cosine, fitted on validation data."""

from collections.abc import Sequence

import numpy as np

from diptych.methods.fusion.reranking import Shortlists

_SCALES = np.geomspace(4, 1024, 33)
_WEIGHTS = np.append(0, np.geomspace(1e-4, 10, 41))


def shortlist_loss(lists: Sequence[Shortlists], weight: float) -> float:
    """Minus the log-likelihood of a true candidate among those listed, at the scale that suits the weight best."""
    totals = np.zeros(len(_SCALES))
    count = 0
    for shortlist in lists:
        listed = shortlist.is_true.any(1)
        # Divided so that the same range of scales serves every weight.
        scores = shortlist.scores(weight)[listed] / (1 + 100 * weight)
        powers = np.exp(_SCALES[:, None, None] * (scores - scores.max(1, keepdims=True)))
        totals -= np.log((powers * shortlist.is_true[listed]).sum(2) / powers.sum(2) + 1e-30).sum(1)
        count += len(scores)
    return float(totals.min() / max(count, 1))


def likeliest_weight(lists: Sequence[Shortlists]) -> float:
    """A likelihood uses every candidate, so it is far steadier than recall on a small set."""
    return float(f"{min(_WEIGHTS, key=lambda weight: shortlist_loss(lists, weight)):.3g}")


def is_a_gain(lists: Sequence[Shortlists], weight: float) -> bool:
    """Whether the weight wins more first places than it loses, by over a standard error."""
    changes = np.concatenate(
        [(shortlist.ranks(weight) == 1).astype(int) - (shortlist.ranks(0.0) == 1) for shortlist in lists]
    )
    return bool(changes.sum() > np.sqrt(np.abs(changes).sum()))


def fitted_weight(lists: Sequence[Shortlists]) -> float:
    """0 leaves the first stage's order alone."""
    weight = likeliest_weight(lists)
    return weight if is_a_gain(lists, weight) else 0.0


def midpoint(lists: Sequence[Shortlists]) -> float:
    """The logit halfway between the mean of the true pairs and that of the wrong ones."""
    means = []
    for is_true in (True, False):
        logits = np.concatenate([np.asarray(shortlist.logits)[shortlist.is_true == is_true] for shortlist in lists])
        if len(logits):
            means.append(logits.mean())
    return float(np.mean(means))
