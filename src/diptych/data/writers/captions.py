"""Captions on disk: a table, COCO's result JSON, or a side file for each picture. No file is ever replaced."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from diptych.data.media.images import Picture
from diptych.data.sources.names import Source, name_of
from diptych.data.writers.tables import path_from, write_table
from diptych.data.text.files import TextFile
from diptych.errors import InputError

_COCO_NAME = re.compile(r"(?:COCO_\w+_)?(\d{1,18})")


def write_captions(path: Path, pictures: Sequence[Picture], captions: Sequence[str], sources: Sequence[Source]) -> None:
    is_coco = path.suffix.lower() == ".json"
    names = _coco_ids(pictures, sources) if is_coco else [path_from(path.parent, one) for one in pictures]
    column = "image_id" if is_coco else "image"
    write_table(path, [{column: name, "caption": text} for name, text in zip(names, captions, strict=True)])


def side_file(picture: Picture) -> Path:
    """photo.txt, or photo.jpg.txt where that is the user's way."""
    if not isinstance(picture.location, Path):
        raise InputError(f"{picture.source} is no file of its own, so it can have no side file. Use --out.")
    whole = picture.location.with_name(picture.location.name + ".txt")
    return whole if os.path.exists(whole) else picture.location.with_suffix(".txt")


def side_files(pictures: Sequence[Picture]) -> list[Path]:
    """Pictures that differ only in their suffix get one each."""
    files, owners = list(map(side_file, pictures)), dict[Path, set[str]]()
    for file, picture in zip(files, pictures, strict=True):
        owners.setdefault(file, set()).add(picture.name)
    return [
        file if len(owners[file]) == 1 or os.path.exists(file) else Path(picture.name + ".txt")
        for file, picture in zip(files, pictures, strict=True)
    ]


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
                for one in json.loads("".join(TextFile(path).pieces()))["images"]
            }
    return {}
