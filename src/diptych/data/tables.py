"""CSV, TSV and JSON Lines files as rows of cells."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diptych.data.text_files import read_text
from diptych.errors import InputError

MAX_CELL_CHARACTERS = 100_000
MAX_JSON_LINE_CHARACTERS = 10_000_000
MAX_ROWS_ABOVE_HEADER = 50

_SEPARATORS = {",": "comma", "\t": "tab", ";": "semicolon", "|": "bar"}
_UNREAD_FORMATS = (".parquet", ".xlsx", ".xls", ".ods", ".tar", ".zip", ".gz", ".arrow")
_ROW_INSIDE_CELL = re.compile(r"\n[^\n]*\.(jpe?g|png|webp|gif|tiff?|bmp|avif)([,;|\t]|$)", re.IGNORECASE)

HeaderScore = Callable[[Sequence[str]], int]
Record = tuple[int, list[Any]]  # the line on which it starts, and its cells


@dataclass(frozen=True)
class Table:
    columns: list[str]
    records: list[Record]
    description: str


def read_table(path: Path, header_score: HeaderScore) -> Table:
    """Read a table. The header is the early row that `header_score` rates highest."""
    if path.suffix.lower() in _UNREAD_FORMATS:
        raise InputError(f"Cannot read {path}: save the table as CSV, TSV or JSON Lines.")
    text, encoding = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty. It needs a header and a row for each picture.")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith("{"):
        return Table(*_read_json_lines(text, path), f"JSON Lines, {encoding}")
    separator, header_line, columns = _find_header(text, header_score)
    records = [record for record in _read_delimited(text, separator, path) if record[0] > header_line]
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(columns) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(columns)}. "
                f"Put double quotes around text that contains a {_SEPARATORS[separator]}."
            )
        cells.extend([""] * (len(columns) - len(cells)))
    # Files that were joined end to end repeat their header.
    records = [record for record in records if [cell.strip("\ufeff ") for cell in record[1]] != columns]
    return Table(columns, records, f"{_SEPARATORS[separator]}-separated, {encoding}")


def _find_header(text: str, header_score: HeaderScore) -> tuple[str, int, list[str]]:
    start = text[:MAX_CELL_CHARACTERS]
    candidates = []
    for separator in _SEPARATORS:
        for line, cells in itertools.islice(_records(start, separator, strict=False), MAX_ROWS_ABOVE_HEADER):
            columns = [cell.strip() for cell in cells]
            if not columns[0].lower().startswith("sep="):
                # Without any known name, the first row that splits is what the error message lists.
                rating = header_score(columns), sum(map(bool, columns)) > 1, -line, len(columns)
                candidates.append((rating, (separator, line, columns)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else (",", 1, [])


def _read_delimited(text: str, separator: str, path: Path) -> list[Record]:
    records: list[Record] = []
    try:
        for line, cells in _records(text, separator, strict=True):
            if any("\n" in cell and _ROW_INSIDE_CELL.search(cell) for cell in cells):
                raise _BadRecordError(line, "a quoted cell swallows the rows below it")
            records.append((line, cells))
    except _BadRecordError as error:
        if separator == "\t":
            # Most programs that write tab-separated files do not escape quotes.
            lines = enumerate(text.split("\n"), start=1)
            return [(number, line.split("\t")) for number, line in lines if line.strip()]
        raise InputError(
            f"{path}, line {error.args[0]}: {error.args[1]}. Close the cell's quotes, double any quote inside it, "
            f"and keep it under {MAX_CELL_CHARACTERS:,} characters."
        ) from error
    return records


class _BadRecordError(Exception):
    """Holds the record's first line and the cause."""


def _records(text: str, separator: str, strict: bool) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _BadRecordError(line, str(error)) from error


def _read_json_lines(text: str, path: Path) -> tuple[list[str], list[Record]]:
    objects = []
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        if len(line) > MAX_JSON_LINE_CHARACTERS:
            raise InputError(f"{path}, line {number} is over the limit of {MAX_JSON_LINE_CHARACTERS:,} characters.")
        try:
            # Numbers stay as they were typed, so that a label 1.10 is not read as 1.1.
            value = json.loads(line.lstrip("\ufeff"), parse_int=str, parse_float=str, parse_constant=lambda _: None)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else "nested too deeply"
            raise InputError(
                f"{path}, line {number} is not valid JSON ({cause}). JSON Lines has one whole object on each line."
            ) from error
        if not isinstance(value, dict):
            raise InputError(f"{path}, line {number} is not a JSON object. JSON Lines has one object on each line.")
        objects.append((number, value))
    columns = list(dict.fromkeys(key for _, value in objects for key in value))
    if len(columns) > 1000:
        raise InputError(f"{path} has {len(columns):,} different keys. Use the same keys on every line.")
    return columns, [(number, [value.get(column) for column in columns]) for number, value in objects]
