"""The column of the times at which photos were taken."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from diptych import console
from diptych.data.media.camera import camera_date
from diptych.data.workers import map_ahead
from diptych.indexing.entries import Entry
from diptych.indexing.writing import IndexWriter, Stored

CAMERA_DATE = "camera_date"


def with_camera_dates(
    index: IndexWriter, entries: Sequence[Entry], stored: Sequence[Stored], workers: int
) -> Sequence[Entry]:
    """Only new and changed files are opened. A column of the user's that has the name stays as it is."""
    if not index.manifest.has_camera_dates:
        return entries
    undated = (entry for entry in entries if CAMERA_DATE not in entry.cells)
    paths = {(entry.image, entry.stamp): entry.location for entry in undated if isinstance(entry.location, Path)}
    known = {file: row for row in stored if (file := (row.image, row.stamp)) in paths}
    dates: dict[tuple[str, str], str | None] = {}
    if CAMERA_DATE in index.manifest.columns or index.manifest.has_hidden:
        cells = index.cells_at([row.place for row in known.values()])
        dates = {file: cells[row.id].get(CAMERA_DATE) for file, row in known.items()}
    new = [file for file in paths if file not in known]
    with console.progress("Reading camera dates", len(new), "files") as meter:
        for file, date in zip(new, map_ahead(camera_date, [paths[file] for file in new], workers), strict=True):
            dates[file] = date
            meter.advance()
    return [
        replace(entry, cells={**entry.cells, CAMERA_DATE: date})
        if CAMERA_DATE not in entry.cells and (date := dates.get((entry.image, entry.stamp)))
        else entry
        for entry in entries
    ]
