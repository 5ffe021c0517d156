"""Every score that fits a model with embeddings and a set of images with captions or labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from diptych.data.dataset import Dataset
from diptych.errors import InputError
from diptych.evaluation.labels import score_head, score_zero_shot
from diptych.evaluation.retrieval import Protocol, score_retrieval
from diptych.evaluation.scores import NO_SEARCHES, Embedder, Scores, merged, tally_hits
from diptych.metrics.ranks import Embeddings
from diptych.models.class_head import ClassHead
from diptych.models.hubs import HubCorrection

_COLLAPSED_SPREAD = 1e-3


@dataclass(frozen=True)
class Fitted:
    """What a model carries beside its towers."""

    head: ClassHead | None = None
    hubs: HubCorrection | None = None
    label_scale: float | None = None

    def head_for(self, dataset: Dataset) -> ClassHead | None:
        """Data whose classes are mostly foreign to the head is scored by their names."""
        if self.head is None:
            return None
        known = set(self.head.labels)
        is_known = [sample.label in known for sample in dataset.samples if sample.label]
        return self.head if 2 * sum(is_known) > len(is_known) else None


NOTHING_FITTED = Fitted()


def check_scorable(dataset: Dataset, fitted: Fitted = NOTHING_FITTED) -> None:
    if dataset.has_texts and not dataset.has_captions and len(dataset.classes) < 2 and not fitted.head_for(dataset):
        raise InputError(
            f"{dataset.name} has one class, so any model would be right. Add images of other classes, "
            "or list the other classes in --class-names."
        )


def score_matching(
    model: Embedder,
    dataset: Dataset,
    templates: Sequence[str],
    protocol: Protocol = "any-match",
    classes: Embeddings | None = None,
    fitted: Fitted = NOTHING_FITTED,
) -> Scores:
    """`classes` are the embeddings of the dataset's classes, if the model carries them."""
    check_scorable(dataset, fitted)
    images = model.embed_images(dataset.images)
    head = fitted.head_for(dataset)
    parts = []
    if dataset.has_captions and head is None:
        parts.append(score_retrieval(model, dataset, images, protocol, fitted.hubs))
    if head is not None:
        parts.append(score_head(head, dataset, images))
    elif len(dataset.classes) > 1 and any(sample.label for sample in dataset.samples):
        parts.append(score_zero_shot(model, dataset, images, templates, classes, fitted.label_scale))
    values = {name: round(value, 2) for part in parts for name, value in part.values.items()}
    return replace(
        merged(parts), values=values | {"images": len(images)}, choices=parts[-1].choices, labelled=parts[-1].labelled
    )


def score_agreement(model: Embedder, teacher: Embedder, dataset: Dataset) -> Scores:
    """For images without any text: how near the model's embeddings are to its teacher's."""
    images = model.embed_images(dataset.images)
    cosines = np.einsum("ne,ne->n", images, teacher.embed_images(dataset.images))
    tally = tally_hits(cosines, np.arange(len(images)), len(images))
    values = {"teacher_cosine": round(tally.score(), 2), "matching_loss": round(1 - tally.score() / 100, 5)}
    searches = replace(NO_SEARCHES, images=dataset.images, image_embeddings=images)
    return Scores(values | {"images": len(images)}, {"teacher_cosine": tally}, searches)


def describe_collapse(before: Scores, after: Scores) -> str | None:
    """Says so if a tower now gives nearly the same embedding for inputs that it used to tell apart."""
    old = before.searches
    new = after.searches
    for tower, was, now in (
        ("image", old.image_embeddings, new.image_embeddings),
        ("text", old.text_embeddings, new.text_embeddings),
    ):
        if not np.isfinite(now).all():
            return f"the {tower} embeddings are not numbers"
        if len(now) and _spread(now) < min(_COLLAPSED_SPREAD, _spread(was) / 10):
            return f"the {tower} embeddings have collapsed to one point (mean cosine {1 - _spread(now):.5f})"
    return None


def _spread(embeddings: Embeddings) -> float:
    """For unit embeddings, one minus their mean cosine."""
    return float(embeddings.astype(np.float64).var(axis=0).sum())
