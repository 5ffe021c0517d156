"""Captions on disk: a table, COCO's result JSON, or a side file for each image. No file is ever replaced."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from diptych.data.media.images import ImageRef
from diptych.data.sources.names import Source, name_of
from diptych.data.text.files import TextFile
from diptych.data.writers.tables import path_from, write_table
from diptych.errors import InputError

_COCO_NAME = re.compile(r"(?:COCO_\w+_)?(\d{1,18})")


def write_captions(path: Path, images: Sequence[ImageRef], captions: Sequence[str], sources: Sequence[Source]) -> None:
    is_coco = path.suffix.lower() == ".json"
    names = _coco_ids(images, sources) if is_coco else [path_from(path.parent, image) for image in images]
    column = "image_id" if is_coco else "image"
    write_table(path, [{column: name, "caption": text} for name, text in zip(names, captions, strict=True)])


def side_file(image: ImageRef) -> Path:
    """photo.txt, or photo.jpg.txt where that is the user's way."""
    if not isinstance(image.location, Path):
        raise InputError(f"{image.source} is no file of its own, so it can have no side file. Use --out.")
    whole = image.location.with_name(image.location.name + ".txt")
    return whole if os.path.exists(whole) else image.location.with_suffix(".txt")


def side_files(images: Sequence[ImageRef]) -> list[Path]:
    """Images that differ only in their suffix get one each."""
    files = list(map(side_file, images))
    owners = dict[Path, set[str]]()
    for file, image in zip(files, images, strict=True):
        owners.setdefault(file, set()).add(image.name)
    return [
        file if len(owners[file]) == 1 or os.path.exists(file) else Path(image.name + ".txt")
        for file, image in zip(files, images, strict=True)
    ]


def _coco_ids(images: Sequence[ImageRef], sources: Sequence[Source]) -> Sequence[object]:
    """Those of a COCO or Karpathy file; else the numbers that the files are named by; else their names."""
    known = {name: image_id for source in sources for name, image_id in _listed_ids(Path(name_of(source))).items()}
    names = [PurePath(image.source) for image in images]
    matches = [_COCO_NAME.fullmatch(name.stem) for name in names]
    numbers = [int(match[1]) if match else None for match in matches]
    for ids in ([known.get(name.name) for name in names], numbers):
        if None not in ids and len(set(ids)) == len(ids):
            return ids
    return [image.source for image in images]


def _listed_ids(path: Path) -> Mapping[str, object]:
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        if path.suffix.lower() == ".json" and path.is_file():
            ids = {}
            for image in json.loads("".join(TextFile(path).pieces()))["images"]:
                name = PurePath(image.get("file_name") or image["filename"]).name
                ids[name] = image.get("id", image.get("cocoid", image.get("imgid")))
            return ids
    return {}
