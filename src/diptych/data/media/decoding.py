"""Decoding an image file of any format, in bounded memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from diptych.data.media import raw, tiff
from diptych.data.media.memory import MAX_DECODING_BYTES, reserved
from diptych.data.media.photos import open_photo
from diptych.data.media.raster import DECODING_VERSION, Header, Raster
from diptych.data.media.viewing import (
    Levels,
    measure_levels,
    to_eight_bits,
    to_srgb,
    transform_for,
    upright,
    usual_range,
)

_PIXELS_KEPT = 1 << 23  # of an image that has over four times as many
_PIXELS_IN_A_STRIP = 1 << 21


@dataclass(frozen=True)
class Decoded:
    image: Image.Image
    size: tuple[int, int]  # upright, before any reduction
    levels: Levels | None  # if it is deep
    decoding: int


def decode(
    content: bytes,
    name: str,
    smallest_side: int | None = None,
    value_range: Sequence[float] | None = None,
    most_bytes: int = MAX_DECODING_BYTES,
) -> Decoded:
    """A large image is reduced, but not below `smallest_side`. A deep one has its usual range, unless given one."""
    kept_pixels = max(_PIXELS_KEPT, 4 * (smallest_side or 0) ** 2)
    header = _open(content, name, smallest_side, kept_pixels)
    with reserved(header.size, header.needed_bytes, most_bytes):
        raster = header.read()
        image, levels = _in_eight_bits(raster, value_range)
        # CMYK followed its profile in the first decoding, too.
        is_recoloured = image.mode != "CMYK" and transform_for(image, raster.profile) is not None
        image = upright(_reduced(image, raster.profile, kept_pixels), raster.orientation)
    is_turned = (image.width >= image.height) != (header.size[0] >= header.size[1])
    size = header.size[::-1] if is_turned else header.size
    return Decoded(image, size, levels, DECODING_VERSION if levels or is_recoloured else raster.decoding)


def _open(content: bytes, name: str, smallest_side: int | None, kept_pixels: int) -> Header:
    is_tiff = content.startswith(tiff.MARKS)
    if raw.MARK.match(content) or (is_tiff and name.lower().endswith(raw.RAW_SUFFIXES)):
        return raw.open_raw(content)
    if is_tiff and tiff.is_raw(page := tiff.first_page(content)):
        return raw.open_raw(content)
    return (tiff.open_measurements(page) if is_tiff else None) or open_photo(content, smallest_side, kept_pixels)


def _in_eight_bits(raster: Raster, value_range: Sequence[float] | None) -> tuple[Image.Image, Levels | None]:
    values = raster.pixels
    levels = None
    if isinstance(values, Image.Image):
        return values, None
    if values.dtype != np.uint8:
        levels = measure_levels(values, raster.no_data, bool(raster.profile))
        image = to_eight_bits(values, value_range or usual_range(levels), raster.no_data)
    else:
        image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    if raster.is_inverted:
        image = ImageOps.invert(image)
    if raster.alpha is not None:
        image.putalpha(Image.fromarray(raster.alpha))
    return image, levels


def _reduced(image: Image.Image, profile: bytes | None, kept_pixels: int) -> Image.Image:
    """In sRGB. A large image is converted strip by strip, since a whole copy would take many times its memory."""
    width, height = image.size
    is_whole = width * height <= 4 * kept_pixels
    if is_whole and (width * height <= _PIXELS_IN_A_STRIP or not (profile or image.has_transparency_data)):
        return to_srgb(image, profile)
    factor = 1 if is_whole else math.ceil(math.sqrt(width * height / kept_pixels))
    small = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)))
    rows = factor * max(1, _PIXELS_IN_A_STRIP // (width * factor))
    for top in range(0, height, rows):
        strip = to_srgb(image.crop((0, top, width, min(top + rows, height))), profile)
        small.paste(strip.reduce(factor), (0, top // factor))
    return small
