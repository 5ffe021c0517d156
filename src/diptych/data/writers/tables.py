"""Writing rows to a new table. No file is ever replaced."""

import codecs
import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import BinaryIO

from diptych.console import printable
from diptych.data.media.images import ImageRef
from diptych.errors import InputError
from diptych.files import fill_new, is_text, write_new

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".json")
_ROWS_AT_ONCE = 1024
Rows = Sequence[Mapping[str, object]]


def check_target(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"--out {path} must end in {', '.join(_SUFFIXES[:-1])} or .json.")
    if os.path.lexists(path):
        raise InputError(f"{path} exists. Move it, or give another --out.")


def write_table(path: Path, rows: Rows, for_people: bool = True) -> None:
    """Without the byte-order mark of a table `for_people`, Excel misreads other scripts. A scorer may trip over it."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        content = json.dumps(rows, indent=1).encode()
    elif suffix == ".jsonl":
        content = json_lines(rows)
    elif suffix == ".parquet":
        content = _parquet(rows)
    else:
        content = delimited(rows, "," if suffix == ".csv" else "\t", for_people)
    if not write_new(path, content):
        raise InputError(f"{path} has appeared meanwhile, and was left as it is. Give another --out.")


def stream_table(path: Path, columns: Mapping[str, type], rows: Iterable[Mapping[str, object]]) -> None:
    """Rows are written as they come, and the table gets its name when it is whole. A `list` holds strings."""
    suffix = path.suffix.lower()
    coming = iter(rows)
    batches = iter(lambda: list(islice(coming, _ROWS_AT_ONCE)), [])

    def fill(draft: Path) -> None:
        with draft.open("wb") as file:
            if suffix == ".parquet":
                _stream_parquet(file, columns, batches)
            elif suffix == ".jsonl":
                file.writelines(map(json_lines, batches))
            elif suffix == ".json":
                file.write(b"[")
                for number, row in enumerate(coming):
                    file.write((",\n" if number else "\n").encode() + json.dumps(row).encode())
                file.write(b"\n]\n")
            else:
                delimiter = "," if suffix == ".csv" else "\t"
                file.write(codecs.BOM_UTF8 + _lines([[_inert(name, " ") for name in columns]], delimiter))
                file.writelines(_lines(_cells(batch, list(columns)), delimiter) for batch in batches)

    if not fill_new(path, fill):
        raise InputError(f"{path} has appeared meanwhile, and was left as it is. Give another --out.")


def delimited(rows: Rows, delimiter: str, for_people: bool = True, columns: Sequence[str] = ()) -> bytes:
    """`columns` come first, even if there is no row."""
    header = list(dict.fromkeys(chain(columns, *rows)))
    return (codecs.BOM_UTF8 if for_people else b"") + _lines([header, *_cells(rows, header)], delimiter)


def _cells(rows: Rows, header: Sequence[str]) -> Iterator[list[object]]:
    return ([_inert(row.get(name), "./" if name == "image" else " ") for name in header] for row in rows)


def _lines(rows: Iterable[Sequence[object]], delimiter: str) -> bytes:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def json_lines(rows: Rows) -> bytes:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode(errors="backslashreplace")


def path_from(folder: Path, image: ImageRef) -> str:
    """A table names its images from its own folder, so that it can be trained on."""
    name = image.source
    if isinstance(image.location, Path):
        name = os.path.abspath(image.location)
        with suppress(ValueError):  # On Windows, another drive.
            resolved = image.location.parent.resolve() / image.location.name
            name = PurePath(os.path.relpath(resolved, folder.resolve())).as_posix()
    return name if is_text(name) else printable(name)


def _inert(cell: object, lead: str) -> object:
    """A spreadsheet would run a cell that begins like a formula."""
    if isinstance(cell, list):
        return json.dumps(cell, ensure_ascii=False) if cell else ""
    return lead + cell if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _stream_parquet(file: BinaryIO, columns: Mapping[str, type], batches: Iterable[Rows]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    kinds = {
        str: pa.string(),
        float: pa.float64(),
        int: pa.int64(),
        bool: pa.bool_(),
        bytes: pa.binary(),
        list: pa.list_(pa.string()),
    }
    schema = pa.schema([(name, kinds[kind]) for name, kind in columns.items()])
    with pq.ParquetWriter(file, schema) as writer:
        for batch in batches:
            writer.write_table(pa.Table.from_pylist(batch, schema))


def _parquet(rows: Rows) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = dict.fromkeys(name for row in rows for name in row)
    content = io.BytesIO()
    pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in columns}), content)
    return content.getvalue()
