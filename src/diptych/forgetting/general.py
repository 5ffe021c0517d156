"""General photos and texts that come with the package. Those that anchor a run never measure it."""

from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from diptych.data.media.images import Picture, inspect_picture


class General(NamedTuple):
    pictures: list[Picture]
    texts: list[str]


@cache
def general_inputs(purpose: Literal["anchors", "probe"]) -> General:
    folder = Path(__file__).with_name("inputs") / purpose
    pictures = [inspect_picture(path.name, path) for path in sorted(folder.glob("*.webp"))]
    return General(pictures, (folder / "texts.txt").read_text(encoding="utf-8").splitlines())
