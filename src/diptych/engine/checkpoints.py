"""Checkpoints: the trained weights, the optimiser's moments and the loop's counters. No pickle."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from diptych import console
from diptych.errors import InputError, NewerFormatError
from diptych.files import read_versioned, remove, staged, write_json
from diptych.models.dual_encoder import Weights
from diptych.models.folder import read_weights, write_weights

FORMAT_VERSION = 1


@dataclass
class LoopState:
    step: int = 0  # finished steps, skipped ones included
    samples: int = 0
    seconds: float = 0.0  # of all sittings
    phase: str = ""
    skipped_steps: int = 0
    bad_in_a_row: int = 0
    best_step: int | None = None
    best_score: float | None = None
    stale_validations: int = 0
    collapse: str | None = None  # what the latest validation found
    scaler: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    state: LoopState
    weights: Weights  # the trained ones only: the rest never leave the starting model
    moments: Weights
    average: Weights


class Checkpoints:
    def __init__(self, run_folder: Path, keep: int) -> None:
        self.folder, self.keep = run_folder / "checkpoints", keep

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def save(self, checkpoint: Checkpoint) -> None:
        step = checkpoint.state.step
        with staged(self._path(step)) as draft:
            draft.mkdir()
            for part in ("weights", "moments", "average"):
                write_weights(draft / f"{part}.safetensors", getattr(checkpoint, part))
            write_json(draft / "state.json", {"format_version": FORMAT_VERSION, **asdict(checkpoint.state)})
        # Later ones are damaged, or the run would have resumed from them.
        earlier = [other for other in self.steps() if other <= step]
        kept = {*earlier[-self.keep :], checkpoint.state.best_step}
        for other in set(self.steps()) - kept:
            remove(self._path(other))

    def load(self, step: int) -> Checkpoint:
        path, state = self._path(step), self._state(step)
        weights, moments, average = (
            read_weights(path / f"{part}.safetensors") for part in ("weights", "moments", "average")
        )
        return Checkpoint(state, weights, moments, average)

    def progress(self) -> LoopState:
        """How far the run has come, without reading any weights."""
        for step in reversed(self.steps()):
            with suppress(InputError):
                return self._state(step)
        return LoopState()

    def latest(self) -> Checkpoint | None:
        """The newest one that can be read."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                checkpoint = self.load(step)
            except NewerFormatError:
                raise
            except InputError as error:
                console.warn(f"{error} Going back to the checkpoint before it.")
                continue
            if checkpoint.state.best_step not in steps:
                checkpoint.state.best_step = checkpoint.state.best_score = None
            return checkpoint
        return None

    def _state(self, step: int) -> LoopState:
        path = self._path(step) / "state.json"
        stored = read_versioned(path, FORMAT_VERSION)
        try:
            return LoopState(**{name: value for name, value in stored.items() if name != "format_version"})
        except TypeError as error:
            raise InputError(f"{path} is damaged.") from error

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"
