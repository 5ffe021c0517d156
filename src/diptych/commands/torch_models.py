"""The opener that knows every registered method. Importing it imports torch."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from diptych.engine.config import MachineOptions
from diptych.engine.frozen_encoder import fingerprint_of
from diptych.exporters.exported_encoder import ExportedEncoder
from diptych.methods import METHODS
from diptych.methods.caption.model import Captioner
from diptych.methods.fusion.model import Fusion
from diptych.methods.ground.model import Grounded
from diptych.models.base_encoder import BaseEncoder
from diptych.models.encoder import Encoder
from diptych.shared.vlm.inference import object_in
from diptych.shared.vlm.model import VisionLanguageModel
from diptych.training.lineage import Name
from diptych.training.loading import ModelOpener

Model: TypeAlias = Encoder | ExportedEncoder | Captioner | Fusion | Grounded | VisionLanguageModel
WRITERS = (Grounded.KIND, VisionLanguageModel.KIND)
MODELS = ModelOpener(METHODS)
CLASSES: dict[str, type[Model]] = {
    kind.KIND: kind for kind in (Encoder, Captioner, Fusion, Grounded, VisionLanguageModel)
}


def open_writer(model: Name | Model, otherwise: type[Model], options: MachineOptions, images: Sequence[Any]) -> Any:
    """A grounded or a vision-language model serves every command that writes text. Any other must be `otherwise`."""
    kind = MODELS.kind_of(model)
    return MODELS.open(CLASSES[kind] if kind in WRITERS else otherwise, model, options, images)


def fields_in(model: Model, text: str) -> dict[str, Any]:
    """The entry of a result, if the model was trained to write them."""
    fields = model.config.prompts.fields if isinstance(model, VisionLanguageModel) else ()
    return {"fields": object_in(text, fields)} if fields else {}


def hash_model(model: BaseEncoder | Grounded) -> str:
    if isinstance(model, Grounded):
        return model.fingerprint
    assert isinstance(model, Encoder)
    return fingerprint_of(model)
