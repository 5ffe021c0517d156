"""Running a tower whose lower stages are locked, through the feature cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diptych.engine.feature_cache import FeatureCache, Features, FeatureStore
from diptych.errors import InputError
from diptych.files import digest
from diptych.models.dual_encoder import combined_hash, hash_tensor
from diptych.models.layout import Layout, Tokens
from diptych.models.runner import Loader, TowerRunner
from diptych.models.transfer import to_device


@dataclass(frozen=True)
class Fetched:
    keys: Sequence[str | None]
    features: list[Features | None]
    missing: Any  # the tower's input for the items whose features are None


class CachingRunner(TowerRunner):
    """Takes the first `locked` stages from the cache. Live values get the same fp16 rounding as stored ones."""

    def __init__(self, plain: TowerRunner, locked: int, cache: FeatureCache | None) -> None:
        super().__init__(plain.tower, plain.runtime, plain.int8, plain.stored_int8_blocks)
        self.locked = locked
        self.store: FeatureStore | None = cache.store(StoreNames(plain).of_stages(locked)) if cache else None
        self.will_recur: set[str] = set()  # keys worth storing

    def fetch(self, keys: Sequence[str | None], load: Loader) -> Fetched:
        features = [self.store.get(key) if self.store else None for key in keys]
        missing = [place for place, values in enumerate(features) if values is None]
        return Fetched(keys, features, load(missing) if missing else None)

    def compute(self, fetched: Fetched) -> Tensor:
        return embeddings_from(self, self.complete(fetched), self.locked)

    @torch.no_grad()
    def complete(self, fetched: Fetched, stores_all: bool = False) -> list[Features]:
        """Compute what the cache lacked. `fetched` keeps it, so that a replay does not compute it again."""
        missing = [place for place, values in enumerate(fetched.features) if values is None]
        if missing:
            tokens = self.run(fetched.missing, stop=self.locked)
            rounded = tokens.hidden.half()
            if tokens.layout.sizes is not None:  # They are stored as one more column.
                rounded = torch.cat([rounded, tokens.layout.sizes.half().view(-1, 1)], dim=1)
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


def embeddings_from(runner: TowerRunner, features: Sequence[Features], locked: int) -> Tensor:
    """[B,E] from the stored outputs of the first `locked` stages."""
    device = runner.runtime.device
    hidden = to_device(torch.from_numpy(np.concatenate(features)), device).float()  # [N,D]
    if locked > runner.tower.depth:
        return torch.nn.functional.normalize(hidden, dim=1)  # Rounding has moved them off unit length.
    layout = Layout.of_lengths(torch.tensor([len(values) for values in features]), device)
    if hidden.shape[1] > runner.tower.config.transformer.width:
        layout = replace(layout, sizes=hidden[:, -1].view(layout.batch, layout.length))
        hidden = hidden[:, :-1].contiguous()
    return runner.run(Tokens(hidden, layout), start=locked).hidden


class StoreNames:
    """Names a tower's stores by all that their values depend on. Each weight is hashed once."""

    def __init__(self, runner: TowerRunner) -> None:
        self._runner = runner
        self._hashes: dict[str, str] = {}

    def of_stages(self, locked: int, stored_as: str = "float16") -> str:
        tower = self._runner.tower
        weights = {name: tensor for name, tensor in tower.state_dict().items() if tower.stage_of(name) < locked}
        self._hashes |= {name: hash_tensor(tensor) for name, tensor in weights.items() if name not in self._hashes}
        content = combined_hash({name: self._hashes[name] for name in weights})
        # It holds the preprocessing. An unset range is left out, which keeps the stores of earlier releases in use.
        config = tower.config.model_dump_json().replace(',"value_range":null', "")
        return digest(content, config, str(locked), self._runner.arithmetic(locked), stored_as)
