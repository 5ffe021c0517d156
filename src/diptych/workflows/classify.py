"""`diptych classify`."""

import csv
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from diptych.data.reading import read_dataset, read_pictures
from diptych.data.sources import Source
from diptych.data.text_files import read_lines
from diptych.errors import InputError
from diptych.metrics.calibration import best_f1_threshold
from diptych.models.encoder import Encoder
from diptych.models.labelling import check_labels
from diptych.options import as_list
from diptych.workflows.config import ClassifyOptions
from diptych.workflows.loading import open_loaded

PathLike = str | os.PathLike[str]


def classify(
    model: PathLike | Encoder, images: Source | Sequence[Source], *, labels: str | Sequence[str], **options: Any
) -> dict[str, Any]:
    """Label pictures, given as files, folders or tables. Returns what `diptych classify --json` prints.

    `labels` is a list, names separated by commas, or a .txt file with one on each line.
    """
    settings, names = ClassifyOptions.parse(options), _label_names(labels)
    settings.require("it belongs to --multi-label", settings.multi_label, "calibrate")
    settings.require("--calibrate fits the thresholds", not settings.calibrate, "threshold")
    settings.require("it belongs to --calibrate", settings.calibrate, "label_column", "class_names")
    settings.require("labelling uses no captions or groups", False, "text_column", "group")
    check_labels(names, settings.multi_label)
    pictures, skipped = read_pictures(as_list(images), settings.replace(label_column=None, class_names=None))
    encoder = open_loaded(Encoder, model, settings, pictures)
    thresholds = _thresholds(encoder, names, settings)
    scored = encoder.classify(pictures, names, multi_label=settings.multi_label, templates=settings.templates)
    predictions = []
    for picture, scores in zip(pictures, scored, strict=True):
        passed = [label for label, score in scores.items() if score >= thresholds[label]]
        chosen = passed if settings.multi_label else passed[:1]
        predictions.append(
            {"source": picture.name, "label": chosen[0] if chosen else None, "labels": chosen, "scores": scores}
        )
    return {"predictions": predictions, "thresholds": thresholds, "skipped": [asdict(entry) for entry in skipped]}


def _label_names(labels: str | Sequence[str]) -> list[str]:
    if not isinstance(labels, str):
        return list(labels)
    if labels.lower().endswith(".txt") and "," not in labels:
        return read_lines(Path(labels))
    return [
        name.strip() for name in next(csv.reader([" ".join(labels.split())], skipinitialspace=True), []) if name.strip()
    ]


def _thresholds(encoder: Encoder, names: list[str], settings: ClassifyOptions) -> dict[str, float]:
    if settings.calibrate is None:
        usual = 0.5 if settings.multi_label else 0.0
        return dict.fromkeys(names, usual if settings.threshold is None else settings.threshold)
    dataset = read_dataset(settings.calibrate, settings)
    true = {(sample.picture.key, sample.label) for sample in dataset.samples}
    is_true = np.array([[(picture.key, name) in true for name in names] for picture in dataset.pictures])
    for name, column in zip(names, is_true.T, strict=True):
        if column.all() or not column.any():
            raise InputError(
                f"To fit a threshold for '{name}', {settings.calibrate} needs pictures with and without it."
            )
    scored = encoder.classify(dataset.pictures, names, multi_label=True, templates=settings.templates)
    return {
        name: best_f1_threshold(np.array([scores[name] for scores in scored]), column)
        for name, column in zip(names, is_true.T, strict=True)
    }
