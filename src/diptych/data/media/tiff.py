"""TIFF files of measurements: deep, float, or of several bands. Pillow reads the ordinary ones."""

import io
import logging
from contextlib import suppress
from typing import Any

import numpy as np

from diptych.data.media.raster import DECODING_VERSION, Header, Raster

MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE = range(4)
_PILLOWS_COMPRESSIONS = (*range(1, 9), 32773, 32946, 34925, 50000)
_ASSOCIATED_ALPHA = 1
_ALPHA = 2
_ORIENTATION = 274
_DNG_VERSION = 50706
_GDAL_NO_DATA = 42113
_PROFILE = 34675
_MAKE = 271

# Without a handler, tifffile's complaints about harmless tags would be printed.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def first_page(content: bytes) -> Any:
    import tifffile

    try:
        return tifffile.TiffFile(io.BytesIO(content)).pages.first
    except IndexError:
        raise ValueError("a TIFF file without an image") from None


def is_raw(page: Any) -> bool:
    """Most cameras' RAW files are TIFFs that begin with a thumbnail."""
    return _DNG_VERSION in page.tags or (page.is_reduced and _MAKE in page.tags)


def open_measurements(page: Any) -> Header | None:
    """None for an ordinary image."""
    colours = 3 if page.photometric == _RGB else 1
    is_plain = page.bitspersample in range(9) and page.sampleformat == 1 and _GDAL_NO_DATA not in page.tags
    is_unusual = page.compression not in _PILLOWS_COMPRESSIONS or (
        page.parent.is_bigtiff and page.parent.byteorder == ">"
    )
    is_ordinary = (is_plain and page.samplesperpixel == colours) or (
        page.photometric == _PALETTE and page.bitspersample <= 8
    )
    if page.photometric > _PALETTE or (is_ordinary and not (is_unusual and page.bitspersample == 8)):
        return None
    if page.dtype is None or page.dtype.kind not in "uif":
        raise ValueError("a TIFF file of values that are no real numbers")
    pixels = page.imagewidth * page.imagelength
    # The whole array may be one strip, which is unpacked apart.
    return Header((page.imagewidth, page.imagelength), 2 * page.nbytes + 8 * pixels, lambda: _read(page))


def _read(page: Any) -> Raster:
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [separate bands,height,width,interleaved bands]
    bands = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
    if page.photometric == _PALETTE:
        bands = (page.colormap.T >> 8).astype(np.uint8)[bands[..., 0]]
    shown = 3 if bands.shape[2] >= 3 else 1
    alpha = None
    if bands.shape[2] == shown + 1 and set(page.extrasamples[-1:]) & {_ALPHA, _ASSOCIATED_ALPHA}:
        alpha = _as_alpha(bands[..., -1])
    no_data = None
    with suppress(TypeError, ValueError):
        no_data = float(page.tags.valueof(_GDAL_NO_DATA))
    orientation = page.tags.valueof(_ORIENTATION, 1)
    profile = page.tags.valueof(_PROFILE)
    is_inverted = page.photometric == _WHITE_IS_ZERO
    return Raster(bands[..., :shown], profile, orientation, alpha, no_data, is_inverted, DECODING_VERSION)


def _as_alpha(band: Any) -> Any:
    """GIS programs tag a fourth band, such as near infrared, as alpha. A true one is mostly opaque or clear."""
    opaque = 1 if band.dtype.kind == "f" else np.iinfo(band.dtype).max
    sampled = band[:: 1 + len(band) // 500]
    if np.mean((sampled == opaque) | (sampled == 0)) < 0.5 or not (sampled == opaque).any():
        return None
    if band.dtype == np.uint8:
        return band
    return (band.clip(0, opaque) * np.float32(255 / opaque)).round().astype(np.uint8)
