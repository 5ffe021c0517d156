"""BLEU (Papineni et al., 2002), ROUGE-L (Lin, 2004) and CIDEr-D (Vedantam et al., 2015), as COCO computes them.

Each takes one caption for each image and that image's references, all as lists of words.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from diptych.metrics.bootstrap import Tally

Words = Sequence[str]
Grams = Counter[tuple[str, ...]]
_ORDERS = (1, 2, 3, 4)
_RECALL_WEIGHT = 1.2
_LENGTH_DEVIATION = 6.0


@dataclass(frozen=True)
class BleuTally(Tally):
    """A part for each order of n-grams; then the captions' lengths as hits, and the references' as queries."""

    def weighted_scores(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        ratios = (weights @ self.hits.T + 1e-15) / (weights @ self.queries.T + 1e-9)
        brevity = np.minimum(0, 1 - 1 / ratios[:, -1])
        return np.asarray(100 * np.exp(np.log(ratios[:, :-1]).mean(axis=1) + brevity))


def mean_tally(scores: Sequence[float] | NDArray[np.floating]) -> Tally:
    return Tally(np.array([scores], np.float64), np.ones((1, len(scores))))


def bleu(captions: Sequence[Words], references: Sequence[Sequence[Words]]) -> list[Tally]:
    """BLEU-1 to 4, over the whole set."""
    hits, queries = np.zeros((2, len(_ORDERS) + 1, len(captions)))
    for place, (caption, truths) in enumerate(zip(captions, references, strict=True)):
        for order in _ORDERS:
            written = _grams(caption, order)
            allowed = Grams()
            for truth in truths:
                allowed |= _grams(truth, order)
            hits[order - 1, place] = (written & allowed).total()
            queries[order - 1, place] = written.total()
        hits[-1, place] = len(caption)
        queries[-1, place] = min((abs(len(truth) - len(caption)), len(truth)) for truth in truths)[1]
    return [BleuTally(hits[[*range(order), -1]], queries[[*range(order), -1]]) for order in _ORDERS]


def rouge_l(captions: Sequence[Words], references: Sequence[Sequence[Words]]) -> Tally:
    scores = []
    for caption, truths in zip(captions, references, strict=True):
        shared = [_lcs_length(caption, truth) for truth in truths]
        precision = max(shared) / max(len(caption), 1)
        recall = max(count / max(len(truth), 1) for count, truth in zip(shared, truths, strict=True))
        scores.append((1 + _RECALL_WEIGHT**2) * precision * recall / (recall + _RECALL_WEIGHT**2 * precision or 1))
    return mean_tally(scores)


def cider(captions: Sequence[Words], references: Sequence[Sequence[Words]]) -> Tally:
    """An n-gram weighs by how few of these images' references have it, so a set of one image scores 0."""
    scores = np.zeros(len(captions))
    for order in _ORDERS:
        grams = [[_grams(truth, order) for truth in truths] for truths in references]
        images_with = Counter(gram for image_grams in grams for gram in set().union(*image_grams))
        for place, caption in enumerate(captions):
            ours = _weighted(_grams(caption, order), images_with, len(captions))
            for truth, counts in zip(references[place], grams[place], strict=True):
                theirs = _weighted(counts, images_with, len(captions))
                overlap = sum(min(ours[gram], theirs[gram]) * theirs[gram] for gram in ours.keys() & theirs.keys())
                cosine = overlap / (math.hypot(*ours.values()) * math.hypot(*theirs.values()) or 1)
                longer = max(len(caption), 1) - max(len(truth), 1)
                scores[place] += cosine * math.exp(-(longer**2) / (2 * _LENGTH_DEVIATION**2)) / len(grams[place])
    return mean_tally(10 * scores / len(_ORDERS))


def _grams(words: Words, order: int) -> Grams:
    return Counter(zip(*(words[start:] for start in range(order)), strict=False))


def _weighted(grams: Grams, images_with: Grams, images: int) -> dict[tuple[str, ...], float]:
    return {gram: count * math.log(images / max(1, images_with[gram])) for gram, count in grams.items()}


def _lcs_length(first: Words, second: Words) -> int:
    """The length of the longest common subsequence."""
    row = [0] * (len(second) + 1)
    for word in first:
        above = row
        row = [0]
        for place, other in enumerate(second):
            row.append(above[place] + 1 if word == other else max(row[-1], above[place + 1]))
    return row[-1]
