"""Running a tower in two halves: fetching its input, which a background thread can do, and computing."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from diptych.models.int8_blocks import Int8Blocks
from diptych.models.layout import Tokens
from diptych.models.runtime import Runtime
from diptych.models.tower import Tower

# Given places in a list of items, returns the tower's input for those items.
Loader = Callable[[Sequence[int]], Any]


class TowerRunner:
    def __init__(
        self, tower: Tower[Any], runtime: Runtime, int8: Int8Blocks | None = None, stored_int8_blocks: int = 0
    ) -> None:
        """`stored_int8_blocks` are the model's own, for a runtime that leaves the choice to it."""
        self.tower = tower
        self.runtime = runtime
        self.int8 = int8
        self.stored_int8_blocks = stored_int8_blocks

    @property
    def int8_blocks(self) -> int:
        """How many blocks compute in int8 now."""
        wanted = self.tower.depth if self.runtime.int8 else self.stored_int8_blocks
        if self.int8 is None or self.runtime.int8 is False or not wanted or not self.runtime.offers_int8:
            return 0
        return min(wanted, self.int8.count_frozen())

    def arithmetic(self, stop: int | None = None) -> str:
        """Names the precision of the stages before `stop`, for the feature cache."""
        blocks = self.int8_blocks if stop is None else min(self.int8_blocks, stop)
        return f"{self.runtime.precision}, {blocks} blocks in int8" if blocks else self.runtime.precision

    def uncached(self, runtime: Runtime | None = None) -> "TowerRunner":
        """For inputs that differ from step to step, or for another precision."""
        return TowerRunner(self.tower, runtime or self.runtime, self.int8, self.stored_int8_blocks)

    def expect(self, items: int) -> None:
        """So many items that have keys are about to be embedded."""

    def fetch(self, keys: Sequence[str | None], load: Loader) -> Any:
        """`keys` name the items' content, for runners that cache. None marks an item that must not be cached."""
        return load(range(len(keys)))

    def compute(self, fetched: Any) -> Tensor:
        """Unit embeddings, [B,E]."""
        return self.run(fetched).hidden

    def run(self, inputs: Any, start: int = 0, stop: int | None = None) -> Tokens:
        """The tower's stages from `start` to `stop`, each in its precision."""
        blocks = self.int8_blocks if stop is None else min(self.int8_blocks, stop)
        if self.int8 is not None and start < blocks:
            inputs = self.int8.run(inputs, start, blocks)
            start = blocks
        with self.runtime.autocast():
            return self.tower(inputs, start, stop)
