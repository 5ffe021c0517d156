"""A classifier's folder. It names an encoder from the hub with its revision, and holds a copy of any other."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import Field, NonNegativeInt

from diptych.data.media.value_ranges import ValueRange
from diptych.errors import InputError
from diptych.methods.classifier.examples import Change
from diptych.models.class_head import HEAD_FILE, ClassHead
from diptych.models.config import Shape
from diptych.models.copies import copy_encoder
from diptych.models.dual_encoder import DualEncoder
from diptych.models.encoder import Pretrained
from diptych.models.folder import read_config, read_model_weights, writing_model

CLASSIFIER = "classifier"  # the kind that its folder names


class ClassifierConfig(Shape):
    encoder: str | None  # None if the encoder is in the folder
    encoder_fingerprint: str
    width: int = Field(gt=0)
    int8_blocks: NonNegativeInt = 0  # of the image tower, as its heads were fitted
    value_range: ValueRange | None = None  # if the encoder has none


@dataclass(frozen=True)
class ClassifierParts:
    config: ClassifierConfig
    head: ClassHead
    change: Change | None

    def on(self, encoder: Pretrained) -> Pretrained:
        """The dual encoder that carries the head. `encoder` is left as it is."""
        model = with_range(encoder.model, self.config.value_range)
        weights = dict(model.state_dict())
        if self.change is not None:
            name, layer = next(pair for pair in model.named_modules() if pair[1] is model.image.last_matrix)
            weights[f"{name}.weight"] = layer.weight.detach() + (self.change.up @ self.change.down).to(layer.weight)
        blocks = self.config.int8_blocks, model.config.int8_blocks[1]
        config = model.config.model_copy(update={"int8_blocks": blocks, "labels": ()})
        return Pretrained(DualEncoder.with_weights(config, weights), encoder.tokenizer, self.head)


def with_range(model: DualEncoder, value_range: ValueRange | None) -> DualEncoder:
    if value_range is None:
        return model
    image = model.config.image
    rules = image.preprocess.model_copy(update={"value_range": value_range})
    return model.reconfigured(model.config.model_copy(update={"image": image.model_copy(update={"preprocess": rules})}))


def save_classifier(folder: Path, parts: ClassifierParts, card: str, encoder: Pretrained) -> None:
    weights = {} if parts.change is None else parts.change._asdict()
    with writing_model(folder, CLASSIFIER, parts.config, weights, None, card) as draft:
        parts.head.write(draft)
        if parts.config.encoder is None:
            copy_encoder(encoder, draft)


def read_classifier(folder: Path) -> ClassifierParts:
    config = read_config(folder, CLASSIFIER, ClassifierConfig)
    weights = read_model_weights(folder)
    if (head := ClassHead.read(folder, config.width)) is None:
        raise InputError(f"{folder} lacks its {HEAD_FILE}. Copy the whole model folder.")
    if weights and (
        weights.keys() != set(Change._fields) or weights["up"].shape != (config.width, len(weights["down"]))
    ):
        raise InputError(f"The weights of {folder} do not fit its config.")
    return ClassifierParts(config, head, Change(**weights) if weights else None)
