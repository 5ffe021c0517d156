"""Running a tower in two halves: fetching its input, which a background thread can do, and computing."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from diptych.models.runtime import Runtime
from diptych.models.tower import Tower

# Given places in a list of items, returns the tower's input for those items.
Loader = Callable[[Sequence[int]], Any]


class TowerRunner:
    def __init__(self, tower: Tower[Any], runtime: Runtime) -> None:
        self.tower = tower
        self.runtime = runtime

    def uncached(self) -> "TowerRunner":
        """For inputs that differ from step to step."""
        return self

    def fetch(self, keys: Sequence[str | None], load: Loader) -> Any:
        """`keys` name the items' content, for runners that cache. None marks an item that must not be cached."""
        return load(range(len(keys)))

    def compute(self, fetched: Any) -> Tensor:
        """Unit embeddings, [B,E]."""
        with self.runtime.autocast():
            return self.tower(fetched).hidden
