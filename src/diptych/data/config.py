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

    image_column: str | None = _data(None, "Column with the image's path. Default: found by its name.")
    text_column: str | None = _data(None, "Column with the caption. Default: found by its name.")
    label_column: str | None = _data(None, "Column with the class. Default: found by its name.")
    label_level: int | None = _data(
        None, "Level of nested folders that names the classes; 1 is the top. Default: the deepest.", ge=1, le=64
    )
    group: str | None = _data(None, "Column, such as patient or product, whose rows stay on one side of a split.")
    images: Path | None = _data(None, "Folder that a table's paths start from. Default: the table's own.")
    sheet: str | None = _data(None, "Sheet of an Excel workbook. Default: the one that has the table.")
    encoding: Annotated[str, AfterValidator(_codec_name)] | None = _data(
        None, "Encoding of the data's text files, such as cp1250 or shift_jis. Default: detected."
    )
    class_names: Path | None = _data(None, "File that gives a name to each label, such as 'n01440764 tench'.")
    workers: int | None = _data(None, "Threads that decode images. Default: by the machine.", ge=0, le=256)

    def decoding(self, secondary: bool = True) -> Decoding:
        return Decoding(self.encoding, secondary)


class MediaOptions(DataOptions):
    """Of the commands that take videos too."""

    TAKES_VIDEOS: ClassVar[bool] = True

    frames: int | None = _data(
        None, f"Evenly spaced frames of each video. Default: {USUAL_FRAMES}.", ge=1, le=MOST_FRAMES
    )


class StoreOptions(DataOptions):
    """Of the commands that take a fusion model's data."""

    regions: Names = section("Regions")(
        [], "Precomputed regions in place of images: an image LMDB or a folder of .npz files; may repeat."
    )
    given_regions: Names = section("Regions")([], "The same for VCR's given boxes, which come first.")
