"""Programs that take turns, each in a process of its own. One runs while the others are suspended.

So all see the same state of the machine, and each has a clock and a peak of memory of its own.
"""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
from measuring import ratio_of

HEADER = "|Job|Run by|A second (slowest to fastest turn)|Diptych is faster by|Memory|Of the peak|\n|-|-|-|-|-|-|"


@dataclass
class Contender:
    name: str
    command: list[object]  # Python's arguments
    output: Path
    step_mark: str = "step"  # stands in one line of the log for each finished step
    log: Path | None = None  # if that is not its output
    most_bytes: float = float("inf")
    clock: float = 0.0  # the seconds that it has run
    peak_bytes: int = 0  # on the GPU if there is one, or else of the main process
    heard: list[tuple[float, str]] = field(default_factory=list)  # the log's lines, each with the clock
    _process: subprocess.Popen[bytes] | None = None
    _gpu_bytes: int = 0

    @property
    def has_ended(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    @property
    def steps(self) -> list[float]:
        return [clock for clock, line in self.heard if self.step_mark in line]

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Or until it ends, or passes `most_bytes`."""
        if self.has_ended:
            return
        began, of_others = time.perf_counter() - self.clock, _used_on_gpu() - self._gpu_bytes
        if self._process is None:
            with self.output.open("wb") as output:
                command = [sys.executable, "-u", *map(str, self.command)]
                self._process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        self._to_all(psutil.Process.resume)
        watched, log = psutil.Process(self._process.pid), self.log or self.output
        while not (self.has_ended or is_done() or self.peak_bytes > self.most_bytes):
            self._gpu_bytes = _used_on_gpu() - of_others
            with contextlib.suppress(psutil.NoSuchProcess):
                held = self._gpu_bytes if torch.cuda.is_available() else watched.memory_info().rss
                self.peak_bytes = max(self.peak_bytes, held)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.02)
            lines = log.read_text(errors="replace").split("\n")[:-1] if log.exists() else []
            self.clock = time.perf_counter() - began
            self.heard += [(self.clock, line) for line in lines[len(self.heard) :]]
        if not self.has_ended:
            self._to_all(psutil.Process.suspend)
        elif self._process.returncode:
            sys.exit(f"{self.name} failed:\n{self.output.read_text()[-3000:]}")

    def take_steps(self, count: int) -> float:
        """The seconds for each."""
        done, began = len(self.steps), self.clock
        self.run_until(lambda: len(self.steps) >= done + count)
        if len(self.steps) == done:
            sys.exit(f"{self.name} has ended early. The machine may lack the memory for all contenders.")
        return (self.clock - began) / (len(self.steps) - done)

    def take_seconds(self, seconds: float) -> None:
        until = self.clock + seconds
        self.run_until(lambda: self.clock >= until)

    def end(self) -> None:
        if self._process is not None and not self.has_ended:
            self._to_all(psutil.Process.kill)
            self._process.wait()

    def _to_all(self, action: Callable[[psutil.Process], None]) -> None:
        """To its process and those that it has started."""
        own = psutil.Process(self._process.pid)
        for process in (own, *own.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)


def _used_on_gpu() -> int:
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return total - free


@contextlib.contextmanager
def ending(contenders: Sequence[Contender]) -> Iterator[None]:
    try:
        yield
    finally:
        for one in contenders:
            one.end()


def race(
    job: str, contenders: Sequence[Contender], items: int, steps: int, rounds: int, most: float, warm_up: int = 2
) -> None:
    """Print rows under HEADER, Diptych first. A step has `items`, of which the peak allows `most` a second."""
    with ending(contenders):
        for one in contenders:
            one.take_steps(warm_up * steps)  # start-up, compiling and the first allocations
        turns = [[items / one.take_steps(steps) for one in contenders] for _ in range(rounds)]
    for one, speeds in zip(contenders, zip(*turns, strict=True), strict=True):
        usual, ratio = statistics.median(speeds), ratio_of([turn[0] for turn in turns], speeds)
        title, ratio = (job, "") if one is contenders[0] else ("", ratio)
        speed = "{} ({} to {})".format(*(f"{float(f'{own:.3g}'):,g}" for own in (usual, min(speeds), max(speeds))))
        print(f"|{title}|{one.name}|{speed}|{ratio}|{one.peak_bytes / 1e9:.1f} GB|{usual / most:.0%}|", flush=True)
