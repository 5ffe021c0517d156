"""The processes that work on one job. Imports no torch: `engine/processes.py` connects them.

Every process runs the same code, and must make the same calls to the team in the same order, from
its main thread. Outside a job of several processes, the team is this process alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from diptych.errors import DiptychError, describe_error, rebuild_error

Item = TypeVar("Item")
Value = TypeVar("Value")


class World:
    rank, size = 0, 1

    @property
    def is_main(self) -> bool:
        """The first process alone prints, and writes what the team has in common."""
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank. It travels as JSON."""
        return [value]

    def wait(self) -> None:
        self.gather(None)

    def part(self, count: int) -> slice:
        """This process's stretch of `count` things."""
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
        for one in outcomes:
            if "error" in one:
                raise rebuild_error(one["error"])
        return [one["value"] for one in outcomes]

    def on_main_process(self, job: Callable[[], Value]) -> Value:
        results: list[Any] = self.on_all_ranks(lambda: job() if self.is_main else None)
        return results[0]

    def divide(self, job: Callable[[Sequence[Item]], list[Value]], items: Sequence[Item]) -> list[Value]:
        """`job(items)`, of which each process does a part."""
        return [result for part in self.on_all_ranks(lambda: job(items[self.part(len(items))])) for result in part]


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
