"""`diptych eval`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from diptych import console
from diptych.data.dataset import Dataset, union
from diptych.data.language import unreadable_language_warning
from diptych.data.reading import read_dataset
from diptych.data.sources import Source, is_hub_dataset, name_of, split_cap
from diptych.data.split import own_part
from diptych.data.templates import resolve_templates
from diptych.engine.checkpoints import step_of
from diptych.engine.launching import launch, must_launch
from diptych.engine.processes import joined
from diptych.engine.run_folder import RunFolder, RunRecord
from diptych.errors import InputError
from diptych.evaluation.dividing import DividedEmbedder
from diptych.evaluation.matching import score_matching
from diptych.files import digest
from diptych.models.encoder import Encoder
from diptych.workflows.config import EvalOptions
from diptych.workflows.loading import open_encoder
from diptych.workflows.sets import divide


def evaluate(model: str | os.PathLike[str] | Encoder, data: Source, **options: Any) -> dict[str, Any]:
    """Score a model on captions (recall), labels (accuracy) or both. Returns what `diptych eval --json` prints."""
    settings = EvalOptions.parse(options)
    settings.require("it belongs to --part", settings.part not in (None, "all"), "holdout", "group")
    if must_launch(settings):
        if isinstance(model, Encoder):
            raise InputError("A loaded model cannot be handed to other processes. Pass its folder.")
        name = name_of(data) if is_hub_dataset(data) else os.fspath(data)
        return launch(evaluate, settings, model=os.fspath(model), data=name)
    with joined(settings):
        return _evaluate(model, data, settings)


def _evaluate(model: str | os.PathLike[str] | Encoder, data: Source, settings: EvalOptions) -> dict[str, Any]:
    record = _record_of(model) if settings.part not in (None, "all") else None
    if record is not None:
        settings = settings.with_defaults(holdout=record.resolved["holdout"], group=record.resolved["group"])
    templates = resolve_templates(settings.templates)
    source, cap = split_cap(data)
    whole = read_dataset(source, settings, streams=settings.part not in (None, "all"))
    settings.require(f"{whole.name} has no captions", whole.has_captions, "protocol")
    settings.require(f"{whole.name} has no labels", whole.classes, "templates", "class_names")
    dataset = _part(whole, settings, record).capped(cap)
    encoder = open_encoder(model, settings.device, settings.precision, settings.workers)
    if warning := unreadable_language_warning([sample.caption for sample in dataset.samples], encoder.tokenizer):
        console.warn(warning)
    scores = score_matching(DividedEmbedder(encoder), dataset, templates, settings.protocol)
    return scores.values | {"skipped": [asdict(entry) for entry in whole.skipped]}


def _record_of(model: str | os.PathLike[str] | Encoder) -> RunRecord | None:
    if isinstance(model, Encoder):
        return None
    folder = Path(model)
    run = folder.parent if folder.name == "model" else folder if step_of(folder) is None else folder.parent.parent
    return RunFolder(run).record()


def _part(dataset: Dataset, settings: EvalOptions, record: RunRecord | None) -> Dataset:
    if settings.part is None and dataset.splits:
        dataset = own_part(dataset, "test", "val")
        console.note(f"Scoring {dataset.name}. --part chooses another.")
    if settings.part is None or settings.part == "all":
        return dataset
    if settings.part in dataset.splits - {"train"}:
        return own_part(dataset, settings.part)
    division = divide([dataset], settings.holdout)
    train = division.sources[0]
    part = {"train": train, "val": division.val, "test": division.test or division.val}[settings.part]
    if part is None:
        raise InputError(f"{dataset.name} has no held-out part: it is too small, or --holdout was 0. Leave --part out.")
    if record is not None and not {part.fingerprint, digest(part.fingerprint)} & set(record.inputs.values()):
        console.warn(f"This is not the {settings.part} part that the run used, so it may have been trained on.")
    if part.stream is not None:
        console.note(f"Scoring the first {len(part.samples):,} training rows only.")
    return union([part])
