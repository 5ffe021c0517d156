"""`diptych eval`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from diptych import console
from diptych.data.dataset import Dataset, read_dataset
from diptych.data.language import unreadable_language_warning
from diptych.data.split import split_dataset
from diptych.data.templates import resolve_templates
from diptych.engine.recipes import split_cap
from diptych.engine.run_folder import RunFolder, RunRecord
from diptych.errors import InputError
from diptych.evaluation.matching import score_matching
from diptych.files import digest
from diptych.models.encoder import Encoder
from diptych.models.loading import open_encoder
from diptych.workflows.config import EvalOptions


def evaluate(model: str | os.PathLike[str] | Encoder, data: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Score a model on captions (recall), labels (accuracy) or both. Returns what `diptych eval --json` prints."""
    settings = EvalOptions.parse(options)
    settings.require("it belongs to --part", settings.part != "all", "holdout", "group")
    record = _record_of(model) if settings.part != "all" else None
    if record is not None:
        settings = settings.with_defaults(holdout=record.resolved["holdout"], group=record.resolved["group"])
    templates = resolve_templates(settings.templates)
    path, cap = split_cap(os.fspath(data))
    whole = read_dataset(Path(path), settings)
    settings.require(f"{path} has no captions", whole.has_captions, "protocol")
    settings.require(f"{path} has no labels", whole.classes, "templates", "class_names")
    dataset = _part(whole, settings, record).capped(cap)
    encoder = open_encoder(model, settings.device, settings.precision, settings.workers)
    if warning := unreadable_language_warning([sample.caption for sample in dataset.samples], encoder.tokenizer):
        console.warn(warning)
    scores = score_matching(encoder, dataset, templates, settings.protocol)
    return scores.values | {"skipped": [asdict(entry) for entry in whole.skipped]}


def _record_of(model: str | os.PathLike[str] | Encoder) -> RunRecord | None:
    if isinstance(model, Encoder):
        return None
    folder = Path(model)
    return RunFolder(folder.parent if folder.name == "model" else folder).record()


def _part(dataset: Dataset, settings: EvalOptions, record: RunRecord | None) -> Dataset:
    if settings.part == "all":
        return dataset
    split = split_dataset(dataset, settings.holdout)
    part = {"train": split.train, "val": split.val, "test": split.test or split.val}[settings.part]
    if part is None:
        raise InputError(f"{dataset.name} has no held-out part: it is too small, or --holdout was 0. Leave --part out.")
    if record is not None and not {part.fingerprint, digest(part.fingerprint)} & set(record.inputs.values()):
        console.warn(f"This is not the {settings.part} part that the run used, so it may have been trained on.")
    return part
