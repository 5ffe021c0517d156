"""The processes that work on one job. Imports no torch: `engine/processes.py` connects them.

Every process runs the same code, and must make the same collective calls in the same order, from
its main thread. Outside a job of several processes, the world is this process alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from diptych.errors import DiptychError, describe_error, rebuild_error

Item = TypeVar("Item")
Value = TypeVar("Value")


class World:
    rank = 0
    size = 1

    @property
    def is_main(self) -> bool:
        """The main process alone prints, and writes the files that all ranks share."""
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank. It travels as JSON."""
        return [value]

    def wait(self) -> None:
        self.gather(None)

    def part(self, count: int) -> slice:
        """This rank's contiguous slice of `count` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def on_all_ranks(self, job: Callable[[], Value]) -> list[Value]:
        """Run a job that can fail in some processes only. If it does, it fails in all of them."""
        if self.size == 1:
            return [job()]
        outcome: dict[str, Any]
        try:
            outcome = {"value": job()}
        except (DiptychError, OSError) as error:
            outcome = {"error": describe_error(error)}
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if "error" in outcome:
                raise rebuild_error(outcome["error"])
        return [outcome["value"] for outcome in outcomes]

    def on_main_process(self, job: Callable[[], Value]) -> Value:
        results: list[Any] = self.on_all_ranks(lambda: job() if self.is_main else None)
        return results[0]

    def divide(self, job: Callable[[Sequence[Item]], list[Value]], items: Sequence[Item]) -> list[Value]:
        """`job(items)`, of which each process does a part."""
        parts = self.on_all_ranks(lambda: job(items[self.part(len(items))]))
        return [result for part in parts for result in part]


_worlds = [World()]


def current_world() -> World:
    return _worlds[-1]


@contextmanager
def using_world(world: World) -> Iterator[None]:
    _worlds.append(world)
    try:
        yield
    finally:
        _worlds.pop()
