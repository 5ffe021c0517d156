"""From whatever names a model to its weights and tokenizer."""

import os
from collections.abc import Callable
from pathlib import Path

from diptych.data.tokenizer import Tokenizer
from diptych.errors import InputError
from diptych.models.encoder import Pretrained
from diptych.models.folder import CONFIG_FILE, load_model_folder
from diptych.models.hub import is_open_clip, locate
from diptych.models.importers.clip import import_dual_encoder
from diptych.models.importers.open_clip import import_open_clip, import_open_clip_tokenizer
from diptych.models.importers.processors import import_tokenizer
from diptych.models.importers.source import Source

# Opens a model by its name. The one that commands pass also knows the checkpoints of every method.
Opener = Callable[[str], Pretrained]


def load_pretrained(model: str | os.PathLike[str]) -> Pretrained:
    folder = locate(os.fspath(model))
    if ours := _our_folder(folder):
        return load_model_folder(ours)
    source = Source(os.fspath(model), folder)
    return import_open_clip(source) if is_open_clip(folder) else import_dual_encoder(source)


def load_tokenizer(name: str, max_length: int) -> Tokenizer:
    """A model's tokenizer, or one that stands alone."""
    folder = locate(name, weights=False)
    if ours := _our_folder(folder):
        return load_model_folder(ours).tokenizer.with_max_length(max_length)
    if is_open_clip(folder):
        return import_open_clip_tokenizer(Source(name, folder), max_length)
    return import_tokenizer(Source(name, folder), max_length)


def _our_folder(folder: Path) -> Path | None:
    for candidate in (folder, folder / "model"):
        if (candidate / CONFIG_FILE).is_file():
            return candidate
    if (folder / "run.json").is_file():
        raise InputError(f"The run in {folder} has no model yet. Run its training command again to finish it.")
    return None
