"""Images and videos that are known to decode, and opening them as upright 8-bit RGB."""

import hashlib
import io
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from diptych.data.media.decoding import Decoded, decode
from diptych.data.media.extents import Extent, Location
from diptych.data.media.memory import MAX_DECODING_BYTES
from diptych.data.media.raster import FIRST_DECODING
from diptych.data.media.raw import RAW_SUFFIXES
from diptych.data.media.sketches import LEAST_DECODED_SIDE, sketch_of
from diptych.data.media.video import USUAL_FRAMES, VIDEO_SUFFIXES, decode_frames
from diptych.data.media.viewing import Levels, as_viewed, is_deep, orientation_of, upright
from diptych.errors import InputError, first_line
from diptych.files import digest

MAX_FILE_BYTES = 1 << 30
_READ_SUFFIXES = (
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .webp .gif .tif .tiff .bmp .avif .heic .heif .hif .ppm .pgm .pbm"
)
# These cannot be decoded here. They are listed all the same, so that they get named as skipped.
_UNREAD_SUFFIXES = ".jxl .jp2 .svg .psd .dcm"
IMAGE_SUFFIXES = (*_READ_SUFFIXES.split(), *RAW_SUFFIXES, *_UNREAD_SUFFIXES.split())
MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
_LARGEST_FRAME_SIDE = 1024  # the short one; a video's frames are all in memory at once


@dataclass(frozen=True, slots=True)
class ImageRef:
    """An image or a video that is known to decode. `key` hashes its content, so copies share it."""

    source: str
    location: Location
    key: str
    sketch: bytes = field(default=b"", compare=False, repr=False)  # by which near copies are found
    levels: Levels | None = field(default=None, compare=False, repr=False)  # if it is deep
    decoding: int = field(default=FIRST_DECODING, compare=False, repr=False)

    @property
    def cache_key(self) -> str:
        """Of its pixels. What an earlier decoding made of the same file is not found under it."""
        return self.key if self.decoding == FIRST_DECODING else digest(self.key, f"decoding {self.decoding}")

    @property
    def image(self) -> str:
        """The name by which the results of all commands can be joined."""
        return absolute_name(self.location) if isinstance(self.location, Path) else self.source

    @property
    def name(self) -> str:
        """Its path, if it is a file of its own."""
        return str(self.location) if isinstance(self.location, Path) else self.source

    @property
    def names(self) -> dict[str, str]:
        """For a result."""
        return {"source": self.name, "image": self.image, "id": self.key}

    @property
    def is_video(self) -> bool:
        return isinstance(self.location, Path) and is_video(self.location)


ImageLike = str | os.PathLike[str] | Image.Image | ImageRef


class UnreadableImageError(InputError):
    def __init__(self, source: object, reason: str) -> None:
        super().__init__(f"Cannot read the {'video' if is_video(source) else 'image'} {source}: {reason}.")
        self.reason = reason


def absolute_name(path: Path) -> str:
    # Behind a link, ".." leads elsewhere than its spelling says.
    plain = os.path.abspath(path)
    if os.pardir in path.parts and os.path.realpath(plain) != os.path.realpath(path):
        return os.path.join(os.path.realpath(path.parent), path.name)
    return plain


def is_video(item: object) -> bool:
    if isinstance(item, ImageRef):
        return item.is_video
    return isinstance(item, str | os.PathLike) and os.fspath(item).lower().endswith(VIDEO_SUFFIXES)


