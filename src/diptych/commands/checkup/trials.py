"""A tiny run of each method, from its data to its report. A new method adds one here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diptych.engine.optimizer import watching_steps
from diptych.commands.checkup.made_up import write_language_model, write_tables
from diptych.methods.shrink.method import shrink
from diptych.methods.caption.method import train_caption
from diptych.methods.clip.method import train_clip
from diptych.methods.fusion.method import train_fusion
from diptych.methods.ground.method import train_ground

_PICTURES = 24
_STEPS_COMPARED = 3
_USUAL = {"steps": _STEPS_COMPARED, "batch_size": 12, "lr": 1e-4, "dropout": 0.0, "holdout": 0.25}
_USUAL |= {"feature_cache": False, "compile": False, "workers": 0}


@dataclass(frozen=True)
class Trial:
    name: str
    command: Callable[..., object]
    options: Mapping[str, Any]
    is_comparable: bool = True  # False if it draws on the device, or makes choices that rounding can turn


@dataclass
class Trace:
    """A run's first steps. Each tensor has all trained parameters in a row."""

    losses: list[float] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)

    def add(self, loss: Tensor, parameters: Mapping[str, Tensor]) -> None:
        if len(self.losses) < _STEPS_COMPARED:
            own = list(parameters.values())
            gradients = [torch.zeros_like(one) if one.grad is None else one.grad for one in own]
            self.losses.append(loss.item())
            self.gradients.append(torch.cat([one.flatten() for one in gradients]).cpu())
            self.weights.append(torch.cat([one.detach().flatten() for one in own]).cpu())


def trace_of(trial: Trial, out: Path, **settings: Any) -> Trace:
    trace = Trace()
    with watching_steps(trace.add):
        trial.command(out=out, **{**_USUAL, **trial.options, **settings})
    return trace


def prepare_trials(folder: Path) -> list[Trial]:
    write_language_model(folder / "lm", write_tables(folder, _PICTURES, 48))
    pairs, questions, encoder = folder / "pairs.csv", folder / "questions.csv", folder / "encoder"
    clip = {"data": pairs, "arch": "tiny"}
    trace_of(Trial("", train_clip, clip), encoder, steps=30, lr=1e-3, device="cpu", precision="fp32")
    frozen, fusion = {"data": pairs, "encoder": encoder}, {"encoder": encoder, "arch": "tiny"}
    return [
        Trial("clip", train_clip, clip | {"mask": 0.5}),
        Trial(
            "clip, LoRA and sigmoid loss", train_clip, {"data": pairs, "from_": encoder, "lora": 4, "loss": "sigmoid"}
        ),
        Trial("clip, dropout", train_clip, clip | {"dropout": 0.1}, is_comparable=False),
        Trial("shrink, gates", shrink, {"model": encoder, "data": pairs, "pick": "gates", "steps": 10}),
        Trial("shrink, one-shot", shrink, {"model": encoder, "data": pairs}, is_comparable=False),
        Trial("caption", train_caption, frozen | {"arch": "tiny"}),
        Trial("fusion, questions", train_fusion, fusion | {"data": questions, "task": "vqa"}),
        Trial(
            "fusion, matching",
            train_fusion,
            fusion | {"data": pairs, "task": "match", "dropout": 0.1},
            is_comparable=False,
        ),
        Trial("ground", train_ground, frozen | {"lm": folder / "lm"}),
    ]
