"""Reading them. Those that anchor or calibrate a model never measure it."""

from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from diptych.data.media.images import ImageRef, inspect_image

Purpose = Literal["anchors", "probe"]


class General(NamedTuple):
    images: list[ImageRef]
    texts: list[str]


@cache
def general_inputs(purpose: Purpose) -> General:
    folder = Path(__file__).with_name(purpose)
    images = [inspect_image(path.name, path) for path in sorted(folder.glob("*.webp"))]
    return General(images, (folder / "texts.txt").read_text(encoding="utf-8").splitlines())
