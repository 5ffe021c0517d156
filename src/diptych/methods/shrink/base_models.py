"""What a run starts from: the model, its teacher, and the towers that the student is picked from."""

from dataclasses import dataclass
from functools import cache

import torch
from PIL import Image
from torch import Tensor

from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen_encoder import FrozenEncoder, fingerprint_of
from diptych.errors import InputError
from diptych.evaluation.matching import Fitted
from diptych.methods.shrink.config import TOWERS, ShrinkOptions
from diptych.methods.shrink.fusing import TowerParts, parts_of, towers_of, with_towers, without_layer_scale
from diptych.models.config import DualEncoderConfig
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.importers.source import Source
from diptych.models.loading import Opener
from diptych.models.runtime import Runtime
from diptych.models.transformers_encoder import TransformersEncoder, needs_transformers

_LEAST_COSINE = 0.6  # Unrelated spaces give about 0.


@dataclass(frozen=True)
class BaseModels:
    model: Encoder  # as the user has it, and as "before" is scored
    teacher: FrozenEncoder
    encoder: Encoder  # the towers to pick from
    from_teacher: frozenset[str]  # those of them that are the teacher's own
    borrowed: frozenset[str] = frozenset()  # and, being locked, give the teacher's embeddings

    @property
    def config(self) -> DualEncoderConfig:
        return self.encoder.model.config

    @property
    def fitted(self) -> Fitted:
        """What the result takes over. It holds in the model's own space, which another teacher would leave."""
        stays = self.teacher.encoder is self.model and len(self.from_teacher) == len(TOWERS)
        if self.model.head is not None and not stays:
            raise InputError(
                "A classifier's head fits its own towers alone. Shrink it without another teacher or tower."
            )
        return Fitted(self.model.head, self.model.hubs) if stays else Fitted()

    def in_teachers_space(self) -> set[str]:
        """The towers whose embeddings lie near the teacher's, as those of a model that was shrunk from it do."""
        near = set(self.from_teacher)
        if self.config.embed_width == self.teacher.width:
            image = Image.linear_gradient("L")
            for name in set(TOWERS) - near:
                ours, theirs = (
                    model.embed_images([image]) if name == "image" else model.embed_texts(["a"])
                    for model in (self.encoder, self.teacher.encoder)
                )
                if float((ours * theirs).sum()) > _LEAST_COSINE:
                    near.add(name)
        return near

    def fingerprints(self) -> dict[str, str]:
        models = {"the model": self.model, "the source of a tower": self.encoder}
        hashes = {
            name: self.teacher.fingerprint if model is self.teacher.encoder else fingerprint_of(model)
            for name, model in models.items()
        }
        return hashes | {"the teacher": self.teacher.fingerprint}


def load_base_models(options: ShrinkOptions, runtime: Runtime, open_model: Opener) -> BaseModels:
    assert options.model is not None
    teacher_name = options.teacher or options.model
    teacher_runtime = runtime
    if options.teacher_precision is not None:
        teacher_runtime = Runtime(runtime.device, options.teacher_precision)

    known: list[Encoder] = []

    @cache
    def opened(name: str) -> Encoder:
        """One model may go by several names."""
        encoder = Encoder(open_model(name), teacher_runtime if name == teacher_name else runtime, options.workers)
        known.append(encoder)
        return next(other for other in known if other is encoder or fingerprint_of(other) == fingerprint_of(encoder))

    wrapped = None
    if teacher_name != options.model and needs_transformers(source := Source.open(teacher_name)):
        if options.teacher_tower is not None:
            raise InputError(f"Only a CLIP or SigLIP tower can be a part of the result, and {teacher_name} is neither.")
        wrapped = TransformersEncoder(source, teacher_runtime)
    teacher = FrozenEncoder(wrapped or opened(teacher_name), FeatureCache() if options.feature_cache else None)
    sources = {name: opened(options.source_of(name)) for name in TOWERS}
    from_teacher = frozenset(name for name in TOWERS if sources[name] is teacher.encoder)
    assembled = _assembled(sources, options.lock or options.teacher_tower, runtime)
    return BaseModels(opened(options.model), teacher, assembled, from_teacher)


def _assembled(sources: dict[str, Encoder], locked: str | None, runtime: Runtime) -> Encoder:
    """The embedding is as wide as the locked tower's, or else as the image tower's."""
    primary = sources[locked or "image"]
    towers = {name: towers_of(source.model)[name] for name, source in sources.items()}
    if sources["image"] is sources["text"] and not any(
        tower.config.transformer.layer_scale for tower in towers.values()
    ):
        return primary
    width = primary.model.config.embed_width
    parts = {
        name: _projected(without_layer_scale(parts_of(tower)), sources[name].model.config.embed_width, width)
        for name, tower in towers.items()
    }
    return Encoder(Pretrained(with_towers(primary.model, parts), sources["text"].tokenizer), runtime, primary.workers)


def _projected(parts: TowerParts, old_width: int, width: int) -> TowerParts:
    """The leading entries of its embeddings, or its embeddings and zeros."""
    if width == old_width:
        return parts
    change: Tensor = torch.eye(width, old_width)
    weights = {"projection.weight": torch.eye(old_width)} | parts.weights
    weights |= {name: change @ weight.cpu() for name, weight in weights.items() if name.startswith("projection.")}
    kind = "affine" if "projection.bias" in weights else "linear"
    return TowerParts(parts.config.model_copy(update={"projection": kind}), weights)
