"""One optimiser step: precision, clipping, skipping what is not finite, and the weights' average."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from diptych.data.dataset import Skipped
from diptych.distributed import current_world
from diptych.engine.config import TrainOptions
from diptych.engine.memory import explaining_memory
from diptych.engine.muon import Muon, hidden_matrices
from diptych.engine.parallel import GradientAverage, is_sharded, own_slice, slice_like
from diptych.engine.passes import Passes
from diptych.engine.task import Schedule, Task, trainable_parameters
from diptych.errors import InputError
from diptych.models.dual_encoder import Weights
from diptych.models.runtime import Runtime

# Gets a step's loss, and the trained parameters with their gradients, before the update.
StepWatcher = Callable[[Tensor, Mapping[str, Tensor]], None]
_watcher = ContextVar[StepWatcher | None]("watcher", default=None)


@contextmanager
def watching_steps(watcher: StepWatcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@dataclass(frozen=True)
class StepResult:
    applied: bool
    samples: int
    values: dict[str, float]
    skipped: Sequence[Skipped]


class Optimizer:
    """AdamW, or Muon beside it, over a task's trainable parameters, for one phase.

    Of a sharded parameter, it sees this process's slice.
    """

    def __init__(self, task: Task[Any], options: TrainOptions, runtime: Runtime) -> None:
        self.task = task
        self.options = options
        self.runtime = runtime
        self.parameters = trainable_parameters(task.module)
        if not self.parameters:
            raise InputError("Nothing is left to train: every parameter is locked.")
        self._slices = {name: own_slice(parameter) for name, parameter in self.parameters.items()}
        self._sharded = [name for name, parameter in self.parameters.items() if is_sharded(parameter)]
        self._average = GradientAverage(self.parameters.values())
        matrices = hidden_matrices(task.module) if options.optimizer == "muon" else set()
        for_muon = {name: parameter for name, parameter in self.parameters.items() if parameter in matrices}
        others = self._groups(name for name in self.parameters if name not in for_muon)
        self.adamw = torch.optim.AdamW(others, betas=options.betas, eps=options.eps, fused=True)
        self._optimizers: list[torch.optim.Optimizer] = [self.adamw]
        if for_muon:
            wholes: dict[Tensor, Tensor] = {self._slices[name]: whole for name, whole in for_muon.items()}
            dtype = torch.bfloat16 if runtime.precision == "bf16" else torch.float32
            self._optimizers.append(Muon(self._groups(for_muon), wholes, dtype))
        self._states = {
            own: optimizer.state
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for own in group["params"]
        }
        self.scaler = torch.amp.GradScaler(runtime.device.type, 2.0**10, enabled=runtime.precision == "fp16")

    def step(self, batch: Any, lr: float, lr_under: Callable[[Schedule], float] | None = None) -> StepResult:
        """If this runs out of memory in the passes, it has changed nothing. A learning rate of 0 moves no weight.

        `lr_under` gives what stands in for `lr` for parameters with a schedule of their own.
        """
        self.task.module.train().zero_grad()
        passes = Passes(self.runtime, self.scaler, self._average)
        with explaining_memory(self.options, in_chunk=True), self.runtime.learning():
            losses = self.task.losses(batch, passes)
            total = torch.stack(list(losses.terms.values())).sum()
            passes.backward(total, is_last=True)
        norm = self._unscaled_norm()
        if lr and (watcher := _watcher.get()) is not None:
            watcher(total, self._slices)
        logged = {"loss": total} | losses.diagnostics | {f"loss_{name}": term for name, term in losses.terms.items()}
        numbers = torch.stack([value.detach().float().reshape(()) for value in logged.values()])
        if (world := current_world()).size > 1:
            distributed.all_reduce(numbers)
        self._set_lrs(lr, lr_under)
        self._update(norm, numbers[0].isfinite() & norm.isfinite())
        # The step's one read from the device, after all of its passes and AdamW's update have been queued.
        read = torch.cat([numbers / world.size, norm[None]]).tolist()
        values = dict(zip([*logged, "gradient_norm"], read, strict=True))
        applied = math.isfinite(values["loss"]) and math.isfinite(values["gradient_norm"])
        if applied:
            for muon in self._optimizers[1:]:  # It cannot skip a step by itself.
                muon.step()
            with torch.no_grad():
                self.task.after_update()
        if self.scaler.is_enabled():
            values["loss_scale"] = self.scaler.get_scale()
        self.scaler.update()
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        self.task.module.zero_grad()
        return StepResult(applied, losses.samples, values | {"lr": lr}, losses.skipped)

    def state(self) -> tuple[Weights, dict[str, Any]]:
        """The moments by parameter name, and the loss scaler's numbers."""
        moments = {
            f"{name}/{kind}": tensor
            for name, own in self._slices.items()
            for kind, tensor in self._states[own].get(own, {}).items()
        }
        return moments, self.scaler.state_dict()

    def restore(self, moments: Mapping[str, Tensor], scaler: dict[str, Any]) -> None:
        """From whole tensors."""
        for key, tensor in moments.items():
            name, _, kind = key.rpartition("/")
            own = self._slices[name]
            self._states[own][own][kind] = slice_like(tensor, self.parameters[name]).to(self.runtime.device, copy=True)
        if scaler:
            self.scaler.load_state_dict(scaler)

    def _groups(self, names: Iterable[str]) -> list[dict[str, Any]]:
        by_rule = defaultdict(list)
        for name in names:
            by_rule[self.task.parameter_rule(name, self.parameters[name])].append(self._slices[name])
        return [
            {"params": members, "rule": rule, "weight_decay": (self.options.weight_decay or 0) if rule.decays else 0}
            | ({} if rule.own_lr is None else {"betas": (0.9, 0.999), "eps": 1e-8, "maximize": rule.own_lr < 0})
            for rule, members in by_rule.items()
        ]

    def _set_lrs(self, lr: float, lr_under: Callable[[Schedule], float] | None) -> None:
        for group in (group for optimizer in self._optimizers for group in optimizer.param_groups):
            rule = group["rule"]
            if rule.own_lr is not None and lr:
                group["lr"] = abs(rule.own_lr)
            else:
                group["lr"] = rule.lr_share * (lr_under(rule.schedule) if rule.schedule and lr_under else lr)

    def _update(self, norm: Tensor, is_finite: Tensor) -> None:
        if norm.is_mps:  # Its AdamW cannot skip a step by itself.
            if not is_finite:
                return
        else:
            self.adamw.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
        # Asking whether to clip would wait for a GPU. A CPU saves a pass over the gradients by it.
        if self.options.clip_norm and not (norm.is_cpu and norm <= self.options.clip_norm):
            torch.nn.utils.clip_grads_with_norm_(self._slices.values(), self.options.clip_norm, norm)
        self.adamw.step()

    def _unscaled_norm(self) -> Tensor:
        for name in self._sharded:
            parameter = self.parameters[name]
            own = self._slices[name]
            own.data = own_slice(parameter)  # FSDP may move a slice before the first pass.
            own.grad = None if parameter.grad is None else own_slice(parameter.grad)
        if self._sharded and self.scaler.is_enabled():
            # The scaler must find an overflow in every process, whichever slice has it.
            overflow = 0 * self._norm()
            for own in self._slices.values():
                own.grad = None if own.grad is None else own.grad.add_(overflow)
        for optimizer in self._optimizers:
            self.scaler.unscale_(optimizer)
        return self._norm()

    def _norm(self) -> Tensor:
        def of(names: Sequence[str]) -> Tensor:
            gradients = [gradient for name in names if (gradient := self._slices[name].grad) is not None]
            return torch.nn.utils.get_total_norm(gradients).to(self.runtime.device)

        replicated = of([name for name, parameter in self.parameters.items() if not is_sharded(parameter)])
        if not self._sharded:
            return replicated
        squares = of(self._sharded).square()
        distributed.all_reduce(squares)
        return (squares + replicated.square()).sqrt()


class WeightAverage:
    """An exponential moving average of the trained weights, or of this process's slices of them."""

    def __init__(self, parameters: dict[str, torch.nn.Parameter], decay: float) -> None:
        self.parameters = parameters
        self.decay = decay
        self.weights: Weights = {name: own_slice(parameter).detach().clone() for name, parameter in parameters.items()}

    @torch.no_grad()
    def update(self, updates: int) -> None:
        """Divided by the weight that the updates have so far, so that the starting point counts for nothing."""
        fraction = (1 - self.decay) / (1 - self.decay**updates)
        torch._foreach_lerp_(list(self.weights.values()), list(map(own_slice, self.parameters.values())), fraction)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, parameter in self.parameters.items():
            average = self.weights[name]
            self.weights[name] = own_slice(parameter).clone()
            own_slice(parameter).copy_(average)
