"""Checkpoints: the trained weights, the optimiser's moments and the loop's counters. No pickle.

Under FSDP each process writes its own slices, which are rows of the whole tensors. A reader joins
them in the order of the files, so a checkpoint opens under any number of processes.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from diptych import console
from diptych.distributed import current_world
from diptych.engine.run_folder import step_of
from diptych.errors import InputError, NewerFormatError
from diptych.files import checksum, digest, discard, flush, read_versioned, staged, write_json
from diptych.models.folder import read_weights, write_weights

FORMAT_VERSION = 2
_PARTS = ("weights", "moments", "average")
_FILE_NAME = re.compile(r"(weights|moments|average)-\d+\.safetensors")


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
    skipped_rows: int = 0  # of streamed data
    plan: list[int] = field(default_factory=list)  # where each phase ends, once the clock has moved them
    planned_minutes: float | None = None  # the budget that the plan was made for
    first_skipped: list[dict[str, str]] = field(default_factory=list)

    @property
    def chosen_step(self) -> int:
        return self.step if self.best_step is None else self.best_step

    @property
    def keeps_start(self) -> bool:
        """Whether every checkpoint was worse than the starting model."""
        return self.best_step == 0


@dataclass(frozen=True)
class Checkpoint:
    """To save, what this process writes. After loading, whole tensors."""

    state: LoopState
    weights: Mapping[str, Tensor]  # the trained ones only: the rest never leave the starting model
    moments: Mapping[str, Tensor]
    average: Mapping[str, Tensor]

    def chosen_weights(self) -> Iterator[tuple[str, Tensor]]:
        """What validation has scored: the average, where there is one."""
        return ((name, (self.average if name in self.average else self.weights)[name]) for name in self.weights)

    def copy_into(self, module: nn.Module) -> None:
        for name, weight in self.chosen_weights():
            module.get_parameter(name).detach().copy_(weight)


class Checkpoints:
    def __init__(self, run_folder: Path, keep: int) -> None:
        self.folder = run_folder / "checkpoints"
        self.keep = keep

    def steps(self) -> list[int]:
        return sorted(step for path in self.folder.glob("step-*") if (step := step_of(path)) is not None)

    def save(self, checkpoint: Checkpoint) -> None:
        world = current_world()
        step = checkpoint.state.step

        def begin() -> str:
            draft.mkdir()
            return draft.relative_to(self.folder).as_posix()

        def write_own() -> dict[str, str]:
            parts = {f"{part}-{world.rank:05d}.safetensors": getattr(checkpoint, part) for part in _PARTS}
            for file, tensors in filter(lambda part: part[1], parts.items()):
                write_weights(folder / file, tensors)
                flush(folder / file)
            return {file: checksum(folder / file) for file, tensors in parts.items() if tensors}

        def finish() -> None:
            content = {"state": asdict(checkpoint.state), "files": files}
            write_json(draft / "state.json", {"format_version": FORMAT_VERSION, **content, "seal": _seal(content)})

        with staged(self.path_of(step)) if world.is_main else nullcontext(Path()) as draft:
            folder = self.folder / world.on_main_process(begin)
            files = {file: sum_ for written in world.on_all_ranks(write_own) for file, sum_ in written.items()}
            world.on_main_process(finish)
        world.on_main_process(lambda: self._prune(step))

    def load(self, step: int) -> Checkpoint:
        current_world().on_main_process(lambda: self._verify(step))
        return self._open(step)

    def progress(self) -> LoopState:
        """How far the run has come, without reading any weights."""
        for step in reversed(self.steps()):
            with suppress(InputError):
                return self._read(step)[0]
        return LoopState()

    def latest(self) -> Checkpoint | None:
        """The newest one that is whole."""

        def choose() -> tuple[int, bool] | None:
            for step in reversed(self.steps()):
                if self._is_whole(step, "Going back to the checkpoint before it."):
                    best = self._read(step)[0].best_step
                    return step, best in (None, step) or self._is_whole(best, "The best is chosen among the rest.")
            return None

        if (chosen := current_world().on_main_process(choose)) is None:
            return None
        checkpoint = self._open(chosen[0])
        if not chosen[1]:
            checkpoint.state.best_step = checkpoint.state.best_score = None
        return checkpoint

    def _prune(self, step: int) -> None:
        # Later ones are damaged, or the run would have resumed from them.
        kept: set[int | None] = set([other for other in self.steps() if other <= step][-self.keep :])
        # If the newest gets damaged, the run goes back to one that had another best.
        for other in sorted(filter(None, kept)) if self.keep else ():
            with suppress(InputError):
                kept.add(self._read(other)[0].best_step)
        for other in set(self.steps()).difference(kept):
            with suppress(PermissionError):  # Windows holds a file that is mapped. A later save tries again.
                discard(self.path_of(other))

    def _is_whole(self, step: int, consequence: str) -> bool:
        try:
            self._verify(step)
        except NewerFormatError:
            raise
        except InputError as error:
            console.warn(f"{error} {consequence}")
            return False
        return True

    def _verify(self, step: int) -> None:
        for file, expected in self._read(step)[1].items():
            path = self.path_of(step) / file
            if not path.is_file() or checksum(path) != expected:
                raise InputError(f"{path} is damaged or missing.")

    def _open(self, step: int) -> Checkpoint:
        state, files = self._read(step)
        paths = [self.path_of(step) / file for file in sorted(files)]
        return Checkpoint(state, *(_Joined(path for path in paths if path.name.startswith(part)) for part in _PARTS))

    def _read(self, step: int) -> tuple[LoopState, dict[str, str]]:
        path = self.path_of(step) / "state.json"
        stored = read_versioned(path, FORMAT_VERSION)
        with suppress(KeyError, TypeError):
            content = {"state": stored["state"], "files": stored["files"]}
            if stored["seal"] == _seal(content) and all(map(_FILE_NAME.fullmatch, stored["files"])):
                return LoopState(**stored["state"]), stored["files"]
        raise InputError(f"{path} is damaged.")

    def path_of(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"


class _Joined(Mapping[str, Tensor]):
    """Memory-mapped slices, joined one tensor at a time."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._slices: dict[str, list[Tensor]] = defaultdict(list)
        for file in files:
            for name, tensor in read_weights(file).items():
                self._slices[name].append(tensor)

    def __getitem__(self, name: str) -> Tensor:
        slices = self._slices.get(name)
        if slices is None:
            raise KeyError(name)
        return slices[0] if len(slices) == 1 else torch.cat(slices)

    def __contains__(self, name: object) -> bool:
        return name in self._slices

    def __iter__(self) -> Iterator[str]:
        return iter(self._slices)

    def __len__(self) -> int:
        return len(self._slices)


def _seal(content: dict[str, Any]) -> str:
    return digest(json.dumps(content, sort_keys=True))
