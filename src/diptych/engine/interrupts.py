"""Ctrl-C and SIGTERM, put off until the loop can save."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from diptych import console

# A launcher and a scheduler may both pass the same signal on.
_SECONDS_OF_ECHO = 0.5


@contextmanager
def handling_signals(handle: Callable[[int], None]) -> Iterator[None]:
    # Only the main thread may handle signals.
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda number, _: handle(number)) for number in signals}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """The event is set by the first signal. A later Ctrl-C interrupts at once."""
    requested = threading.Event()
    first = 0.0

    def handle(number: int) -> None:
        nonlocal first
        if not requested.is_set():
            first = time.monotonic()
            requested.set()
            console.note("Saving after this step. Press Ctrl-C again to stop without saving.")
        elif number == signal.SIGINT and time.monotonic() - first > _SECONDS_OF_ECHO:
            raise KeyboardInterrupt

    with handling_signals(handle):
        yield requested
