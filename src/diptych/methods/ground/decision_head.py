"""Retrieve or generate: by a head that is fitted on labelled prompts, or by a threshold on the best match."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.evaluation.scores import Searches

_STEPS = 2000
_LEARNING_RATE = 1e-3
_DROPOUT = 0.5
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


@torch.enable_grad()
def head_for(states: Tensor, retrieves: Tensor) -> Tensor:
    labels = retrieves.long()
    head = torch.zeros(2, states.shape[1] + 1, requires_grad=True)
    optimizer = torch.optim.Adam([head], _LEARNING_RATE)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        F.cross_entropy(F.linear(F.dropout(states, _DROPOUT), head[:, :-1], head[:, -1]), labels).backward()
        optimizer.step()
    return head.detach()
