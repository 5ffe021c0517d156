"""A source beside the main one, such as --val: its own part, and the cap after its name."""

from collections.abc import Callable
from dataclasses import replace

from diptych.data.config import DataOptions
from diptych.data.dataset import Dataset
from diptych.data.reading import read_dataset
from diptych.data.sources.names import Source, split_cap
from diptych.data.splits.holdout import named_split


def read_part(source: Source, options: DataOptions, *splits: str, need_text: bool | None = True) -> Dataset:
    return part_of(source, reader_beside(options, need_text), *splits)


def reader_beside(options: DataOptions, need_text: bool | None) -> Callable[[Source], Dataset]:
    return lambda source: read_dataset(source, options, need_text=need_text, secondary=True)


def part_of(source: Source, read: Callable[[Source], Dataset], *splits: str) -> Dataset:
    """If it has a split of its own, the first of `splits` that it has."""
    source, cap = split_cap(source)
    part = named_split(read(source), *splits)
    return part if cap is None else replace(part.capped(cap), name=f"{part.name}:{cap}")
