"""`diptych.load`."""

import os

from diptych.errors import InputError
from diptych.methods.clip.start import open_model
from diptych.models.encoder import Encoder
from diptych.models.runtime import choose_runtime, keep_freed_memory


def load(
    model: str | os.PathLike[str],
    *,
    device: str | None = None,
    precision: str | None = None,
    workers: int | None = None,
) -> Encoder:
    """Open a run folder, one of its checkpoints, a model folder, or a Transformers model by folder or hub name."""
    runtime = choose_runtime(device, precision)
    return Encoder(open_model(model), runtime, workers)


def open_encoder(model: str | os.PathLike[str] | Encoder, device: str, precision: str, workers: int | None) -> Encoder:
    """For commands, which from Python also take a model that is already loaded."""
    if not isinstance(model, Encoder):
        keep_freed_memory()
        return load(model, device=device, precision=precision, workers=workers)
    if (device, precision) != ("auto", "auto"):
        raise InputError("This model is already loaded. Pass device and precision to diptych.load instead.")
    return model
