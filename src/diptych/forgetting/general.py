"""General photos and texts that come with the package. Those that anchor a run never measure it."""

from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from diptych.data.media.images import ImageRef, inspect_image


class General(NamedTuple):
    images: list[ImageRef]
    texts: list[str]


@cache
def general_inputs(purpose: Literal["anchors", "probe"]) -> General:
    folder = Path(__file__).with_name("inputs") / purpose
    images = [inspect_image(path.name, path) for path in sorted(folder.glob("*.webp"))]
    return General(images, (folder / "texts.txt").read_text(encoding="utf-8").splitlines())
