"""The forward and backward passes of one step, for batches larger than memory (Gao et al., 2021)."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from diptych.distributed import current_world
from diptych.engine.parallel import GradientAverage
from diptych.models.runtime import Runtime

Chunk = TypeVar("Chunk")
RandomState = tuple[Tensor, Tensor | None]  # the CPU's, and the accelerator's


@dataclass(frozen=True)
class _Replay:
    compute: Callable[[], Tensor]
    random_state: RandomState
    output: Tensor  # a leaf, which collects the loss's gradient


class Passes:
    def __init__(self, runtime: Runtime, scaler: torch.amp.GradScaler, average: GradientAverage | None = None) -> None:
        self.runtime = runtime
        self._scaler = scaler
        self._average = average or GradientAverage([])
        self._replays: list[_Replay] = []

    def in_chunks(self, compute: Callable[[Chunk], Tensor], chunks: Sequence[Chunk], trains: bool = True) -> Tensor:
        """`cat(compute(chunk) for chunk in chunks)`, keeping the activations of the last chunk alone.

        `backward` then computes each other chunk again, with the same random draws, and pushes its
        slice of the gradient through. Pass `trains=False` if `compute` has nothing to learn.
        """
        # Processes exchange weights and gradients during their passes, so each must make as many.
        idle = max(current_world().gather(len(chunks))) - len(chunks)
        outputs = []
        for chunk in [*[chunks[0]] * idle, *chunks[:-1]]:
            state = self._random_state()
            with torch.no_grad():
                outputs.append(compute(chunk))
            if trains:
                self._replays.append(_Replay(partial(compute, chunk), state, outputs[-1].requires_grad_()))
        return torch.cat([*(output[:0] for output in outputs[:idle]), *outputs[idle:], compute(chunks[-1])])

    def backward(self, loss: Tensor, is_last: bool = False) -> None:
        """Add the gradient of `loss`. A task with several passes in a step calls this for all but the last."""
        replays = self._replays
        self._replays = []
        self._differentiate(self._scaler.scale(loss), None, is_last and not replays)
        for replay in replays:
            ends_step = is_last and replay is replays[-1]
            if replay.output.grad is not None or ends_step:
                gradient = torch.zeros_like(replay.output) if replay.output.grad is None else replay.output.grad
                with self._drawing_from(replay.random_state):
                    self._differentiate(replay.compute(), gradient, ends_step)

    def _differentiate(self, output: Tensor, gradient: Tensor | None, ends_step: bool) -> None:
        (self._average.in_last_pass(output) if ends_step else output).backward(gradient)

    def _random_state(self) -> RandomState:
        device = self.runtime.device
        return torch.get_rng_state(), None if device.type == "cpu" else torch.get_device_module(device).get_rng_state()

    def _set_random_state(self, state: RandomState) -> None:
        torch.set_rng_state(state[0])
        if state[1] is not None:
            torch.get_device_module(self.runtime.device).set_rng_state(state[1])

    @contextmanager
    def _drawing_from(self, state: RandomState) -> Iterator[None]:
        current = self._random_state()
        self._set_random_state(state)
        try:
            yield
        finally:
            self._set_random_state(current)
