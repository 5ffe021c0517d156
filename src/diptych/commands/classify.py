"""`diptych classify`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from diptych.commands.config import ClassifyOptions
from diptych.commands.loading import open_dual_encoder, with_cache
from diptych.data.media.images import ImageRef
from diptych.data.reading import read_dataset, read_images
from diptych.data.sources.names import Source
from diptych.data.text.labels import label_names
from diptych.data.writers.predictions import write_predictions
from diptych.data.writers.tables import check_target
from diptych.errors import InputError
from diptych.metrics.calibration import best_f1_threshold
from diptych.models.base_encoder import BaseEncoder
from diptych.models.labelling import check_labels
from diptych.options import as_list

if TYPE_CHECKING:
    from diptych.commands.torch_models import Model

PathLike = str | os.PathLike[str]


def classify(
    model: PathLike | Model,
    images: Source | Sequence[Source],
    *,
    labels: str | Sequence[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Label images, given as files, folders or tables. Returns what `diptych classify --json` prints.

    `labels` is a list, names separated by commas, or a .txt file with one on each line. Without it, the
    classes are those that the model carries.
    """
    result = classify_lazily(model, images, labels, options)
    return result if "written" in result else result | {"predictions": list(result["predictions"])}


def classify_lazily(
    model: PathLike | Model,
    images: Source | Sequence[Source],
    labels: str | Sequence[str] | None,
    options: dict[str, Any],
) -> dict[str, Any]:
    """Its predictions are made as they are read, since a thousand scores for each image would fill the memory."""
    requested = ClassifyOptions.parse(options)
    given = None if labels is None else label_names(labels, requested.decoding())
    requested.require("--calibrate fits the thresholds", not requested.calibrate, "threshold")
    requested.require("it belongs to --calibrate", requested.calibrate, "label_column", "label_level", "class_names")
    requested.require("labelling uses no captions or groups", False, "text_column", "group")
    if given is not None:
        check_labels(given, multi_label=True)  # Whether one is enough depends on the model.
    if requested.out is not None:
        check_target(requested.out)
    unlabelled = requested.replace(label_column=None, label_level=None, class_names=None)
    image_refs, skipped = read_images(as_list(images), unlabelled)
    encoder = with_cache(open_dual_encoder(model, requested, image_refs), fills=True)
    requested.require("only a trained classifier rejects images", encoder.head, "reject")
    if encoder.head is not None and encoder.head.is_multi_label:
        requested = requested.replace(multi_label=True)
    requested.require("it belongs to --multi-label", requested.multi_label, "calibrate")
    names = list(encoder.labels_or_own(given))
    all_scores = encoder.classify_each(image_refs, names, requested.multi_label, requested.templates)
    thresholds = _thresholds(encoder, names, requested)

    def predict(image: ImageRef, judged: tuple[dict[str, float], bool]) -> dict[str, Any]:
        scores, is_unfamiliar = judged
        passed = [label for label, score in scores.items() if score >= thresholds[label]]
        chosen = passed if requested.multi_label else passed[:1]
        if is_unfamiliar and requested.reject:
            chosen = []
        if requested.top is not None:
            scores = {label: scores[label] for label in (*islice(scores, requested.top), *chosen)}
        familiarity = {} if encoder.head is None else {"unfamiliar": is_unfamiliar}
        return image.names | {"label": chosen[0] if chosen else None, "labels": chosen, "scores": scores} | familiarity

    predictions = map(predict, image_refs, all_scores)
    result = {"thresholds": thresholds, "skipped": [asdict(entry) for entry in skipped]}
    if requested.out is None:
        return {"predictions": predictions} | result
    top = min(requested.top or 1, len(names))
    return write_predictions(requested.out, image_refs, predictions, requested.multi_label, top) | result


def _thresholds(encoder: BaseEncoder, names: list[str], options: ClassifyOptions) -> dict[str, float]:
    if options.calibrate is None:
        default = 0.5 if options.multi_label else 0.0
        return dict.fromkeys(names, default if options.threshold is None else options.threshold)
    dataset = read_dataset(options.calibrate, options)
    positives = {(sample.image.key, sample.label) for sample in dataset.samples}
    is_true = np.array([[(image.key, name) in positives for name in names] for image in dataset.images])
    for name, column in zip(names, is_true.T, strict=True):
        if column.all() or not column.any():
            raise InputError(f"To fit a threshold for '{name}', {options.calibrate} needs images with and without it.")
    scores = np.empty(is_true.shape)
    for row, (scored, _) in enumerate(encoder.classify_each(dataset.images, names, True, options.templates)):
        scores[row] = [scored[name] for name in names]
    return dict(zip(names, map(best_f1_threshold, scores.T, is_true.T), strict=True))
