"""`diptych.load`."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from diptych.data.media.images import ImageLike, is_video
from diptych.data.media.video import MOST_FRAMES, USUAL_FRAMES
from diptych.engine.config import MachineOptions
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.engine.run_folder import RunFolder, checkpoint_at
from diptych.errors import InputError
from diptych.methods.caption.model import Captioner, CaptionParts
from diptych.methods.caption.folder import captioner_at_checkpoint, encoder_name, read_captioner
from diptych.methods.clip.base_model import clip_at_checkpoint
from diptych.methods.fusion.detector import Detector
from diptych.methods.fusion.folder import DETECTOR, FusionParts, fusion_at_checkpoint, read_fusion
from diptych.methods.fusion.folder import naming as fusion_naming
from diptych.methods.fusion.model import Fusion
from diptych.methods.ground.folder import grounded_at_checkpoint, read_grounded
from diptych.methods.ground.folder import naming as ground_naming
from diptych.methods.ground.language import LanguageModel
from diptych.methods.ground.model import Grounded
from diptych.methods.ground.network import GroundNetwork
from diptych.methods.ground.shape import ENCODER, LM, GroundConfig
from diptych.methods.shrink.students import student_at_checkpoint
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.folder import CAPTIONER, DUAL_ENCODER, FUSION, GROUNDED, kind_of, wrong_kind
from diptych.models.hub import is_open_clip, locate, locate_rules, pinned
from diptych.models.importers.clip import refuse_other_families
from diptych.models.importers.source import Source
from diptych.models.loading import load_any_encoder, load_pretrained, our_folder
from diptych.models.runtime import Runtime, choose_runtime
from diptych.commands.config import UsingOptions
from diptych.training.frozen_models import FrozenParts
from diptych.training.lineage import templates_of

Name = str | os.PathLike[str]
Model = Encoder | Captioner | Fusion | Grounded
Loaded = TypeVar("Loaded", bound=Model)
Parts = TypeVar("Parts")
_KINDS: dict[type, str] = {Encoder: DUAL_ENCODER, Captioner: CAPTIONER, Fusion: FUSION, Grounded: GROUNDED}
_KIND_OF_METHOD = {"caption": CAPTIONER, "fusion": FUSION, "ground": GROUNDED}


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
    frozen = FrozenParts(model, None if encoder is None else os.fspath(encoder))
    runtime = choose_runtime(device, precision)
    if not isinstance(frames, int) or not 1 <= frames <= MOST_FRAMES:
        raise InputError(f"frames is a number from 1 to {MOST_FRAMES}, not {frames!r}.")
    loaded: Model
    if (kind := kind_of_model(model)) == FUSION:
        loaded = _load_fusion(frozen, runtime, workers)
    elif kind == GROUNDED:
        loaded = _load_grounded(frozen, runtime, workers, frames)
    elif kind == CAPTIONER:
        loaded = _load_captioner(frozen, runtime, workers, frames)
    elif encoder is not None:
        raise InputError(f"--encoder would have no effect: {model} is a dual encoder itself.")
    else:
        loaded = Encoder(open_model(model), runtime, workers)
        loaded.model.requires_grad_(False)  # Frozen matrices take a faster way.
        loaded.frames = frames
    loaded.origin = pinned(os.fspath(model))
    return loaded


def _load_captioner(frozen: FrozenParts, runtime: Runtime, workers: int | None, frames: int) -> Captioner:
    parts = _open_parts(frozen.model, CAPTIONER, read_captioner, captioner_at_checkpoint)
    config = parts.decoder.config
    encoder = _encoder_of(frozen, _stored_encoder(frozen.model, parts), config.encoder_fingerprint, runtime, workers)
    if encoder.width != config.space.width:
        raise InputError(f"The encoder of {frozen.model} is not the one that it was trained with.")
    return Captioner(parts, encoder, frames)


def _load_fusion(frozen: FrozenParts, runtime: Runtime, workers: int | None) -> Fusion:
    parts, encoder, detector = _open_parts(frozen.model, FUSION, read_fusion, fusion_at_checkpoint), None, None
    regions = parts.network.config.regions
    if regions.encoder is not None:
        encoder = _encoder_of(frozen, regions.encoder, regions.encoder_fingerprint, runtime, workers)
        if encoder.width != regions.width:
            raise InputError(f"The encoder of {frozen.model} is not the one that it was trained with.")
    elif frozen.encoder is not None:
        raise InputError(f"--encoder would have no effect: {frozen.model} has no frozen encoder.")
    if regions.detector is not None:
        frozen.require(DETECTOR, name := frozen.find(DETECTOR, regions.detector))
        detector = Detector(name, runtime)
    return Fusion(parts, runtime, encoder, detector)


def _load_grounded(frozen: FrozenParts, runtime: Runtime, workers: int | None, frames: int) -> Grounded:
    network = _open_parts(frozen.model, GROUNDED, read_grounded, grounded_at_checkpoint)
    encoder = _encoder_of(
        frozen, str(network.config.frozen[ENCODER]), network.config.encoder_fingerprint, runtime, workers
    )
    config = network.config = _with_frozen(network.config, frozen)
    frozen.require(LM, str(config.frozen[LM]))
    lm = LanguageModel(str(config.frozen[LM]), runtime)
    for role, fits in (
        (LM, (lm.width, lm.is_tied) == (config.lm_width, config.is_tied)),
        (ENCODER, encoder.width == config.picture_width),
    ):
        if not fits:
            raise InputError(f"The model at {config.frozen[role]} is not the one that {frozen.model} was trained with.")
    return Grounded(network, lm, encoder, frames)


def _encoder_of(
    frozen: FrozenParts, stored: str, fingerprint: str, runtime: Runtime, workers: int | None
) -> FrozenEncoder:
    frozen.require(ENCODER, name := frozen.find(ENCODER, stored))
    encoder = open_frozen(name, runtime, workers)
    frozen.check_encoder(name, stored, encoder.fingerprint, fingerprint)
    return encoder


def kind_of_model(model: Name | Model) -> str:
    if isinstance(model, Model):
        return next(kind for cls, kind in _KINDS.items() if isinstance(model, cls))
    if (found := checkpoint_at(model)) is not None:
        return _KIND_OF_METHOD.get(found[1].method, DUAL_ENCODER)
    if ours := our_folder(folder := locate_rules(os.fspath(model))):
        return kind_of(ours)
    if not is_open_clip((source := Source(os.fspath(model), folder)).folder):
        refuse_other_families(source)
    return DUAL_ENCODER


def open_model(name: Name) -> Pretrained:
    """Any dual encoder, also one of a run's checkpoints."""
    if (found := checkpoint_at(name)) is None:
        return load_pretrained(name)
    run, record, step = found
    if record.method in _KIND_OF_METHOD:
        raise wrong_kind(name, _KIND_OF_METHOD[record.method], DUAL_ENCODER)
    if record.method == "shrink":
        parts = student_at_checkpoint(run, step)
    else:
        parts = clip_at_checkpoint(run, record, step, open_model)
    parts.model.set_templates(templates_of(name))
    return parts


