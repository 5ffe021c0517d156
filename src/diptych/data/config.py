"""Options that say how to read a data source."""

from pathlib import Path
from typing import ClassVar

from diptych.data.video import MOST_FRAMES, USUAL_FRAMES
from diptych.options import Names, Options, section

_data = section("Reading data")


class DataOptions(Options):
    TAKES_VIDEOS: ClassVar[bool] = False

    image_column: str | None = _data(None, "Column with the picture's path. Default: found by its name.")
    text_column: str | None = _data(None, "Column with the caption. Default: found by its name.")
    label_column: str | None = _data(None, "Column with the class. Default: found by its name.")
    group: str | None = _data(None, "Column, such as patient or product, whose rows stay on one side of a split.")
    images: Path | None = _data(None, "Folder in which to look for a table's pictures before the table's own.")
    sheet: str | None = _data(None, "Sheet of an Excel workbook. Default: the one that has the table.")
    class_names: Path | None = _data(None, "File that gives a name to each label, such as 'n01440764 tench'.")
    workers: int | None = _data(None, "Threads that decode pictures. Default: by the machine.", ge=0, le=256)


class MediaOptions(DataOptions):
    """Of the commands that take videos too."""

    TAKES_VIDEOS: ClassVar[bool] = True

    frames: int | None = _data(
        None, f"Evenly spaced frames of each video. Default: {USUAL_FRAMES}.", ge=1, le=MOST_FRAMES
    )


class StoreOptions(DataOptions):
    """Of the commands that take a fusion model's data."""

    regions: Names = section("Regions")(
        [], "Precomputed regions in place of pictures: an image LMDB or a folder of .npz files; may repeat."
    )
    given_regions: Names = section("Regions")([], "The same for VCR's given boxes, which come first.")
