"""An image as a viewer shows it: upright, in 8-bit sRGB, and on white where it is transparent.

It needs numpy and Pillow alone, since each ONNX export holds a copy.
"""

import io
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

_ORIENTATION_TAG = 0x0112
_TURNS = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)
_PIXELS_AT_ONCE = 1 << 20
_PIXELS_TO_AN_OUTLIER = 1000
_FEWEST_WITH_OUTLIERS = 64
_WHITES_OF_INTEGERS = (255, 1023, 4095, 16383, 65535)  # Sensors store 10 to 14 bits in 16.
_WHITES_OF_FLOATS = (1, 255)
_OVERSHOOT = 0.05  # of white, as reflectances have it
_LEAST_FILLED = 0.25  # of a usual range; an image that fills less is stretched
_NO_DATA = -9999
_LARGEST_DATUM = 1e30
_FILLS = (0, 65535, 32767, -32767, -32768, -999, -99999)  # for pixels without data, in files that do not say so
_FEWEST_MEASURED = 16  # distinct values; a mask has fewer
_SAME_COLOUR = 2  # of 255

Values = NDArray[Any]  # [height,width,bands] of any type of number, with 1 or 3 bands
Range = tuple[float, float]  # the values that are black and white


class Levels(NamedTuple):
    """Of a deep image, which is one with more than 8 bits."""

    low: float  # without outliers
    high: float
    is_float: bool
    is_photo: bool  # whether its type's full range is meant


def measure_levels(values: Values, no_data: float | None = None, has_profile: bool = False) -> Levels:
    step = 1 + int((values.shape[0] * values.shape[1] / _PIXELS_AT_ONCE) ** 0.5)
    pixels = values[::step, ::step].reshape(-1, values.shape[2])
    pixels = _without_fill(pixels[_is_valid(pixels, no_data).all(1)])
    is_float = values.dtype.kind == "f"
    if not len(pixels):
        return Levels(0, 0, is_float, False)
    lows, highs = np.sort(pixels.min(1)), np.sort(pixels.max(1))
    fewest_outliers = 1 if len(pixels) >= _FEWEST_WITH_OUTLIERS else 0
    outliers = max(fewest_outliers, len(pixels) // _PIXELS_TO_AN_OUTLIER)
    if lows[outliers] == highs[-1 - outliers]:
        outliers = fewest_outliers  # A few small objects on an even background are the content.
    low, high = float(lows[outliers]), float(highs[-1 - outliers])
    is_photo = values.dtype.str[1:] == "u2" and (has_profile or _is_widened(pixels[pixels > 0]))
    return Levels(low, high, is_float, is_photo)


def _without_fill(pixels: NDArray[Any]) -> NDArray[Any]:
    """[n,bands]. One of the usual fills is no measurement if it lies far from all the others."""
    if not len(pixels):
        return pixels
    for fill in {float(pixels.min()), float(pixels.max())}.intersection(_FILLS):
        others = pixels[(pixels != fill).any(1)]
        if len(np.unique(others)) >= _FEWEST_MEASURED:
            low, high = np.quantile(others, [1 / _PIXELS_TO_AN_OUTLIER, 1 - 1 / _PIXELS_TO_AN_OUTLIER])
            if max(low - fill, fill - high) > 2 * (high - low):
                pixels = others
    return pixels


def _is_widened(values: NDArray[np.uint16]) -> bool:
    """Multiples of 257 are an 8-bit image that was saved in 16."""
    return 100 * int(np.count_nonzero(values % 257)) < len(values)


def usual_range(levels: Levels) -> Range:
    """The smallest usual range that holds the values. If they fill little of it, their own."""
    low, high, is_float, is_photo = levels
    if is_photo:
        return 0, 65535
    slack = _OVERSHOOT if is_float else 0
    for white in _WHITES_OF_FLOATS if is_float else _WHITES_OF_INTEGERS:
        if -_OVERSHOOT * white <= low and high <= (1 + slack) * white:
            return (0, white) if high == low or high - low >= _LEAST_FILLED * white else (low, high)
    return (low, high) if high > low else (low - 1, high + 1)


def to_eight_bits(values: Values, value_range: Sequence[float], no_data: float | None = None) -> Image.Image:
    """Pixels without data are black."""
    low, high = value_range
    scaled = np.empty(values.shape, np.uint8)
    rows = 1 + _PIXELS_AT_ONCE // values.shape[1]
    for top in range(0, len(values), rows):
        block = values[top : top + rows]
        inside = np.where(_is_valid(block, no_data), block.astype(np.float64), low).clip(low, high)
        scaled[top : top + rows] = np.rint((inside - low) * (255 / (high - low)))
    return Image.fromarray(scaled[..., 0] if values.shape[2] == 1 else scaled)


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def as_viewed(image: Image.Image, value_range: Sequence[float] | None = None) -> Image.Image:
    """The image itself stays as it is."""
    profile = image.info.get("icc_profile")
    orientation = orientation_of(image)
    if is_deep(image):
        values = np.asarray(image)[..., None]
        no_data = image.info.get("transparency")
        levels = measure_levels(values, no_data, bool(profile))
        image = to_eight_bits(values, value_range or usual_range(levels), no_data)
    return upright(to_srgb(image.copy(), profile), orientation)


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:  # Damaged metadata raises nearly every kind of error, and is no reason to lose the image.
        return 1


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(Image.Transpose[_TURNS[orientation]]) if orientation in _TURNS else image


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Without metadata, which would be applied a second time. The result may be the image itself."""
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image.info = {}
    if (transform := transform_for(image, profile)) is not None:
        colours = image if image.mode == transform.input_mode else image.convert(transform.input_mode)
        image = transform.apply(colours)
    if image.mode != "RGB" or type(image) is not Image.Image:  # An image that is a file has tags of its own.
        image = image.convert("RGB")
    if alpha is not None:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, Image.merge("RGBA", (*image.split(), alpha))).convert("RGB")
    image.info = {}
    return image


def transform_for(image: Image.Image, profile: bytes | None) -> ImageCms.ImageCmsTransform | None:
    """None unless the ICC profile changes the image's colours."""
    if not isinstance(profile, bytes):
        return None
    if image.mode == "CMYK":
        return _transform(profile, "CMYK")
    return _transform(profile, "L" if image.mode in ("1", "L", "LA") else "RGB")


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None  # Viewers ignore a profile that is damaged, or that is for other channels.
    steps = np.linspace(0, 255, 6).astype(np.uint8)
    colours = Image.fromarray(np.stack(np.meshgrid(steps, steps, steps), -1).reshape(1, -1, 3)).convert(mode)
    change = np.asarray(transform.apply(colours), np.int16) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(change).max() > _SAME_COLOUR else None


def _is_valid(values: Values, no_data: float | None) -> NDArray[np.bool_]:
    valid = np.abs(values) < np.float64(_LARGEST_DATUM) if values.dtype.kind == "f" else np.ones(values.shape, bool)
    marks = [] if no_data is None or abs(no_data) >= _LARGEST_DATUM else [no_data]
    if values.dtype.kind != "u":
        marks.append(_NO_DATA)
    if values.dtype.kind == "i":
        marks.append(np.iinfo(values.dtype).min)
    for mark in marks:
        valid &= values != mark
    return valid
