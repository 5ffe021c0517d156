"""Where a model's labels go wrong: by class, by pair of classes, and image by image."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from diptych.data.media.images import ImageRef
from diptych.evaluation.labels import are_among
from diptych.evaluation.scores import Labelled

_ERRORS_LISTED = 24


@dataclass(frozen=True)
class Mistake:
    image: ImageRef
    label: str
    predicted: str
    confidence: float | None


def describe_mistakes(labelled: Labelled | None) -> dict[str, Any]:
    """A result's entries. There are none for a model that gave no labels."""
    if labelled is None:
        return {}
    errors = [
        error.image.names | {"label": error.label, "predicted": error.predicted, "confidence": error.confidence}
        for error in confident_errors(labelled)
    ]
    return {"per_class": per_class(labelled), "confusion": confusion(labelled), "errors": errors}


def per_class(labelled: Labelled) -> dict[str, dict[str, Any]]:
    """In percent, the lowest recall first. A class that is never predicted has no precision."""

    def counts(links: np.ndarray) -> list[int]:
        return np.bincount(links[:, 1], minlength=len(labelled.classes)).tolist()

    def percent(part: int, whole: int) -> float | None:
        return round(100 * part / whole, 2) if whole else None

    found = labelled.truths[are_among(labelled.truths, labelled.predictions)]
    rows = {
        name: {"count": count, "right": right, "precision": percent(right, given), "recall": percent(right, count)}
        for name, count, given, right in zip(
            labelled.classes, counts(labelled.truths), counts(labelled.predictions), counts(found), strict=True
        )
        if count or given
    }
    return dict(sorted(rows.items(), key=lambda item: _badness(item[1])))


def confusion(labelled: Labelled) -> dict[str, dict[str, int]]:
    """For each true class, how often each class was predicted. Zeros are left out."""
    cells: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for truth, predicted in zip(_meant(labelled).tolist(), labelled.predictions[:, 1].tolist(), strict=True):
        cells[labelled.classes[truth]][labelled.classes[predicted]] += 1
    return {name: dict(cells[name].most_common()) for name in sorted(cells)}


def confident_errors(labelled: Labelled) -> list[Mistake]:
    meant = _meant(labelled)
    wrong = np.flatnonzero(meant != labelled.predictions[:, 1])
    mistakes = []
    for place in wrong[np.argsort(-labelled.confidences[wrong], kind="stable")[:_ERRORS_LISTED]]:
        image, predicted = labelled.predictions[place]
        confidence = round(float(labelled.confidences[place]), 4) if labelled.are_probabilities else None
        names = labelled.classes[meant[place]], labelled.classes[predicted]
        mistakes.append(Mistake(labelled.images[image], *names, confidence))
    return mistakes


def _meant(labelled: Labelled) -> np.ndarray:
    """The true class of each prediction. A wrong one is charged to a label that its image lacks, if there is one."""
    truths = labelled.truths
    is_found = are_among(truths, labelled.predictions)
    charged = np.zeros(len(labelled.images), np.int64)
    for rows in (truths[is_found], truths[~is_found]):
        charged[rows[:, 0]] = rows[:, 1]
    images, predicted = labelled.predictions.T
    return np.where(are_among(labelled.predictions, truths), predicted, charged[images])


def _badness(row: dict[str, Any]) -> tuple[float, ...]:
    return row["recall"] if row["count"] else 100, row["precision"] or 0, -row["count"]
