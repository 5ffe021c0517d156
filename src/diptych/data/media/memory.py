"""The memory of decoding: a limit for each image, and a budget that all threads share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from diptych.console import format_bytes

MAX_PIXELS = 260_000_000
MAX_SIDE = 250_000
MAX_DECODING_BYTES = 3_000_000_000
_SHARED_BYTES = 1_000_000_000

_changed = threading.Condition()
_taken: list[int] = []


@contextmanager
def reserved(size: tuple[int, int], needed: int, most: int) -> Iterator[None]:
    """Refuses an image by its header. One that needs more than the shared budget waits until it is alone."""
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"over the limit of {MAX_PIXELS:,} pixels")
    if max(size) > MAX_SIDE:
        raise ValueError(f"a side is over the limit of {MAX_SIDE:,} pixels")
    most = min(most, MAX_DECODING_BYTES)
    if needed > most:
        raise ValueError(
            f"decoding it would take {format_bytes(needed)}, which is over the limit of {format_bytes(most)}"
        )
    with _changed:
        _changed.wait_for(lambda: not _taken or sum(_taken) + needed <= _SHARED_BYTES)
        _taken.append(needed)
    try:
        yield
    finally:
        with _changed:
            _taken.remove(needed)
            _changed.notify_all()
