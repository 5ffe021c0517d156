"""`diptych.load`."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from diptych.data.images import ImageLike, is_video
from diptych.data.video import MOST_FRAMES, USUAL_FRAMES
from diptych.engine.config import MachineOptions
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.engine.run_folder import RunFolder, checkpoint_at
from diptych.errors import InputError
from diptych.methods.caption.captioner import Captioner, CaptionParts
from diptych.methods.caption.folder import captioner_at_checkpoint, encoder_name, read_captioner
from diptych.methods.clip.start import clip_at_checkpoint
from diptych.methods.fusion.detector import Detector
from diptych.methods.fusion.folder import FusionParts, fusion_at_checkpoint, read_fusion
from diptych.methods.fusion.model import Fusion
from diptych.methods.ground.folder import grounded_at_checkpoint, read_grounded
from diptych.methods.ground.language import LanguageModel
from diptych.methods.ground.model import Grounded
from diptych.methods.ground.network import GroundNetwork
from diptych.methods.ground.shape import ENCODER, LM
from diptych.methods.shrink.students import student_at_checkpoint
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.folder import CAPTIONER, DUAL_ENCODER, FUSION, GROUNDED, kind_of, wrong_kind
from diptych.models.hub import locate, pinned
from diptych.models.loading import load_any_encoder, load_pretrained, our_folder
from diptych.models.runtime import Runtime, choose_runtime, keep_freed_memory
from diptych.workflows.config import UsingOptions
from diptych.workflows.lineage import templates_of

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
) -> Model:
    """Open a run folder, one of its checkpoints, a model folder, or a Transformers model by folder or hub name."""
    runtime = choose_runtime(device, precision)
    if not isinstance(frames, int) or not 1 <= frames <= MOST_FRAMES:
        raise InputError(f"frames is a number from 1 to {MOST_FRAMES}, not {frames!r}.")
    loaded: Model
    if (kind := kind_of_model(model)) == FUSION:
        loaded = _load_fusion(model, runtime, workers)
    elif kind == GROUNDED:
        loaded = _load_grounded(model, runtime, workers, frames)
    elif kind == CAPTIONER:
        loaded = _load_captioner(model, runtime, workers, frames)
    else:
        loaded = Encoder(open_model(model), runtime, workers)
        loaded.model.requires_grad_(False)  # Frozen matrices take a faster way.
        loaded.frames = frames
    loaded.origin = pinned(os.fspath(model))
    return loaded


def _load_captioner(model: Name, runtime: Runtime, workers: int | None, frames: int) -> Captioner:
    parts, name = open_caption_parts(model)
    frozen = open_frozen(name, runtime, workers)
    if frozen.width != parts.decoder.config.space.width:
        raise InputError(f"The encoder at {name} is not the one that {model} was trained with.")
    return Captioner(parts, frozen, frames)


def _load_fusion(model: Name, runtime: Runtime, workers: int | None) -> Fusion:
    parts, encoder = open_fusion_parts(model), None
    regions = parts.network.config.regions
    if regions.encoder is not None:
        encoder = open_frozen(regions.encoder, runtime, workers)
        if encoder.width != regions.width:
            raise InputError(f"The encoder at {regions.encoder} is not the one that {model} was trained with.")
    return Fusion(parts, runtime, encoder, None if regions.detector is None else Detector(regions.detector, runtime))


def _load_grounded(model: Name, runtime: Runtime, workers: int | None, frames: int) -> Grounded:
    network = open_ground_network(model)
    config, names = network.config, {role: str(name) for role, name in network.config.frozen.items()}
    lm = LanguageModel(names[LM], runtime)
    encoder = open_frozen(names[ENCODER], runtime, workers)
    for role, fits in (
        (LM, (lm.width, lm.is_tied) == (config.lm_width, config.is_tied)),
        (ENCODER, encoder.width == config.picture_width),
    ):
        if not fits:
            raise InputError(f"The model at {names[role]} is not the one that {model} was trained with.")
    return Grounded(network, lm, encoder, frames)


def kind_of_model(model: Name | Model) -> str:
    if isinstance(model, Model):
        return next(kind for cls, kind in _KINDS.items() if isinstance(model, cls))
    if (found := checkpoint_at(model)) is not None:
        return _KIND_OF_METHOD.get(found[1].method, DUAL_ENCODER)
    ours = our_folder(locate(os.fspath(model)))
    return DUAL_ENCODER if ours is None else kind_of(ours)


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


def open_caption_parts(name: Name) -> tuple[CaptionParts, str]:
    """With the name of their encoder."""
    parts, found = _open_parts(name, CAPTIONER, read_captioner, captioner_at_checkpoint), checkpoint_at(name)
    return parts, encoder_name(found[0].model if found else _folder_of(name), parts.decoder.config)


def open_fusion_parts(name: Name) -> FusionParts:
    return _open_parts(name, FUSION, read_fusion, fusion_at_checkpoint)


def open_ground_network(name: Name) -> GroundNetwork:
    return _open_parts(name, GROUNDED, read_grounded, grounded_at_checkpoint)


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
    if not isinstance(model, Model):
        keep_freed_memory()
        model = load(
            model, device=settings.device, precision=settings.precision, workers=getattr(settings, "workers", None)
        )
    elif (settings.device, settings.precision) != ("auto", "auto"):
        raise InputError("This model is already loaded. Pass device and precision to diptych.load instead.")
    if isinstance(settings, UsingOptions) and settings.frames is not None and not isinstance(model, Fusion):
        model = copy.copy(model)
        model.frames = settings.frames
    assert isinstance(model, kind)
    return model
