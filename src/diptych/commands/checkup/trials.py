"""Running the methods' trials, and keeping their first steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diptych.commands.checkup.made_up import write_language_model, write_tables, write_vlm
from diptych.commands.train import train
from diptych.engine.optimizer import watching_steps
from diptych.methods import METHODS
from diptych.training.trial import Trial, TrialInputs

_IMAGES = 24
_STEPS_COMPARED = 3
_DEFAULTS: dict[str, Any] = {
    "steps": _STEPS_COMPARED,
    "batch_size": 12,
    "lr": 1e-4,
    "dropout": 0.0,
    "holdout": 0.25,
    "feature_cache": False,
    "compile": False,
    "workers": 0,
}


@dataclass
class Trace:
    """A run's first steps. Each tensor is all trained parameters, flattened and concatenated."""

    losses: list[float] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)

    def add(self, loss: Tensor, parameters: Mapping[str, Tensor]) -> None:
        if len(self.losses) < _STEPS_COMPARED:
            tensors = list(parameters.values())
            gradients = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in tensors]
            self.losses.append(loss.item())
            self.gradients.append(torch.cat([gradient.flatten() for gradient in gradients]).cpu())
            self.weights.append(torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu())


def trace_of(method: str, trial: Trial, out: Path, **options: Any) -> Trace:
    trace = Trace()
    fields = METHODS[method].options.model_fields
    common = {name: value for name, value in (_DEFAULTS | options).items() if name in fields}
    own = {name: value for name, value in trial.options.items() if name not in options}
    with watching_steps(trace.add):
        train(method, out=out, **(common | own))
    return trace


def prepare_trials(folder: Path) -> list[tuple[str, Trial]]:
    """Write the inputs, and list every method's trials, each with its method's name."""
    inputs = TrialInputs(
        *(folder / name for name in ("pairs.csv", "questions.csv", "labels.csv", "encoder", "lm", "vlm"))
    )
    captions = write_tables(folder, _IMAGES, 48)
    write_language_model(inputs.language_model, captions)
    write_vlm(inputs.vlm, captions)
    first = next(iter(METHODS.values()))
    train(first.name, inputs.pairs, out=inputs.encoder, **{**_DEFAULTS, **first.checks.TINY_ENCODER})
    return [(name, trial) for name, entry in METHODS.items() if entry.checks for trial in entry.checks.trials(inputs)]
