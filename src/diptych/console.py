"""Notes and progress, on the main process's stderr. `DIPTYCH_QUIET=1` leaves only the warnings."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from diptych.distributed import current_world

# Control characters and direction overrides would let a caption or file name redraw the terminal.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BEFORE_BAR = 0.5
_SECONDS_BETWEEN_LINES = 20.0
_silenced = ContextVar("silenced", default=False)
_collected = ContextVar[list[str] | None]("collected", default=None)
Watcher = Callable[[str, int, int], None]  # takes a job's title, the work done and the total
_watcher = ContextVar[Watcher | None]("watcher", default=None)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def note(text: str) -> None:
    if not _quiet():
        print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    if (warnings := _collected.get()) is not None:
        warnings.append(text)
    elif current_world().is_main and not _silenced.get():
        print(f"Warning: {printable(text)}", file=sys.stderr, flush=True)


@contextmanager
def silenced() -> Iterator[None]:
    """For work of our own, such as timing a model, about which there is nothing to tell."""
    token = _silenced.set(True)
    try:
        yield
    finally:
        _silenced.reset(token)


@contextmanager
def collected() -> Iterator[list[str]]:
    """The warnings go into a list, for someone who is not at this terminal."""
    warnings: list[str] = []
    token = _collected.set(warnings)
    try:
        yield warnings
    finally:
        _collected.reset(token)


@contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    """Progress goes to `watcher` too, for someone who is not at this terminal. By raising, it ends the work."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def counted(count: int, noun: str) -> str:
    if count != 1:
        noun += "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}"


class Meter:
    """Progress with speed and time left: a bar on a terminal, an occasional line in a log.

    It stays silent for quick jobs, so that library calls can use it freely.
    """

    def __init__(self, title: str, total: int, unit: str, done: int) -> None:
        self._title = title
        self._total = total
        self._unit = unit
        self._done = self._done_at_start = done
        self._started = self._last_line = self._paused_at = time.monotonic()
        self._bar: Progress | None = None
        self._tell_watcher()

    def advance(self, count: int = 1, detail: str = "") -> None:
        self._done = min(self._done + count, self._total)
        self._tell_watcher()
        now = time.monotonic()
        if _quiet() or now - self._started < _SECONDS_BEFORE_BAR:
            return
        speed = max(self._done - self._done_at_start, 1e-9) / (now - self._started)
        left = format_duration((self._total - self._done) / speed)
        digits = 2 if speed < 10 else 0
        status = f"{self._done:,}/{self._total:,} {self._unit}, {speed:,.{digits}f}/s, {left} left"
        if detail:
            status += f", {detail}"
        if self._bar is None and sys.stderr.isatty():
            columns = TextColumn("{task.description}", markup=False), BarColumn(20), TextColumn("{task.fields[status]}")
            self._bar = Progress(*columns, console=_terminal, transient=True, redirect_stdout=False)
            self._bar.add_task(one_line(self._title), total=self._total, status=status)
            self._bar.start()
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=self._done, status=status)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            note(f"{self._title}: {status}")

    def pause(self) -> None:
        """Stop the clock, so that other work in between does not count against the speed."""
        self._paused_at = time.monotonic()

    def resume(self) -> None:
        self._started += time.monotonic() - self._paused_at

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar = None

    def _tell_watcher(self) -> None:
        if (watcher := _watcher.get()) is not None and self._total:
            watcher(self._title, self._done, self._total)


@contextmanager
def progress(title: str, total: int, unit: str, done: int = 0) -> Iterator[Meter]:
    meter = Meter(title, total, unit, done)
    try:
        yield meter
    finally:
        meter.close()


def _quiet() -> bool:
    return os.environ.get("DIPTYCH_QUIET", "") not in ("", "0") or not current_world().is_main or _silenced.get()


_terminal = Console(stderr=True)
