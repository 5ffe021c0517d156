"""What `diptych doctor` runs of this method."""

from pathlib import Path

from diptych.data.reading import read_dataset
from diptych.methods.clip.base_model import base_model
from diptych.methods.clip.config import ClipOptions
from diptych.methods.clip.defaults import choose_defaults
from diptych.methods.clip.task import ClipTask
from diptych.models.encoder import Encoder
from diptych.models.runtime import Runtime
from diptych.training.trial import Trial, TrialInputs

TINY_ENCODER = {"arch": "tiny", "steps": 30, "lr": 1e-3, "device": "cpu", "precision": "fp32"}


def trials(inputs: TrialInputs) -> list[Trial]:
    from_scratch = {"data": inputs.pairs, "arch": "tiny"}
    return [
        Trial("masked", from_scratch | {"mask": 0.5}),
        Trial("LoRA and sigmoid loss", {"data": inputs.pairs, "from_": inputs.encoder, "lora": 4, "loss": "sigmoid"}),
        Trial("dropout", from_scratch | {"dropout": 0.1}, is_comparable=False),
    ]


def timed_task(pairs: Path, captions: list[str], arch: str, runtime: Runtime) -> ClipTask:
    """A new model of full size, with all of `pairs` in one batch."""
    rows = len(captions)
    requested = ClipOptions(data=[str(pairs)], arch=arch, batch_size=rows, feature_cache=False)
    base = base_model(requested, captions)
    options = choose_defaults(requested, base.model, rows, rows, runtime)
    return ClipTask(Encoder(base, runtime), [read_dataset(pairs, requested)], [], options)
