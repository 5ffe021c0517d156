"""From a decoded image to the square of pixels that a model wants."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

from diptych.data.media.images import ImageLike, open_image
from diptych.data.media.value_ranges import ValueRange

Fit = Literal["crop", "pad", "squash"]
Pixels = NDArray[np.uint8]  # [size, size, 3]

_RESAMPLING = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}
# Beyond this ratio of sides, resizing the whole image before cropping would waste much memory.
_LONGEST_RESIZED_WHOLE = 16


@dataclass(frozen=True)
class Augmentation:
    """Random changes in training. An area of 1 turns cropping off."""

    smallest_area: float = 1.0
    largest_aspect: float = 4 / 3
    flip: bool = False

    @property
    def active(self) -> bool:
        return self.flip or self.smallest_area < 1


class Preprocess(BaseModel):
    """A model's rules for images. The model applies `mean` and `std` itself, on its device."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    size: int = Field(gt=0, le=4096)
    fit: Fit = "crop"
    crop_share: float = Field(default=1.0, gt=0, le=1)  # of the short side, kept by the central crop
    resample: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bicubic"
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    value_range: ValueRange | None = None  # without one, each deep image is scaled by its own values

    def pixels(self, source: ImageLike) -> Pixels:
        # Twice the target leaves the resampling filter enough to work with.
        return np.asarray(self._fit(open_image(source, 2 * self.size, self.value_range)))

    def augmented_pixels(self, source: ImageLike, augmentation: Augmentation, random: np.random.Generator) -> Pixels:
        image = open_image(source, math.ceil(2 * self.size / math.sqrt(augmentation.smallest_area)), self.value_range)
        if augmentation.smallest_area >= 1:
            image = self._fit(image)
        elif self.fit == "crop":
            image = self._resize(image, self.size, self.size, _random_box(image, 1.0, augmentation, random))
        else:
            # Padding and squashing show the whole frame, so the crop keeps about the frame's shape.
            image = self._fit(image.crop(_random_box(image, image.width / image.height, augmentation, random)))
        if augmentation.flip and random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.asarray(image)

    def _fit(self, image: Image.Image) -> Image.Image:
        width, height = image.size
        if self.fit == "squash":
            return self._resize(image, self.size, self.size)
        if self.fit == "pad":
            scale = self.size / max(width, height)
            inner = self._resize(image, max(1, round(width * scale)), max(1, round(height * scale)))
            canvas = Image.new("RGB", (self.size, self.size), "white")
            canvas.paste(inner, ((self.size - inner.width) // 2, (self.size - inner.height) // 2))
            return canvas
        short = min(width, height)
        if max(width, height) > _LONGEST_RESIZED_WHOLE * short:
            side = max(1, round(short * self.crop_share))
            return self._resize(image, self.size, self.size, _centred(width, height, side))
        target = round(self.size / self.crop_share)
        image = self._resize(image, width * target // short, height * target // short)
        return image.crop(_centred(image.width, image.height, self.size))

    def _resize(
        self, image: Image.Image, width: int, height: int, box: tuple[int, int, int, int] | None = None
    ) -> Image.Image:
        return image.resize((width, height), _RESAMPLING[self.resample], box)


def _centred(width: int, height: int, side: int) -> tuple[int, int, int, int]:
    left, top = (width - side) // 2, (height - side) // 2
    return left, top, left + side, top + side


def _random_box(
    image: Image.Image, aspect: float, augmentation: Augmentation, random: np.random.Generator
) -> tuple[int, int, int, int]:
    """A box of about the given aspect, whose area is a random fraction of the largest such box."""
    aspect *= augmentation.largest_aspect ** random.uniform(-1, 1)
    scale = math.sqrt(random.uniform(augmentation.smallest_area, 1))
    width = max(1, round(scale * min(image.width, image.height * aspect)))
    height = max(1, round(scale * min(image.height, image.width / aspect)))
    left, top = int(random.integers(image.width - width + 1)), int(random.integers(image.height - height + 1))
    return left, top, left + width, top + height
