"""Writing rows to a new table. No file is ever replaced."""

import csv
import io
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from diptych.console import printable
from diptych.data.media.images import ImageRef
from diptych.errors import InputError
from diptych.files import is_text, write_new

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".json")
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


def delimited(rows: Rows, delimiter: str, for_people: bool = True) -> bytes:
    text = io.StringIO()
    header = list(dict.fromkeys(name for row in rows for name in row))
    cells = ([_inert(row.get(name), "./" if name == "image" else " ") for name in header] for row in rows)
    csv.writer(text, delimiter=delimiter).writerows([header, *cells])
    return text.getvalue().encode("utf-8-sig" if for_people else "utf-8", "backslashreplace")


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
    return lead + cell if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _parquet(rows: Rows) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = dict.fromkeys(name for row in rows for name in row)
    content = io.BytesIO()
    pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in columns}), content)
    return content.getvalue()
