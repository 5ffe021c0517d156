"""When a photo was taken, from its EXIF header."""

from datetime import datetime
from pathlib import Path

from PIL import ExifTags, Image

from diptych.data.media.photos import open_header

_TAGS = (ExifTags.Base.DateTimeOriginal, ExifTags.Base.DateTimeDigitized)  # The plain DateTime is the last edit's.


def camera_date(path: Path) -> str | None:
    """By the camera's clock, as in 2020-06-30 14:05:00. None if the file tells none."""
    try:
        with path.open("rb") as file:
            # A PNG's own method would decode the image.
            tags = Image.Image.getexif(open_header(file)).get_ifd(ExifTags.IFD.Exif)
        written = next(tags[tag] for tag in _TAGS if tag in tags)
        return datetime.strptime(written[:19], "%Y:%m:%d %H:%M:%S").isoformat(" ")
    except Exception:  # Odd metadata raises nearly every kind of error. A damaged image is reported when it is decoded.
        return None
