"""The opener that knows every registered method. Importing it imports torch."""

from typing import TypeAlias

from diptych.engine.frozen_encoder import fingerprint_of
from diptych.exporters.exported_encoder import ExportedEncoder
from diptych.methods import METHODS
from diptych.methods.caption.model import Captioner
from diptych.methods.fusion.model import Fusion
from diptych.methods.ground.model import Grounded
from diptych.models.base_encoder import BaseEncoder
from diptych.models.encoder import Encoder
from diptych.training.loading import ModelOpener

Model: TypeAlias = Encoder | ExportedEncoder | Captioner | Fusion | Grounded
MODELS = ModelOpener(METHODS)
CLASSES: dict[str, type[Model]] = {kind.KIND: kind for kind in (Encoder, Captioner, Fusion, Grounded)}


def hash_model(model: BaseEncoder | Grounded) -> str:
    if isinstance(model, Grounded):
        return model.fingerprint
    assert isinstance(model, Encoder)
    return fingerprint_of(model)
