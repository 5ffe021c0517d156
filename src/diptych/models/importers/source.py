"""A Transformers checkpoint in a folder or on the hub, read as plain files."""

import json
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from diptych import console
from diptych.errors import InputError, first_line
from diptych.files import read_json
from diptych.models.dual_encoder import Weights
from diptych.models.folder import read_weights

_HUB_NAME = re.compile(r"([\w][\w.-]*/)?[\w][\w.-]*(@[\w./-]+)?", re.ASCII)
_SMALL_FILES = ["*.json", "*.model", "vocab.txt", "merges.txt"]
_WEIGHT_FILES = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}


class Source:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder

    @classmethod
    def open(cls, name: str, *, weights: bool = True) -> "Source":
        return cls(name, locate(name, weights=weights))

    @cached_property
    def config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").is_file():
            raise InputError(f"{self.name} is not a model: it has neither diptych.json nor Transformers' config.json.")
        return read_json(self.folder / "config.json")

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).is_file() else {}

    def weights(self) -> Weights:
        for name in _WEIGHT_FILES:
            shards = self.optional_json(f"{name}.index.json").get("weight_map", {})
            files = sorted({Path(shard).name for shard in shards.values()}) or [name]
            if (self.folder / files[0]).is_file():
                return {key: tensor for file in files for key, tensor in _read(self.folder / file).items()}
        raise InputError(f"{self.name} has no weights: model.safetensors is missing.")

    @contextmanager
    def explaining_gaps(self) -> Iterator[None]:
        """Turn a missing weight or a senseless setting into a message that names the checkpoint."""
        try:
            yield
        except InputError:
            raise
        except KeyError as error:
            raise InputError(f"Cannot import {self.name}: {error} is missing or not supported.") from error
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise InputError(f"Cannot import {self.name}: {first_line(error)}") from error


def locate(name: str, *, weights: bool = True) -> Path:
    """The local folder of a path or a hub name, which may end in `@revision`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{name} is a file. A model is a run folder, a model folder or a hub name.")
    # `runs/typo` has the form of a hub name, but the folder `runs` shows what was meant.
    if not _HUB_NAME.fullmatch(name) or (len(path.parts) > 1 and path.parent.is_dir()):
        raise InputError(f"There is no model folder at {name}.")
    return _download(name, weights)


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")

    def fetch(patterns: list[str], offline: bool = False) -> Path:
        found = snapshot_download(
            repository,
            revision=revision or None,
            allow_patterns=patterns,
            ignore_patterns=["*/*"],
            local_files_only=offline,
        )
        return Path(str(found))

    def complete(folder: Path) -> bool:
        if not weights:
            return any(folder.glob("tokenizer*"))
        for file in _WEIGHT_FILES:
            index = folder / f"{file}.index.json"
            needed = json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else [file]
            if all((folder / shard).is_file() for shard in needed):
                return True
        return False

    # A copy on disk comes first, so that a run works offline and its base never changes under it.
    try:
        if complete(folder := fetch(_SMALL_FILES, offline=True)):
            return folder
    except (OSError, ValueError):
        pass
    console.note(f"Downloading {name} from the hub.")
    try:
        folder = fetch(_SMALL_FILES)
        for pattern in _WEIGHT_FILES.values():
            if weights and not complete(folder):
                folder = fetch([pattern])
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise InputError(
            f"There is no folder at {name}, and the hub did not give a model of that name: {first_line(error)}"
        ) from error
    return folder


def _read(path: Path) -> Weights:
    if path.suffix == ".safetensors":
        return read_weights(path)
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged or holds more than tensors. Save it as safetensors.") from error
