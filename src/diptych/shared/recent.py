"""A cache in memory that forgets what was used longest ago."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    def __init__(self, limit: int, size_of: Callable[[Value], int] = lambda _: 1) -> None:
        self._values = OrderedDict[Hashable, Value]()
        self._room = limit
        self._size_of = size_of

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._values:
            self._values[key] = make()
            self._room -= self._size_of(self._values[key])
        self._values.move_to_end(key)
        while self._room < 0 and len(self._values) > 1:
            self._room += self._size_of(self._values.popitem(last=False)[1])
        return self._values[key]
