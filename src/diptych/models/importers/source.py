"""Another library's checkpoint in a folder or on the hub, read as plain files."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from diptych.errors import InputError, first_line
from diptych.files import read_json, text_path
from diptych.models.dual_encoder import Weights
from diptych.models.folder import read_weights
from diptych.models.folder_kinds import export_refusal, is_onnx_export
from diptych.models.hub import (
    OPEN_CLIP_CONFIG,
    OPEN_CLIP_WEIGHTS,
    PIPELINE_INDEX,
    is_open_clip,
    locate,
    locate_rules,
    model_root,
    weight_files,
)
from diptych.models.importers.kinds import KINDS, can_do, describe_kind


class Source:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = text_path(model_root(folder))
        if model_root(folder) != folder and (extra := sorted(folder.glob("[1-9]_Dense"))):
            raise InputError(f"Cannot import {name}: it has a layer after its CLIP model, {extra[0].name}.")

    @classmethod
    def open(cls, name: str) -> "Source":
        """Its weights are not downloaded before they are asked for, so that a refusal costs nothing."""
        return cls(name, locate_rules(name))

    def with_weights(self) -> "Source":
        return self if weight_files(self.folder) else Source(self.name, locate(self.name))

    @cached_property
    def config(self) -> dict[str, Any]:
        if is_onnx_export(self.folder):
            raise export_refusal(self.name)
        if (self.folder / PIPELINE_INDEX).is_file():
            raise InputError(f"{self.name} is a diffusion pipeline, which only `train ground --painter` takes.")
        if not (self.folder / "config.json").is_file():
            raise InputError(
                f"{self.name} is not a model: it has neither diptych.json, Transformers' config.json "
                f"nor {OPEN_CLIP_CONFIG}."
            )
        return read_json(self.folder / "config.json")

    def family(self, known: tuple[str, ...], flag: str) -> str:
        if (family := self.config.get("model_type")) not in known:
            raise InputError(f"{flag} takes a model of type {' or '.join(known)}, and {self.name} is {self.kind}.")
        return str(family)

    @property
    def kind(self) -> str:
        return describe_kind(self.config)

    def require(self, task: str, flag: str) -> None:
        """`task` is one of `kinds.KINDS`."""
        if not can_do(self.config, task):
            raise InputError(f"{flag} takes {KINDS[task]}, and {self.name} is {self.kind}.")

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).is_file() else {}

    def weights(self) -> Weights:
        if not (files := weight_files(self.with_weights().folder)):
            wanted = OPEN_CLIP_WEIGHTS if is_open_clip(self.folder) else "model.safetensors, or a shard of it,"
            raise InputError(f"{self.name} has no weights: {wanted} is missing.")
        return {key: tensor for file in files for key, tensor in read_tensors(file).items()}

    @contextmanager
    def explaining_gaps(self) -> Iterator[None]:
        """Turn a missing weight or a senseless setting into a message that names the checkpoint."""
        try:
            yield
        except InputError:
            raise
        except KeyError as error:
            raise InputError(f"Cannot import {self.name}: {error} is missing or not supported.") from error
        except (ValueError, TypeError, AttributeError, IndexError, ZeroDivisionError) as error:
            raise InputError(f"Cannot import {self.name}: {first_line(error)}") from error


def read_tensors(path: Path) -> Weights:
    if path.suffix == ".safetensors":
        return read_weights(path)
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged or holds more than tensors. Save it as safetensors.") from error
