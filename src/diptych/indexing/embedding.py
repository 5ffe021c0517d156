"""Adding entries to an index. An image is embedded only if no row has its embedding."""

import io
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from diptych import console
from diptych.data.dataset import Skipped
from diptych.data.media.images import ImageRef, UnreadableImageError, inspect_image, open_image
from diptych.data.media.raster import DECODING_VERSION
from diptych.data.workers import map_ahead
from diptych.indexing.entries import Entry
from diptych.indexing.schema import Embedded
from diptych.indexing.writing import IndexWriter, Stored
from diptych.metrics.ranks import Embeddings

_IMAGES_AT_ONCE = 256  # what an interruption can lose
_FIRST_IMAGES = 16  # Blocks grow from this size, so that a new index can be searched soon.
_KNOWN_AT_ONCE = 8192  # images whose embeddings are there
_COPY_SIDE = 512
Embed = Callable[[list[ImageRef]], Embeddings]


@dataclass
class Added:
    keys: dict[str, str] = field(default_factory=dict)  # of the images' content, by their entries' ids
    embedded: int = 0
    skipped: list[Skipped] = field(default_factory=list)


def add_entries(
    index: IndexWriter, entries: Sequence[Entry], stored: Sequence[Stored], embed: Embed, workers: int
) -> Added:
    """An image's entries stand together."""
    keys = {(row.image, row.stamp): row.key for row in stored if row.decoding == DECODING_VERSION}
    newest = {row.key: row for row in sorted(stored, key=lambda row: row.decoding)}
    groups = [list(group) for _, group in itertools.groupby(entries, key=lambda entry: (entry.image, entry.stamp))]

    def look(group: list[Entry]) -> ImageRef | UnreadableImageError:
        first = group[0]
        if (key := keys.get((first.image, first.stamp))) is not None:
            return ImageRef(first.image, first.location, key)
        try:
            return inspect_image(first.image, first.location)
        except UnreadableImageError as error:
            return error

    added = Added()
    fresh = set[str]()
    block: list[tuple[list[Entry], ImageRef]] = []
    unknown: dict[str, ImageRef] = {}

    def write_block() -> None:
        known = {image.key for _, image in block} - unknown.keys()
        by_key = index.embedded_at([newest[key].place for key in known - fresh]) | index.embedded_now(known & fresh)
        by_key |= _embedded(list(unknown.values()), embed)
        index.add([(entry, by_key[image.key]) for group, image in block for entry in group])
        added.keys |= {entry.id: image.key for group, image in block for entry in group}
        fresh.update(unknown)
        meter.advance(len(block))
        block.clear()
        unknown.clear()

    with console.progress("Indexing", len(groups), "images") as meter:
        for group, image in zip(groups, map_ahead(look, groups, workers), strict=True):
            if isinstance(image, UnreadableImageError):
                added.skipped.append(Skipped(group[0].image, image.reason))
                continue
            block.append((group, image))
            is_stored = image.key in newest and newest[image.key].decoding >= image.decoding
            if not is_stored and image.key not in fresh:
                unknown[image.key] = image
            if (
                len(unknown) == min(_IMAGES_AT_ONCE, max(_FIRST_IMAGES, len(fresh) // 2))
                or len(block) == _KNOWN_AT_ONCE
            ):
                write_block()
        write_block()
    added.embedded = len(fresh)
    return added


def _embedded(images: list[ImageRef], embed: Embed) -> dict[str, Embedded]:
    if not images:
        return {}
    with console.silenced():
        embeddings = embed(images)
    return {
        image.key: Embedded(image.key, embedding, _copy_of(image))
        for image, embedding in zip(images, embeddings, strict=True)
    }


def _copy_of(image: ImageRef) -> bytes | None:
    if isinstance(image.location, Path):
        return None
    thumbnail = open_image(image, _COPY_SIDE)
    thumbnail.thumbnail((_COPY_SIDE, _COPY_SIDE))
    content = io.BytesIO()
    thumbnail.save(content, "JPEG", quality=90)
    return content.getvalue()
