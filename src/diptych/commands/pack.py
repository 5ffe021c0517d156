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
from diptych.data.splits.holdout import own_part
from diptych.data.workers import default_workers, map_ahead
from diptych.errors import InputError
from diptych.files import refuse_used, staged
from diptych.options import as_list


def pack(data: Source | Sequence[Source], *, out: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Write sources as resized WebDataset shards, a sample for each row. Returns what `diptych pack --json` prints."""
    settings, target, sources = PackOptions.parse(options), Path(os.path.realpath(out)), group_sources(as_list(data))
    _check_free(target)
    wholes = [
        inspect_source(one, settings, need_text=None, secondary=len(sources) > 1, streams=True) for one in sources
    ]
    for whole in wholes:
        warn_of_reading(whole, whole.name)
    settings.require("the data has no split of its own", any(whole.splits for whole in wholes), "part")
    skipped = [entry for whole in wholes for entry in whole.skipped]
    parts = [_part(whole, settings) for whole in wholes]
    classes = {name: number for number, name in enumerate(union(parts).classes)}
    value_range = fit_range(union(parts).images) if settings.value_range is None else parse_range(settings.value_range)
    if value_range is not None:
        console.note("Images of over 8 bits are scaled from {:g} for black to {:g} for white.".format(*value_range))
    with staged(target) as draft:
        draft.mkdir()
        resized = _resized(parts, settings, value_range, skipped)
        counts = write_shards(
            draft, (members_of(*one, classes, settings.group) for one in resized), settings.shard_size
        )
        write_manifest(draft, counts, settings.size, list(classes), value_range)
        _check_free(target)
    warn_of_skipped(skipped, union(wholes).name)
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


def _part(whole: Dataset, settings: PackOptions) -> Dataset:
    refuse_empty(whole)
    if whole.splits and settings.part is None:
        console.note(f"Packing the train split of {whole.name}. --part chooses another.")
    return whole if settings.part == "all" else own_part(whole, settings.part or "train")


def _resized(
    parts: list[Dataset], settings: PackOptions, value_range: Range | None, skipped: list[Skipped]
) -> Iterator[tuple[Sample, bytes]]:
    """Rows in memory come shuffled, since a reader can shuffle shards only piece by piece."""

    def resize(sample: Sample) -> tuple[Sample, bytes]:
        return sample, resized_jpeg(sample, settings.size, settings.quality, value_range)

    def usable(found: Iterator[Sample | Skipped]) -> Iterator[Sample]:
        for one in found:
            if isinstance(one, Sample):
                yield one
            else:
                skipped.append(one)

    workers, samples, spool = default_workers(settings.workers), union(parts).samples, Spool()
    # An image with several captions is resized once, and waits on disk for its rows.
    distinct, stored = {sample.image.key: sample for sample in samples}, {}
    with console.progress("Resizing", len(distinct), "images") as meter:
        for sample, jpeg in map_ahead(resize, distinct.values(), workers):
            stored[sample.image.key] = spool.add(jpeg)
            meter.advance()
    for row in np.random.default_rng(settings.seed).permutation(len(samples)):
        yield samples[row], stored[samples[row].image.key].read()
    for part in parts:
        if part.stream is not None:
            yield from map_ahead(resize, usable(read_stream(part.stream, workers)), workers)
