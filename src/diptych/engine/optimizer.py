"""One optimiser step: precision, clipping, skipping what is not finite, and the weights' average."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diptych.engine.config import TrainOptions
from diptych.engine.passes import Passes
from diptych.engine.task import Task, trainable_parameters
from diptych.errors import InputError, TrainingError
from diptych.models.dual_encoder import Weights
from diptych.models.runtime import Runtime


@dataclass(frozen=True)
class StepResult:
    applied: bool
    samples: int
    values: dict[str, float]


class Optimizer:
    """AdamW over a task's trainable parameters, for one phase."""

    def __init__(self, task: Task[Any], options: TrainOptions, runtime: Runtime) -> None:
        self.task, self.options, self.runtime = task, options, runtime
        self.parameters = trainable_parameters(task.module)
        if not self.parameters:
            raise InputError("Nothing is left to train: every parameter is locked.")
        by_rule = defaultdict(list)
        for name, parameter in self.parameters.items():
            by_rule[task.parameter_rule(name, parameter)].append(parameter)
        groups = [
            {"params": members, "lr_share": rule.lr_share, "weight_decay": (options.weight_decay or 0) * rule.decays}
            for rule, members in by_rule.items()
        ]
        self.adamw = torch.optim.AdamW(groups, betas=options.betas, eps=options.eps, fused=True)
        self.scaler = torch.amp.GradScaler(runtime.device.type, 2.0**10, enabled=runtime.precision == "fp16")

    def step(self, batch: Any, lr: float) -> StepResult:
        self.task.module.train()
        passes = Passes(self.runtime, self.scaler)
        try:
            losses = self.task.losses(batch, passes)
            total = torch.stack(list(losses.terms.values())).sum()
            passes.backward(total)
        except RuntimeError as error:
            # Only CUDA has an error class for this.
            if not any(sign in str(error) for sign in ("out of memory", "allocate memory", "not enough memory")):
                raise
            raise TrainingError(
                f"Out of memory. Run the command again with a --chunk-size below {self.options.chunk_size}, "
                "or with --activation-checkpointing. It resumes, and the gradients stay the same."
            ) from error
        self.scaler.unscale_(self.adamw)
        gradients = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        logged = {"loss": total, "gradient_norm": norm} | losses.diagnostics
        logged |= {f"loss_{name}": term for name, term in losses.terms.items()}
        # The step's one read from the device.
        numbers = torch.stack([value.detach().float().reshape(()) for value in logged.values()]).tolist()
        values = dict(zip(logged, numbers, strict=True))
        applied = math.isfinite(values["loss"]) and math.isfinite(values["gradient_norm"])
        if applied:
            if 0 < self.options.clip_norm < values["gradient_norm"]:
                torch.nn.utils.clip_grads_with_norm_(self.parameters.values(), self.options.clip_norm, norm)
            for group in self.adamw.param_groups:
                group["lr"] = lr * group["lr_share"]
            self.adamw.step()
            with torch.no_grad():
                self.task.after_update()
        self.scaler.update()
        self.adamw.zero_grad()
        return StepResult(applied, losses.samples, values | {"lr": lr})

    def state(self) -> tuple[Weights, dict[str, Any]]:
        """The moments by parameter name, and the loss scaler's numbers."""
        moments = {
            f"{name}/{kind}": tensor
            for name, parameter in self.parameters.items()
            for kind, tensor in self.adamw.state.get(parameter, {}).items()
        }
        return moments, self.scaler.state_dict()

    def restore(self, moments: Weights, scaler: dict[str, Any]) -> None:
        for key, tensor in moments.items():
            name, _, kind = key.rpartition("/")
            self.adamw.state[self.parameters[name]][kind] = tensor.to(self.runtime.device, copy=True)
        if scaler:
            self.scaler.load_state_dict(scaler)


class WeightAverage:
    """An exponential moving average of the trained weights."""

    def __init__(self, parameters: dict[str, torch.nn.Parameter], decay: float) -> None:
        self.parameters, self.decay = parameters, decay
        self.weights: Weights = {name: parameter.detach().clone() for name, parameter in parameters.items()}

    @torch.no_grad()
    def update(self, updates: int) -> None:
        """Divided by the weight that the updates have so far, so that the starting point counts for nothing."""
        share = (1 - self.decay) / (1 - self.decay**updates)
        torch._foreach_lerp_(list(self.weights.values()), list[Tensor](self.parameters.values()), share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, parameter in self.parameters.items():
            parameter.data, self.weights[name] = self.weights[name], parameter.data
