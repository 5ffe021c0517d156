"""A source's rows as entries of an index, with all of the user's columns. No picture is opened."""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from diptych.data.columns import assign_roles
from diptych.data.config import DataOptions
from diptych.data.dataset import Skipped
from diptych.data.extents import Extent, Location, Spool
from diptych.data.listing import list_rows
from diptych.data.reading import refuse_web_addresses, source_name
from diptych.data.rows import Listing, Problem, Row
from diptych.data.sources import Source
from diptych.data.table_rows import list_table
from diptych.data.tables.table import Table
from diptych.errors import InputError
from diptych.files import digest

MOST_COLUMNS = 1000


@dataclass(frozen=True)
class Entry:
    image: str  # an absolute path, or the name of a picture inside a table or a shard
    location: Location
    stamp: str  # changes whenever the content may have
    cells: Mapping[str, Any]

    @cached_property
    def id(self) -> str:
        return digest(self.image, self.stamp, json.dumps(self.cells))


def list_entries(sources: Sequence[Source], options: DataOptions) -> tuple[list[Entry], list[Skipped]]:
    """Equal rows count once, and a picture's rows stand together."""
    entries: dict[str, Entry] = {}
    skipped = []
    for source in sources:
        name = source_name(source)
        listing = list_rows(source, options, len(sources) > 1, ("image",), tabler=_with_cells)[0]
        if "image" not in listing.roles:
            raise InputError(f"{name} has no column of pictures. {listing.hint}")
        refuse_web_addresses(listing, name)
        for row in listing.rows:
            if isinstance(entry := _entry(row, listing), str):
                skipped.append(Skipped(row.source or name, entry + listing.place_of(row)))
            else:
                entries[entry.id] = entry
    return sorted(entries.values(), key=lambda one: one.image), skipped


def columns_of(entries: Sequence[Entry]) -> list[str]:
    columns = list(dict.fromkeys(name for entry in entries for name in entry.cells))
    if len(columns) > MOST_COLUMNS:
        raise InputError(f"The data has {len(columns):,} columns, and an index keeps at most {MOST_COLUMNS:,}.")
    return columns


def _entry(row: Row, listing: Listing) -> Entry | str:
    """Or why there is none."""
    if row.lack or isinstance(row.content, Problem):
        return row.lack
    location = listing.locate(row.source) if row.content is None else row.content
    cells = row.cells
    if cells is None:
        cells = {name: text for name, text in (("caption", row.caption), ("label", row.label)) if text}
    if not isinstance(location, Path):
        return Entry(row.source, location, digest(location.read() if isinstance(location, Extent) else location), cells)
    try:
        status = location.stat()
    except (OSError, ValueError) as error:
        return "file not found" if isinstance(error, FileNotFoundError | ValueError) else str(error.strerror)
    # A program may put a file's time of change back, but not that of its status.
    return Entry(
        os.path.abspath(location), location, f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}", cells
    )


def _with_cells(
    table: Table, path: Path | None, options: DataOptions, secondary: bool, wanted: Collection[str], spool: Spool
) -> Listing:
    listing = list_table(table, path, options, secondary, wanted, spool)
    if "image" not in listing.roles:
        return listing
    image = assign_roles(table.columns, options, str(path), secondary, wanted, table.pictures)["image"]
    places = [place for place, name in enumerate(table.columns) if place != image and name not in table.pictures]
    names = list(_distinct([table.columns[place] for place in places]))
    # With the picture's column, the same records count as empty as in the listing.
    for row, (_, cells) in zip(listing.rows, table.select([image, *places]), strict=True):
        row.cells = {name: _plain(cell) for name, cell in zip(names, cells[1:], strict=True)}
    return listing


def _distinct(names: Sequence[str]) -> Iterator[str]:
    used = set(names) | {""}
    for place, name in enumerate(names):
        number, own = 1, name
        while own in used and (number > 1 or not name or names.index(name) < place):
            number += 1
            own = f"{name or 'column'} {number}"
        used.add(own)
        yield own


def _plain(cell: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    if isinstance(cell, dict):
        return {str(name): _plain(one) for name, one in cell.items()}
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, float) and cell - cell != 0:
        return None if cell != cell else str(cell)
    return cell if cell is None or isinstance(cell, str | int | float) else str(cell)
