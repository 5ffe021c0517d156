"""What the readers of image formats return."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from diptych.data.media.viewing import Values

# Of the rules that make pixels of a file. An image has the version at which its pixels last changed.
FIRST_DECODING = 1
DECODING_VERSION = 2


@dataclass(frozen=True)
class Raster:
    """An image as its file stores it."""

    pixels: Image.Image | Values
    profile: bytes | None = None
    orientation: int = 1
    alpha: NDArray[np.uint8] | None = None  # [height,width], beside values
    no_data: float | None = None
    is_inverted: bool = False  # whether the lowest value is white
    decoding: int = FIRST_DECODING


@dataclass(frozen=True)
class Header:
    """What is known before any pixel is decoded."""

    size: tuple[int, int]  # as stored, in full
    needed_bytes: int
    read: Callable[[], Raster]
