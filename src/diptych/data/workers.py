"""Background threads that decode images and prepare batches.

Pillow releases the interpreter lock while it decodes and resizes. Threads therefore use several
cores, and unlike processes they copy no batch and need no `__main__` guard in the user's script.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_world_size() -> int:
    """The processes of this job that share this machine, this one included."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def default_workers(requested: int | None = None) -> int:
    return min(max(1, count_cores() // local_world_size()), 16) if requested is None else requested


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int, ahead: int | None = None
) -> Generator[Result, None, None]:
    """`map` in order, with at most `ahead` results waiting. With no workers it runs in the caller's thread."""
    if workers == 0:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(workers, thread_name_prefix="diptych-worker")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > (ahead or 4 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
