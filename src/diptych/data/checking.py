"""From rows to samples: each picture is decoded once, and an unusable row is named."""

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from diptych import console
from diptych.data.dataset import Sample, Skipped, Stream
from diptych.data.media.extents import Location
from diptych.data.media.images import Picture, UnreadableImageError, fetch_picture, inspect_picture, is_video, sketched
from diptych.data.media.viewing import Levels
from diptych.data.rows import Listing, Problem, Row
from diptych.data.workers import map_ahead
from diptych.distributed import current_team

_NO_VIDEOS = "a video, and this command takes pictures only"
_PICTURES_AT_ONCE = 20_000  # between two exchanges with the other processes

Decode = Callable[[Picture], object]  # raises UnreadableImageError
# What processes exchange: why there is no picture; or its path, if that was looked up, and what decoding has told.
_Inspected = str | tuple[str | None, str, str, Levels | None, int]


def check_listing(
    listing: Listing, name: str, needs: str, names: Mapping[str, str] | None, pictures: Mapping[object, Picture | str]
) -> Iterator[Sample | Skipped]:
    for row in listing.rows:
        yield _judged(row, pictures[row.content or row.source], needs, names, listing.place_of(row), name)


def check_streamed(row: Row, stream: Stream, decode: Decode | None = None) -> Sample | Skipped | None:
    """None for a row that the stream leaves out on purpose. `decode` may keep what it decodes."""
    try:
        if row.content is None or isinstance(row.content, Problem):
            return _judged(row, row.content.reason if row.content else "", stream.needs, stream.names)
        judged = _judged(row, fetch_picture(row.source, row.content), stream.needs, stream.names)
        if isinstance(judged, Sample):
            judged = replace(judged, picture=sketched(judged.picture))
            if not stream.keeps(judged):
                return None
            if decode is not None:
                decode(judged.picture)
    except UnreadableImageError as error:
        return Skipped(row.source, error.reason)
    return judged


def read_stream(stream: Stream, workers: int) -> Iterator[Sample | Skipped]:
    """All of it, in the shards' order and in bounded memory."""
    samples = (rows for stretch in stream.stretches for rows in stretch.read(stream.options))
    with console.progress("Checking shards", len(stream), "samples") as meter:
        for results in map_ahead(lambda rows: [check_streamed(row, stream) for row in rows], samples, workers):
            yield from filter(None, results)
            meter.advance()


def _judged(
    row: Row, picture: Picture | str, needs: str, names: Mapping[str, str] | None, place: str = "", name: str = ""
) -> Sample | Skipped:
    if isinstance(picture, str):
        return Skipped(row.source or name, picture + place)
    if needs and not (row.caption or row.label):
        return Skipped(row.source, f"no {needs}{place}")
    if row.label and names is not None and row.label not in names:
        return Skipped(row.source, f"--class-names has no name for its label '{row.label}'")
    label = row.label and (names[row.label] if names else row.label)
    return Sample(picture, row.caption, label, row.group, row.split, row.origin, row.details)


def inspect_pictures(listing: Listing, workers: int, takes_videos: bool) -> dict[object, Picture | str]:
    """By a row's content, or else its source: its picture, or the reason why there is none."""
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
            picture = inspect_picture(row.source, location)
        except UnreadableImageError as error:
            return error.reason
        path, sketch = str(location) if row.content is None else None, base64.b64encode(picture.sketch).decode()
        return path, picture.key, sketch, picture.levels, picture.decoding

    def inspect_all(rows: Sequence[Row]) -> list[_Inspected]:
        results = []
        for result in map_ahead(inspect, rows, workers):
            results.append(result)
            meter.advance(team.size)
        return results

    team, pending = current_team(), list(first_rows.values())
    pictures: dict[object, Picture | str] = {}
    with console.progress("Checking pictures", len(pending), "files") as meter:
        for start in range(0, len(pending), _PICTURES_AT_ONCE):
            rows = pending[start : start + _PICTURES_AT_ONCE]
            for row, inspected in zip(rows, team.divide(inspect_all, rows), strict=True):
                pictures[row.content or row.source] = _picture_of(row, inspected)
    return pictures


def _picture_of(row: Row, inspected: _Inspected) -> Picture | str:
    if isinstance(inspected, str):
        return inspected
    path, key, sketch, levels, decoding = inspected
    location: Location = Path(path) if path is not None else row.content  # type: ignore[assignment]
    return Picture(row.source, location, key, base64.b64decode(sketch), levels and Levels(*levels), decoding)
