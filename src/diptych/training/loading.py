"""From whatever names a model to that model, through the loaders of the registered methods."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from diptych.data.media.images import ImageLike
from diptych.data.media.video import USUAL_FRAMES
from diptych.data.sources.names import Source
from diptych.engine.config import MachineOptions
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.engine.run_folder import RunFolder, RunRecord, checkpoint_at
from diptych.errors import InputError
from diptych.metrics.ranks import Embeddings
from diptych.models.copies import ENCODER
from diptych.models.encoder import Pretrained
from diptych.models.folder_kinds import DUAL_ENCODER, ONNX_EXPORT, VLM, export_refusal, kind_of, our_folder
from diptych.models.hub import is_open_clip, locate, locate_rules, pinned
from diptych.models.importers import source as checkpoints
from diptych.models.importers.clip import refuse_other_families
from diptych.models.importers.kinds import is_vlm
from diptych.models.loading import load_any_encoder, load_pretrained
from diptych.models.runtime import Runtime, choose_runtime
from diptych.training.entry import MethodEntry
from diptych.training.eval_rows import PartChooser
from diptych.training.frozen_models import FrozenModels
from diptych.training.lineage import Name, templates_of
from diptych.training.opening import check_frames, check_video_options, open_for_command


class LoadedModel(Protocol):
    KIND: str
    origin: str  # the name that it was loaded by


Model = TypeVar("Model", bound=LoadedModel)
Parts = TypeVar("Parts")


@dataclass(frozen=True)
class LoadSettings:
    runtime: Runtime
    workers: int | None = None
    frames: int = USUAL_FRAMES


class Loader(ABC, Generic[Parts]):
    """Opens and scores one method's models. `Parts` is what they store, without any frozen model."""

    KIND: str

    def __init__(self, models: "ModelOpener") -> None:
        self.models = models

    def parts(self, name: Name) -> Parts:
        self.models.require_kind(name, self.KIND)
        checkpoint = checkpoint_at(name)
        return self.read(model_folder(name)) if checkpoint is None else self.at_checkpoint(*checkpoint)

    @abstractmethod
    def read(self, folder: Path) -> Parts: ...

    def at_checkpoint(self, run: RunFolder, record: RunRecord, step: int) -> Parts:
        raise InputError(f"A run of '{record.method}' has no checkpoints. Give {run.path} itself.")

    @abstractmethod
    def load(self, frozen: FrozenModels, settings: LoadSettings) -> LoadedModel:
        """The model `frozen.model`, ready for use."""

    @abstractmethod
    def evaluate(self, model: Name | LoadedModel, data: Source, options: Any, rows: PartChooser) -> dict[str, Any]:
        """What `diptych eval` prints. `rows` chooses the part of the data that is scored."""


class ModelOpener:
    def __init__(self, methods: Mapping[str, MethodEntry]) -> None:
        self._methods = methods

    def stored_embeddings(self, name: Name) -> Mapping[str, Embeddings]:
        """Of images by their keys, if the caller has some that this dual encoder has made."""
        return {}

    def entry_of(self, model: Name | LoadedModel) -> MethodEntry:
        """The first method that makes models of this one's kind."""
        kind = self.kind_of(model)
        if kind == ONNX_EXPORT:
            raise export_refusal("The model")
        for entry in self._methods.values():
            if entry.kind == kind:
                return entry
        raise InputError(f"{model} is a model of kind {kind!r}. Upgrade Diptych to load it.")

    def kind_of(self, model: Name | LoadedModel) -> str:
        if not isinstance(model, str | os.PathLike):
            return model.KIND
        if (checkpoint := checkpoint_at(model)) is not None:
            return self._entry_named(checkpoint[1].method).kind
        folder = locate_rules(os.fspath(model))
        if ours := our_folder(folder):
            return kind_of(ours)
        source = checkpoints.Source(os.fspath(model), folder)
        if not is_open_clip(source.folder):
            if is_vlm(source.config):
                return VLM
            refuse_other_families(source)
        return DUAL_ENCODER

    def require_kind(self, model: Name | LoadedModel, kind: str) -> None:
        found = self.entry_of(model)
        if kind not in (found.kind, found.opens_as):
            wanted = next(entry for entry in self._methods.values() if entry.kind == kind)
            name = model if isinstance(model, str | os.PathLike) else "The model"
            raise InputError(f"{name} is {found.title}, and this needs {wanted.title}.")

    def load(self, name: Name, settings: LoadSettings, encoder: str | None = None) -> Any:
        check_frames(settings.frames)
        model = self.entry_of(name).loader(self).load(FrozenModels(name, encoder), settings)
        model.origin = pinned(os.fspath(name))
        return model

    def open(
        self, kind: type[Model], model: Name | LoadedModel, options: MachineOptions, images: Sequence[ImageLike]
    ) -> Model:
        """For a command that runs it on `images`. From Python, the model may be loaded already."""
        check_video_options(options, images)
        self.require_kind(model, kind.KIND)
        encoder = getattr(options, "encoder", None)
        if kind.KIND == DUAL_ENCODER and getattr(options, "rerank", None):
            encoder = None  # It is the reranker's.

        def load(name: Name) -> Any:
            runtime = choose_runtime(options.device, options.precision)
            return self.load(name, LoadSettings(runtime, getattr(options, "workers", None)), encoder)

        return open_for_command(model, options, encoder, load)

    def dual_encoder(self, name: Name) -> Pretrained:
        """From a folder, from the hub, or at one of a run's checkpoints."""
        self.require_kind(name, DUAL_ENCODER)
        if (entry := self.entry_of(name)).kind != DUAL_ENCODER:
            return entry.loader(self).parts(name)
        if (checkpoint := checkpoint_at(name)) is None:
            return load_pretrained(name)
        parts = self._entry_named(checkpoint[1].method).loader(self).at_checkpoint(*checkpoint)
        parts.model.set_templates(templates_of(name))
        return parts

    def frozen_encoder(self, name: str, settings: LoadSettings, is_cached: bool = True) -> FrozenEncoder:
        reopen = partial(load_any_encoder, name, settings.runtime, settings.workers, self.dual_encoder)
        return FrozenEncoder(reopen(), FeatureCache() if is_cached else None, reopen)

    def stored_encoder(
        self, frozen: FrozenModels, stored: str, fingerprint: str, settings: LoadSettings
    ) -> FrozenEncoder:
        """The one that a model names as `stored`, or a copy of it."""
        name = frozen.find(ENCODER, stored)
        frozen.require(ENCODER, name)
        encoder = self.frozen_encoder(name, settings)
        frozen.check_encoder(name, stored, encoder.fingerprint, fingerprint)
        return encoder

    def stored_encoder_name(self, frozen: FrozenModels, stored: str, fingerprint: str) -> str:
        """The same for a run that goes on from the model. Only a copy that the user gives is opened and compared."""
        if frozen.encoder is not None:
            self.stored_encoder(frozen, stored, fingerprint, LoadSettings(choose_runtime("cpu", "fp32"), 0))
        name = frozen.find(ENCODER, stored)
        frozen.require(ENCODER, name)
        return name

    def _entry_named(self, method: str) -> MethodEntry:
        if method not in self._methods:
            raise InputError(f"This run trains '{method}', which this release lacks. Upgrade Diptych to load it.")
        return self._methods[method]


def model_folder(name: Name) -> Path:
    folder = locate(os.fspath(name))
    return our_folder(folder) or folder
