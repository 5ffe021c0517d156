"""The folder of a search. Workers that see it take turns by its lock."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from diptych.engine.run_folder import RunFolder
from diptych.errors import InputError
from diptych.files import carry_over, discard, is_complete, read_versioned, staged, write_json, write_new

FORMAT_VERSION = 2
_MARK_FILE = "tune.json"
_LOCK_FILE = ".diptych-lock"


class SearchFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best = RunFolder(path)
        self._mark = path / _MARK_FILE
        self.table = path / "trials.csv"
        self.database = path / "study.db"
        others = [entry.name for entry in path.iterdir() if is_complete(entry)] if path.is_dir() else []
        if (path.exists() and not path.is_dir()) or (_MARK_FILE not in others and set(others) - {".DS_Store"}):
            raise InputError(f"--out {path} holds other files, and is not a search. Give a new or empty folder.")
        write_new(self._mark, f'{{"format_version": {FORMAT_VERSION}, "id": "{uuid.uuid4().hex}"}}\n'.encode())
        mark = read_versioned(self._mark, FORMAT_VERSION)
        self.id = str(mark.get("id"))
        self.version = int(mark["format_version"])
        self.lock = FileLock(path / _LOCK_FILE)

    def run(self, number: int) -> RunFolder:
        return _trial_run(self.path, number)

    def trial_lock(self, number: int) -> BaseFileLock:
        """The system frees it when its worker dies."""
        return FileLock(self.path / "trials" / f".{number:04d}.lock")

    def belong_to(self, study: str) -> None:
        """Trials of two studies would have the same numbers."""
        mark = read_versioned(self._mark, FORMAT_VERSION)
        if mark.get("study", study) != study and (self.path / "trials").exists():
            raise InputError(
                f"{self.path} belongs to another study. Repeat its --storage and --study, or change --out."
            )
        write_json(self._mark, mark | {"study": study})

    def publish(self, number: int) -> None:
        """Make a trial's model, recipe and report the search's."""
        run = self.run(number)
        mark = read_versioned(self._mark, FORMAT_VERSION)
        published = ("model", "recipe", "report", "result_file")
        pairs = [(getattr(run, name), getattr(self.best, name)) for name in published]
        if mark.get("best") == number and all(target.exists() for _, target in pairs):
            return
        if run.result() is None:
            raise InputError(
                f"Trial {number} is the best, but {run.path} has lost its model. Train its settings again."
            )
        for source, target in pairs:
            with staged(target) as draft:
                if source.is_dir():
                    shutil.copytree(source, draft, copy_function=_link_or_copy)
                    carry_over(target, draft, mark.get("files", []))
                else:
                    shutil.copyfile(source, draft)
        write_json(self._mark, mark | {"best": number, "files": sorted(file.name for file in run.model.iterdir())})

    def slim(self, number: int) -> None:
        """Its recipe, metrics and report stay."""
        run = self.run(number)
        for heavy in (run.model, run.stages, run.path / "checkpoints"):
            if heavy.exists():
                discard(heavy)


def best_run(path: Path) -> RunFolder | None:
    """If the folder is a search that has a best trial."""
    best = read_versioned(path / _MARK_FILE, FORMAT_VERSION).get("best") if (path / _MARK_FILE).is_file() else None
    return _trial_run(path, best) if isinstance(best, int) else None


def _trial_run(path: Path, number: int) -> RunFolder:
    return RunFolder(path / "trials" / f"{number:04d}")


def _link_or_copy(source: str, target: str) -> None:
    """Weights are only ever replaced whole, so two names may share them."""
    if source.endswith(".safetensors"):
        with suppress(OSError):
            return os.link(source, target)
    shutil.copy2(source, target)
    return None
