"""The formats that Pillow reads, with the flaws that viewers pass over."""

import io
import math
import re
import struct
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile, JpegImagePlugin

from diptych.data.media.raster import DECODING_VERSION, FIRST_DECODING, Header, Raster
from diptych.data.media.viewing import is_deep, orientation_of
from diptych.errors import require_extra

# Pillow hands some other formats, such as EPS, to outside programs.
_FORMATS = ("PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "PPM")
_HEIC_MARK = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1(?!.{0,32}avi[fs]))", re.DOTALL)
_JPEG_MARK = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"
_PNG_MARK = b"\x89PNG\r\n\x1a\n"
_DEEP_PNG = re.compile(rb".{24}\x10[\x02\x04\x06]", re.DOTALL)  # of several bands, which Pillow would cut to 8 bits
_PNG_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
# These decoders keep copies of their own.
_BYTES_FOR_A_PIXEL = {"WEBP": 16, "AVIF": 12, "HEIF": 12}
_SIDE_COMPARED = 1024
# Whatever a JPEG decoder takes of this changes the image. The markers are those between its intervals.
_FILLER = b"".join(b"\x5a\xa7" * 8 + bytes([0xFF, 0xD0 + number]) for number in range(8)) + b"\x5a\xa7" * 8


def open_photo(content: bytes, smallest_side: int | None, most_pixels: int) -> Header:
    """A JPEG is decoded at a reduced size: no smaller than `smallest_side`, and not far above `most_pixels`."""
    if content.startswith(_JPEG_MARK):
        return _open_jpeg(content, smallest_side, most_pixels)
    image = open_header(io.BytesIO(_without_long_texts(content) if content.startswith(_PNG_MARK) else content))
    pixels = image.width * image.height
    if content.startswith(_PNG_MARK) and _DEEP_PNG.match(content):
        return Header(image.size, 20 * pixels, lambda: _read_deep_png(content, image))
    if image.format == "PPM" and image.tile[0].codec_name == "ppm" and image.tile[0].args == ("RGB", 65535):
        return Header(image.size, 20 * pixels, lambda: _read_deep_ppm(content, image))
    if is_deep(image):
        pixel_bytes = 16
    elif image.mode in ("1", "L", "P"):
        pixel_bytes = 1
    else:
        pixel_bytes = 4
    converted = 8 * (pixels if pixels <= 4 * most_pixels else most_pixels)  # in RGB, and then turned
    needed = _BYTES_FOR_A_PIXEL.get(image.format or "", pixel_bytes) * pixels + converted
    return Header(image.size, needed, lambda: _read(image))


def open_header(file: BinaryIO) -> ImageFile.ImageFile:
    """Not by `Image.open`, whose own limit on pixels is a setting of the whole process."""
    start = file.read(64)
    file.seek(0)
    if start.startswith(_JPEG_MARK):
        return JpegImagePlugin.JpegImageFile(file)
    if _HEIC_MARK.match(start):
        return require_extra("pillow_heif", "heic").HeifImageFile(file)
    Image.init()
    for factory, accepts in (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN):
        if accepts is not None and accepts(start[:16]) is True:
            return factory(file, "")
    raise ValueError("not a JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF, HEIC, PPM or RAW image")


def _read(image: Image.Image) -> Raster:
    image.load()
    profile = image.info.get("icc_profile")
    orientation = orientation_of(image)
    if not is_deep(image):
        # In the first decoding, a HEIC's thumbnail could stand in for it.
        decoding = DECODING_VERSION if image.format == "HEIF" else FIRST_DECODING
        return Raster(image, profile, orientation, decoding=decoding)
    values = np.asarray(image)[..., None]
    if image.format == "PPM" and image.mode == "I":
        values = values.astype(np.uint16)
    return Raster(values, profile, orientation, no_data=image.info.get("transparency"))


def _read_deep_ppm(content: bytes, image: ImageFile.ImageFile) -> Raster:
    """Pillow would cut it to 8 bits."""
    values = np.frombuffer(content, ">u2", 3 * image.width * image.height, image.tile[0].offset)
    return Raster(values.astype(np.uint16).reshape(image.height, image.width, 3))


def _read_deep_png(content: bytes, image: Image.Image) -> Raster:
    import imagecodecs

    bands = imagecodecs.png_decode(content)
    has_alpha = bands.shape[2] in (2, 4)
    alpha = (bands[..., -1] >> 8).astype(np.uint8) if has_alpha else None
    return Raster(bands[..., :-1] if has_alpha else bands, image.info.get("icc_profile"), orientation_of(image), alpha)


def _without_long_texts(content: bytes) -> bytes:
    """An editor's history can unpack to more text than Pillow accepts. Such a chunk is at least a kilobyte long."""
    kept = []
    start = 0
    place = len(_PNG_MARK)
    while place + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, place)
        end = place + 12 + length
        if kind in _PNG_TEXTS and _unpacks_far(content[place + 8 : end - 4], kind):
            kept.append(content[start:place])
            start = end
        place = end
    return b"".join([*kept, content[start:]]) if kept else content


def _unpacks_far(chunk: bytes, kind: bytes) -> bool:
    text = chunk.partition(b"\0")[2]
    is_packed = kind == b"zTXt" or (kind == b"iTXt" and text.startswith(b"\1"))
    return len(text) > (1000 if is_packed else 1 << 20)


def _open_jpeg(content: bytes, smallest_side: int | None, most_pixels: int) -> Header:
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
    size = image.size
    pixels = image.width * image.height
    side = smallest_side or min(size)
    if pixels > 4 * most_pixels:
        side = min(side, math.ceil(min(size) * math.sqrt(most_pixels / pixels)))
    image.draft(None, (side, side))
    # A progressive file is held in full until its last scan.
    held = 2 * pixels * len(image.getbands()) if image.info.get("progressive") else 0

    def read() -> Raster:
        try:
            return _read(image)
        except OSError:
            if not _lacks_only_its_end(content):
                raise
            return _read(_drafted(content + _JPEG_END, side))

    return Header(size, held + 8 * image.width * image.height, read)


def _drafted(content: bytes, side: int) -> Image.Image:
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
    image.draft(None, (side, side))
    return image


def _lacks_only_its_end(content: bytes) -> bool:
    """A decoder reads past the last byte only of a file that was cut short."""
    ended, filled = (_drafted(content + more + _JPEG_END, _SIDE_COMPARED).tobytes() for more in (b"", _FILLER))
    return ended == filled
