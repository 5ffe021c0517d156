"""Using a finished model without embedding again what the feature cache holds."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diptych.engine.feature_cache import FeatureCache, Features, FeatureStore
from diptych.engine.frozen import CachingRunner, StoreNames, embeddings_from
from diptych.metrics.ranks import Embeddings
from diptych.models.encoder import Encoder
from diptych.models.runner import Loader, TowerRunner

_BYTES_FOR_AN_ITEM = 50_000_000  # of weights, which take about as long to hash as one item does to embed


@dataclass(frozen=True)
class _Found:
    keys: Sequence[str | None]
    embeddings: dict[int, Features]  # by place
    features: dict[int, Features]
    missing: list[int]
    inputs: Any


class ReusingRunner(TowerRunner):
    """Takes whole embeddings, or else the locked stages' outputs that a run has left. The weights must not change."""

    def __init__(self, plain: TowerRunner, fills: bool) -> None:
        super().__init__(plain.tower, plain.runtime, plain.int8, plain.stored_int8_blocks)
        self._fills = fills
        self._items = 0
        self._embeddings: FeatureStore | None = None  # fp32, each value as two columns
        self._features: FeatureStore | None = None
        self._locked = 0

    def expect(self, items: int) -> None:
        self._items += items
        weight_bytes = sum(weight.nbytes for weight in self.tower.parameters())
        if self._embeddings is not None or self._items < weight_bytes // _BYTES_FOR_AN_ITEM:
            return
        cache = FeatureCache()
        names = StoreNames(self)
        self._embeddings = cache.store(names.of_stages(self.tower.depth + 1, "float32"))
        for locked in range(self.tower.depth + 1, 0, -1):
            store = cache.store(names.of_stages(locked))
            if not store.is_empty:
                self._features = store
                self._locked = locked
                break

    def keep(self, keys: Sequence[str], embeddings: Embeddings) -> None:
        """Store what this tower gives for these items, as it was computed elsewhere."""
        self.expect(len(keys))
        if (store := self._embeddings) is not None:
            rows = zip(keys, embeddings, strict=True)
            store.add({key: row.view(np.float16)[None] for key, row in rows if key not in store})

    def count_held(self, keys: Sequence[str]) -> int:
        self.expect(len(keys))
        return 0 if self._embeddings is None else sum(key in self._embeddings for key in keys)

    def fetch(self, keys: Sequence[str | None], load: Loader) -> _Found:
        embeddings = _held(self._embeddings, dict(enumerate(keys)))
        others = {place: key for place, key in enumerate(keys) if place not in embeddings}
        features = _held(self._features, others)
        missing = [place for place in others if place not in features]
        return _Found(keys, embeddings, features, missing, load(missing) if missing else None)

    def compute(self, fetched: _Found) -> Tensor:
        new: dict[int, Tensor] = {}
        if fetched.features:
            finished = embeddings_from(self, list(fetched.features.values()), self._locked)
            new.update(zip(fetched.features, finished.cpu(), strict=True))
        if fetched.missing:
            new.update(zip(fetched.missing, self.run(fetched.inputs).hidden.cpu(), strict=True))
        if self._fills and self._embeddings is not None:
            # Those from stored features have been through fp16.
            keyed = ((fetched.keys[place], new[place]) for place in fetched.missing)
            self._embeddings.add({key: row.numpy().view(np.float16)[None] for key, row in keyed if key is not None})
        rows = new | {place: torch.tensor(row[0].view(np.float32)) for place, row in fetched.embeddings.items()}
        return torch.stack([rows[place] for place in range(len(fetched.keys))])


def reusing(encoder: Encoder, fills: bool) -> Encoder:
    """A twin that reads the cache. With `fills`, it also stores what it embeds."""
    twin = copy.copy(encoder)
    if not isinstance(twin.image_runner, CachingRunner):
        twin.image_runner = ReusingRunner(twin.image_runner, fills)
    if not isinstance(twin.text_runner, CachingRunner):
        twin.text_runner = ReusingRunner(twin.text_runner, fills)
    return twin


def _held(store: FeatureStore | None, keys: dict[int, str | None]) -> dict[int, Features]:
    if store is None:
        return {}
    return {place: values for place, key in keys.items() if (values := store.get(key)) is not None}
