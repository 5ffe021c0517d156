"""Decoding of any picture to upright 8-bit RGB."""

import hashlib
import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from diptych.data.extents import Extent, Location
from diptych.data.sketches import LEAST_DECODED_SIDE, sketch_of
from diptych.data.video import USUAL_FRAMES, VIDEO_SUFFIXES, decode_frames
from diptych.errors import InputError, first_line, require_extra
from diptych.files import digest

MAX_PIXELS = 170_000_000
MAX_FILE_BYTES = 1 << 30
_READ_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .webp .gif .tif .tiff .bmp .avif .heic .heif .ppm .pgm"
# These cannot be decoded here. They are listed all the same, so that they get named as skipped.
_UNREAD_SUFFIXES = ".jxl .jp2 .svg .psd .dng .cr2 .nef .arw .dcm"
PICTURE_SUFFIXES = (*_READ_SUFFIXES.split(), *_UNREAD_SUFFIXES.split())
MEDIA_SUFFIXES = (*PICTURE_SUFFIXES, *VIDEO_SUFFIXES)
_LARGEST_FRAME_SIDE = 1024  # the short one; a video's frames are all in memory at once
# Pillow hands some other formats, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "PPM")
_HEIC_MARK = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1(?!.{0,32}avi[fs]))", re.DOTALL)

# MAX_PIXELS is the limit; Pillow would start to warn at half of it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True, slots=True)
class Picture:
    """A picture or a video that is known to decode. `key` hashes its content, so copies share it."""

    source: str
    location: Location
    key: str
    sketch: bytes = field(default=b"", compare=False, repr=False)  # by which near copies are found

    @property
    def name(self) -> str:
        """Its path, if it is a file of its own."""
        return str(self.location) if isinstance(self.location, Path) else self.source

    @property
    def is_video(self) -> bool:
        return isinstance(self.location, Path) and is_video(self.location)


ImageLike = str | os.PathLike[str] | Image.Image | Picture


class UnreadableImageError(InputError):
    def __init__(self, source: object, reason: str) -> None:
        super().__init__(f"Cannot read the {'video' if is_video(source) else 'picture'} {source}: {reason}.")
        self.reason = reason


def is_video(item: object) -> bool:
    if isinstance(item, Picture):
        return item.is_video
    return isinstance(item, str | os.PathLike) and os.fspath(item).lower().endswith(VIDEO_SUFFIXES)


def open_frames(video: ImageLike, count: int) -> list[Image.Image]:
    path = Path(video.name if isinstance(video, Picture) else video)  # type: ignore[arg-type]
    with _explained(path):
        if not path.stat().st_size or not path.is_file():
            raise ValueError("empty file" if path.is_file() else "not a file")
        return [frame.reduce(max(1, min(frame.size) // _LARGEST_FRAME_SIDE)) for frame in decode_frames(path, count)]


def fetch_picture(source: str, location: Location) -> Picture:
    """Bring a picture into memory and hash it. Whether it decodes is still open."""
    with _explained(location if isinstance(location, Path) else source):
        content = _read(location)
    return Picture(source, content, digest(content))


def inspect_picture(source: str, location: Location) -> Picture:
    """Decode the whole picture once, since a header says nothing about a file that was cut short."""
    if isinstance(location, Path) and is_video(location):
        # Clips of one scene can share any one frame, so the sketch is of them all, one below the other.
        frames = [frame.resize((LEAST_DECODED_SIDE,) * 2) for frame in open_frames(location, USUAL_FRAMES)]
        sketch = sketch_of(Image.fromarray(np.concatenate([np.asarray(frame) for frame in frames])))
        with location.open("rb") as file:
            return Picture(source, location, digest(hashlib.file_digest(file, "sha256").digest()), sketch)
    return replace(sketched(fetch_picture(source, location)), location=location)


def sketched(picture: Picture) -> Picture:
    return replace(picture, sketch=sketch_of(open_image(picture, LEAST_DECODED_SIDE)))


def as_picture(image: ImageLike) -> Picture:
    if isinstance(image, Picture):
        return image
    if isinstance(image, str | os.PathLike):
        return inspect_picture(os.fspath(image), Path(image))
    open_image(image).save(content := io.BytesIO(), "BMP")
    return inspect_picture("given in memory", content.getvalue())


def open_image(image: ImageLike, smallest_side: int | None = None) -> Image.Image:
    """Decode to upright RGB. A large JPEG is decoded at a reduced size, no smaller than `smallest_side`.

    A video gives its middle frame.
    """
    if is_video(image):
        return open_frames(image, 1)[0]
    if isinstance(image, Image.Image):
        with _explained("given in memory"):
            return _to_rgb(ImageOps.exif_transpose(image))
    if not isinstance(image, Picture | str | os.PathLike):
        raise InputError(f"A picture must be a path or a PIL image, not {type(image).__name__}.")
    with _explained(image.name if isinstance(image, Picture) else image):
        if not isinstance(image, Picture):
            return _decode(_read(Path(image)), smallest_side)
        content = _read(image.location)
        if not isinstance(image.location, bytes) and digest(content) != image.key:
            raise ValueError("the file changed while it was in use")
        return _decode(content, smallest_side)


@contextmanager
def _explained(source: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise UnreadableImageError(source, "file not found") from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError(
            source, "not a JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF, HEIC or PPM picture"
        ) from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(source, f"over the limit of {MAX_PIXELS:,} pixels") from error
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise nearly every kind of error on damaged files.
        reason = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
        raise UnreadableImageError(source, reason.rstrip(".")) from error


def _read(location: Location) -> bytes:
    size = location.stat().st_size if isinstance(location, Path) else len(location)
    if isinstance(location, Path) and not location.is_file():
        raise ValueError("not a file")
    if not 0 < size <= MAX_FILE_BYTES:
        raise ValueError(f"over the limit of {MAX_FILE_BYTES >> 30} GiB" if size else "empty file")
    if isinstance(location, bytes):
        return location
    return location.read() if isinstance(location, Extent) else location.read_bytes()


def _decode(content: bytes, smallest_side: int | None) -> Image.Image:
    image: Image.Image
    if _HEIC_MARK.match(content):
        image = require_extra("pillow_heif", "heic").HeifImageFile(io.BytesIO(content))
    else:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if smallest_side is not None:
        image.draft(None, (smallest_side, smallest_side))
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return _to_rgb(image)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        try:
            inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            image = ImageCms.profileToProfile(image, inks, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
        except (OSError, ImageCms.PyCMSError):
            pass  # A damaged profile leaves the plain conversion below.
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Rescale deep grey values, which Pillow's own conversion would clip to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    low, high = min(float(values.min()), 0.0), float(values.max())
    if image.mode.startswith("I;16"):
        # X-ray and satellite sensors store 12 bits in 16. Multiples of 257 are a dark 8-bit picture instead.
        high = 4095 if high <= 4095 and (values % 257).any() else 65535
    elif low == 0:
        # 32-bit modes do not say what white is, so take the smallest usual range that holds the values.
        ranges = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        high = next((white for white in ranges if high <= white), high)
    return Image.fromarray(np.rint((values - low) * (255 / max(high - low, 1e-9))).astype(np.uint8))
