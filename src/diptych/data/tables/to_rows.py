"""A table's cells as rows."""

import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from diptych.console import counted
from diptych.data.config import DataOptions
from diptych.data.media.extents import Spool
from diptych.data.rows import BadCellError, Listing, Row, cell_texts, clean, paired, split_named
from diptych.data.sources.locating import find_locator
from diptych.data.tables.columns import MORE_TEXT, assign_roles, list_columns
from diptych.data.tables.label_studio import path_in, plain_cell
from diptych.data.tables.table import Table
from diptych.data.text.prose import is_data, json_in
from diptych.errors import InputError

_ROLES = ("image", "text", "label", "group", "split", "by")
_NOTHING = [""]
_ROWS_PROBED = 200
_ONE_HOT = {"0": False, "1": True}
_ESCAPED_BYTES = re.compile("[^\ud800-\udfff]{0,4096}([\udc80-\udcff][^\ud800-\udfff]{0,4096}){1,255}")
_FRACTION = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*")


def list_table(
    table: Table, path: Path | None, options: DataOptions, secondary: bool, wanted: Collection[str], spool: Spool
) -> Listing:
    """`path` is None for a table in memory."""
    name = "the dataset" if path is None else str(path)
    is_one_hot = path is not None and path.name.lower() == "_classes.csv"  # whose classes may be called text or label
    sought = {*wanted, "split"}
    if is_one_hot:
        sought -= {"text", "label", "split"}
    roles = assign_roles(table.columns, options, name, secondary, sought, table.images)
    rows = _read_rows(table, roles, name, spool) if roles else []
    _refuse_data(rows, table, roles, options, name)
    used = ", ".join(f"{role} column '{table.columns[place]}'" for role, place in roles.items())
    kinds = set(roles)
    lacks_labels = "label" in wanted and kinds & {"image", "text", "label"} == {"image"}
    if lacks_labels and (labels := _one_hot(table, roles, 1 if is_one_hot else 2)):
        rows = [replace(row, label=label) for row in rows for label in labels[row.line] or _NOTHING]
        kinds.add("label")
        used += ", a column of 0 and 1 for each label"
    locator = find_locator(rows, path, options.images, secondary)
    hint = f"{list_columns(table.columns)} Name them with --image-column and --text-column or --label-column."
    description = f"{table.description}; {used}{locator.description}"
    remarks = [*table.remarks, *locator.remarks]
    files = [path] if path else []
    if options.text_column is None and (odd := [row for row in rows if _is_odd_caption(row.caption)]):
        remarks.append(
            f"{name} has numbers or JSON in place of {counted(len(odd), 'caption')}, such as "
            f"'{odd[0].caption[:60]}' ({table.unit} {odd[0].line}). They are read as they are."
        )
    return Listing(rows, frozenset(kinds), description, hint, locator, table.unit, remarks, files)


def _read_rows(table: Table, roles: dict[str, int], name: str, spool: Spool) -> list[Row]:
    rows: list[Row] = []
    image, text, label, group, split, by = (list(roles).index(role) if role in roles else None for role in _ROLES)
    previous = ""
    more_texts = [place for place, role in enumerate(roles) if role.startswith(MORE_TEXT)]
    for line, cells in table.select(list(roles.values())):
        try:
            image_cell = None if image is None else cells[image]
            content = None
            if isinstance(image_cell, bytes | dict):
                image_cell, content = _embedded(image_cell)
            source = path_in(one_name(image_cell))
            if not source and content is not None:
                source = f"{Path(name).name}, {table.unit} {line}"
            if source == previous:
                source = previous  # An image's rows share a single string.
            previous = source
            captions = _NOTHING if text is None else cell_texts(plain_cell(cells[text]))
            if more_texts:
                captions = [*captions, *(caption for place in more_texts for caption in cell_texts(cells[place]))]
                captions = list(filter(None, captions)) or _NOTHING
            labels = _NOTHING if label is None else cell_texts(plain_cell(cells[label]))
            group_name = "" if group is None else sys.intern(clean(one_text(cells[group])))
            split_name = "" if split is None else sys.intern(split_named(one_text(cells[split])))
            by_value = "" if by is None else sys.intern(clean(one_text(cells[by])))
        except BadCellError as error:
            raise InputError(f"{name}, {table.unit} {line} {error}.") from error
        extent = None if content is None else spool.add(content)
        for caption, class_name in paired(captions, labels):
            rows.append(Row(source, caption, class_name, group_name, split_name, line, extent, by=by_value))
    return rows


