"""`diptych.load`, and opening a command's model. Only a model that needs torch imports it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from diptych.data.media.images import ImageLike
from diptych.data.media.video import USUAL_FRAMES
from diptych.engine.config import MachineOptions
from diptych.errors import InputError
from diptych.exporters.exported_encoder import ExportedEncoder
from diptych.indexing.manifest import Manifest
from diptych.methods.ground.shape import GROUNDED
from diptych.models.base_encoder import BaseEncoder
from diptych.models.folder_kinds import DUAL_ENCODER, is_onnx_export
from diptych.shared.vlm.config import TileOptions
from diptych.training.lineage import Name
from diptych.training.opening import asked_with, check_frames, check_video_options, open_for_command

if TYPE_CHECKING:
    from diptych.commands.torch_models import Model
    from diptych.methods.ground.model import Grounded
    from diptych.models.encoder import Encoder

Embedder = TypeVar("Embedder", bound="BaseEncoder | Grounded")


def load(
    model: Name,
    *,
    device: str | None = None,
    precision: str | None = None,
    workers: int | None = None,
    frames: int = USUAL_FRAMES,
    encoder: Name | None = None,
    tiles: int | None = None,
) -> Model:
    """Open a run folder, a checkpoint, a model folder, an ONNX export, or a Transformers model by folder or hub name.

    `encoder` is a copy of the model's frozen encoder, for when the one that it names is gone. `tiles` is the flag
    of a vision-language model.
    """
    tiles = TileOptions.parse({"tiles": tiles}).tiles
    if is_onnx_export(model):
        check_frames(frames)
        if encoder is not None:
            raise InputError(f"--encoder would have no effect: {model} is a dual encoder itself.")
        exported = ExportedEncoder(model, device, precision, workers)
        exported.frames = frames
        return asked_with(exported, tiles, None)

    from diptych.commands.torch_models import MODELS
    from diptych.models.runtime import choose_runtime
    from diptych.training.loading import LoadSettings

    settings = LoadSettings(choose_runtime(device, precision), workers, frames)
    return asked_with(MODELS.load(model, settings, None if encoder is None else os.fspath(encoder)), tiles, None)


def is_export(model: object) -> bool:
    """By its name, or loaded."""
    return is_onnx_export(model) if isinstance(model, str | os.PathLike) else isinstance(model, ExportedEncoder)


def open_dual_encoder(model: Name | Model, options: MachineOptions, images: Sequence[ImageLike]) -> BaseEncoder:
    if not is_export(model):
        return open_torch_model(DUAL_ENCODER, model, options, images)

    def load_export(name: Name) -> ExportedEncoder:
        return ExportedEncoder(name, options.device, options.precision, getattr(options, "workers", None))

    check_video_options(options, images)
    return open_for_command(model, options, None, load_export)


def open_embedder(model: Name | Model, options: MachineOptions, images: Sequence[ImageLike]) -> BaseEncoder | Grounded:
    """Any model that has embeddings."""
    if is_export(model):
        return open_dual_encoder(model, options, images)

    from diptych.commands.torch_models import MODELS

    kind = GROUNDED if MODELS.kind_of(model) == GROUNDED else DUAL_ENCODER
    return open_torch_model(kind, model, options, images)


def open_torch_model(kind: str, model: Name | Model, options: MachineOptions, images: Sequence[ImageLike]) -> Any:
    from diptych.commands.torch_models import CLASSES, MODELS

    return MODELS.open(CLASSES[kind], model, options, images)


def model_fingerprint(model: BaseEncoder | Grounded) -> str:
    """Names the space that it embeds into. An export shares that with the model that it came from."""
    if isinstance(model, ExportedEncoder):
        return model.fingerprint

    from diptych.commands.torch_models import hash_model

    return hash_model(model)


def require_same_space(model: BaseEncoder | Grounded, manifest: Manifest, index: Path) -> None:
    fingerprint = model_fingerprint(model)
    if fingerprint != manifest.fingerprint and isinstance(model, ExportedEncoder) and not model.rules.fingerprint:
        raise InputError(
            f"{index} was made with other weights, or with the model that {model.folder} came from, which an export "
            "of that age does not record. Export the model again, or make a new index with this export."
        )
    manifest.require(fingerprint, index)


def with_cache(model: Embedder, fills: bool) -> Embedder:
    """A torch encoder then takes what the feature cache holds. With `fills`, it also adds to it."""
    if model.KIND != DUAL_ENCODER:
        return model

    from diptych.engine.reuse import reusing

    return cast(Embedder, reusing(cast("Encoder", model), fills))
