"""From whatever names a model to its weights and tokenizer."""

import os
from pathlib import Path

from diptych.data.tokenizer import Tokenizer
from diptych.errors import InputError
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.folder import CONFIG_FILE, load_model_folder
from diptych.models.hub import locate
from diptych.models.importers.clip import import_dual_encoder
from diptych.models.importers.processors import import_tokenizer
from diptych.models.importers.source import Source
from diptych.models.runtime import choose_runtime, keep_freed_memory


def load(
    model: str | os.PathLike[str],
    *,
    device: str | None = None,
    precision: str | None = None,
    workers: int | None = None,
) -> Encoder:
    """Open a run folder, a model folder, or a Transformers checkpoint by folder or hub name."""
    runtime = choose_runtime(device, precision)
    return Encoder(load_pretrained(model), runtime, workers)


def open_encoder(model: str | os.PathLike[str] | Encoder, device: str, precision: str, workers: int | None) -> Encoder:
    """For commands, which from Python also take a model that is already loaded."""
    if not isinstance(model, Encoder):
        keep_freed_memory()
        return load(model, device=device, precision=precision, workers=workers)
    if (device, precision) != ("auto", "auto"):
        raise InputError("This model is already loaded. Pass device and precision to diptych.load instead.")
    return model


def load_pretrained(model: str | os.PathLike[str]) -> Pretrained:
    folder = locate(os.fspath(model))
    ours = _our_folder(folder)
    return load_model_folder(ours) if ours else import_dual_encoder(Source(os.fspath(model), folder))


def load_tokenizer(name: str, max_length: int) -> Tokenizer:
    """A model's tokenizer, or one that stands alone."""
    folder = locate(name, weights=False)
    if ours := _our_folder(folder):
        return load_model_folder(ours).tokenizer.with_max_length(max_length)
    return import_tokenizer(Source(name, folder), max_length)


def _our_folder(folder: Path) -> Path | None:
    for candidate in (folder, folder / "model"):
        if (candidate / CONFIG_FILE).is_file():
            return candidate
    if (folder / "run.json").is_file():
        raise InputError(f"The run in {folder} has no model yet. Run its training command again to finish it.")
    return None
