"""Filling the feature cache ahead of a phase.

This happens in fixed batches, never in passing: a matrix product's last bits depend on the batch,
and a resumed run must find the same values as an unbroken one.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from diptych import console
from diptych.engine.feature_cache import FeatureStore
from diptych.team import current_team


class Cacheable(Protocol):
    @property
    def unit(self) -> str: ...

    def key(self, item: Any) -> str: ...

    def batches(self, items: Sequence[Any]) -> list[slice]: ...

    def fill_cache(self, batches: Sequence[Sequence[Any]], advance: Callable[[int], None]) -> None: ...


_TITLE = "Caching frozen features"


def cache_held(feed: Cacheable, store: FeatureStore, items: Sequence[Any]) -> None:
    team = current_team()
    _share(store)
    # Batches are cut from all items, so that an interrupted fill goes on with the same ones.
    batches = [items[part] for part in feed.batches(items)][team.rank :: team.size]
    batches = [batch for batch in batches if any(feed.key(item) not in store for item in batch)]
    with console.progress(_TITLE, sum(map(len, batches)), feed.unit) as meter:
        feed.fill_cache(batches, meter.advance)
    _share(store)


def cache_streamed(
    feeds: Sequence[tuple[Cacheable, FeatureStore | None]], steps: range, items_at: Callable[[int], Sequence[Any]]
) -> None:
    """`items_at` gives this process's items of a step, for each feed."""
    team, stores = current_team(), [store for _, store in feeds if store is not None]
    with console.progress(_TITLE, len(steps), "steps") as meter:
        for step in steps:
            if all(team.gather(all(store.is_full for store in stores))):
                break
            for (feed, store), items in zip(feeds, items_at(step), strict=True):
                missing = [item for item in items if store is not None and feed.key(item) not in store]
                if missing:
                    feed.fill_cache([missing[part] for part in feed.batches(missing)], lambda _: None)
            meter.advance()
    for store in stores:
        _share(store)


def _share(store: FeatureStore) -> None:
    team = current_team()
    if team.size > 1:
        team.wait()
        store.refresh()
        team.wait()
