"""Labels and captions that do not fit their image, and images that fit nothing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diptych.auditing.neighbours import Neighbours
from diptych.data.dataset import Dataset
from diptych.evaluation.scores import Embedder
from diptych.metrics.ranks import Embeddings

FEWEST_TO_COMPARE = 20  # images
_LEAST_TAG_SCORE = 0.9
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


def suspect_labels(
    judged: Iterable[tuple[Tensor, Tensor, Tensor]], classes: Sequence[str], is_multi_label: bool
) -> list[Suspect]:
    """From images' places, their logits by a model that has not seen them, and which classes they are labelled with.

    The score is the probability that the suggestion is right, if either it or the label is.
    """
    suspects = []
    for places, logits, has in judged:
        best, suggested = logits.masked_fill(has > 0, -torch.inf).max(1)
        for row, label in has.nonzero().tolist():
            own = logits[row, label]
            score = float((-own if is_multi_label else logits[row].max() - own).double().sigmoid())
            if score > (_LEAST_TAG_SCORE if is_multi_label else 0.5):
                # Of an image's two labels, the likelier one is the best suggestion.
                other = int(suggested[row] if is_multi_label else logits[row].argmax())
                is_named = not is_multi_label or best[row] > 0
                suspects.append(Suspect(int(places[row]), score, classes[label], classes[other] if is_named else ""))
        if is_multi_label:
            lacking = (logits.sigmoid() > _LEAST_TAG_SCORE) & (has == 0)
            for row, label in lacking.nonzero().tolist():
                suspects.append(Suspect(int(places[row]), float(logits[row, label].sigmoid()), "", classes[label]))
    return _likeliest_first(suspects)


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
