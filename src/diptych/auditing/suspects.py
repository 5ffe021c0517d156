"""Labels and captions that do not fit their image, and images that fit nothing."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diptych.auditing.neighbours import Neighbours
from diptych.data.dataset import Dataset
from diptych.evaluation.scores import Embedder
from diptych.metrics.ranks import Embeddings

FEWEST_TO_COMPARE = 20  # images
_LEAST_TAG_SCORE = 0.9
_FEWEST_EXAMPLES = 3
_MOST_FOR_A_RARE_CLASS = 0.9
_RIVALS = 2000  # images, and captions
_ROWS_AT_ONCE = 4096
_LEAST_CAPTION_SCORE = 0.2
_OUTLIER_NEIGHBOURS = 3
_LEAST_OUTLIER_SCORE = 4.0


@dataclass(frozen=True)
class Suspect:
    place: int  # of the image
    score: float
    text: str = ""  # the label or the caption
    suggested: str = ""


class Judged(NamedTuple):
    """Some images, by a classifier that has not seen them."""

    places: Tensor  # [n]
    logits: Tensor  # [n,C]
    has: Tensor  # [n,C] whether each is labelled so
    examples: Tensor  # [C] that the classifier has learned each class from


def suspect_labels(parts: Iterable[Judged], classes: Sequence[str], is_multi_label: bool) -> list[Suspect]:
    """The score is the probability that the suggestion is right, if either it or the label is."""
    find = _wrong_tags if is_multi_label else _wrong_classes
    return _likeliest_first([suspect for judged in parts for suspect in find(judged, classes)])


def _wrong_classes(judged: Judged, classes: Sequence[str]) -> Iterator[Suspect]:
    """A class that was hardly learned may be a typo, or just rare. So it is listed, but never with certainty."""
    logits = judged.logits.masked_fill(judged.examples == 0, -torch.inf)
    best, suggested = logits.max(1)
    for row, label in judged.has.nonzero().tolist():
        score = float((best[row] - logits[row, label]).double().sigmoid())
        if judged.examples[label] < _FEWEST_EXAMPLES:
            score = min(score, _MOST_FOR_A_RARE_CLASS)
        if score > 0.5:
            yield Suspect(int(judged.places[row]), score, classes[label], classes[int(suggested[row])])


def _wrong_tags(judged: Judged, classes: Sequence[str]) -> Iterator[Suspect]:
    """Labels that an image should not have, and those that it lacks."""
    has = judged.has > 0
    doubts = torch.where(has, -judged.logits, judged.logits).double().sigmoid()
    for row, label in ((doubts > _LEAST_TAG_SCORE) & (judged.examples >= _FEWEST_EXAMPLES)).nonzero().tolist():
        names = (classes[label], "") if has[row, label] else ("", classes[label])
        yield Suspect(int(judged.places[row]), float(doubts[row, label]), *names)


def suspect_captions(dataset: Dataset, images: Embeddings, model: Embedder) -> list[Suspect]:
    """The score is the fraction of other images that fit the caption better, averaged with the same of captions."""
    pairs = list(dict.fromkeys((dataset.places[row.key], row.caption) for row in dataset.samples if row.caption))
    random = np.random.default_rng(0)
    rival_images = images[random.permutation(len(images))[:_RIVALS]]
    rival_texts = model.embed_texts(pairs[place][1] for place in random.permutation(len(pairs))[:_RIVALS])
    suspects = []
    for start in range(0, len(pairs), _ROWS_AT_ONCE):
        places, captions = zip(*pairs[start : start + _ROWS_AT_ONCE], strict=True)
        texts = model.embed_texts(captions)
        own_images = images[list(places)]
        own = (texts * own_images).sum(1, keepdims=True) + 1e-5
        scores = ((texts @ rival_images.T > own).mean(1) + (own_images @ rival_texts.T > own).mean(1)) / 2
        suspects += [
            Suspect(places[row], float(scores[row]), captions[row])
            for row in np.flatnonzero(scores >= _LEAST_CAPTION_SCORE)
        ]
    return _likeliest_first(suspects)


def find_outliers(neighbours: Neighbours, groups: Tensor) -> list[Suspect]:
    """The score is how far an image is from its nearest others, in robust standard deviations. Copies do not count."""
    cosines = neighbours.cosines.masked_fill(groups[neighbours.places] == groups[:, None], -torch.inf)
    nearest = cosines.topk(_OUTLIER_NEIGHBOURS).values.nan_to_num(neginf=torch.nan)
    distances = (2 - 2 * nearest.nanmean(1)).clamp(min=0).sqrt()
    deviations = distances - distances.nanmedian()
    scores = deviations / (1.4826 * deviations.abs().nanmedian()).clamp(min=1e-3)
    places = (scores >= _LEAST_OUTLIER_SCORE).nonzero()[:, 0].tolist()
    return _likeliest_first([Suspect(place, float(scores[place])) for place in places])


def _likeliest_first(suspects: list[Suspect]) -> list[Suspect]:
    return sorted(suspects, key=lambda suspect: -suspect.score)
