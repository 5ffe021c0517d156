"""Adding entries to an index. A picture is embedded only if no row has its vector."""

import io
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from diptych import console
from diptych.data.dataset import Skipped
from diptych.data.media.images import Picture, UnreadableImageError, inspect_picture, open_image
from diptych.data.media.raster import DECODING_VERSION
from diptych.data.workers import map_ahead
from diptych.indexing.entries import Entry
from diptych.indexing.schema import Embedded
from diptych.indexing.writing import IndexWriter, Stored
from diptych.metrics.ranks import Vectors

_PICTURES_AT_ONCE = 256  # what an interruption can lose
_KNOWN_AT_ONCE = 8192  # pictures whose vectors are there
_COPY_SIDE = 512
Embed = Callable[[list[Picture]], Vectors]


@dataclass
class Added:
    keys: dict[str, str] = field(default_factory=dict)  # of the pictures' content, by their entries' ids
    embedded: int = 0
    skipped: list[Skipped] = field(default_factory=list)


def add_entries(
    index: IndexWriter, entries: Sequence[Entry], stored: Sequence[Stored], embed: Embed, workers: int
) -> Added:
    """A picture's entries stand together."""
    keys = {(row.image, row.stamp): row.key for row in stored if row.decoding == DECODING_VERSION}
    newest = {row.key: row for row in sorted(stored, key=lambda row: row.decoding)}
    groups = [list(group) for _, group in itertools.groupby(entries, key=lambda one: (one.image, one.stamp))]

    def look(group: list[Entry]) -> Picture | UnreadableImageError:
        first = group[0]
        if (key := keys.get((first.image, first.stamp))) is not None:
            return Picture(first.image, first.location, key)
        try:
            return inspect_picture(first.image, first.location)
        except UnreadableImageError as error:
            return error

    added, fresh = Added(), set[str]()
    block: list[tuple[list[Entry], Picture]] = []
    unknown: dict[str, Picture] = {}

    def write_block() -> None:
        known = {picture.key for _, picture in block} - unknown.keys()
        found = index.embedded_at([newest[key].place for key in known - fresh]) | index.embedded_now(known & fresh)
        found |= _embedded(list(unknown.values()), embed)
        index.add([(entry, found[picture.key]) for group, picture in block for entry in group])
        added.keys |= {entry.id: picture.key for group, picture in block for entry in group}
        fresh.update(unknown)
        meter.advance(len(block))
        block.clear()
        unknown.clear()

    with console.progress("Indexing", len(groups), "pictures") as meter:
        for group, picture in zip(groups, map_ahead(look, groups, workers), strict=True):
            if isinstance(picture, UnreadableImageError):
                added.skipped.append(Skipped(group[0].image, picture.reason))
                continue
            block.append((group, picture))
            is_stored = picture.key in newest and newest[picture.key].decoding >= picture.decoding
            if not is_stored and picture.key not in fresh:
                unknown[picture.key] = picture
            if len(unknown) == _PICTURES_AT_ONCE or len(block) == _KNOWN_AT_ONCE:
                write_block()
        write_block()
    added.embedded = len(fresh)
    return added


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