def open_frames(video: ImageLike, count: int) -> list[Image.Image]:
    path = Path(video.name if isinstance(video, ImageRef) else video)  # type: ignore[arg-type]
    with _explained(path):
        if not path.stat().st_size or not path.is_file():
            raise ValueError("empty file" if path.is_file() else "not a file")
        return [frame.reduce(max(1, min(frame.size) // _LARGEST_FRAME_SIDE)) for frame in decode_frames(path, count)]


def fetch_image(source: str, location: Location) -> ImageRef:
    """Bring an image into memory and hash it. Whether it decodes is still open."""
    with _explained(location if isinstance(location, Path) else source):
        content = _read(location)
    return ImageRef(source, content, digest(content))


def inspect_image(source: str, location: Location, most_bytes: int = MAX_DECODING_BYTES) -> ImageRef:
    """Decode the whole image once, since a header says nothing about a file that was cut short."""
    if isinstance(location, Path) and is_video(location):
        # Clips of one scene can share any one frame, so the sketch is of them all, one below the other.
        frames = [frame.resize((LEAST_DECODED_SIDE,) * 2) for frame in open_frames(location, USUAL_FRAMES)]
        sketch = sketch_of(Image.fromarray(np.concatenate([np.asarray(frame) for frame in frames])))
        with location.open("rb") as file:
            return ImageRef(source, location, digest(hashlib.file_digest(file, "sha256").digest()), sketch)
    fetched = fetch_image(str(location) if isinstance(location, Path) else source, location)
    return replace(sketched(fetched, most_bytes), source=source, location=location)


def sketched(image: ImageRef, most_bytes: int = MAX_DECODING_BYTES) -> ImageRef:
    """With all that only decoding tells."""
    decoded = _decoded(image, LEAST_DECODED_SIDE, None, most_bytes)
    return replace(image, sketch=sketch_of(decoded.image), levels=decoded.levels, decoding=decoded.decoding)


def as_image_ref(image: ImageLike) -> ImageRef:
    if isinstance(image, ImageRef):
        return image
    if isinstance(image, str | os.PathLike):
        return inspect_image(os.fspath(image), Path(image))
    content = io.BytesIO()
    if isinstance(image, Image.Image) and is_deep(image):  # Its model decides how it is scaled.
        profile = image.info.get("icc_profile")
        values = Image.fromarray(np.asarray(upright(image, orientation_of(image))))
        values.save(content, "TIFF", icc_profile=profile)
    else:
        open_image(image).save(content, "BMP")
    return inspect_image("given in memory", content.getvalue())


def open_image(
    image: ImageLike, smallest_side: int | None = None, value_range: Sequence[float] | None = None
) -> Image.Image:
    """Decode to upright RGB. A large image is reduced, but not below `smallest_side`. A video gives its middle frame.

    `value_range` says which values of a deep image are black and white.
    """
    if is_video(image):
        return open_frames(image, 1)[0]
    if isinstance(image, Image.Image):
        with _explained("given in memory"):
            image.load()
            return as_viewed(image, value_range)
    if not isinstance(image, ImageRef | str | os.PathLike):
        raise InputError(f"An image must be a path or a PIL image, not {type(image).__name__}.")
    return _decoded(image, smallest_side, value_range).image


def size_of(image: ImageRef) -> tuple[int, int]:
    """Upright, and before any reduction."""
    return open_image(image).size if image.is_video else _decoded(image, LEAST_DECODED_SIDE, None).size


def _decoded(
    image: ImageRef | str | os.PathLike[str],
    smallest_side: int | None,
    value_range: Sequence[float] | None,
    most_bytes: int = MAX_DECODING_BYTES,
) -> Decoded:
    name = image.name if isinstance(image, ImageRef) else os.fspath(image)
    with _explained(name):
        content = _read(image.location if isinstance(image, ImageRef) else Path(image))
        if isinstance(image, ImageRef) and not isinstance(image.location, bytes) and digest(content) != image.key:
            raise ValueError("the file changed while it was in use")
        return decode(content, name, smallest_side, value_range, most_bytes)


@contextmanager
def _explained(source: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise UnreadableImageError(source, "file not found") from error
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise nearly every kind of error on damaged files.
        reason = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
        if not isinstance(error, OSError | ValueError):
            reason = f"a damaged file ({reason})"
        raise UnreadableImageError(source, reason.rstrip(".")) from error


def _read(location: Location) -> bytes:
    if not isinstance(location, Path):
        size = len(location)
    elif stat.S_ISREG((status := location.stat()).st_mode):
        size = status.st_size
    else:
        raise ValueError("not a file")
    if not 0 < size <= MAX_FILE_BYTES:
        raise ValueError(f"over the limit of {MAX_FILE_BYTES >> 30} GiB" if size else "empty file")
    if isinstance(location, bytes):
        return location
    return location.read() if isinstance(location, Extent) else location.read_bytes()
