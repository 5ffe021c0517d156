"""A command's rules for its model, whichever library runs that. Imports no torch."""

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any

from diptych.data.media.images import ImageLike, is_video
from diptych.data.media.video import MOST_FRAMES
from diptych.engine.config import MachineOptions
from diptych.errors import InputError


def check_frames(frames: int) -> None:
    if not isinstance(frames, int) or not 1 <= frames <= MOST_FRAMES:
        raise InputError(f"frames is a number from 1 to {MOST_FRAMES}, not {frames!r}.")


def check_video_options(options: MachineOptions, images: Sequence[ImageLike]) -> None:
    for_videos = {"frames", "frames_as"} & type(options).model_fields.keys()
    options.require("there is no video", any(map(is_video, images)), *for_videos)


def open_for_command(
    model: object, options: MachineOptions, encoder: str | None, load: Callable[[str | os.PathLike[str]], Any]
) -> Any:
    """A name goes to `load`. From Python, the model may be loaded already, and is then left unchanged."""
    opened: Any = model
    if isinstance(model, str | os.PathLike):
        opened = load(model)
    elif (options.device, options.precision, encoder) != ("auto", "auto", None):
        raise InputError("This model is already loaded. Pass device, precision and encoder to diptych.load instead.")
    if (frames := getattr(options, "frames", None)) is not None and hasattr(opened, "frames"):
        opened = copy.copy(opened)
        opened.frames = frames
    return asked_with(opened, getattr(options, "tiles", None), getattr(options, "instruction", None))


def asked_with(model: Any, tiles: int | None, instruction: str | None) -> Any:
    if tiles is None and instruction is None:
        return model
    if not hasattr(model, "asked_with"):
        name = "--instruction" if tiles is None else "--tiles"
        raise InputError(f"{name} would have no effect: it belongs to a vision-language model.")
    return model.asked_with(tiles, instruction)
