"""`diptych.load`, and the opener that knows every registered method."""

import os
from collections.abc import Sequence
from typing import TypeAlias

from diptych.data.media.images import ImageLike
from diptych.data.media.video import USUAL_FRAMES
from diptych.engine.config import MachineOptions
from diptych.methods import METHODS
from diptych.methods.caption.model import Captioner
from diptych.methods.fusion.model import Fusion
from diptych.methods.ground.model import Grounded
from diptych.models.encoder import Encoder
from diptych.models.runtime import choose_runtime
from diptych.training.lineage import Name
from diptych.training.loading import LoadSettings, ModelOpener

Model: TypeAlias = Encoder | Captioner | Fusion | Grounded
MODELS = ModelOpener(METHODS)


def load(
    model: Name,
    *,
    device: str | None = None,
    precision: str | None = None,
    workers: int | None = None,
    frames: int = USUAL_FRAMES,
    encoder: Name | None = None,
) -> Model:
    """Open a run folder, one of its checkpoints, a model folder, or a Transformers model by folder or hub name.

    `encoder` is a copy of the model's frozen encoder, for when the one that it names is gone.
    """
    settings = LoadSettings(choose_runtime(device, precision), workers, frames)
    return MODELS.load(model, settings, None if encoder is None else os.fspath(encoder))


def open_embedder(model: Name | Model, options: MachineOptions, images: Sequence[ImageLike]) -> Encoder | Grounded:
    """Any model that has embeddings."""
    if MODELS.kind_of(model) == Grounded.KIND:
        return MODELS.open(Grounded, model, options, images)
    return MODELS.open(Encoder, model, options, images)
