"""From rows to samples: each image is decoded once, and an unusable row is named."""

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from diptych import console
from diptych.data.dataset import Sample, Skipped, Stream
from diptych.data.media.extents import Location
from diptych.data.media.images import ImageRef, UnreadableImageError, fetch_image, inspect_image, is_video, sketched
from diptych.data.media.viewing import Levels
from diptych.data.rows import Listing, Problem, Row
from diptych.data.workers import map_ahead
from diptych.distributed import current_world

_NO_VIDEOS = "a video, and this command takes images only"
_IMAGES_AT_ONCE = 20_000  # between two exchanges with the other processes

Decode = Callable[[ImageRef], object]  # raises UnreadableImageError
# What processes exchange: why there is no image; or its path, if that was looked up, and what decoding has told.
_Inspected = str | tuple[str | None, str, str, Levels | None, int]


def check_listing(
    listing: Listing, name: str, needs: str, names: Mapping[str, str] | None, images: Mapping[object, ImageRef | str]
) -> Iterator[Sample | Skipped]:
    for row in listing.rows:
        yield _check_row(row, images[row.content or row.source], needs, names, listing.place_of(row), name)


def check_streamed(row: Row, stream: Stream, decode: Decode | None = None) -> Sample | Skipped | None:
    """None for a row that the stream leaves out on purpose. `decode` may keep what it decodes."""
    try:
        if row.content is None or isinstance(row.content, Problem):
            return _check_row(row, row.content.reason if row.content else "", stream.needs, stream.names)
        checked = _check_row(row, fetch_image(row.source, row.content), stream.needs, stream.names)
        if isinstance(checked, Sample):
            checked = replace(checked, image=sketched(checked.image))
            if not stream.keeps(checked):
                return None
            if decode is not None:
                decode(checked.image)
    except UnreadableImageError as error:
        return Skipped(row.source, error.reason)
    return checked


def read_stream(stream: Stream, workers: int) -> Iterator[Sample | Skipped]:
    """All of it, in the shards' order and in bounded memory."""
    samples = (rows for stretch in stream.stretches for rows in stretch.read(stream.options))
    with console.progress("Checking shards", len(stream), "samples") as meter:
        for results in map_ahead(lambda rows: [check_streamed(row, stream) for row in rows], samples, workers):
            yield from filter(None, results)
            meter.advance()


def _check_row(
    row: Row, image: ImageRef | str, needs: str, names: Mapping[str, str] | None, place: str = "", name: str = ""
) -> Sample | Skipped:
    if isinstance(image, str):
        return Skipped(row.source or name, image + place)
    if needs and not (row.caption or row.label):
        return Skipped(row.source, f"no {needs}{place}")
    if row.label and names is not None and row.label not in names:
        return Skipped(row.source, f"--class-names has no name for its label '{row.label}'")
    label = names[row.label] if row.label and names else row.label
    return Sample(image, row.caption, label, row.group, row.split, row.origin, row.details, row.by, row.cells)


def inspect_images(listing: Listing, workers: int, takes_videos: bool) -> dict[object, ImageRef | str]:
    """By a row's content, or else its source: its image, or the reason why there is none."""
    first_rows: dict[object, Row] = {}
    for row in listing.rows:
        first_rows.setdefault(row.content or row.source, row)

    def inspect(row: Row) -> _Inspected:
        if row.lack or isinstance(row.content, Problem):
            return row.lack
        location = listing.locate(row.source) if row.content is None else row.content
        if is_video(location) and not takes_videos:
            return _NO_VIDEOS
        try:
            image = inspect_image(row.source, location)
        except UnreadableImageError as error:
            return error.reason
        path = str(location) if row.content is None else None
        sketch = base64.b64encode(image.sketch).decode()
        return path, image.key, sketch, image.levels, image.decoding

    def inspect_all(rows: Sequence[Row]) -> list[_Inspected]:
        results = []
        for result in map_ahead(inspect, rows, workers):
            results.append(result)
            meter.advance(world.size)
        return results

    world = current_world()
    pending = list(first_rows.values())
    images: dict[object, ImageRef | str] = {}
    with console.progress("Checking images", len(pending), "files") as meter:
        for start in range(0, len(pending), _IMAGES_AT_ONCE):
            rows = pending[start : start + _IMAGES_AT_ONCE]
            for row, inspected in zip(rows, world.divide(inspect_all, rows), strict=True):
                images[row.content or row.source] = _image_ref_of(row, inspected)
    return images


def _image_ref_of(row: Row, inspected: _Inspected) -> ImageRef | str:
    if isinstance(inspected, str):
        return inspected
    path, key, sketch, levels, decoding = inspected
    location: Location = Path(path) if path is not None else row.content  # type: ignore[assignment]
    return ImageRef(row.source, location, key, base64.b64decode(sketch), levels and Levels(*levels), decoding)
