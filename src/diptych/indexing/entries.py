"""A source's rows as entries of an index, with all of the user's columns. No image is opened."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from diptych.data.config import DataOptions
from diptych.data.dataset import Skipped
from diptych.data.media.extents import Extent, Location
from diptych.data.media.images import absolute_name
from diptych.data.media.raster import DECODING_VERSION
from diptych.data.reading import refuse_web_addresses, source_name, warn_of_reading
from diptych.data.rows import Problem, Row
from diptych.data.sources.listing import list_rows
from diptych.data.sources.names import Source, is_hub_dataset, is_url, name_of
from diptych.data.sources.walking import unused_kinds
from diptych.data.tables.cells import as_json, with_cells
from diptych.errors import InputError
from diptych.files import digest
from diptych.indexing.cells import Typed, type_cells

MOST_COLUMNS = 1000
Identity = tuple[str, str]  # of an image


@dataclass(frozen=True)
class Entry:
    source: str
    image: str  # an absolute path, or the name of an image inside a table or a shard
    location: Location
    stamp: str  # changes whenever the content may have
    cells: Mapping[str, Any]
    typed: Mapping[str, Typed] = field(default_factory=dict)

    @cached_property
    def id(self) -> str:
        return digest(self.source, self.image, self.stamp, json.dumps([self.cells, self.typed, DECODING_VERSION]))


@dataclass
class Listed:
    sources: list[str]
    entries: list[Entry] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    unused: list[dict[str, Any]] = field(default_factory=list)


def identity_of(image: str, stamp: str) -> Identity:
    """A file is known by its path. Names inside tables recur, so there the stamp counts too, which is a hash."""
    return image, "" if ":" in stamp else stamp


def place_of(source: Source) -> str:
    """By which an index knows a source when it is given again."""
    name = name_of(source)
    return name if is_hub_dataset(source) or is_url(name) else absolute_name(Path(os.path.expanduser(name)))


def list_entries(sources: Sequence[Source], options: DataOptions) -> Listed:
    listed = Listed(list(map(place_of, sources)))
    for source, place in zip(sources, listed.sources, strict=True):
        name = source_name(source)
        listing = list_rows(source, options, len(sources) > 1, ("image",), tabler=with_cells)[0]
        if "image" not in listing.roles:
            raise InputError(f"{name} has no column of images. {listing.hint}")
        refuse_web_addresses(listing, name)
        warn_of_reading(listing, name)
        listed.unused += unused_kinds(listing.unused)
        for row in listing.rows:
            if isinstance(entry := _entry(place, row, listing.locate), str):
                listed.skipped.append(Skipped(row.source or name, entry + listing.place_of(row)))
            else:
                listed.entries.append(entry)
    return listed


def entries_of_files(files: Sequence[str], columns: Sequence[Mapping[str, Any]] | None) -> Listed:
    """For Python's callers. Each file is a source of its own, as on the command line."""
    cells: Sequence[Mapping[str, Any]]
    if columns is None:
        cells = [{}] * len(files)
    elif isinstance(columns, Mapping):
        cells = [columns]
    else:
        cells = columns
    if not files or len(cells) != len(files) or not all(isinstance(file_cells, Mapping) for file_cells in cells):
        raise InputError("Give the paths of images and, if they have columns, a dict for each.")
    listed = Listed(list(map(place_of, files)))
    for place, file_cells in zip(listed.sources, cells, strict=True):
        entry = _entry(place, Row(place, content=Path(place), cells=as_json(dict(file_cells))), Path)
        if isinstance(entry, str):
            raise InputError(f"Cannot read the image {place}: {entry}.")
        listed.entries.append(entry)
    return listed


def with_types(entries: Sequence[Entry], known_forms: Mapping[str, Sequence[str]] | None = None) -> list[Entry]:
    """Each source is read on its own, unless the entries continue rows that have `known_forms`."""
    typed = [dict[str, Typed]() for _ in entries]
    places = defaultdict(list)
    for place, entry in enumerate(entries):
        for column in entry.cells:
            places[entry.source if known_forms is None else "", column].append(place)
    for (_, column), column_places in places.items():
        cells = [entries[place].cells[column] for place in column_places]
        typed_cells = type_cells(cells, (known_forms or {}).get(column, ()))
        for place, typed_cell in zip(column_places, typed_cells, strict=True):
            typed[place][column] = typed_cell
    return [
        replace(entry, typed={column: by_column[column] for column in entry.cells})
        for entry, by_column in zip(entries, typed, strict=True)
    ]


def _entry(source: str, row: Row, locate: Callable[[str], Path]) -> Entry | str:
    """Or why there is none."""
    if row.lack or isinstance(row.content, Problem):
        return row.lack
    location = locate(row.source) if row.content is None else row.content
    cells = row.cells
    if cells is None:
        cells = {name: text for name, text in (("caption", row.caption), ("label", row.label)) if text}
    if not isinstance(location, Path):
        content = location.read() if isinstance(location, Extent) else location
        return Entry(source, row.source, location, digest(content), cells)
    try:
        status = location.stat()
    except (OSError, ValueError) as error:
        return "file not found" if isinstance(error, FileNotFoundError | ValueError) else str(error.strerror)
    # A program may put a file's time of change back, but not that of its status.
    stamp = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
    return Entry(source, absolute_name(location), location, stamp, cells)
