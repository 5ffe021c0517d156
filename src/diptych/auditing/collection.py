"""What is audited: data that is still to be embedded, or an index."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from diptych import console
from diptych.data.config import DataOptions
from diptych.data.dataset import Dataset, Sample, Skipped
from diptych.data.media.images import ImageRef, UnreadableImageError, inspect_image
from diptych.data.reading import announced, read_dataset
from diptych.data.rows import ALL_ROLES, paired, split_named
from diptych.data.sources.names import Source
from diptych.data.splits.parts import part_of
from diptych.data.tables.cells import with_cells
from diptych.data.tables.columns import assign_roles
from diptych.data.workers import default_workers, map_ahead
from diptych.indexing.cells import texts_in
from diptych.indexing.store import Hit, Index
from diptych.metrics.ranks import Embeddings


def read_collection(sources: list[Source], held_out: dict[str, Source], options: DataOptions) -> Dataset:
    """Every row's split is train, val or test, or else every row's is empty."""
    read = partial(read_dataset, options=options, need_text=None, secondary=True, tabler=with_cells)
    wholes = [read(source, secondary=len(sources) > 1) for source in sources]
    parts = {split: part_of(source, read, split, "val", "test") for split, source in held_out.items()}
    usual = "train" if parts or any(whole.splits for whole in wholes) else ""
    samples = [replace(row, split=row.split if whole.splits else usual) for whole in wholes for row in whole.samples]
    samples += [replace(row, split=split) for split, part in parts.items() for row in part.samples]
    every = [*wholes, *parts.values()]
    skipped = [entry for dataset in every for entry in dataset.skipped]
    return Dataset(" + ".join(dataset.name for dataset in every), samples, _classes(samples), skipped)


def read_index(folder: Path, options: DataOptions) -> tuple[Dataset, Embeddings]:
    """With the embeddings of its images. Its columns play the roles that they would in a table."""
    index = Index(folder)
    columns = index.manifest.columns
    roles = assign_roles(columns, options, str(folder), False, {*ALL_ROLES, "split"} - {"image"})
    used = {columns[place] for place in roles.values()}
    hits = list(index.shown_rows())
    files = {(hit.image, hit.key): hit for hit in hits}
    images: dict[tuple[str, str], ImageRef | str] = {}
    with console.progress("Checking images", len(files), "files") as meter:
        for name, image in zip(
            files, map_ahead(_inspect, files.values(), default_workers(options.workers)), strict=True
        ):
            images[name] = image
            meter.advance()

    def texts(cells: dict[str, Any], role: str) -> list[str]:
        found = [text for name, place in roles.items() if role in name for text in texts_in(cells.get(columns[place]))]
        return found or [""]

    samples = []
    skipped = []
    embeddings = {}
    for hit in hits:
        if isinstance(image := images[hit.image, hit.key], str):
            skipped.append(Skipped(hit.image, image))
            continue
        embeddings[image.key] = hit.embedding
        group = texts(hit.columns, "group")[0]
        split = split_named(texts(hit.columns, "split")[0]) if "split" in roles else ""
        pairs = paired(texts(hit.columns, "text"), texts(hit.columns, "label"))
        cells = {name: cell for name, cell in hit.columns.items() if name not in used}
        samples += [Sample(image, caption, label, group, split, cells=cells) for caption, label in pairs]
    dataset = announced(Dataset(str(folder), samples, _classes(samples), skipped))
    if not dataset.splits:
        dataset = replace(dataset, samples=[replace(sample, split="") for sample in samples])
    return dataset, np.array([embeddings[image.key] for image in dataset.images], np.float32)


def _inspect(hit: Hit) -> ImageRef | str:
    """Or why its embedding cannot be used."""
    try:
        image = inspect_image(hit.image, Path(hit.image) if hit.copy is None else hit.copy)
    except UnreadableImageError as error:
        return error.reason
    is_current = hit.copy is not None or image.key == hit.key
    return image if is_current else "it has changed since it was indexed; run `diptych index` again"


def _classes(samples: list[Sample]) -> list[str]:
    return sorted({sample.label for sample in samples} - {""})
