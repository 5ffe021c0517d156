"""Folders that a run makes once and keeps in `stages/`, since its checkpoints hold only trained weights."""

from collections.abc import Callable
from pathlib import Path

from diptych.distributed import current_world
from diptych.engine.checkpoints import Checkpoints
from diptych.engine.run_folder import RunFolder
from diptych.errors import InputError
from diptych.files import checksum, read_versioned, remove_partials, staged, write_json

FORMAT_VERSION = 1
START = "start"  # the stage that holds a run's untrained model
_SUMS_FILE = "stage.json"


def kept_stage(folder: Path, write: Callable[[Path], None] | None) -> Path:
    """Unless the folder is there and whole, the first process writes it. Without `write`, it has to be."""

    def provide() -> None:
        if is_whole(folder):
            return
        if write is None:
            raise InputError(f"{folder} is damaged or missing, so the run cannot go on. Give a new --out.")
        remove_partials(folder.parent)
        with staged(folder) as draft:
            write(draft)
            sums = {file.name: checksum(file) for file in draft.iterdir()}
            write_json(draft / _SUMS_FILE, {"format_version": FORMAT_VERSION, "files": sums})

    current_world().on_main_process(provide)
    RunFolder.wait_for(folder)
    return folder


def kept_start(run: RunFolder, write: Callable[[Path], None]) -> Path:
    """Once there is a checkpoint, it cannot be made again."""
    return kept_stage(run.stages / START, None if Checkpoints(run.path, keep=0).steps() else write)


def is_whole(folder: Path) -> bool:
    if not (folder / _SUMS_FILE).is_file():
        return False
    sums = read_versioned(folder / _SUMS_FILE, FORMAT_VERSION).get("files")
    files = [file for file in folder.iterdir() if isinstance(sums, dict) and file.name in sums]
    return {file.name: checksum(file) for file in files} == sums
