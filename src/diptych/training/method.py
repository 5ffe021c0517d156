"""What a method gives the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from PIL.Image import Image

from diptych import console
from diptych.data.splits.seen import Seen
from diptych.engine.checkpoints import LoopState
from diptych.engine.config import RunOptions, TrainOptions
from diptych.engine.loop import Validation
from diptych.engine.task import Task
from diptych.evaluation.verdict import Change
from diptych.training.card import ModelCard
from diptych.training.costs import Estimate
from diptych.training.evaluator import Evaluator
from diptych.training.run import Run
from diptych.training.splits import Splits
from diptych.training.summary import describe_splits, describe_training
from diptych.training.workload import Workload

Options = TypeVar("Options", bound=RunOptions)
Stepped = TypeVar("Stepped", bound=TrainOptions)


@dataclass(frozen=True)
class Precompute:
    """The costly work that `build` does before the first step, such as encoding or pruning."""

    plan: dict[str, str] = field(default_factory=dict)  # what is known before it, to be announced
    seconds: Callable[[], float] = lambda: 0.0  # an estimate, which may take a measurement
    cache_bytes: Callable[[], int] = lambda: 0
    fraction: float = 0.0  # of --minutes that it grows to fill


@dataclass
class Outcome:
    changes: list[Change]  # one for each of `splits.scored`
    baseline: str  # completes "Before is"
    notes: list[str]
    entries: dict[str, Any] = field(default_factory=dict)  # of the result, beside or in place of the usual ones
    facts: dict[str, str] = field(default_factory=dict)  # the same for the report and the model card
    plot: Image | None = None
    fallback: str = ""  # as a `Change` has it, unless it is the start that validation has kept


class BaseMethod(ABC, Generic[Options]):
    """One run of a method. Every process of a job has one, and the trainer keeps them in step."""

    splits: Splits[Any]

    def __init__(self, requested: Options, run: Run) -> None:
        """A subclass reads `splits` and opens the base models, but does nothing costly."""
        self.requested = requested
        self.run = run

    @abstractmethod
    def fingerprints(self) -> dict[str, str]:
        """Of what the run depends on beside its splits, by a name that completes "... has changed"."""

    @abstractmethod
    def resolve_defaults(self) -> Options:
        """For a new run: every open choice but its length."""

    def card(self) -> ModelCard:
        return ModelCard("A model", "feature-extraction")

    @abstractmethod
    def save(self, folder: Path, card: str) -> None:
        """Called in one process."""

    def seen(self, state: LoopState) -> Seen:
        """What the saved model has seen. Called in one process."""
        return self.splits.seen

    def note(self, text: str) -> None:
        """Warn now, and again among the result's notes."""
        console.warn(text)
        self.splits.notes.append(text)


class DirectMethod(BaseMethod[Options]):
    """A method that solves for its model, and so has no steps and no checkpoints."""

    @abstractmethod
    def describe(self, options: Options) -> dict[str, str]:
        """The plan that is announced."""

    @abstractmethod
    def estimate(self, options: Options) -> Estimate: ...

    @abstractmethod
    def fit(self, options: Options, notes: list[str]) -> Outcome: ...


class Method(BaseMethod[Stepped]):
    """A method that the loop trains. A new run's defaults include its batch size, learning rate and weight decay."""

    task: Task[Any]  # both as `build` has returned them
    evaluator: Evaluator[Any]

    def precompute(self, options: Stepped) -> Precompute | None:
        """It may also cut `splits` to the part that is used."""
        return None

    @abstractmethod
    def build(self, options: Stepped) -> tuple[Task[Any], Evaluator[Any]]:
        """With `options.dry_run`, it writes nothing, and may make up what `precompute` describes."""

    def workload(self) -> Workload:
        return Workload(self.task, self.evaluator)

    def default_steps(self) -> int:
        """For a run without a length. It may not depend on the clock."""
        return 10 * self.task.order.steps_per_epoch

    def fewest_steps(self) -> int:
        return 1

    def scheduled(self, options: Stepped) -> Stepped:
        """With the choices that follow from `options.steps`."""
        return options

    def describe(self) -> dict[str, str]:
        """The plan that is announced, after that of `precompute`."""
        return describe_splits(self.splits, self.task.options.weight) | describe_training(self.task)

    def warnings(self) -> Sequence[str]:
        """About settings that will hardly do what the user has in mind."""
        return ()

    def starts_as_baseline(self) -> bool:
        """Whether "before" is the untrained task's own model, which then stands unless a checkpoint beats it."""
        return False

    def score_before(self) -> Validation | None:
        """Just before the first step."""
        return self.evaluator.score_before()

    def finalize(self, state: LoopState, notes: list[str]) -> Outcome:
        """The task holds the chosen weights. This is the place to merge, blend and calibrate."""
        return Outcome(self.evaluator.score_result(), self.evaluator.baseline, notes)

    def steps_for(self, epochs: float, most_rows: int) -> int:
        """For `default_steps`. `most_rows` holds only on a CPU."""
        rows = epochs * self.task.order.rows
        return self.task.order.steps_for(min(rows, most_rows) if self.run.limits_data else rows)
