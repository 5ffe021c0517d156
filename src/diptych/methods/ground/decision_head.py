"""Retrieve or generate: by a head that is fitted on labelled prompts, or by a threshold on the best match."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.evaluation.scores import Searches

_PENALTIES = (100.0, 10.0, 1.0, 0.1)  # times the width
_HELD_OUT_EVERY = 3  # of each decision's prompts
_SCORES_AT_ONCE = 1 << 24


def fitted_head(states: Tensor, retrieves: Tensor) -> tuple[Tensor, float, float]:
    """[n,D] -> the head [2,D+1]. With its macro-F1 and the majority's on a third, when fitted on the others."""
    states = states.cpu()
    ranks = torch.where(retrieves, retrieves.cumsum(0), (~retrieves).cumsum(0))
    is_held = ranks % _HELD_OUT_EVERY == 2
    head = head_for(states[~is_held], retrieves[~is_held])
    true = retrieves[is_held]
    majority = (retrieves[~is_held].float().mean() > 0.5).expand_as(true)
    return head_for(states, retrieves), macro_f1(retrieves_by(head, states[is_held]), true), macro_f1(majority, true)


def head_for(states: Tensor, retrieves: Tensor) -> Tensor:
    """A ridge regression that cuts midway between the two decisions. Leave-one-out predictions choose its penalty.

    GILL fits a softmax under dropout. On a few hundred noisy votes, that mostly learns them by heart.
    """
    mean = states.mean(0)
    deviation = states.std(0).clamp(min=1e-6)
    left, values, right = torch.linalg.svd((states - mean) / deviation, full_matrices=False)
    targets = retrieves.float() - retrieves.float().mean()  # [n]
    along = left.T @ targets

    def midway(scores: Tensor) -> Tensor:
        return (scores[retrieves].mean() + scores[~retrieves].mean()) / 2

    def merit(penalty: float) -> tuple[float, float]:
        """Several penalties often sort a few prompts without a fault. Then the closest fit has the widest margin."""
        kept = values.square() / (values.square() + penalty)
        scores = left @ (kept * along)
        leverages = left.square() @ kept
        left_out = targets - (targets - scores) / (1 - leverages)
        return macro_f1(left_out > midway(scores), retrieves), -float((left_out - targets).square().sum())

    penalty = max((factor * states.shape[1] for factor in _PENALTIES), key=merit)
    weight = right.T @ (values / (values.square() + penalty) * along) / deviation
    for_retrieving = torch.cat([weight, -midway(states @ weight)[None]])
    return torch.stack([torch.zeros_like(for_retrieving), for_retrieving])


def retrieves_by(head: Tensor, states: Tensor) -> Tensor:
    return F.linear(states, head[:, :-1], head[:, -1]).argmax(1) == 1


def macro_f1(predicted: Tensor, true: Tensor) -> float:
    """Of two-way decisions, in percent."""
    scores = [
        2 * ((predicted == kind) & (true == kind)).sum() / ((predicted == kind).sum() + (true == kind).sum())
        for kind in (False, True)
    ]
    return round(50 * float(sum(scores)), 2)


def calibrated_threshold(searches: Searches) -> float | None:
    """The best-match score that best separates texts whose image is a candidate from the same texts without it."""
    with_it, without = _best_matches(searches)
    cuts = np.unique(np.concatenate([with_it, without[np.isfinite(without)]]))
    if len(cuts) < 2:
        return None
    cuts = (cuts[1:] + cuts[:-1]) / 2
    return round(float(cuts[(without.searchsorted(cuts) - with_it.searchsorted(cuts)).argmax()]), 4)


def threshold_accuracy(searches: Searches, threshold: float) -> float:
    with_it, without = _best_matches(searches)
    return round(50 * float((with_it >= threshold).mean() + (without < threshold).mean()), 2)


def _best_matches(searches: Searches) -> tuple[np.ndarray, np.ndarray]:
    """Each text's best cosine, with its own images among the candidates and without them. Both are sorted."""
    texts = searches.text_embeddings
    images = searches.image_embeddings
    links = searches.links
    present = []
    absent = []
    size = max(1, _SCORES_AT_ONCE // len(images))
    for start in range(0, len(texts), size):
        scores = texts[start : start + size] @ images.T
        block_links = links[links[:, 0] // size == start // size]
        present.append(scores.max(1))
        scores[block_links[:, 0] - start, block_links[:, 1]] = -np.inf
        absent.append(scores.max(1))
    return np.sort(np.concatenate(present)), np.sort(np.concatenate(absent))
