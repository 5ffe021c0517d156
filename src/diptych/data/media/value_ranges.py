"""One scale for all the deep images that a model sees, so that it can tell a hot one from a cold one."""

import math
import statistics
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator

from diptych.data.media.images import ImageRef
from diptych.data.media.viewing import Levels, Range, usual_range

EACH = "each"
_FEWEST_WITH_STRAYS = 5
_LEAST_CONTRAST = 1 / 16  # of the shared range, for the median image


def _checked(value_range: Range) -> Range:
    if not -math.inf < value_range[0] < value_range[1] < math.inf:
        raise ValueError("the first value must be the lower one")
    return value_range


ValueRange = Annotated[Range, AfterValidator(_checked)]


def parse_range(text: str) -> Range | None:
    """As `--value-range` has it."""
    if text == EACH:
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise ValueError(f"write the values for black and white, such as 0,4095, or {EACH}") from None
    return _checked((low, high))


def describe_range(value_range: Range | None) -> str:
    return EACH if value_range is None else ",".join(repr(float(value)).removesuffix(".0") for value in value_range)


RangeText = Annotated[str, AfterValidator(lambda text: describe_range(parse_range(text)))]


def fit_range(images: Iterable[ImageRef]) -> Range | None:
    """None if no image is deep, or if their values lie so far apart that one range would leave most of them blank."""
    levels = [image.levels for image in images if image.levels is not None]
    if not levels:
        return None
    levels = _without_strays(levels)
    if len(own_ranges := set(map(usual_range, levels))) == 1:
        return own_ranges.pop()
    low, high = min(one.low for one in levels), max(one.high for one in levels)
    is_float, is_photo = any(one.is_float for one in levels), all(one.is_photo for one in levels)
    least = statistics.median_low(one.high - one.low for one in levels) / _LEAST_CONTRAST
    # A usual range is up to four times as wide as the values.
    ranges = usual_range(Levels(low, high, is_float, is_photo)), (low, high)
    return next((one for one in ranges if 0 < one[1] - one[0] <= least), None)


def _without_strays(levels: list[Levels]) -> list[Levels]:
    """A few images with a dead or a hot spot lie far outside the range that holds nine in ten."""
    if len(levels) < _FEWEST_WITH_STRAYS:
        return levels
    strays = max(1, len(levels) // 10)
    low, high = sorted(one.low for one in levels)[strays], sorted(one.high for one in levels)[-1 - strays]
    reach = 2 * (high - low)
    return [one for one in levels if low - reach <= one.low and one.high <= high + reach] if reach > 0 else levels
