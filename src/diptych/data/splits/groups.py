"""The units of a dataset: what has to stay on one side of a split, and what an interval resamples."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from diptych.data.dataset import Dataset, Sample
from diptych.data.media.sketches import stacked
from diptych.data.splits.near_copies import components, group_copies
from diptych.data.text.corpus import Corpus, Example

Part = TypeVar("Part", bound=Dataset | Corpus)
Rows = Sequence[Sample | Example]


def rows_of(part: Dataset | Corpus) -> Rows:
    return part.samples if isinstance(part, Dataset) else part.examples


def sketches_of(rows: Rows) -> dict[str, bytes]:
    """By key. Sentences and stored regions have none."""
    return {row.key: row.sketch for row in rows if row.sketch}


def copies_among(rows: Rows) -> dict[str, int]:
    """By key, a number that near copies share."""
    sketches = sketches_of(rows)
    return dict(zip(sketches, group_copies(stacked(list(sketches.values()))).groups.tolist(), strict=True))


def units_of(rows: Rows, copies: Mapping[str, int]) -> dict[str, str]:
    """For each key, the name of its unit. Near copies and the rows of a group are one unit, also through each other."""
    # The mark sorts before every hash, so a unit is known by a group's name, which outlasts any of its images.
    pairs = {(row.key, f"#{row.group}") for row in rows if row.group}
    firsts: dict[int, str] = {}
    pairs |= {(row.key, firsts.setdefault(copies[row.key], row.key)) for row in rows if row.key in copies}
    keys = dict.fromkeys(row.key for row in rows)
    names = sorted({*keys, *(name for _, name in pairs)})
    places = {name: place for place, name in enumerate(names)}
    links = np.array([(places[first], places[second]) for first, second in pairs], np.int64).reshape(-1, 2)
    roots = components(len(names), links).tolist()
    return {key: names[roots[places[key]]] for key in keys}


def with_keys(part: Part, keys: set[str], name: str) -> Part:
    """Of the rows that are in memory."""
    if isinstance(part, Dataset):
        return part.with_images(keys, name)  # type: ignore[return-value]
    return Corpus(name, [example for example in part.examples if example.key in keys])  # type: ignore[return-value]
