"""`diptych pack`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from diptych import console
from diptych.commands.config import PackOptions
from diptych.data.checking import read_stream
from diptych.data.dataset import Dataset, Sample, Skipped, union
from diptych.data.media.extents import Spool
from diptych.data.media.value_ranges import fit_range, parse_range
from diptych.data.media.viewing import Range
from diptych.data.reading import inspect_source, refuse_empty, warn_of_reading, warn_of_skipped
from diptych.data.shards.writing import members_of, resized_jpeg, write_manifest, write_shards
from diptych.data.sources.names import Source, group_sources
from diptych.data.splits.holdout import named_split
from diptych.data.workers import default_workers, map_ahead
from diptych.errors import InputError
from diptych.files import refuse_used, staged
from diptych.options import as_list


def pack(data: Source | Sequence[Source], *, out: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Write sources as resized WebDataset shards, a sample for each row. Returns what `diptych pack --json` prints."""
    requested = PackOptions.parse(options)
    target = Path(os.path.realpath(out))
    sources = group_sources(as_list(data))
    _check_free(target)
    datasets = [
        inspect_source(source, requested, need_text=None, secondary=len(sources) > 1, streams=True)
        for source in sources
    ]
    for dataset in datasets:
        warn_of_reading(dataset, dataset.name)
    requested.require("the data has no split of its own", any(dataset.splits for dataset in datasets), "part")
    skipped = [entry for dataset in datasets for entry in dataset.skipped]
    parts = [_part(dataset, requested) for dataset in datasets]
    classes = {name: number for number, name in enumerate(union(parts).classes)}
    value_range = (
        fit_range(union(parts).images) if requested.value_range is None else parse_range(requested.value_range)
    )
    if value_range is not None:
        console.note("Images of over 8 bits are scaled from {:g} for black to {:g} for white.".format(*value_range))
    with staged(target) as draft:
        draft.mkdir()
        resized = _resized(parts, requested, value_range, skipped)
        members = (members_of(sample, jpeg, classes, requested.group) for sample, jpeg in resized)
        counts = write_shards(draft, members, requested.shard_size)
        write_manifest(draft, counts, requested.size, list(classes), value_range)
        _check_free(target)
    warn_of_skipped(skipped, union(datasets).name)
    return {
        "out": os.fspath(out),
        "samples": sum(counts.values()),
        "shards": len(counts),
        "bytes": sum((target / name).stat().st_size for name in counts),
        "skipped": [asdict(entry) for entry in skipped],
    }


def _check_free(target: Path) -> None:
    refuse_used(target)
    if target == Path.cwd():
        raise InputError(f"--out {target} is in use. Give a new folder.")


def _part(dataset: Dataset, options: PackOptions) -> Dataset:
    refuse_empty(dataset)
    if dataset.splits and options.part is None:
        console.note(f"Packing the train split of {dataset.name}. --part chooses another.")
    return dataset if options.part == "all" else named_split(dataset, options.part or "train")


def _resized(
    parts: list[Dataset], options: PackOptions, value_range: Range | None, skipped: list[Skipped]
) -> Iterator[tuple[Sample, bytes]]:
    """Rows in memory come shuffled, since a reader can shuffle shards only piece by piece."""

    def resize(sample: Sample) -> tuple[Sample, bytes]:
        return sample, resized_jpeg(sample, options.size, options.quality, value_range)

    def usable(rows: Iterator[Sample | Skipped]) -> Iterator[Sample]:
        for row in rows:
            if isinstance(row, Sample):
                yield row
            else:
                skipped.append(row)

    workers = default_workers(options.workers)
    samples = union(parts).samples
    spool = Spool()
    # An image with several captions is resized once, and waits on disk for its rows.
    distinct = {sample.image.key: sample for sample in samples}
    stored = {}
    with console.progress("Resizing", len(distinct), "images") as meter:
        for sample, jpeg in map_ahead(resize, distinct.values(), workers):
            stored[sample.image.key] = spool.add(jpeg)
            meter.advance()
    for row in np.random.default_rng(options.seed).permutation(len(samples)):
        yield samples[row], stored[samples[row].image.key].read()
    for part in parts:
        if part.stream is not None:
            yield from map_ahead(resize, usable(read_stream(part.stream, workers)), workers)
