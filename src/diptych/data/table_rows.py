"""A table's cells as rows."""

import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from diptych.data.columns import MORE_TEXT, assign_roles, list_columns
from diptych.data.config import DataOptions
from diptych.data.extents import Spool
from diptych.data.locating import find_locator
from diptych.data.rows import BadCellError, Listing, Row, cell_texts, clean, paired, split_named
from diptych.data.tables.table import Table
from diptych.errors import InputError

_ROLES = ("image", "text", "label", "group", "split")
_NOTHING = [""]


def list_table(
    table: Table, path: Path | None, options: DataOptions, secondary: bool, wanted: Collection[str], spool: Spool
) -> Listing:
    """`path` is None for a table in memory."""
    name = "the dataset" if path is None else str(path)
    roles = assign_roles(table.columns, options, name, secondary, {*wanted, "split"}, table.pictures)
    rows = _read_rows(table, roles, name, spool) if roles else []
    locate, found_in = find_locator(rows, path, options.images, secondary)
    used = ", ".join(f"{role} column '{table.columns[place]}'" for role, place in roles.items())
    hint = f"{list_columns(table.columns)} Name them with --image-column and --text-column or --label-column."
    return Listing(rows, frozenset(roles), f"{table.description}; {used}{found_in}", hint, locate, table.unit)


def _read_rows(table: Table, roles: dict[str, int], name: str, spool: Spool) -> list[Row]:
    rows: list[Row] = []
    image, text, label, group, split = (list(roles).index(role) if role in roles else None for role in _ROLES)
    previous, more = "", [place for place, role in enumerate(roles) if role.startswith(MORE_TEXT)]
    for line, cells in table.select(list(roles.values())):
        try:
            picture, content = None if image is None else cells[image], None
            if isinstance(picture, bytes | dict):
                picture, content = _embedded(picture)
            source = one_text(picture) or ("" if content is None else f"{Path(name).name}, {table.unit} {line}")
            source = previous = previous if source == previous else source  # one string for a picture's rows
            captions = _NOTHING if text is None else cell_texts(cells[text])
            if more:
                captions = [*captions, *(one for place in more for one in cell_texts(cells[place]))]
                captions = list(filter(None, captions)) or _NOTHING
            labels = _NOTHING if label is None else cell_texts(cells[label])
            unit = "" if group is None else sys.intern(clean(one_text(cells[group])))
            part = "" if split is None else sys.intern(split_named(one_text(cells[split])))
        except BadCellError as error:
            raise InputError(f"{name}, {table.unit} {line} {error}.") from error
        extent = None if content is None else spool.add(content)
        for caption, class_name in paired(captions, labels):
            rows.append(Row(source, caption, class_name, unit, part, line, extent))
    return rows


def one_text(cell: Any) -> str:
    texts = cell_texts(cell)
    if len(texts) > 1:
        raise BadCellError("has a list where one value is expected. Give each its own row")
    return texts[0]


def _embedded(cell: bytes | dict[str, Any]) -> tuple[Any, bytes | None]:
    """A picture's name, if it has one, and its content, if the table holds it."""
    if isinstance(cell, bytes):
        return None, cell
    if not cell.keys() & {"bytes", "path"} or not isinstance(cell.get("bytes"), bytes | None):
        raise BadCellError("has a nested value where a picture's path is expected")
    return cell.get("path"), cell.get("bytes")
