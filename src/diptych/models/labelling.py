"""Zero-shot labels: class embeddings from names, and scores from cosines."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from diptych.data.text.templates import fill
from diptych.errors import InputError
from diptych.metrics.ranks import Embeddings
from diptych.models.class_head import probabilities

_TEXTS_AT_ONCE = 50_000


def check_labels(labels: Sequence[str], multi_label: bool) -> None:
    if isinstance(labels, str) or not all(isinstance(label, str) and label.strip() for label in labels):
        raise InputError('The labels must be a list of names, such as ["cat", "dog"].')
    if len(set(labels)) < len(labels):
        raise InputError(f"The label '{next(label for label in labels if labels.count(label) > 1)}' is given twice.")
    if len(labels) < (1 if multi_label else 2):
        raise InputError("Give at least two labels to pick from, or one with --multi-label.")


def embed_classes(
    embed_texts: Callable[[list[str]], Embeddings], names: Sequence[str], templates: Sequence[str]
) -> Embeddings:
    """[classes,E]: the mean of each name's sentences, at unit length."""
    means = []
    step = max(1, _TEXTS_AT_ONCE // len(templates))
    for start in range(0, len(names), step):
        embeddings = embed_texts(
            [fill(template, name) for name in names[start : start + step] for template in templates]
        )
        means.append(embeddings.reshape(-1, len(templates), embeddings.shape[1]).mean(axis=1))
    classes = np.concatenate(means)
    return np.asarray(classes / np.linalg.norm(classes, axis=1, keepdims=True), dtype=np.float32)


def label_scores(images: Embeddings, classes: Embeddings, scale: float) -> NDArray[np.float64]:
    """[images,classes]: a softmax over the classes."""
    logits = scale * (images @ classes.T).astype(np.float64)
    return probabilities(logits, is_multi_label=False)


def best_first(labels: Sequence[str], scores: NDArray[np.float64]) -> dict[str, float]:
    order = np.argsort(-scores, kind="stable")
    return dict(zip((labels[place] for place in order.tolist()), scores[order].tolist(), strict=True))
