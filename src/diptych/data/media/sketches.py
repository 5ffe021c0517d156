"""An image's sketch, and how far two sketches are from being copies.

Shapes: n images or pairs, S cells on a side of a sketch, C on a side of its centre, W windows.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 16  # in cells
_COLOUR_SIDE = 4
_MARGIN = 2  # the most cells that a crop may take from each edge
SKETCH_BYTES = SIDE**2 + 2 * _COLOUR_SIDE**2
LEAST_DECODED_SIDE = 2 * SIDE
_FAINTEST = 1.0  # of 255; compression changes a cell by less
_FREQUENCIES = 7

Sketches = NDArray[np.uint8]  # [n,SKETCH_BYTES]
Floats = NDArray[np.float32]
Crop = tuple[float, float, float, float]  # fractions off the left, top, right and bottom
# Every slight crop has about the outline of one of these.
CROPS: tuple[Crop, ...] = (
    (0, 0, 0, 0),
    (0.08, 0.08, 0.08, 0.08),
    *((left, top, 0.09 - left, 0.09 - top) for left in (0, 0.09) for top in (0, 0.09)),
)


class Outlines(NamedTuple):
    """Unit vectors of low frequencies, in two parts. Mirroring an image negates the odd part."""

    even: Floats
    odd: Floats

    def at(self, places: NDArray[np.int64]) -> "Outlines":
        return Outlines(self.even[places], self.odd[places])

    def likeness(self, others: "Outlines") -> Floats:
        """[n,others] cosines, mirrored or not."""
        return self.even @ others.even.T + np.abs(self.odd @ others.odd.T)


def sketch_of(image: Image.Image) -> bytes:
    """A tiny grey thumbnail, followed by a coarser one of the two chroma channels."""
    small = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, reducing_gap=4).convert("YCbCr")
    colours = small.reduce(SIDE // _COLOUR_SIDE).tobytes()
    return small.tobytes()[::3] + colours[1::3] + colours[2::3]


def stacked(sketches: list[bytes]) -> Sketches:
    return np.frombuffer(b"".join(sketches), np.uint8).reshape(-1, SKETCH_BYTES)


def outlines(sketches: Sketches, crop: Crop = CROPS[0]) -> Outlines:
    across, down = _waves(crop[0], crop[2]), _waves(crop[1], crop[3])
    spectra = down @ _grey(sketches) @ across.T
    flat = np.outer(down.sum(1), across.sum(1))
    spectra -= spectra[:, :1, :1] * (flat / flat[0, 0])  # Brightness is no part of an outline.
    # In photos the lowest frequencies are much the strongest, and tell the least.
    rising = np.arange(_FREQUENCIES, dtype=np.float32)
    spectra *= np.hypot(rising[:, None], rising) ** 0.75
    spectra /= np.linalg.norm(spectra, axis=(1, 2), keepdims=True) + _FAINTEST
    return Outlines(*(np.concatenate(spectra[:, :, first::2].T).T.copy() for first in (0, 1)))


def mirrored(sketches: Sketches) -> Sketches:
    grey = sketches[:, : SIDE**2]
    colours = sketches[:, SIDE**2 :]
    parts = ((grey, SIDE), (colours, _COLOUR_SIDE))
    return np.concatenate([part.reshape(-1, side)[:, ::-1].reshape(part.shape) for part, side in parts], axis=1)


def distances(first: Sketches, second: Sketches) -> Floats:
    """[2,n]: one minus the correlation of their grey details, under the best crop and as they are."""
    ours, theirs = _details(first), _details(second)
    plain = (_unit(ours) * _unit(theirs)).sum((1, 2))
    aligned = np.max([plain, _aligned_correlation(ours, theirs), _aligned_correlation(theirs, ours)], axis=0)
    return 1 - np.stack([aligned, plain])


def have_like_colours(first: Sketches, second: Sketches) -> NDArray[np.bool_]:
    """[n], mirrored or not. Brightening changes the strength of the chroma, so the tolerance is wide."""

    def strength(chroma: Floats) -> Floats:
        return np.asarray(np.sqrt((chroma**2).mean(1)))

    ours, theirs, turned = (
        sketches[:, SIDE**2 :].astype(np.float32) - 128 for sketches in (first, second, mirrored(second))
    )
    apart = np.minimum(strength(ours - theirs), strength(ours - turned))
    return apart <= 0.6 * np.maximum(strength(ours), strength(theirs)) + _FAINTEST


def _grey(sketches: Sketches) -> Floats:
    return sketches[:, : SIDE**2].reshape(-1, SIDE, SIDE).astype(np.float32)


def _unit(cells: Floats) -> Floats:
    return np.asarray(cells / (np.linalg.norm(cells, axis=(1, 2), keepdims=True) + _FAINTEST / 100))


def _details(sketches: Sketches) -> Floats:
    """[n,S,S] at an even local contrast, so that the words of a page count as much as its margins."""
    grey = _grey(sketches)
    details = _blurred(grey, 0.6) - _blurred(grey, 1.5)
    return np.asarray(details / np.sqrt(_blurred(details**2, 1.5) + _FAINTEST**2))


def _blurred(cells: Floats, deviation: float) -> Floats:
    """As two large products, which are many times as fast as a small one for each image."""
    for _ in range(2):
        cells = (cells.reshape(-1, SIDE) @ _blur(deviation).T).reshape(-1, SIDE, SIDE).swapaxes(1, 2)
    return cells


def _aligned_correlation(fixed: Floats, moved: Floats) -> Floats:
    """Of the centre of `fixed` with the best window of `moved`, whose width and height are chosen in turns."""
    windows, squares = _windows()
    centres = _unit(fixed[:, _MARGIN:-_MARGIN, _MARGIN:-_MARGIN])
    rows = moved[:, _MARGIN:-_MARGIN]  # [n,C,S]
    for _ in range(4):
        products = (centres.swapaxes(1, 2) @ rows).reshape(-1, windows[0].size) @ windows.reshape(len(windows), -1).T
        energies = (rows.swapaxes(1, 2) @ rows).reshape(-1, SIDE**2) @ squares.T
        correlations = products / np.sqrt(np.maximum(energies, 0) + 1e-6)  # [n,W]
        centres, moved = centres.swapaxes(1, 2), moved.swapaxes(1, 2)
        rows = windows[correlations.argmax(1)] @ moved
    return np.asarray(correlations.max(1))


@cache
def _windows() -> tuple[Floats, Floats]:
    """[W,C,S] matrices that resample a stretch of one axis to the centre's cells, and [W,S*S] their squares."""
    shifts = np.linspace(-_MARGIN, _MARGIN, 13)
    ends = [(_MARGIN + left, SIDE - 1 - _MARGIN + right) for left in shifts for right in shifts]
    offsets = np.array([np.linspace(*pair, SIDE - 2 * _MARGIN) for pair in ends])[:, :, None] - np.arange(SIDE)
    windows = (np.sinc(offsets) * np.sinc(offsets / 3) * (abs(offsets) < 3)).astype(np.float32)  # Lanczos
    return windows, (windows.swapaxes(1, 2) @ windows).reshape(len(windows), -1)


@cache
def _blur(deviation: float) -> Floats:
    weights = np.exp(-0.5 * ((np.arange(SIDE)[:, None] - np.arange(SIDE)) / deviation) ** 2)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


@cache
def _waves(before: float, after: float) -> Floats:
    """Cosines over what a crop leaves of one axis. They fade towards its ends, which vary the most."""
    angles = np.pi * (((np.arange(SIDE) + 0.5) / SIDE - before) / (1 - before - after)).clip(0, 1)
    return np.asarray(np.cos(np.arange(_FREQUENCIES)[:, None] * angles) * np.sqrt(np.sin(angles)), np.float32)
