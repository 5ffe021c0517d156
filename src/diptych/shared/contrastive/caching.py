"""Filling the feature cache ahead of the steps that read it.

This happens in fixed batches, never in passing: a matrix product's last bits depend on the batch,
and a resumed run must find the same values as an unbroken one.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from diptych import console
from diptych.distributed import current_world
from diptych.engine.feature_cache import FeatureStore
from diptych.engine.frozen_encoder import share_store


class Cacheable(Protocol):
    @property
    def unit(self) -> str: ...

    def key(self, item: Any) -> str: ...

    def batches(self, items: Sequence[Any]) -> list[slice]: ...

    def fill_cache(self, batches: Sequence[Sequence[Any]], advance: Callable[[int], None]) -> None: ...


DueIn = Callable[[range], Sequence[NDArray[np.bool_]]]  # for each side, which held items these steps read
_TITLE = "Caching frozen features"
_FILLS_IN_AN_EPOCH = 100


class GradualFill:
    """Caches a side's held items as they fall due."""

    def __init__(self, feed: Cacheable, store: FeatureStore, items: Sequence[Any], wanted: NDArray[np.bool_]) -> None:
        self._feed = feed
        self._store = store
        self._items = items
        self._waiting = wanted.copy()
        share_store(store)
        missing = sum(feed.key(items[place]) not in store for place in np.flatnonzero(wanted).tolist())
        self._meter = console.Meter(_TITLE, math.ceil(missing / current_world().size), feed.unit, 0)
        if not any(current_world().gather(missing > 0)):
            self._waiting[:] = False

    @property
    def is_done(self) -> bool:
        return not self._waiting.any()

    def take(self, due: NDArray[np.bool_]) -> None:
        feed = self._feed
        world = current_world()
        items = [self._items[place] for place in np.flatnonzero(self._waiting & due).tolist()]
        # Batches are cut from all that are due, so that an interrupted fill goes on with the same ones.
        batches = [items[part] for part in feed.batches(items)][world.rank :: world.size]
        lacking = ([item for item in batch if feed.key(item) not in self._store] for batch in batches)
        batches = list(filter(None, lacking))
        with closing(self._meter) as meter:
            meter.resume()
            feed.fill_cache(batches, meter.advance)
            meter.pause()
        share_store(self._store)
        self._waiting &= ~due


class FillAhead:
    """Fills a stretch of steps at a time, so that training need not wait for the whole cache."""

    def __init__(self, fills: Mapping[int, GradualFill], steps: range, stretch: int, due_in: DueIn) -> None:
        self._fills = fills
        self._coming = steps
        self._stretch = stretch
        self._due_in = due_in

    def reach(self, step: int) -> int:
        """Fills through `step`, and returns the first step that is not filled.

        A resumed run goes through the earlier stretches too, and so cuts the same batches.
        """
        while not all(fill.is_done for fill in self._fills.values()):
            if self._coming.start > step:
                return self._coming.start
            due = self._due_in(self._coming[: self._stretch])
            for side, fill in self._fills.items():
                fill.take(due[side])
            self._coming = self._coming[self._stretch :]
        return self._coming.stop


def stretch_for(steps: range, steps_per_epoch: int, device: torch.device) -> int:
    """A short stretch has too few batches to divide among ranks, or to load ahead of an accelerator."""
    at_once = current_world().size > 1 or device.type != "cpu"
    return max(1, len(steps) if at_once else steps_per_epoch // _FILLS_IN_AN_EPOCH)


def cache_streamed(
    feeds: Sequence[tuple[Cacheable, FeatureStore | None]], steps: range, items_at: Callable[[int], Sequence[Any]]
) -> None:
    """`items_at` gives this rank's items of a step, for each feed."""
    world = current_world()
    stores = [store for _, store in feeds if store is not None]
    with console.progress(_TITLE, len(steps), "steps") as meter:
        for step in steps:
            if all(world.gather(all(store.is_full for store in stores))):
                break
            for (feed, store), items in zip(feeds, items_at(step), strict=True):
                missing = [item for item in items if store is not None and feed.key(item) not in store]
                if missing:
                    feed.fill_cache([missing[part] for part in feed.batches(missing)], lambda _: None)
            meter.advance()
    for store in stores:
        share_store(store)
