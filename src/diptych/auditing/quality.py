"""Blank, blurred and tiny images."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from diptych import console
from diptych.data.media.images import ImageRef, open_image, size_of
from diptych.data.media.value_ranges import ValueRange, fit_range
from diptych.data.workers import map_ahead

_JUDGED_SIDE = 224  # about what a model sees
_LEAST_CONTRAST = 8  # of 255
_LEAST_SHARPNESS = 0.12
_BLACK = 16
_TINY_SIDE = 64


@dataclass(frozen=True)
class Quality:
    width: int
    height: int
    contrast: float
    sharpness: float  # the strongest fine edges, against the contrast
    has_black_corners: bool  # as turning an image leaves them

    @property
    def side(self) -> int:
        return min(self.width, self.height)


def measure_quality(images: Sequence[ImageRef], workers: int) -> list[Quality]:
    qualities = []
    with console.progress("Measuring images", len(images), "images") as meter:
        for quality in map_ahead(partial(_measure, value_range=fit_range(images)), images, workers):
            qualities.append(quality)
            meter.advance()
    return qualities


def problems_of(qualities: Sequence[Quality]) -> list[str]:
    """For each image, its worst or nothing. Where all images are small, none is tiny."""
    usual_side = statistics.median(quality.side for quality in qualities)

    def problem(quality: Quality) -> str:
        if quality.contrast < _LEAST_CONTRAST:
            return "blank"
        if quality.side < min(_TINY_SIDE, usual_side / 2):
            return "tiny"
        return "blurred" if quality.sharpness < _LEAST_SHARPNESS else ""

    return list(map(problem, qualities))


def _measure(image_ref: ImageRef, value_range: ValueRange | None = None) -> Quality:
    image = open_image(image_ref, 2 * _JUDGED_SIDE, value_range)
    scale = min(1.0, _JUDGED_SIDE / min(image.size), 4 * _JUDGED_SIDE / max(image.size))
    image = image.resize((max(3, round(scale * image.width)), max(3, round(scale * image.height))))
    contrast = float(np.ptp(np.asarray(image.reduce(2)), axis=(0, 1)).max())  # Reducing evens out a sensor's noise.
    pixels = np.asarray(image, np.float32)
    around = pixels[:-2, 1:-1] + pixels[2:, 1:-1] + pixels[1:-1, :-2] + pixels[1:-1, 2:]
    edges = np.abs(4 * pixels[1:-1, 1:-1] - around).max(2)
    sharpness = float(np.quantile(edges, 0.999)) / max(contrast, 1)
    corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]]
    return Quality(*size_of(image_ref), contrast, sharpness, bool(corners.mean() < _BLACK))
