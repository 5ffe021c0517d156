"""A table's other columns, for the commands that keep them."""

import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from diptych.data.config import DataOptions
from diptych.data.media.extents import Spool
from diptych.data.rows import Listing
from diptych.data.tables.columns import assign_roles
from diptych.data.tables.label_studio import plain_cell
from diptych.data.tables.table import Table
from diptych.data.tables.to_rows import list_table
from diptych.data.text.prose import json_in


def with_cells(
    table: Table, path: Path | None, options: DataOptions, secondary: bool, wanted: Collection[str], spool: Spool
) -> Listing:
    """As `list_table`. Each row gets the cells of the columns that play none of the `wanted` roles."""
    listing = list_table(table, path, options, secondary, wanted, spool)
    if "image" not in listing.roles:
        return listing
    roles = assign_roles(table.columns, options, str(path), secondary, wanted, table.images)
    used = {place for role, place in roles.items() if any(name in role for name in wanted)}
    places = [place for place, name in enumerate(table.columns) if place not in used and name not in table.images]
    names = list(_distinct([table.columns[place] for place in places]))
    cells = {
        line: {name: as_json(_unwrapped(cell)) for name, cell in zip(names, record[1:], strict=True)}
        for line, record in table.select([roles["image"], *places])
    }
    for row in listing.rows:
        row.cells = cells.get(row.line, {})
    return listing


def _unwrapped(cell: Any) -> Any:
    """Label Studio's CSV wraps several choices in an object that says nothing else."""
    value = json_in(cell) if isinstance(cell, str) else None
    return plain_cell(cell) if isinstance(value, dict) and len(value) == 1 else cell


def _distinct(names: Sequence[str]) -> Iterator[str]:
    used = set(names) | {""}
    for place, name in enumerate(names):
        number = 1
        unique = name
        while unique in used and (number > 1 or not name or names.index(name) < place):
            number += 1
            unique = f"{name or 'column'} {number}"
        used.add(unique)
        yield unique


def as_json(cell: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(cell, list | tuple):
        return list(map(as_json, cell))
    if isinstance(cell, dict):
        return {str(name): as_json(value) for name, value in cell.items()}
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, float) and not math.isfinite(cell):
        return None if math.isnan(cell) else str(cell)
    return cell if cell is None or isinstance(cell, str | int | float) else str(cell)
