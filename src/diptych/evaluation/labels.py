"""Scores of the labels that a model gives: by the classes' names, or by a trained head."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from diptych.data.dataset import Dataset
from diptych.evaluation.scores import Choices, Embedder, Labelled, Scores, Searches, scores_of, tally_hits
from diptych.metrics.bootstrap import Tally
from diptych.metrics.classes import BalancedAccuracy, calibration_error
from diptych.metrics.ranks import TIE_TOLERANCE, Embeddings, Indices, best_ranks
from diptych.models.class_head import ClassHead, probabilities
from diptych.models.labelling import embed_classes

# Under `softmax` and `sigmoid` they are logits. With `sigmoid`, an image gets every label whose logit is positive.
Kind = Literal["cosine", "softmax", "sigmoid"]
ScoresAt = Callable[[Indices], NDArray[np.floating]]  # [places,classes] for the images at these places
_SCORES_AT_ONCE = 1 << 22


def score_zero_shot(
    model: Embedder,
    dataset: Dataset,
    images: Embeddings,
    templates: Sequence[str],
    classes: Embeddings | None = None,
    scale: float | None = None,
) -> Scores:
    """`scale` turns the cosines into logits, where it is known."""
    names = embed_classes(model.embed_texts, dataset.classes, templates) if classes is None else classes
    kind: Kind = "cosine" if scale is None else "softmax"
    scores = score_labels(dataset, dataset.classes, lambda places: images[places] @ names.T, kind, scale or 1.0)
    assert scores.labelled is not None
    links = scores.labelled.truths
    present, queries = np.unique(links[:, 1], return_inverse=True)
    class_links = np.stack([queries, links[:, 0]], axis=1)
    ranks = best_ranks(names[present], images, class_links)
    texts = [dataset.classes[number] for number in present]
    searches = Searches(dataset.images, images, texts, names[present], class_links, ranks)
    return replace(scores, searches=searches, choices=Choices(images, names, links))


def score_head(head: ClassHead, dataset: Dataset, images: Embeddings) -> Scores:
    """An unfamiliar image is scored by its likeliest class too, and counted in `rejected`."""
    kind: Kind = "sigmoid" if head.is_multi_label else "softmax"
    scores = score_labels(dataset, head.labels, lambda places: head.logits(images[places]), kind)
    return with_trust(scores, head.is_unfamiliar(images))


def with_trust(scores: Scores, is_unfamiliar: NDArray[np.bool_]) -> Scores:
    """Adds how far a head's confidence is off, and how many images it would leave without a label."""
    assert scores.labelled is not None
    labelled = scores.labelled
    error = calibration_error(labelled.confidences, are_among(labelled.predictions, labelled.truths))
    scored = np.unique(labelled.truths[:, 0])
    has_none = is_unfamiliar[scored] | ~np.isin(scored, labelled.predictions[:, 0])
    trust = {"calibration_error": round(error, 2), "rejected": round(100 * float(has_none.mean()), 2)}
    return replace(scores, values=scores.values | trust)


def score_labels(dataset: Dataset, known: Sequence[str], scores_at: ScoresAt, kind: Kind, scale: float = 1.0) -> Scores:
    """Each image counts once. If it has several labels, any of them is a hit. One that is not `known` is missed."""
    classes = list(dict.fromkeys([*known, *(row.label for row in dataset.samples if row.label)]))
    place = {name: number for number, name in enumerate(classes)}
    truths = np.unique([(dataset.places[row.key], place[row.label]) for row in dataset.samples if row.label], axis=0)
    scored = np.unique(truths[:, 0])
    count = len(dataset.images)
    step = max(1, _SCORES_AT_ONCE // len(known))
    blocks = [scored[start : start + step] for start in range(0, len(scored), step)]
    decided = [_decide(scores_at(places), places, truths, kind, scale) for places in blocks]
    ranks, predictions, confidences = map(np.concatenate, zip(*decided, strict=True))
    is_found = are_among(truths, predictions)
    tallies: dict[str, Tally] = {}
    if kind == "sigmoid":
        found = np.bincount(truths[:, 0], is_found, count)
        sizes = np.bincount(truths[:, 0], minlength=count) + np.bincount(predictions[:, 0], minlength=count)
        tallies["f1"] = tally_hits(2 * found[scored] / sizes[scored], scored, count)
    tallies |= {f"top{depth}": tally_hits(ranks <= depth, scored, count) for depth in (1, 5)}
    tallies["balanced_accuracy"] = BalancedAccuracy.of(truths, is_found, count)
    labelled = Labelled(dataset.images, classes, truths, predictions, confidences, kind != "cosine")
    return scores_of(tallies, {"classes": len(known), "images": count}, labelled=labelled)


def are_among(links: Indices, others: Indices) -> NDArray[np.bool_]:
    return np.isin(links[:, 0] << 32 | links[:, 1], others[:, 0] << 32 | others[:, 1])


def _decide(
    scores: NDArray[np.floating], places: Indices, truths: Indices, kind: Kind, scale: float
) -> tuple[Indices, Indices, NDArray[np.floating]]:
    """Each image's rank of its best true class, and the predictions with their confidence. A tie counts as a miss."""
    first, last = np.searchsorted(truths[:, 0], [places[0], places[-1] + 1])
    own = truths[first:last][truths[first:last, 1] < scores.shape[1]]
    is_true = np.zeros(scores.shape, bool)
    is_true[np.searchsorted(places, own[:, 0]), own[:, 1]] = True
    best_true = np.where(is_true, scores, -np.inf).max(1, keepdims=True)
    ranks = 1 + np.count_nonzero(~(is_true | (scores < best_true - TIE_TOLERANCE)), axis=1)
    ranks[~is_true.any(1)] = np.iinfo(np.int64).max
    if kind == "sigmoid":
        rows, columns = np.nonzero(scores > 0)
    else:
        rows = np.arange(len(scores))
        columns = np.where(is_true == (ranks == 1)[:, None], scores, -np.inf).argmax(1)
    confidences = scores if kind == "cosine" else probabilities(scale * scores, kind == "sigmoid")
    return ranks, np.stack([places[rows], columns], axis=1), confidences[rows, columns]
