"""The one thread that runs the models. It joins waiting requests of one kind into a batch."""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from diptych import console

Item = TypeVar("Item")
Value = TypeVar("Value")
# Clients that were answered together ask again together. The worker waits for them a fraction of its batch's time.
_FRACTION_WAITED = 0.25
_MOST_SECONDS_WAITED = 0.05


@dataclass
class _Job:
    kind: Hashable
    function: Callable[[Sequence[Any]], Sequence[Any]]
    items: Sequence[Any]
    future: Future[Sequence[Any]] = field(default_factory=Future)


class Worker:
    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self._waiting: list[_Job] = []
        self._changed = threading.Condition()
        self._is_closed = False
        self._expected_jobs = 0
        self._wait_until = 0.0
        self._thread = threading.Thread(target=self._work, name="models", daemon=True)
        self._thread.start()

    async def batched(
        self, kind: Hashable, function: Callable[[Sequence[Item]], Sequence[Value]], items: Sequence[Item]
    ) -> list[Value]:
        """Requests of one `kind` have the same `function`. A long one takes turns with the others."""
        values: list[Value] = []
        for start in range(0, len(items), self.batch_size):
            values += await asyncio.wrap_future(self.submit(kind, function, items[start : start + self.batch_size]))
        return values

    def submit(
        self, kind: Hashable, function: Callable[[Sequence[Item]], Sequence[Value]], items: Sequence[Item]
    ) -> Future[Sequence[Value]]:
        """At most one batch."""
        job = _Job(kind, function, items)
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()
        return job.future

    async def alone(self, function: Callable[[], Value]) -> tuple[Value, list[str]]:
        """Runs `function` in no batch. Returns its result and the warnings that it gave."""

        def run(_: Sequence[None]) -> list[tuple[Value, list[str]]]:
            with console.collected() as warnings:
                return [(function(), warnings)]

        return (await self.batched(run, run, [None]))[0]

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        with console.silenced():
            while (jobs := self._next()) is not None:
                began = time.monotonic()
                self._run([job for job in jobs if job.future.set_running_or_notify_cancel()])
                now = time.monotonic()
                self._wait_until = now + min(_FRACTION_WAITED * (now - began), _MOST_SECONDS_WAITED)
                del jobs  # They hold their uploads.

    def _next(self) -> list[_Job] | None:
        with self._changed:
            self._changed.wait_for(
                lambda: len(self._waiting) >= self._expected_jobs, self._wait_until - time.monotonic()
            )
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            if self._is_closed:
                return None
            jobs: list[_Job] = []
            left: list[_Job] = []
            room = self.batch_size
            for job in self._waiting:
                if job.kind == self._waiting[0].kind and len(job.items) <= room:
                    jobs.append(job)
                    room -= len(job.items)
                else:
                    left.append(job)
            self._waiting = left
            return jobs

    def _run(self, jobs: list[_Job]) -> None:
        try:
            values = jobs[0].function([item for job in jobs for item in job.items]) if jobs else []
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].future.set_exception(error)
                return
            for job in jobs:  # One bad request must not fail the others.
                self._run([job])
            return
        with self._changed:
            self._expected_jobs = len(jobs) + len(self._waiting)
        start = 0
        for job in jobs:
            stop = start + len(job.items)
            job.future.set_result(values[start:stop])
            start = stop
