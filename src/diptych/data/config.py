"""Options that say how to read a data source."""

import codecs
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import AfterValidator

from diptych.data.media.video import MOST_FRAMES, USUAL_FRAMES
from diptych.data.text.files import Decoding
from diptych.options import Names, Options, section

_data = section("Reading data")


def _codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)  # refuses codecs that are not for text, too
    except LookupError:
        raise ValueError("that is no known encoding, such as cp1250, shift_jis or utf-16") from None
    return codecs.lookup(encoding).name


class DataOptions(Options):
    TAKES_VIDEOS: ClassVar[bool] = False

    image_column: str | None = _data(
        None, "Name of the column that holds each image or its path. Default: found by its name."
    )
    text_column: str | None = _data(None, "Name of the column that holds the captions. Default: found by its name.")
    label_column: str | None = _data(
        None, "Name of the column that holds the class labels. Default: found by its name."
    )
    label_level: int | None = _data(
        None,
        "Level of nested folders whose names are the class labels; 1 is the top. "
        "Default: the deepest on which no name recurs.",
        ge=1,
        le=64,
    )
    group: str | None = _data(
        None, "Column to group by, such as patient or product. Rows with the same value stay in the same split."
    )
    images: Path | None = _data(None, "Folder that a table's image paths are relative to. Default: the table's own.")
    sheet: str | None = _data(
        None, "Name of the sheet to read from an Excel workbook. Default: the one that has the table."
    )
    encoding: Annotated[str, AfterValidator(_codec_name)] | None = _data(
        None, "Encoding of the data's text files, such as cp1250 or shift_jis. Default: detected."
    )
    class_names: Path | None = _data(
        None, "File that maps each label to a class name, with lines such as 'n01440764 tench'."
    )
    workers: int | None = _data(
        None, "Number of threads that decode images. Default: this process's CPU cores, at most 16.", ge=0, le=256
    )

    @property
    def by_column(self) -> str | None:
        """The column whose value each row carries along, so that scores can be split by it."""
        return None

    def decoding(self, secondary: bool = True) -> Decoding:
        return Decoding(self.encoding, secondary)


class FrameOptions(Options):
    frames: int | None = _data(
        None, f"Number of evenly spaced frames sampled from each video. Default: {USUAL_FRAMES}.", ge=1, le=MOST_FRAMES
    )


class MediaOptions(FrameOptions, DataOptions):
    """Data options of the commands that take videos too."""

    TAKES_VIDEOS: ClassVar[bool] = True


class StoreOptions(DataOptions):
    """Data options of the commands that take a fusion model's data."""

    regions: Names = section("Regions")(
        [],
        "Precomputed region features to use in place of images: an image LMDB or a folder of .npz files; may repeat.",
    )
    given_regions: Names = section("Regions")(
        [],
        "Precomputed features of the boxes that a dataset gives, as VCR does: an image LMDB or a folder of .npz files; "
        "may repeat. They are placed before the detected regions.",
    )
