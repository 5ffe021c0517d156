"""VCR's JSON Lines, with a file of boxes for each image."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from diptych.data.config import DataOptions
from diptych.data.details import MOST_BOXES, Box, Details, Mention, Text, plain
from diptych.data.rows import Listing, Problem, Row
from diptych.data.sources.locating import find_locator
from diptych.data.tables.columns import list_columns
from diptych.data.tables.table import Table
from diptych.errors import InputError, first_line
from diptych.files import read_json


def list_vcr(table: Table, path: Path, options: DataOptions, secondary: bool, reads_boxes: bool) -> Listing:
    if options.group is not None and options.group not in table.columns and not secondary:
        raise InputError(f"{path} has no column '{options.group}' (--group). {list_columns(table.columns)}")
    rows = []
    box_files = []
    for line, cells in table.select(range(len(table.columns))):
        record = dict(zip(table.columns, cells, strict=True))
        try:
            details = _details(record)
        except (KeyError, ValueError, TypeError, IndexError) as error:
            raise InputError(f"{path}, line {line} is not a VCR question: {first_line(error)}.") from error
        group = str(record.get(options.group or "") or "")
        by = str(record.get(options.by_column or "") or "")
        rows.append(Row(str(record["img_fn"]), plain(details.text), group=group, line=line, details=details, by=by))
        box_files.append(str(record.get("metadata_fn") or ""))
    locate = find_locator(rows, path, options.images, secondary)
    boxes_of = lru_cache(maxsize=1024)(_boxes)
    if reads_boxes:
        for row, name in zip(rows, box_files, strict=True):
            boxes = boxes_of(name, locate)
            if isinstance(boxes, Problem):
                row.content = boxes
            else:
                row.details = replace(row.details, boxes=boxes)
    roles = {"image", "text", "choices"}
    if "answer_label" in table.columns:
        roles.add("answer")
    return Listing(
        rows,
        frozenset(roles),
        f"VCR{locate.description}",
        "It has no answer_label.",
        locate,
        remarks=[*table.remarks, *locate.remarks],
    )


def _details(record: dict[str, Any]) -> Details:
    def text(tokens: list[Any]) -> Text:
        parts: list[str | Mention] = []
        for token in [tokens] if isinstance(tokens, str) else tokens:
            if not isinstance(token, list):
                parts.append(str(token))
                continue
            for place, box in enumerate(token):
                if int(box) < 0:
                    raise IndexError("an object's number is negative")
                if place > 0:
                    parts.append("and")
                parts.append(Mention(int(box), str(record["objects"][int(box)])))
        return tuple(parts)

    def label(kind: str) -> int | None:
        place = record.get(f"{kind}_label")
        if place is not None and not 0 <= int(place) < len(record[f"{kind}_choices"]):
            raise IndexError(f"{kind}_label names no choice")
        return None if place is None else int(place)

    return Details(
        str(record["annot_id"]),
        "vcr",
        text=text(record["question"]),
        choices=tuple(map(text, record["answer_choices"])),
        choice=label("answer"),
        rationales=tuple(map(text, record.get("rationale_choices") or ())),
        rationale=label("rationale"),
        knowledge=text(record.get("knowledge") or []),
    )


def _boxes(name: str, locate: Callable[[str], Path]) -> tuple[Box, ...] | Problem:
    """As fractions of the image."""
    if not name or not locate(name).is_file():
        return Problem(f"its file of boxes, '{name}', is not found")
    try:
        described = read_json(locate(name))
        sides = [float(described["width"]), float(described["height"])] * 2
        boxes = [
            [float(value) / side for value, side in zip(box[:4], sides, strict=True)] for box in described["boxes"]
        ]
    except (KeyError, ValueError, TypeError, ZeroDivisionError):
        return Problem(f"{name} is not JSON with boxes, a width and a height")
    if len(boxes) > MOST_BOXES:
        return Problem(f"{name} has over the limit of {MOST_BOXES:,} boxes")
    return tuple(tuple(min(1.0, max(0.0, value)) for value in box) for box in boxes)
