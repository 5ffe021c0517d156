"""The commands that train, by their method's name. Imports no torch."""

from typing import NamedTuple

from diptych.engine.config import TrainOptions
from diptych.methods.caption.config import CaptionOptions
from diptych.methods.clip.config import ClipOptions
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.ground.config import GroundOptions
from diptych.methods.shrink.config import ShrinkOptions


class Trainer(NamedTuple):
    function: str  # in the public API
    options: type[TrainOptions]


TRAINERS = {
    "clip": Trainer("train_clip", ClipOptions),
    "shrink": Trainer("shrink", ShrinkOptions),
    "caption": Trainer("train_caption", CaptionOptions),
    "fusion": Trainer("train_fusion", FusionOptions),
    "ground": Trainer("train_ground", GroundOptions),
}
