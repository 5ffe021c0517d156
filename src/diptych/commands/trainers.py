"""The commands that train, by their method's name. Imports no torch."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from diptych.engine.config import TrainOptions
from diptych.methods.caption.config import CaptionOptions
from diptych.methods.clip.config import ClipOptions
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.ground.config import GroundOptions
from diptych.methods.shrink.config import ShrinkOptions


class Trainer(NamedTuple):
    function: str  # in the module of that name
    options: type[TrainOptions]

    def command(self) -> Callable[..., dict[str, Any]]:
        return getattr(importlib.import_module(f"diptych.commands.{self.function}"), self.function)


TRAINERS = {
    "clip": Trainer("train_clip", ClipOptions),
    "shrink": Trainer("shrink", ShrinkOptions),
    "caption": Trainer("train_caption", CaptionOptions),
    "fusion": Trainer("train_fusion", FusionOptions),
    "ground": Trainer("train_ground", GroundOptions),
}
