"""Label Studio's exports: tasks with their annotations, the cells of its CSV, and its addresses of images."""

import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from diptych.data.tables.table import Table, table_of_objects
from diptych.data.text.prose import json_in

# It puts eight random digits before an upload's name. Without them, this is a path like any other.
_ADDRESS = re.compile(r"(?:https?://[^/]+)?/data/(?:local-files/?\?d=|upload/(?:\d+/)?(?=[0-9a-f]{8}-))(.+)")


def table_of_tasks(table: Table) -> Table | None:
    """A row for each task, with its data, its labels and its texts. None for any other table."""
    if not {"data", "annotations"} <= set(table.columns):
        return None
    rows = []
    for number, (data, annotations) in table.select([table.columns.index(name) for name in ("data", "annotations")]):
        if not isinstance(data, dict):
            return None
        values = list(_values(annotations))
        annotated = {"label": _labels(values), "caption": _texts(values)}
        rows.append((number, data | {name: texts for name, texts in annotated.items() if texts}))
    columns = dict.fromkeys(name for _, row in rows for name in row)
    return table_of_objects(lambda: rows, columns, f"Label Studio's tasks in {table.description}", table.unit)


def plain_cell(cell: Any) -> Any:
    """Several choices, texts or boxes stand in one cell as JSON. Any other cell stays as it is."""
    value = json_in(cell) if isinstance(cell, str) else cell
    values = _objects(value if isinstance(value, list) else [value])
    return _labels(values) or _texts(values) or cell


def path_in(address: str) -> str:
    """Label Studio serves a file under an address that holds its path."""
    match = _ADDRESS.fullmatch(address) if "/data/" in address else None
    return unquote(match[1], errors="surrogateescape") if match and not os.path.exists(address) else address


def _values(annotations: Any) -> Iterator[dict[str, Any]]:
    done = [annotation for annotation in _objects(annotations) if not annotation.get("was_cancelled")]
    ground_truth = [annotation for annotation in done if annotation.get("ground_truth")]
    for annotation in ground_truth or done:
        for result in _objects(annotation.get("result")):
            yield from _objects([result.get("value")])


def _labels(values: list[dict[str, Any]]) -> list[str]:
    labels = []
    for value in values:
        for kind, listed in value.items():
            if isinstance(listed, list) and (kind in ("choices", "taxonomy") or kind.endswith("labels")):
                # A taxonomy gives a path, whose leaf is the label.
                labels += [item[-1] if isinstance(item, list) and item else item for item in listed]
    return list(dict.fromkeys(label for label in labels if isinstance(label, str)))


def _texts(values: list[dict[str, Any]]) -> list[str]:
    return [text for value in values if isinstance(value.get("text"), list) for text in value["text"]]


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
