"""Cameras' RAW photos, developed by LibRaw with the camera's white balance."""

import io
import re

from diptych.data.media.raster import DECODING_VERSION, Header, Raster
from diptych.errors import require_extra

RAW_SUFFIXES = tuple(
    ".dng .cr2 .cr3 .crw .nef .nrw .arw .sr2 .srf .orf .raf .rw2 .rwl .pef .srw .3fr .iiq .mrw".split()
)
# Canon's, Olympus's, Panasonic's, Fujifilm's and Minolta's. The others begin as any TIFF does.
MARK = re.compile(rb"II\*\0....CR|....ftypcrx |II....HEAPCCDR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD-RAW|\0MRM", re.DOTALL)
_BYTES_FOR_A_PIXEL = 6  # the sensor's value, and a quarter of a developed pixel in each of its forms


def open_raw(content: bytes) -> Header:
    rawpy = require_extra("rawpy", "raw")
    photo = rawpy.RawPy()

    def read() -> Raster:
        try:
            with photo:
                # Half the size takes one pixel from each group of four sensors, and needs no interpolation.
                return Raster(photo.postprocess(half_size=True, use_camera_wb=True), decoding=DECODING_VERSION)
        except rawpy.LibRawError as error:
            raise ValueError("a RAW photo that is damaged") from error

    try:
        photo.open_buffer(io.BytesIO(content))
    except rawpy.LibRawError as error:
        raise ValueError("a RAW photo that is damaged, or from a camera that LibRaw does not know") from error
    sizes = photo.sizes
    return Header((sizes.width, sizes.height), _BYTES_FOR_A_PIXEL * sizes.raw_width * sizes.raw_height, read)
