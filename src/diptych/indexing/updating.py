"""Bringing an index in line with its data, at the cost of what has changed."""

import io
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from diptych import console
from diptych.data.dataset import Skipped
from diptych.data.images import Picture, UnreadableImageError, inspect_picture, open_image
from diptych.data.reading import describe_first_skipped
from diptych.data.sources import exists_here
from diptych.data.workers import map_ahead
from diptych.errors import InputError
from diptych.files import is_complete, remove_partials
from diptych.indexing.entries import Entry, columns_of
from diptych.indexing.manifest import is_index
from diptych.indexing.store import Embedded, Index
from diptych.metrics.ranks import Vectors

_LOCK_FILE = "diptych-index.lock"
_PICTURES_AT_ONCE = 256  # what an interruption can lose
_KNOWN_AT_ONCE = 8192  # pictures whose vectors are there
_COPY_SIDE = 512
Embed = Callable[[list[Picture]], Vectors]
File = tuple[str, str]  # a picture's name and stamp


@dataclass
class Changes:
    """In pictures."""

    images: int = 0
    added: int = 0
    changed: int = 0
    removed: int = 0
    embedded: int = 0
    skipped: list[Skipped] = field(default_factory=list)


def refuse_foreign(folder: Path) -> None:
    if is_index(folder) or not os.path.lexists(folder):
        return
    if not folder.is_dir() or any(is_complete(one) and one.name != _LOCK_FILE for one in folder.iterdir()):
        raise InputError(f"--out {folder} is in use, and is no index. Give a new or empty folder.")


@contextmanager
def held(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / _LOCK_FILE, timeout=0):
            remove_partials(folder)
            yield
    except Timeout as error:
        raise InputError(f"Another process is writing {folder}. Wait for it to end.") from error


def update(index: Index, entries: Sequence[Entry], sources: Sequence[str], embed: Embed, workers: int) -> Changes:
    """Rows are added first and deleted last, so that a moved file keeps its vector."""
    stored, changes = index.listed().to_pydict(), Changes()
    images = list(map(os.fsdecode, stored["image"]))
    _refuse_other_data(index, sources, set(images), entries)
    keys = dict(zip(zip(images, stored["stamp"], strict=True), stored["key"], strict=True))
    before, places = (
        dict(zip(images, stored["key"], strict=True)),
        dict(zip(stored["key"], stored["_rowid"], strict=True)),
    )
    ids = set(stored["id"])
    new = [list(rows) for _, rows in itertools.groupby((one for one in entries if one.id not in ids), key=_file_of)]
    if new:
        index.change(is_complete=False)
        index.keep_columns(list(dict.fromkeys([*index.manifest.columns, *columns_of(entries)])))

    def look(rows: list[Entry]) -> tuple[list[Entry], Picture | UnreadableImageError]:
        first = rows[0]
        if (key := keys.get(_file_of(first))) is not None:
            return rows, Picture(first.image, first.location, key)
        try:
            return rows, inspect_picture(first.image, first.location)
        except UnreadableImageError as error:
            return rows, error

    block: list[tuple[list[Entry], Picture]] = []
    unknown: dict[str, Picture] = {}
    with console.progress("Indexing", len(new), "pictures") as meter:
        for done, (rows, picture) in enumerate(map_ahead(look, new, workers), start=1):
            if isinstance(picture, Picture):
                block.append((rows, picture))
                keys[_file_of(rows[0])] = picture.key
                unknown |= {} if picture.key in places else {picture.key: picture}
            else:
                changes.skipped.append(Skipped(rows[0].image, picture.reason))
            if len(unknown) == _PICTURES_AT_ONCE or len(block) == _KNOWN_AT_ONCE or done == len(new):
                known = index.take(sorted({places[one.key] for _, one in block if one.key in places}))
                found = known | _embedded(list(unknown.values()), embed)
                index.add([(entry, found[one.key]) for rows, one in block for entry in rows])
                changes.embedded += len(unknown)
                meter.advance(len(block))
                block, unknown = [], {}

    if not (after := {one.image: keys[_file_of(one)] for one in entries if _file_of(one) in keys}):
        raise InputError(f"The data has no readable picture. {describe_first_skipped(changes.skipped)}")
    if gone := sorted(ids - {one.id for one in entries}):
        index.change(is_complete=False)
        index.delete(gone)
    index.change(columns=tuple(columns_of(entries)), sources=tuple(sources))
    changes.images, changes.added, changes.removed = len(after), len(after.keys() - before), len(before.keys() - after)
    changes.changed = sum(before.get(image, key) != key for image, key in after.items())
    return changes


def _file_of(entry: Entry) -> File:
    return entry.image, entry.stamp


def _refuse_other_data(index: Index, sources: Sequence[str], images: set[str], entries: Sequence[Entry]) -> None:
    """Whoever gives a second folder alone hardly wants to lose the first."""
    left_out = [one for one in index.manifest.sources if one not in sources and exists_here(one)]
    if left_out and images and not any(one.image in images for one in entries):
        raise InputError(
            f"{index.folder} holds the pictures of {left_out[0]}, and this data has none of them. "
            "To add to the index, give both. For another index, give a new --out."
        )


def _embedded(pictures: list[Picture], embed: Embed) -> dict[str, Embedded]:
    if not pictures:
        return {}
    with console.silenced():
        vectors = embed(pictures)
    return {one.key: Embedded(one.key, vector, _copy_of(one)) for one, vector in zip(pictures, vectors, strict=True)}


def _copy_of(picture: Picture) -> bytes | None:
    if isinstance(picture.location, Path):
        return None
    image = open_image(picture, _COPY_SIDE)
    image.thumbnail((_COPY_SIDE, _COPY_SIDE))
    image.save(content := io.BytesIO(), "JPEG", quality=90)
    return content.getvalue()