def open_frozen(name: str, runtime: Runtime, workers: int | None, is_cached: bool = True) -> FrozenEncoder:
    opened = partial(load_any_encoder, name, runtime, workers, open_model)
    return FrozenEncoder(opened(), FeatureCache() if is_cached else None, opened)


def open_caption_parts(name: Name, encoder: str | None) -> tuple[CaptionParts, str]:
    """With the name of their encoder, of which `encoder` may be a copy."""
    parts = _open_parts(name, CAPTIONER, read_captioner, captioner_at_checkpoint)
    stored, fingerprint = _stored_encoder(name, parts), parts.decoder.config.encoder_fingerprint
    return parts, _found_encoder(FrozenParts(name, encoder), stored, fingerprint)


def _found_encoder(frozen: FrozenParts, stored: str, fingerprint: str) -> str:
    if frozen.encoder is not None:
        _encoder_of(frozen, stored, fingerprint, choose_runtime("cpu", "fp32"), 0)  # refuses another model
    frozen.require(ENCODER, name := frozen.find(ENCODER, stored))
    return name


def _stored_encoder(name: Name, parts: CaptionParts) -> str:
    found = checkpoint_at(name)
    return encoder_name(found[0].model if found else _folder_of(name).resolve(), parts.decoder.config)


def open_fusion_parts(name: Name) -> FusionParts:
    parts = _open_parts(name, FUSION, read_fusion, fusion_at_checkpoint)
    regions, frozen = parts.network.config.regions, FrozenParts(name)
    stored = {ENCODER: regions.encoder, DETECTOR: regions.detector}
    places = {role: frozen.find(role, one) for role, one in stored.items() if one is not None}
    parts.network.config = fusion_naming(parts.network.config, places)
    return parts


def open_ground_network(name: Name, encoder: str | None) -> GroundNetwork:
    network, frozen = _open_parts(name, GROUNDED, read_grounded, grounded_at_checkpoint), FrozenParts(name, encoder)
    _found_encoder(frozen, str(network.config.frozen[ENCODER]), network.config.encoder_fingerprint)
    network.config = _with_frozen(network.config, frozen)
    return network


def _with_frozen(config: GroundConfig, frozen: FrozenParts) -> GroundConfig:
    return ground_naming(config, {role: frozen.find(role, str(stored)) for role, stored in config.frozen.items()})


def _open_parts(
    name: Name, wanted: str, read: Callable[[Path], Parts], at_checkpoint: Callable[[RunFolder, int], Parts]
) -> Parts:
    if (kind := kind_of_model(name)) != wanted:
        raise wrong_kind(name, kind, wanted)
    return read(_folder_of(name)) if (found := checkpoint_at(name)) is None else at_checkpoint(found[0], found[2])


def _folder_of(name: Name) -> Path:
    folder = locate(os.fspath(name))
    return our_folder(folder) or folder


def open_embedder(model: Name | Model, settings: MachineOptions, pictures: Sequence[ImageLike]) -> Encoder | Grounded:
    """Any model that has vectors."""
    if kind_of_model(model) == GROUNDED:
        return open_loaded(Grounded, model, settings, pictures)
    return open_loaded(Encoder, model, settings, pictures)


def open_loaded(
    kind: type[Loaded], model: Name | Model, settings: MachineOptions, pictures: Sequence[ImageLike]
) -> Loaded:
    """For commands, which from Python also take a model that is already loaded."""
    settings.require(
        "there is no video",
        any(map(is_video, pictures)),
        *({"frames", "frames_as"} & type(settings).model_fields.keys()),
    )
    if (found := kind_of_model(model)) != (wanted := _KINDS[kind]):
        raise wrong_kind("The model" if isinstance(model, Model) else model, found, wanted)
    # With --rerank, it is the reranker's.
    encoder = None if kind is Encoder and getattr(settings, "rerank", None) else getattr(settings, "encoder", None)
    if not isinstance(model, Model):
        workers = getattr(settings, "workers", None)
        model = load(model, device=settings.device, precision=settings.precision, workers=workers, encoder=encoder)
    elif (settings.device, settings.precision, encoder) != ("auto", "auto", None):
        raise InputError("This model is already loaded. Pass device, precision and encoder to diptych.load instead.")
    if isinstance(settings, UsingOptions) and settings.frames is not None and not isinstance(model, Fusion):
        model = copy.copy(model)
        model.frames = settings.frames
    assert isinstance(model, kind)
    return model
