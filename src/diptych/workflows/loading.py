"""`diptych.load`."""

import os
from pathlib import Path

from diptych.engine.checkpoints import step_of
from diptych.engine.run_folder import RunFolder
from diptych.errors import InputError
from diptych.methods.clip.start import clip_at_checkpoint
from diptych.methods.shrink.students import student_at_checkpoint
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.loading import load_pretrained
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


def open_model(name: str | os.PathLike[str]) -> Pretrained:
    """Any model, also one of a run's checkpoints."""
    folder = Path(os.path.abspath(name))
    step = step_of(folder) if folder.parent.name == "checkpoints" and folder.is_dir() else None
    if step is None:
        return load_pretrained(name)
    run = RunFolder(folder.parent.parent)
    if (record := run.record()) is None:
        raise InputError(f"A checkpoint can be opened only inside its run, and {run.path} is none.")
    if record.method == "shrink":
        return student_at_checkpoint(run, step)
    return clip_at_checkpoint(run, record, step, open_model)


def open_encoder(model: str | os.PathLike[str] | Encoder, device: str, precision: str, workers: int | None) -> Encoder:
    """For commands, which from Python also take a model that is already loaded."""
    if not isinstance(model, Encoder):
        keep_freed_memory()
        return load(model, device=device, precision=precision, workers=workers)
    if (device, precision) != ("auto", "auto"):
        raise InputError("This model is already loaded. Pass device and precision to diptych.load instead.")
    return model
