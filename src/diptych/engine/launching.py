"""`--processes N`: starting a command N times on this machine, and watching over them. Imports no torch."""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock

from diptych.allocator import keep_freed_memory
from diptych.data.sources.names import IN_MEMORY
from diptych.data.workers import count_cores
from diptych.engine.callbacks import Progress, current_callback
from diptych.engine.cluster import STORE_VARIABLE, find_seat
from diptych.engine.config import ProcessOptions
from diptych.engine.interrupts import handling_signals
from diptych.errors import DiptychError, InputError, LostProcessError, describe_error, rebuild_error
from diptych.files import read_json, write_json

_SECONDS_OF_GRACE = 3.0  # for the others to say what went wrong
_SECONDS_BETWEEN_LOOKS = 0.05
_PROGRESS_FILE = "progress.json"
_LAUNCHER_LOCK = "launcher.lock"


def must_launch(options: ProcessOptions) -> bool:
    return options.processes > 1 and find_seat() is None


def launch(command: Callable[..., dict[str, Any]], options: ProcessOptions, /, **others: Any) -> dict[str, Any]:
    """Call `command` with these options in each process, and return the first one's result."""
    arguments = options.as_json(include=options.model_fields_set) | others
    if IN_MEMORY in json.dumps(arguments):
        raise InputError("A dataset in memory cannot be handed to other processes. Save it with to_parquet first.")
    place = {"module": command.__module__, "name": command.__name__}
    job = json.dumps(place | {"arguments": arguments, "calls_back": current_callback() is not None})
    children: list[subprocess.Popen[bytes]] = []
    stopping = threading.Event()

    def pass_on(number: int) -> None:
        stopping.set()
        for child in children if os.name == "posix" else ():  # A Windows console tells them itself.
            child.send_signal(number)

    with tempfile.TemporaryDirectory(prefix="diptych-") as scratch, ExitStack() as stack:
        folder = Path(scratch)
        (folder / "job.json").write_text(job, encoding="utf-8")
        stack.enter_context(FileLock(folder / _LAUNCHER_LOCK))
        stack.enter_context(handling_signals(pass_on))
        for rank in range(options.processes):
            children.append(stack.enter_context(_start(folder, rank, options.processes)))
            stack.callback(children[-1].kill)
        codes = _wait(children, folder)
        outcomes = [read_json(path) for path in sorted(folder.glob("outcome-*.json"))]
    if any("result" in outcome for outcome in outcomes):
        return dict(outcomes[0]["result"])
    if stopping.is_set() or any("stopped" in outcome for outcome in outcomes):
        raise KeyboardInterrupt
    raise _cause([rebuild_error(outcome["error"]) for outcome in outcomes], codes)


def _start(folder: Path, rank: int, size: int) -> subprocess.Popen[bytes]:
    variables = {"OMP_NUM_THREADS": str(max(1, count_cores() // size))} | dict(os.environ)
    variables |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size))
    variables |= {STORE_VARIABLE: str(folder / "store"), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    if sys.platform in ("linux", "darwin"):  # Nothing needs to listen beyond this machine.
        variables |= dict.fromkeys(
            ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), {"linux": "lo"}.get(sys.platform, "lo0")
        )
    # In a session of its own, a child gets Ctrl-C once, from us.
    command = [sys.executable, "-P", "-m", __name__, str(folder)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=variables, start_new_session=True)


def _wait(children: Sequence[subprocess.Popen[bytes]], folder: Path) -> list[int | None]:
    deadline = None
    callback = current_callback()
    told = folder / _PROGRESS_FILE
    while None in (codes := [child.poll() for child in children]):
        if callback is not None and told.exists():
            progress = read_json(told)
            callback(Progress(checkpoint=Path(progress.pop("checkpoint")), **progress))
            told.unlink()
        if any(codes):
            deadline = deadline or time.monotonic() + _SECONDS_OF_GRACE
            if time.monotonic() > deadline:
                break
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return codes


def _cause(errors: list[Exception], codes: list[int | None]) -> Exception:
    """Losing a process is what the others see of a failure, never its cause."""
    for error in errors:
        if not isinstance(error, LostProcessError):
            return error
    for rank, code in enumerate(codes):
        if code and code != 2:
            how = f"was ended by signal {-code}" if code < 0 else "failed with the error above"
            memory = " If memory ran out, lower --chunk-size or --processes." if code == -9 else ""
            return LostProcessError(f"Process {rank} {how}.{memory} The same command resumes a run.")
    return errors[0] if errors else LostProcessError("The processes ended without a result.")


def _work(folder: Path) -> int:
    def end_with_launcher() -> None:
        """Its lock is freed however it ends. A thread that read a pipe instead would hang imports on Windows."""
        with suppress(OSError), FileLock(folder / _LAUNCHER_LOCK):
            pass
        os._exit(1)

    def tell_launcher(progress: Progress) -> None:
        """The callback lives there."""
        write_json(folder / _PROGRESS_FILE, asdict(progress) | {"checkpoint": str(progress.checkpoint)})
        while (folder / _PROGRESS_FILE).exists():
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    keep_freed_memory()
    threading.Thread(target=end_with_launcher, daemon=True).start()
    job = read_json(folder / "job.json")
    rank = int(os.environ["RANK"])
    arguments = job["arguments"] | ({"on_validation": tell_launcher} if job["calls_back"] else {})
    outcome: dict[str, Any]
    try:
        outcome = {"result": getattr(importlib.import_module(job["module"]), job["name"])(**arguments)}
    except (DiptychError, OSError) as error:
        outcome = {"error": describe_error(error)}
    except KeyboardInterrupt:
        outcome = {"stopped": True}
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if rank == 0 or "result" not in outcome:
        write_json(folder / f"outcome-{rank:06d}.json", outcome)
    return 2 if "error" in outcome else 0


if __name__ == "__main__":
    sys.exit(_work(Path(sys.argv[1])))
