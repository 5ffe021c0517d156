"""JSON files: lines or a list of objects, read one by one; or one object, whose layout is recognised."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from diptych.data.tables.json_layouts import table_of_document
from diptych.data.tables.table import Number, Table, table_of_objects
from diptych.data.text.files import MAX_LINE_CHARACTERS, TextFile
from diptych.errors import InputError

MAX_KEYS = 1000
MAX_DOCUMENT_CHARACTERS = 1_000_000_000
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

# Numbers stay as they were typed, so that a label 1.10 is not read as 1.1.
DECODER = json.JSONDecoder(parse_int=str, parse_float=Number, parse_constant=lambda _: None)
_BETWEEN_ITEMS = re.compile(r"\s*,?\s*")

Objects = Iterator[tuple[int, dict[str, Any]]]


def read_json_table(file: TextFile) -> Table:
    start = next(file.pieces()).lstrip()
    if start.startswith("["):
        return _table(lambda: _items(file), file, "a JSON list", "item")
    first_line, _, rest = start.partition("\n")
    if file.suffix in JSON_SUFFIXES[1:] or (rest.strip() and first_line.rstrip().endswith("}")):
        return _table(lambda: _lines(file), file, "JSON Lines", "line")
    return table_of_document(_document(file), str(file.path))


def _table(objects: Callable[[], Objects], file: TextFile, kind: str, unit: str) -> Table:
    keys: dict[str, Any] = {}
    for _, record in objects():
        keys |= record
        if len(keys) > MAX_KEYS:
            raise InputError(f"{file.path} has over {MAX_KEYS:,} different keys. Use the same keys in every {unit}.")
    return table_of_objects(objects, keys, f"{kind}, {file.encoding}", unit)


def _lines(file: TextFile) -> Objects:
    for number, line in enumerate(map(str.strip, file.lines()), start=1):
        if line:
            try:
                value, end = DECODER.raw_decode(line)
                if end < len(line):
                    raise json.JSONDecodeError("Extra data", line, end)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{file.path}, line {number} is not valid JSON ({_cause(error)}). "
                    "JSON Lines has one whole object on each line."
                ) from error
            if not isinstance(value, dict):
                raise InputError(f"{file.path}, line {number} is not a JSON object. JSON Lines has one on each line.")
            yield number, value


def _items(file: TextFile) -> Objects:
    pieces = file.pieces()
    text = next(pieces).lstrip()
    position = 1
    number = 1
    while True:
        gap = _BETWEEN_ITEMS.match(text, position)
        begin = gap.end() if gap else position
        if text.startswith("]", begin):
            if text[begin + 1 :].strip() or any(map(str.strip, pieces)):
                raise InputError(f"{file.path} goes on after the end of its JSON list. Keep one list in a file.")
            return
        try:
            value, position = DECODER.raw_decode(text, begin)
        except (ValueError, RecursionError) as error:
            # The item may only be cut off by the end of this piece.
            more = next(pieces, "") if len(text) - begin < MAX_LINE_CHARACTERS else ""
            if not more or isinstance(error, RecursionError):
                raise InputError(
                    f"{file.path}, item {number} is not valid JSON ({_cause(error)}), or is over the limit of "
                    f"{MAX_LINE_CHARACTERS:,} characters."
                ) from error
            text = text[position:] + more
            position = 0
            continue
        if not isinstance(value, dict):
            raise InputError(
                f'{file.path}, item {number} is not an object. Write each as {{"image": "a.jpg", "caption": "..."}}.'
            )
        yield number, value
        number += 1


def _document(file: TextFile) -> dict[str, Any]:
    pieces = []
    length = 0
    for piece in file.pieces():  # The size on disk says little of a gzipped file.
        pieces.append(piece)
        length += len(piece)
        if length > MAX_DOCUMENT_CHARACTERS:
            raise InputError(f"{file.path} is over the limit of 1 GB for one JSON object. Save it as JSON Lines.")
    text = "".join(pieces)
    pieces.clear()
    try:
        document = DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        place = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"{file.path}{place} is not valid JSON ({_cause(error)}).") from error
    if not isinstance(document, dict):
        raise InputError(f"{file.path} holds neither a list of objects nor an object.")
    return document


def _cause(error: Exception) -> str:
    return error.msg if isinstance(error, json.JSONDecodeError) else "nested too deeply"
