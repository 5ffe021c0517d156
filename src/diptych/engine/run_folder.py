"""The run folder: who may write it, what was asked for, and whether a command continues it."""

import importlib.metadata
import os
import platform
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from diptych.data.sources.names import without_secrets
from diptych.data.text.templates import from_version_1
from diptych.distributed import current_world
from diptych.engine.config import LENGTHS, RunOptions
from diptych.engine.recipes import Config, build_options, recipe_text
from diptych.errors import InputError
from diptych.files import PARTIAL_MARK, read_versioned, remove, remove_partials, write_atomically, write_json
from diptych.options import flag

FORMAT_VERSION = 2
_CHECKPOINT_NAME = re.compile(r"step-(\d+)")
_LOCK_FILE = ".diptych-lock"
_SECONDS_FOR_NETWORK_DISKS = 70  # NFS may take a minute to show a new file
_UNCHECKED = "An earlier release wrote this verdict. It did not look for near copies, related rows or forgetting."
_FIXED_IN_VERSION_1 = {"mask": 0.0, "schedule": "cosine", "unmasked_share": 0.1}
_PACKAGES = ("diptych", "torch", "transformers", "tokenizers", "safetensors", "numpy", "pillow")


@dataclass(frozen=True)
class RunRecord:
    method: str
    requested: dict[str, Any]  # the options as given
    resolved: dict[str, Any]  # with every automatic choice made
    inputs: dict[str, str]  # content hashes of the data and the starting model

    def as_stored(self) -> dict[str, Any]:
        return {"method": self.method, "asked": self.requested, "resolved": self.resolved, "inputs": self.inputs}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.report = path / "report.html"
        self.recipe = path / "recipe.toml"
        self.tokenizer = path / "tokenizer"  # if the run trains one
        self.stages = path / "stages"  # what a run makes once, such as its untrained model
        self._record = path / "run.json"
        self.result_file = path / "result.json"

    def check_ours(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file. Give a new folder.")
        if self._record.exists():
            self.record()
        elif any(self._foreign_entries()):
            raise InputError(f"--out {self.path} holds other files, and is not a run. Give a new or empty folder.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other runs. If the run never starts, no folder is left behind."""
        with ExitStack() as stack:
            current_world().on_main_process(lambda: stack.enter_context(self._held()))
            yield

    def check_shared(self) -> None:
        self.wait_for(self._record)

    @staticmethod
    def wait_for(path: Path) -> None:
        """Every machine of a job must see the files that the first has written."""

        def look() -> None:
            deadline = time.monotonic() + _SECONDS_FOR_NETWORK_DISKS
            while not path.exists():
                if time.monotonic() > deadline:
                    raise InputError(f"{platform.node()} does not see {path}. Put --out on a disk that all share.")
                time.sleep(1)

        current_world().on_all_ranks(look)

    @contextmanager
    def _held(self) -> Iterator[None]:
        self.check_ours()
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / _LOCK_FILE)
        try:
            lock.acquire(timeout=0)
        except Timeout as error:
            raise InputError(f"Another process is training in {self.path}. Wait for it, or change --out.") from error
        try:
            remove_partials(self.path)
            remove_partials(self.path / "checkpoints")
            yield
        finally:
            lock.release()
            if not self._record.exists():
                with suppress(OSError):
                    (self.path / _LOCK_FILE).unlink(missing_ok=True)
                    if is_new:
                        self.path.rmdir()

    def record(self) -> RunRecord | None:
        if not self._record.exists():
            return None
        stored = read_versioned(self._record, FORMAT_VERSION)
        try:
            record = RunRecord(stored["method"], stored["asked"], stored["resolved"], stored["inputs"])
            return record if stored["format_version"] > 1 else _from_version_1(record)
        except KeyError as error:
            raise InputError(f"{self._record} is not the record of a Diptych run. Give a new --out.") from error

    def write_record(self, method: str, requested: RunOptions, resolved: RunOptions, inputs: dict[str, str]) -> None:
        """Also withdraws an earlier result, since the run is about to go on."""
        given = requested.as_json()
        if (earlier := self.record()) is not None:
            # The first command stays the run's own, even after its resolved recipe was used in its place.
            is_longer = resolved.as_json().get("steps") != earlier.resolved.get("steps")
            length = {name: given[name] for name in LENGTHS if is_longer}
            given = earlier.requested | length
        record = RunRecord(method, without_secrets(given), without_secrets(resolved.as_json()), inputs)
        self.result_file.unlink(missing_ok=True)
        write_json(
            self._record, {"format_version": FORMAT_VERSION, **record.as_stored(), "environment": _environment()}
        )
        write_atomically(self.recipe, recipe_text(resolved).encode())

    def withdraw(self) -> None:
        """Take back a new run that was refused before its first step."""
        for path in (self.stages, self.recipe, self._record):
            remove(path)

    def result(self) -> dict[str, Any] | None:
        if not (self.result_file.exists() and self.model.exists() and self.report.exists()):
            return None
        result = read_versioned(self.result_file, FORMAT_VERSION)
        if result["format_version"] == 1:
            result |= {"drift": None, "notes": [*result["notes"], _UNCHECKED]}
        return result

    def write_result(self, result: dict[str, Any]) -> dict[str, Any]:
        result = {"format_version": FORMAT_VERSION, **result}
        write_json(self.result_file, result)
        return result

    def refuse_changes(self, record: RunRecord, method: str, requested: RunOptions, inputs: dict[str, str]) -> None:
        """`inputs` may be a part of the recorded ones, so that a changed option is refused before any loading."""
        differences = [] if record.method == method else [f"it trains '{record.method}', not '{method}'"]
        exempt = {*requested.HOW_TO_RUN, *requested.SOURCES, *LENGTHS}
        for name, value in requested.as_json(exclude=exempt).items():
            # An option that a later release added had its default. The run's own recipe is no change either.
            earlier = record.requested.get(name, type(requested).model_fields[name].default)
            if value not in (earlier, record.resolved.get(name, earlier)):
                differences.append(f"{flag(name)} was {_shown(earlier)} and is now {_shown(value)}")
        differences += [f"{name} has changed" for name, key in inputs.items() if record.inputs.get(name, key) != key]
        if differences:
            raise InputError(
                f"{self.path} holds a different run: {'; '.join(differences)}. "
                "Repeat its command to resume it, or give a new --out."
            )

    def find(self, name: str) -> str:
        """Where a file that the run used is now, if the two have moved together. The caller checks its content."""
        parts = Path(name).parts[os.path.isabs(name) :]
        if os.path.exists(name):
            return name
        tails = (Path(*parts[start:]) for start in range(len(parts) if os.path.isabs(name) else 1))
        places = (folder / tail for tail in tails for folder in Path(os.path.abspath(self.path)).parents)
        return str(next(filter(os.path.exists, places), name))

    def options(self, kind: type[Config]) -> Config:
        """As its recipe has them, with the models that it started from where they are now."""
        options = build_options(kind, {"out": self.path}, self.recipe)
        names = {name: value for name in kind.SOURCES if isinstance(value := getattr(options, name), str)}
        return options.replace(**{name: self.find(value) for name, value in names.items() if os.path.isabs(value)})

    def _foreign_entries(self) -> Iterator[Path]:
        for entry in self.path.iterdir() if self.path.is_dir() else ():
            if entry.name not in (_LOCK_FILE, ".DS_Store") and not entry.name.startswith(PARTIAL_MARK):
                yield entry


def step_of(folder: Path) -> int | None:
    """If this is named like a checkpoint."""
    name = _CHECKPOINT_NAME.fullmatch(folder.name)
    return int(name[1]) if name else None


def checkpoint_at(name: str | os.PathLike[str]) -> tuple[RunFolder, RunRecord, int] | None:
    """Its run and its step, if the name is that of a checkpoint."""
    folder = Path(os.path.abspath(name))
    if folder.parent.name != "checkpoints" or not folder.is_dir() or (step := step_of(folder)) is None:
        return None
    run = RunFolder(folder.parent.parent)
    if (record := run.record()) is None:
        raise InputError(f"A checkpoint can be opened only inside its run, and {run.path} is none.")
    return run, record, step


def _from_version_1(record: RunRecord) -> RunRecord:
    """Such a run keeps its split, its templates, the top level of nested class folders, and its method."""
    requested = record.requested
    resolved: dict[str, Any] = record.resolved | {"split_version": 1, "label_level": 1}
    if "templates" in resolved:
        resolved["templates"] = from_version_1(resolved["templates"])
    if record.method == "clip":
        resolved |= {"optimizer": "adamw", "captions_per_image": 1, "anchor": 0.0}
        # These had fixed defaults, so the record cannot tell whether they were given.
        requested = requested | {name: None for name, usual in _FIXED_IN_VERSION_1.items() if requested[name] == usual}
    if record.method == "caption":
        resolved["optimizer"] = "adamw"
        if resolved["concepts"] and not resolved["from_"]:
            resolved["concepts_by"] = "encoder"
    return replace(record, requested=requested, resolved=resolved)


def _shown(value: Any) -> str:
    return "not given" if value is None else str(value)


def _environment() -> dict[str, Any]:
    versions = {}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"python": platform.python_version(), "platform": platform.platform(), "packages": versions, "git": _git()}


def _git() -> dict[str, Any] | None:
    """The state of the repository that the command was run in, if there is one."""

    def ask(*arguments: str) -> str:
        # A repository's own config could name a monitor program, which `status` would run.
        command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=10).stdout.decode(errors="replace")

    try:
        return {"commit": ask("rev-parse", "HEAD").strip(), "dirty": bool(ask("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return None
