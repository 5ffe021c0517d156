"""`diptych audit`."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from diptych.auditing.collection import read_collection, read_index
from diptych.auditing.duplicates import find_duplicates
from diptych.auditing.findings import Findings
from diptych.auditing.neighbours import MOST_EXACT, nearest_neighbours
from diptych.auditing.quality import measure_quality, problems_of
from diptych.auditing.suspects import (
    FEWEST_TO_COMPARE,
    Judged,
    Suspect,
    find_outliers,
    suspect_captions,
    suspect_labels,
)
from diptych.auditing.writing import PAGE_FILE, audit_result, write_audit
from diptych.commands.config import AuditOptions
from diptych.commands.loading import open_dual_encoder, require_same_space, with_cache
from diptych.data.dataset import Dataset
from diptych.data.sources.names import Source, group_sources, is_hub_dataset
from diptych.data.splits.groups import units_of
from diptych.data.workers import default_workers
from diptych.errors import InputError
from diptych.files import refuse_used, staged
from diptych.indexing.manifest import Manifest, is_index
from diptych.methods.classifier.data import is_multi_label
from diptych.methods.classifier.examples import Examples, label_table
from diptych.methods.classifier.folds import deal_folds
from diptych.methods.classifier.selection import Selection
from diptych.metrics.ranks import Embeddings
from diptych.models.base_encoder import BaseEncoder
from diptych.models.config import DEFAULT_MODEL
from diptych.models.encoder import Encoder
from diptych.models.labelling import embed_classes
from diptych.options import as_list

_NEIGHBOURS = 12


def audit(data: Source | Sequence[Source], *, out: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Find what is wrong with a dataset or an index, and change neither. Returns what `diptych audit --json` prints."""
    started = time.monotonic()
    requested = AuditOptions.parse(options)
    folder = Path(os.path.abspath(out))
    refuse_used(folder)
    dataset, embeddings, encoder = _embedded(as_list(data), requested)
    findings = examine(dataset, embeddings, encoder, default_workers(requested.workers))
    result = audit_result(findings) | {"approximate": len(embeddings) > MOST_EXACT}
    with staged(folder) as draft:
        draft.mkdir()
        cleaned = write_audit(draft, folder, findings, result, requested.group)
        if not draft.is_relative_to(folder):
            refuse_used(folder)  # Auditing takes a while, and `staged` would replace what has appeared since.
    places = {"cleaned": str(Path(out) / cleaned), "report": str(Path(out) / PAGE_FILE)}
    return result | places | {"seconds": round(time.monotonic() - started, 1)}


def _embedded(sources: list[Source], options: AuditOptions) -> tuple[Dataset, Embeddings, BaseEncoder | None]:
    if not sources:
        raise InputError("Give the data to audit: tables, folders, shards or an index.")
    indexes = [Path(source) for source in sources if not is_hub_dataset(source) and is_index(Path(source))]
    if not indexes:
        held_out = {split: source for split in ("val", "test") if (source := getattr(options, split)) is not None}
        dataset = read_collection(group_sources(sources), held_out, options)
        encoder = _open(options.encoder or DEFAULT_MODEL, options)
        return dataset, encoder.embed_images(dataset.images), encoder
    if len(sources) > 1:
        raise InputError("Audit an index by itself.")
    unused = "val test images image_column label_level sheet encoding class_names".split()
    options.require("an index holds its rows already", False, *unused)
    options.require("nothing is embedded", options.encoder, "device", "precision")
    own = None if options.encoder is None else _open(options.encoder, options)
    if own is not None:
        require_same_space(own, Manifest.read(indexes[0]), indexes[0])
    return *read_index(indexes[0], options), own


def _open(name: str, options: AuditOptions) -> BaseEncoder:
    encoder = open_dual_encoder(name, options.replace(encoder=None), [])
    if isinstance(encoder, Encoder) and encoder.runtime.int8 is None:
        encoder = encoder.with_int8(encoder.suits_int8(texts_too=False))
    return with_cache(encoder, fills=True)


def examine(dataset: Dataset, embeddings: Embeddings, encoder: BaseEncoder | None, workers: int) -> Findings:
    images = dataset.images
    neighbours = nearest_neighbours(torch.from_numpy(embeddings), _NEIGHBOURS, is_exact=len(images) <= MOST_EXACT)
    qualities = measure_quality(images, workers)
    problems = problems_of(qualities)
    groups, originals = find_duplicates(images, neighbours, qualities, problems, workers)
    numbers = np.empty(len(images), np.int64)
    for number, group in enumerate(groups):
        numbers[group] = number
    too_few = f"it takes {FEWEST_TO_COMPARE} images" if len(images) < FEWEST_TO_COMPARE else ""
    no_encoder = "give the index's model as --encoder, to have them embedded" if encoder is None else ""
    reasons = {
        "Leaks": "" if dataset.splits else "the data has no splits; give --val or --test",
        "Suspect labels": too_few if len(dataset.classes) > 1 else "the data has no two classes",
        "Suspect captions": too_few or no_encoder if dataset.has_captions else "the data has no captions",
        "Outliers": too_few,
    }
    labels = [] if reasons["Suspect labels"] else _wrong_labels(dataset, embeddings, numbers, encoder)
    if labels is None:
        reasons["Suspect labels"] = "it takes a class with two images, and two groups"
    captions = [] if reasons["Suspect captions"] or not encoder else suspect_captions(dataset, embeddings, encoder)
    outliers = [] if too_few else find_outliers(neighbours, torch.from_numpy(numbers))
    not_checked = {title: reason for title, reason in reasons.items() if reason}
    return Findings(dataset, groups, originals, qualities, problems, labels or [], captions, outliers, not_checked)


def _wrong_labels(
    dataset: Dataset, embeddings: Embeddings, groups: np.ndarray, encoder: BaseEncoder | None
) -> list[Suspect] | None:
    """By cross-validation, in which an image's duplicates are held out with it. None if nothing can be held out."""
    labelled = dataset.where(lambda sample: bool(sample.label))
    places = torch.tensor([dataset.places[image.key] for image in labelled.images])
    classes = dataset.classes
    names = (
        None if encoder is None else torch.from_numpy(embed_classes(encoder.embed_texts, classes, encoder.templates))
    )
    views = torch.from_numpy(embeddings)[None, places]
    examples = Examples(views, label_table(labelled, classes), len(classes), is_multi_label(labelled), names)
    units = units_of(labelled.samples, dict(zip(dataset.places, groups.tolist(), strict=True)))
    folds = deal_folds(examples, list(units.values()), 0, keeps_classes=False)
    if folds.max() < 1 or examples.counts(torch.arange(len(examples))).max() < 2:
        return None
    parts = Selection(examples, folds, 0).out_of_fold()
    judged = (Judged(places[rows], logits, examples.has(rows), counts) for rows, logits, counts in parts)
    return suspect_labels(judged, classes, examples.is_multi_label)
