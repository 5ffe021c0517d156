"""Serving a folder or a table of images. Its index lies in the cache, and fills while the server runs."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from diptych.commands.config import IndexOptions
from diptych.commands.index import list_images, update_index
from diptych.data.config import DataOptions
from diptych.data.dataset import Skipped
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.run_folder import checkpoint_at
from diptych.errors import InputError
from diptych.files import digest
from diptych.indexing.database import has_table
from diptych.indexing.embedding import Embed
from diptych.indexing.entries import Listed, place_of
from diptych.indexing.manifest import is_index
from diptych.indexing.updating import Update
from diptych.models.folder_kinds import is_onnx_export, our_folder
from diptych.models.hub import model_root, weight_files
from diptych.serving.config import ServeOptions
from diptych.workbench.jobs import skipped_notes

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".onnx", ".ckpt")


class PlainData:
    def __init__(self, given: str, options: ServeOptions) -> None:
        """Data that cannot be listed is refused at once."""
        self.given = given
        self._options = IndexOptions.parse({name: getattr(options, name) for name in DataOptions.model_fields})
        if options.out is not None and options.out.resolve().is_relative_to(Path(given).expanduser().resolve()):
            raise InputError(f"--out {options.out} lies among the images, which are never written to. Give another.")
        self._listed = list_images([given], self._options)

    def index_for(self, model: Any, fingerprint: str) -> Path:
        """An empty one, if this is the first time."""
        self._model = model
        settings = json.dumps([model.runtime.precision, model.runtime.int8] if hasattr(model, "runtime") else [])
        self._folder = FeatureCache().index_folder(digest(place_of(self.given), fingerprint, settings))
        if not (is_index(self._folder) and has_table(self._folder)):
            update_index(self._folder, model, Update(Listed([])), self._options, self.given)
        return self._folder

    def fill(self, through: Callable[[Embed], Embed]) -> list[str]:
        listed = self._listed
        del self._listed
        result = update_index(self._folder, self._model, Update(listed), self._options, self.given, through)
        return skipped_notes([Skipped(**entry) for entry in result["skipped"]])


def is_plain_data(name: str) -> bool:
    """What is neither there nor a pattern may be a model on the hub."""
    path = Path(name).expanduser()
    if not os.path.isdir(path):
        return (os.path.isfile(path) and path.suffix not in _WEIGHT_SUFFIXES) or bool({"*", "{"} & set(name))
    is_ours = is_index(path) or is_onnx_export(name) or checkpoint_at(name) or our_folder(path)
    return not (is_ours or weight_files(model_root(path)))
