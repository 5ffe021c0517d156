"""Captions on disk: a table, COCO's result JSON, or a side file for each picture. No file is ever replaced."""

import csv
import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from diptych.console import printable
from diptych.data.images import Picture
from diptych.data.sources import Source, name_of
from diptych.data.text_files import read_text
from diptych.errors import InputError
from diptych.files import write_new

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".json")
_COCO_NAME = re.compile(r"(?:COCO_\w+_)?(\d{1,18})")


def check_target(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"--out {path} must end in {', '.join(_SUFFIXES[:-1])} or, for COCO's results, .json.")
    if os.path.lexists(path):
        raise InputError(f"{path} exists. Move it, or give another --out.")


def write_captions(path: Path, pictures: Sequence[Picture], captions: Sequence[str], sources: Sequence[Source]) -> None:
    """A table names its pictures from its own folder, so that it can be trained on."""
    suffix = path.suffix.lower()
    rows = [{"image": _from(path.parent, one), "caption": text} for one, text in zip(pictures, captions, strict=True)]
    if suffix == ".json":
        ids = _coco_ids(pictures, sources)
        results = [{"image_id": one, "caption": text} for one, text in zip(ids, captions, strict=True)]
        content = json.dumps(results, indent=1).encode()
    elif suffix == ".jsonl":
        content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    elif suffix == ".parquet":
        content = _parquet(rows)
    else:
        text = io.StringIO()
        cells = ([_inert(row["image"], "./"), _inert(row["caption"], " ")] for row in rows)
        csv.writer(text, delimiter="," if suffix == ".csv" else "\t").writerows([["image", "caption"], *cells])
        content = text.getvalue().encode("utf-8-sig")  # Without the mark, Excel misreads other scripts.
    if not write_new(path, content):
        raise InputError(f"{path} has appeared meanwhile, and was left as it is. Give another --out.")


def side_file(picture: Picture) -> Path:
    """photo.txt, or photo.jpg.txt where that is the user's way."""
    if not isinstance(picture.location, Path):
        raise InputError(f"{picture.source} is no file of its own, so it can have no side file. Use --out.")
    whole = picture.location.with_name(picture.location.name + ".txt")
    return whole if whole.exists() else picture.location.with_suffix(".txt")


def side_files(pictures: Sequence[Picture]) -> list[Path]:
    """Pictures that differ only in their suffix get one each."""
    files, owners = list(map(side_file, pictures)), dict[Path, set[str]]()
    for file, picture in zip(files, pictures, strict=True):
        owners.setdefault(file, set()).add(picture.name)
    return [
        file if len(owners[file]) == 1 or file.exists() else Path(picture.name + ".txt")
        for file, picture in zip(files, pictures, strict=True)
    ]


def _from(folder: Path, picture: Picture) -> str:
    name = picture.source
    if isinstance(picture.location, Path):
        name = os.path.abspath(picture.location)
        with suppress(ValueError):  # On Windows, another drive.
            name = PurePath(
                os.path.relpath(picture.location.parent.resolve() / picture.location.name, folder.resolve())
            ).as_posix()
    return name if name.encode(errors="replace").decode() == name else printable(name)


def _inert(cell: str, lead: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return lead + cell if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _parquet(rows: list[dict[str, str]]) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def _coco_ids(pictures: Sequence[Picture], sources: Sequence[Source]) -> Sequence[object]:
    """Those of a COCO or Karpathy file; else the numbers that the files are named by; else their names."""
    known = {name: one for source in sources for name, one in _listed_ids(Path(name_of(source))).items()}
    names = [PurePath(picture.source) for picture in pictures]
    numbers = [(found := _COCO_NAME.fullmatch(name.stem)) and int(found[1]) for name in names]
    for ids in ([known.get(name.name) for name in names], numbers):
        if None not in ids and len(set(ids)) == len(ids):
            return ids
    return [picture.source for picture in pictures]


def _listed_ids(path: Path) -> Mapping[str, object]:
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        if path.suffix.lower() == ".json" and path.is_file():
            return {
                PurePath(one.get("file_name") or one["filename"]).name: one.get(
                    "id", one.get("cocoid", one.get("imgid"))
                )
                for one in json.loads(read_text(path))["images"]
            }
    return {}
