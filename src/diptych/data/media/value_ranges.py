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
    measured = [image.levels for image in images if image.levels is not None]
    if not measured:
        return None
    measured = _without_strays(measured)
    usual_ranges = set(map(usual_range, measured))
    if len(usual_ranges) == 1:
        return usual_ranges.pop()
    low = min(levels.low for levels in measured)
    high = max(levels.high for levels in measured)
    is_float = any(levels.is_float for levels in measured)
    is_photo = all(levels.is_photo for levels in measured)
    widest = statistics.median_low(levels.high - levels.low for levels in measured) / _LEAST_CONTRAST
    # A usual range is up to four times as wide as the values.
    candidates = usual_range(Levels(low, high, is_float, is_photo)), (low, high)
    return next(((black, white) for black, white in candidates if 0 < white - black <= widest), None)


def _without_strays(measured: list[Levels]) -> list[Levels]:
    """A few images with a dead or a hot spot lie far outside the range that holds nine in ten."""
    if len(measured) < _FEWEST_WITH_STRAYS:
        return measured
    strays = max(1, len(measured) // 10)
    low = sorted(levels.low for levels in measured)[strays]
    high = sorted(levels.high for levels in measured)[-1 - strays]
    reach = 2 * (high - low)
    if reach > 0:
        return [levels for levels in measured if low - reach <= levels.low and levels.high <= high + reach]
    return measured
