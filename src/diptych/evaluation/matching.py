"""Every score that fits a model with embeddings and a set of pictures with captions or labels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from diptych.data.dataset import Dataset
from diptych.errors import InputError
from diptych.evaluation.retrieval import Protocol, score_retrieval
from diptych.evaluation.scores import NO_SEARCHES, Embedder, Scores, tally_hits
from diptych.evaluation.zero_shot import score_zero_shot
from diptych.metrics.ranks import Vectors

_COLLAPSED_SPREAD = 1e-3


def check_scorable(dataset: Dataset) -> None:
    if dataset.has_texts and not dataset.has_captions and len(dataset.classes) < 2:
        raise InputError(
            f"{dataset.name} has one class, so any model would be right. Add pictures of other classes, "
            "or list the other classes in --class-names."
        )


def score_matching(
    model: Embedder, dataset: Dataset, templates: Sequence[str], protocol: Protocol = "any-match"
) -> Scores:
    check_scorable(dataset)
    pictures = model.embed_images(dataset.pictures)
    parts = []
    if dataset.has_captions:
        parts.append(score_retrieval(model, dataset, pictures, protocol))
    if len(dataset.classes) > 1 and any(sample.label for sample in dataset.samples):
        parts.append(score_zero_shot(model, dataset, pictures, templates))
    values = {name: round(value, 2) for part in parts for name, value in part.values.items()}
    tallies = {name: tally for part in parts for name, tally in part.tallies.items()}
    return Scores(values | {"images": len(pictures)}, tallies, parts[0].searches, choices=parts[-1].choices)


def score_agreement(model: Embedder, teacher: Embedder, dataset: Dataset) -> Scores:
    """For pictures without any text: how near the model's vectors are to its teacher's."""
    pictures = model.embed_images(dataset.pictures)
    cosines = np.einsum("ne,ne->n", pictures, teacher.embed_images(dataset.pictures))
    tally = tally_hits(cosines, np.arange(len(pictures)), len(pictures))
    values = {"teacher_cosine": round(tally.score(), 2), "matching_loss": round(1 - tally.score() / 100, 5)}
    searches = replace(NO_SEARCHES, pictures=dataset.pictures, picture_vectors=pictures)
    return Scores(values | {"images": len(pictures)}, {"teacher_cosine": tally}, searches)


def describe_collapse(before: Scores, after: Scores) -> str | None:
    """Says so if a tower now gives nearly one vector for inputs that it used to tell apart."""
    old, new = before.searches, after.searches
    for tower, was, now in (
        ("picture", old.picture_vectors, new.picture_vectors),
        ("text", old.text_vectors, new.text_vectors),
    ):
        if not np.isfinite(now).all():
            return f"the {tower} embeddings are not numbers"
        if len(now) and _spread(now) < min(_COLLAPSED_SPREAD, _spread(was) / 10):
            return f"the {tower} embeddings have collapsed to one point (mean cosine {1 - _spread(now):.5f})"
    return None


def _spread(vectors: Vectors) -> float:
    """For unit vectors, one minus their mean cosine."""
    return float(vectors.astype(np.float64).var(axis=0).sum())
