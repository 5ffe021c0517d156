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
_callback = ContextVar[OnValidation | None]("callback", default=None)


def current_callback() -> OnValidation | None:
    return _callback.get()


@contextmanager
def calling_back(callback: OnValidation | None) -> Iterator[None]:
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)
