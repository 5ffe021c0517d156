"""Running a tower whose lower stages are locked, through the feature cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diptych.engine.feature_cache import FeatureCache, Features, FeatureStore
from diptych.errors import InputError
from diptych.files import digest
from diptych.models.dual_encoder import hash_weights
from diptych.models.layout import Layout, Tokens
from diptych.models.runner import Loader, TowerRunner
from diptych.models.runtime import Runtime
from diptych.models.tower import Tower
from diptych.models.transfer import to_device


@dataclass(frozen=True)
class Fetched:
    keys: Sequence[str | None]
    features: list[Features | None]
    missing: Any  # the tower's input for the items whose features are None


class CachingRunner(TowerRunner):
    """Takes the first `locked` stages from the cache. Live values get the same fp16 rounding as stored ones."""

    def __init__(self, tower: Tower[Any], runtime: Runtime, locked: int, cache: FeatureCache | None) -> None:
        super().__init__(tower, runtime)
        self.locked = locked
        self.store: FeatureStore | None = cache.store(self._store_name()) if cache else None
        self.will_recur: set[str] = set()  # keys worth storing

    def uncached(self) -> TowerRunner:
        return TowerRunner(self.tower, self.runtime)

    def fetch(self, keys: Sequence[str | None], load: Loader) -> Fetched:
        features = [self.store.get(key) if self.store else None for key in keys]
        missing = [place for place, values in enumerate(features) if values is None]
        return Fetched(keys, features, load(missing) if missing else None)

    def compute(self, fetched: Fetched) -> Tensor:
        features = self.complete(fetched)
        hidden = to_device(torch.from_numpy(np.concatenate(features)), self.runtime.device).float()  # [N,D]
        if self.locked > self.tower.depth:
            return torch.nn.functional.normalize(hidden, dim=1)  # Rounding has moved them off unit length.
        layout = Layout.of_lengths(torch.tensor([len(values) for values in features]), self.runtime.device)
        with self.runtime.autocast():
            return self.tower(Tokens(hidden, layout), start=self.locked).hidden

    @torch.no_grad()
    def complete(self, fetched: Fetched, stores_all: bool = False) -> list[Features]:
        """Compute what the cache lacked. `fetched` keeps it, so that a replay does not compute it again."""
        missing = [place for place, values in enumerate(fetched.features) if values is None]
        if missing:
            with self.runtime.autocast():
                tokens = self.tower(fetched.missing, stop=self.locked)
            rounded = tokens.hidden.half()
            if not rounded.sum(dtype=torch.float32).isfinite():
                raise InputError("The locked layers' outputs do not fit fp16, or are not numbers. Use --layers all.")
            worth_storing = {}
            for place, values in zip(missing, tokens.layout.split(rounded.cpu()), strict=True):
                fetched.features[place] = values.numpy()
                if (key := fetched.keys[place]) is not None and (stores_all or key in self.will_recur):
                    worth_storing[key] = values.numpy()
            if self.store is not None:
                self.store.add({key: values for key, values in worth_storing.items() if key not in self.store})
        return [values for values in fetched.features if values is not None]

    def _store_name(self) -> str:
        weights = self.tower.state_dict()
        locked = {name: tensor for name, tensor in weights.items() if self.tower.stage_of(name) < self.locked}
        # It holds the preprocessing. An unset range is left out, which keeps the stores of earlier releases in use.
        config = self.tower.config.model_dump_json().replace(',"value_range":null', "")
        return digest(hash_weights(locked), config, str(self.locked), self.runtime.precision, "float16")
