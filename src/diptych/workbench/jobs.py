"""Long work in a thread of its own, whose progress the page can ask for."""

import os
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from diptych import console
from diptych.data.dataset import Skipped
from diptych.errors import DiptychError, InputError

_NAMED = 3
Work = Callable[[], Sequence[str]]  # gives notes for the page


@dataclass(frozen=True)
class Progress:
    is_running: bool = False
    title: str = ""
    done: int = 0
    total: int = 0
    problem: str | None = None  # that ended it
    notes: tuple[str, ...] = ()


class _StoppedError(BaseException):
    """No handler on the way takes it for a failure of the work."""


class Job:
    """It can be run again and again, but only once at a time."""

    def __init__(self, name: str) -> None:
        self.progress = Progress()
        self._name = name
        self._thread: threading.Thread | None = None
        self._guard = threading.Lock()
        self._is_stopped = False

    def start(self, work: Work) -> None:
        with self._guard:
            if self.progress.is_running:
                raise InputError(f"{self._name} is under way. Wait for it to end.")
            self.progress = Progress(is_running=True, title=self._name)
            self._thread = threading.Thread(target=self._run, args=(work,), name=self._name, daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """For good, at its next step."""
        self._is_stopped = True
        if self._thread is not None:
            self._thread.join()

    def check(self) -> None:
        """For work whose steps are further apart than a stop should wait."""
        if self._is_stopped:
            raise _StoppedError

    def _run(self, work: Work) -> None:
        outcome = Progress(problem=f"{self._name} failed. The server's log has the cause.")
        try:
            with console.watched(self._watch):
                outcome = Progress(notes=tuple(work()))
        except _StoppedError:
            outcome = Progress(problem=f"{self._name} was stopped.")
        except (DiptychError, OSError) as error:
            console.warn(f"{self._name} failed: {error}")
            outcome = Progress(problem=str(error))
        except Exception:
            traceback.print_exc()
        self.progress = outcome

    def _watch(self, title: str, done: int, total: int) -> None:
        self.check()
        self.progress = replace(self.progress, title=title, done=done, total=total)


def skipped_notes(skipped: Sequence[Skipped]) -> list[str]:
    """The terminal has the whole paths."""
    named = "; ".join(f"{os.path.basename(entry.source)} ({entry.reason})" for entry in skipped[:_NAMED])
    return [f"Left out {console.counted(len(skipped), 'image')}, such as {named}."] if skipped else []