def _refuse_data(rows: list[Row], table: Table, roles: Mapping[str, int], options: DataOptions, name: str) -> None:
    """A column that was chosen by its name alone may hold something else. The user can still name it."""
    captions = [row for row in rows[:: 1 + len(rows) // _ROWS_PROBED] if row.caption]
    odd_captions = [row for row in captions if is_data(row.caption)]
    is_chance = len(odd_captions) < 3 and all(row.caption.isdecimal() for row in odd_captions)  # as "1984" may be
    if options.text_column is None and 2 * len(odd_captions) > len(captions) and not is_chance:
        column = table.columns[roles["text"]]
        row = odd_captions[0]
        other = f"--label-column '{table.columns[roles['label']]}'" if "label" in roles else "another column"
        raise InputError(
            f"The column '{column}' of {name} holds numbers or JSON, such as '{row.caption[:60]}' ({table.unit} "
            f"{row.line}). Name {other} instead, or pass --text-column '{column}' if those are its captions."
        )
    lines = {row.label: row.line for row in reversed(rows) if row.label}
    odd_labels = [label for label in lines if json_in(label) is not None]
    if len(lines) > max(2, len(rows) / 2) and all(map(is_data, lines)):  # Measurements seldom recur, as classes do.
        odd_labels += filter(_FRACTION.fullmatch, lines)
    if options.label_column is None and odd_labels:
        column = table.columns[roles["label"]]
        label = min(odd_labels, key=lines.__getitem__)
        raise InputError(
            f"The column '{column}' of {name} holds measurements or JSON, such as '{label[:60]}' ({table.unit} "
            f"{lines[label]}). Put class names there, or pass --label-column '{column}' if those are its classes."
        )


def _is_odd_caption(caption: str) -> bool:
    return bool(caption) and not caption[0].isalpha() and not caption.isdecimal() and is_data(caption)


def _one_hot(table: Table, roles: Mapping[str, int], fewest: int) -> dict[int, list[str]]:
    """Each record's labels, if all other columns hold nothing but 0 and 1, as in Roboflow's `_classes.csv`."""
    places = [place for place, column in enumerate(table.columns) if column and place not in roles.values()]
    if len(places) < fewest:
        return {}
    labels = {}
    for line, cells in table.select(places):
        marks = [_ONE_HOT.get(str(cell).strip()) for cell in cells]
        if None in marks:
            return {}
        columns = [table.columns[place] for place, is_set in zip(places, marks, strict=True) if is_set]
        labels[line] = [clean(column) for column in columns if column != "Unlabeled"]  # Roboflow's word for none
    return labels


def one_name(cell: Any) -> str:
    """A file's name. JSON escapes a byte that is not UTF-8 as half of a surrogate pair."""
    is_escaped = isinstance(cell, str) and not cell.isascii() and _ESCAPED_BYTES.fullmatch(cell)
    return cell.strip() if is_escaped else one_text(cell)


def one_text(cell: Any) -> str:
    texts = cell_texts(cell)
    if len(texts) > 1:
        raise BadCellError("has a list where one value is expected. Give each its own row")
    return texts[0]


def _embedded(cell: bytes | dict[str, Any]) -> tuple[Any, bytes | None]:
    """An image's name, if it has one, and its content, if the table holds it."""
    if isinstance(cell, bytes):
        return None, cell
    if not cell.keys() & {"bytes", "path"} or not isinstance(cell.get("bytes"), bytes | None):
        raise BadCellError("has a nested value where an image's path is expected")
    return cell.get("path"), cell.get("bytes")
