"""What a method gives the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from PIL.Image import Image
from torch import Tensor, nn

from diptych.data.dataset import Skipped
from diptych.data.sampling.order import Pace
from diptych.engine.config import ScheduleShape
from diptych.engine.parallel import Sharding
from diptych.engine.passes import Passes
from diptych.models.runtime import Runtime

Batch = TypeVar("Batch")


@dataclass(frozen=True)
class Phase:
    """A stretch of steps with an optimiser and a schedule of its own."""

    name: str
    start: int
    stop: int
    warmup_steps: int
    lr_share: float = 1.0  # of the run's peak learning rate
    replaces_model: bool = False  # so that no earlier checkpoint or average describes it


@dataclass(frozen=True)
class Losses:
    """The loop minimises the sum of `terms`, which are already weighted. `diagnostics` are only logged.

    Both are averaged over the processes.
    """

    terms: dict[str, Tensor]
    samples: int  # of the whole batch
    diagnostics: dict[str, Tensor] = field(default_factory=dict)
    skipped: Sequence[Skipped] = ()  # rows that this process found unusable


@dataclass(frozen=True)
class Schedule:
    """For some parameters, in place of the run's. None keeps that part of it."""

    shape: ScheduleShape | None
    warmup_steps: int | None


@dataclass(frozen=True)
class ParameterRule:
    lr_share: float = 1.0
    decays: bool = True
    own_lr: float | None = None  # constant, and with Adam's usual betas; below zero, the parameter climbs the loss
    schedule: Schedule | None = None


class Task(ABC, Generic[Batch]):
    """Turns a step's number into a batch, and a batch into losses.

    The loop trains the parameters of `module` that require a gradient.
    """

    module: nn.Module
    options: Any  # the run's, as resolved
    runtime: Runtime
    order: Pace
    sharding: Sharding = Sharding.none()

    def phases(self, steps: int, warmup_steps: int) -> list[Phase]:
        return [Phase("main", 0, steps, warmup_steps)]

    def begin_phase(self, phase: Phase, step: int) -> None:
        """Called before the phase's optimiser is built, so it may change the module.

        On resuming it is called for the finished phases too, before the checkpoint is loaded.
        """

    def prepare(self, step: int, phase: Phase) -> int:
        """Do what the batches from `step` on need beforehand, and return the step at which to be called again.

        Several processes must do all of it in the first call.
        """
        return phase.stop

    @abstractmethod
    def batch(self, step: int, phase: Phase) -> Batch:
        """This process's part. It runs in a background thread, and must depend on its arguments alone."""

    @abstractmethod
    def losses(self, batch: Batch, passes: Passes) -> Losses:
        """Run the model through `passes`. The loop differentiates what is returned."""

    def shrink_chunks(self, batch: Batch, phase: Phase) -> int | None:
        """`batch` ran out of memory. Make the next ones in smaller chunks and return their size, if there is one."""
        return None

    def parameter_rule(self, name: str, parameter: nn.Parameter) -> ParameterRule:
        return ParameterRule(decays=parameter.ndim > 1)

    def rehearsing(self) -> AbstractContextManager[None]:
        """Around steps that are only timed, in which a task may leave out work that has lasting effects."""
        return nullcontext()

    def plots(self) -> dict[str, Image]:
        """Images of the state of training, for TensorBoard and Weights & Biases."""
        return {}

    def after_update(self) -> None:
        """Called without gradients after each optimiser step, for example to clamp a parameter."""


def trainable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
