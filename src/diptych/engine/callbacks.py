"""The `on_validation` callback of the training functions. Imports no torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Progress:
    """A run at one of its validations. Training waits while the callback has it."""

    step: int
    steps: int
    scores: dict[str, float]  # on the first validation set
    goal: float  # what chooses the checkpoint; higher is better
    is_best: bool
    checkpoint: Path  # which `diptych.load` opens; later ones may replace it


OnValidation = Callable[[Progress], object]
_listener = ContextVar[OnValidation | None]("listener", default=None)


def current_callback() -> OnValidation | None:
    return _listener.get()


@contextmanager
def calling_back(listener: OnValidation | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
