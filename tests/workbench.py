"""Photos to serve, and waiting for a server's jobs."""

import csv
import time

import numpy as np
from PIL import ExifTags, Image

from tests.pictures import COLOURS, SHAPES, draw


def taken_at(date):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = date
    return exif


def write_photos(folder, copies=5):
    """A flat folder. Each file's name starts with its colour, and its copy's number gives its year."""
    folder.mkdir()
    random = np.random.default_rng(1)
    for colour in COLOURS:
        for shape in SHAPES:
            for copy in range(copies):
                exif = taken_at(f"{2020 + copy}:06:30 12:00:00")
                draw(colour, shape, random).save(folder / f"{colour}-{shape}-{copy}.jpg", exif=exif, quality=95)
    return folder


def colour_of(hit):
    return hit["image"].rpartition("/")[2].partition("-")[0]


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def indexed(api):
    until(lambda: not any(index["indexing"]["is_running"] for index in api("/api/models")["indexes"]))
    return api


def finished(api, job):
    until(lambda: not api("/api/labels")[job]["is_running"])
    assert api("/api/labels")[job]["problem"] is None


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}
