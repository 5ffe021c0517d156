"""What a run will cost in time, memory and disk, from a short measurement of its parts."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from diptych.shared.contrastive.feeds import Feed
from diptych.shared.contrastive.inventory import Inventory
from diptych.shared.contrastive.task import DualBatch, DualTask
from diptych.engine.feature_cache import Features
from diptych.engine.frozen import CachingRunner, Fetched
from diptych.engine.task import Phase, trainable_parameters
from diptych.engine.timing import DISK_BYTES_PER_SECOND, seconds_per_call, seconds_per_step
from diptych.distributed import current_team

_SECONDS_AROUND_A_STEP = 0.002  # logging and handing batches over
_SECONDS_FOR_THE_REPORT = 2.0


@dataclass(frozen=True)
class Scored:
    """The keys of the pictures and of the texts in one set that is scored."""

    keys: tuple[Sequence[str], Sequence[str]]
    is_validated: bool
    is_scored_before: bool  # by the model that is trained
    is_scored_apart: bool  # by another, at about the same cost and without the cache


@dataclass(frozen=True)
class _ItemCost:
    locked_seconds: float  # paid once if the cache keeps the result
    upper_seconds: float  # paid at every scoring
    samples: list[Features]  # the locked stages' outputs for a few items

    @property
    def cached_bytes(self) -> int:
        return sum(values.nbytes for values in self.samples) // max(len(self.samples), 1)


class Costs:
    def __init__(self, task: DualTask[Any], scored: Sequence[Scored]) -> None:
        self._task, self._scored = task, scored
        self._items = [_measure_items(feed, items) for feed, items in zip(task.feeds, _some_items(task), strict=True)]
        self._keys: dict[int, list[str]] = {}  # of each tower's training items
        self._step_seconds = self._measure_steps()
        trained = sum(parameter.nbytes for parameter in trainable_parameters(task.module).values())
        self._checkpoint_bytes = trained * (4 if task.options.ema else 3)
        self._model_bytes = sum(parameter.nbytes for parameter in task.module.parameters())

    def training_seconds(self, steps: int) -> float:
        return sum((phase.stop - phase.start) * self._step_seconds[phase.name] for phase in self._task.phases(steps, 0))

    def seconds(self, steps: int) -> float:
        task = self._task
        intervals = task.intervals(steps, sum(len(one.keys[0]) for one in self._scored if one.is_validated))
        validations = -(-steps // (task.options.val_every or intervals["val_every"]))
        phases, total = task.phases(steps, 0), 0.0
        for side, cost in enumerate(self._items):
            total += cost.locked_seconds * self._locked_work(side, phases, validations)[0]
            scorings = (len(one.keys[side]) * _times_scored(one, validations) for one in self._scored)
            total += cost.upper_seconds * sum(scorings)
            apart = sum(len(one.keys[side]) for one in self._scored if one.is_scored_apart)
            total += (cost.locked_seconds + cost.upper_seconds) * apart
        saves = validations + steps // (task.options.save_every or steps or 1)
        written = saves * self._checkpoint_bytes + self._model_bytes
        divided = total / current_team().size
        return self.training_seconds(steps) + divided + written / DISK_BYTES_PER_SECOND + _SECONDS_FOR_THE_REPORT

    def most_steps_within(self, seconds: float) -> int:
        """At least one."""
        low, high = 1, max(1, int(seconds / min(self._step_seconds.values())))
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.seconds(middle) <= seconds else (low, middle - 1)
        return low

    def run_bytes(self, steps: int) -> int:
        return self._model_bytes + self._task.options.checkpoints_kept(steps) * self._checkpoint_bytes

    def cache_bytes(self, steps: int) -> int:
        phases = self._task.phases(steps, 0)
        return sum(cost.cached_bytes * self._locked_work(side, phases, 1)[1] for side, cost in enumerate(self._items))

    def _locked_work(self, side: int, phases: list[Phase], validations: int) -> tuple[int, int]:
        """How often one tower's locked stages are computed outside the timed steps, and how many results are stored."""
        feed = self._task.feeds[side]
        if not isinstance(feed.runner, CachingRunner):
            return 0, 0
        uses: dict[str, int] = {}
        streamed = (0, 0)
        for phase in phases:
            if feed.caching_runner(self._task.is_masked(phase)):
                items, visits = self._task.uses(phase)[side]
                self._keys[side] = self._keys.get(side) or list(map(feed.key, items))
                uses = dict(zip(self._keys[side], visits.tolist(), strict=True))
                streamed = self._task.order.streamed(phase.start, phase.stop)
        for one in self._scored:
            for key in one.keys[side]:
                uses[key] = uses.get(key, 0) + _times_scored(one, validations)
        store = feed.runner.store
        counts = [count for key, count in uses.items() if count and not (store and key in store)]
        recurring = [count for count in counts if count > 1]
        room = store.room() // self._items[side].cached_bytes if store else 0
        stored = min(len(recurring), room)
        stored_streamed = min(streamed[1], room - stored)
        saved = sum(count - 1 for count in recurring[:stored]) + stored_streamed
        return sum(counts) + streamed[0] - saved, stored + stored_streamed

    def _measure_steps(self) -> dict[str, float]:
        return {phase.name: self._measure_step(phase) for phase in self._task.phases(100, 0)}

    def _measure_step(self, phase: Phase) -> float:
        task, runtime = self._task, self._task.encoder.runtime
        batch = probe_batch(task, phase)
        # Any features take the same time, and computing the batch's own could take minutes.
        for side, cost in zip(batch.sides, self._items, strict=True):
            for fetched in (chunk.fetched for chunk in side if isinstance(chunk.fetched, Fetched)):
                fetched.features[:] = itertools.islice(itertools.cycle(cost.samples), len(fetched.keys))
        computing = seconds_per_step(task, batch, task.options, runtime)
        loading = seconds_per_call(lambda: probe_batch(task, phase), runtime)
        # A GPU computes while the CPU loads; on a CPU the two share the cores.
        seconds = computing + loading if runtime.device.type == "cpu" else max(computing, loading)
        chunks = max(1, task.order.mean_batch_size / current_team().size / max(2, task.chunk_size(phase)))
        # Every chunk but the last has a second forward pass, a third of its work.
        return seconds * (chunks + max(chunks - 1, 0) / 3) + _SECONDS_AROUND_A_STEP


def probe_batch(task: DualTask[Any], phase: Phase) -> DualBatch:
    """The first batch, cut to one chunk."""
    return task.batch(0, phase, most_rows=max(2, task.chunk_size(phase)))


def _times_scored(one: Scored, validations: int) -> int:
    return one.is_scored_before + (validations if one.is_validated else 0) + 1


def _some_items(task: DualTask[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    some = Inventory(task.order.held[:2000], task.templates, task.encoder.tokenizer)
    return some.pictures, some.texts


@torch.no_grad()
def _measure_items(feed: Feed[Any], everything: Sequence[Any]) -> _ItemCost:
    items = everything[feed.batches(everything)[0]]
    runtime = feed.runner.runtime
    feed.runner.tower.eval()
    feed.plain_chunk(items[:1]).compute()  # The first call sets the libraries up.
    chunk = feed.plain_chunk(items)
    if not isinstance(feed.runner, CachingRunner):
        return _ItemCost(0.0, seconds_per_call(chunk.compute, runtime) / len(items), [])
    began = time.monotonic()
    # Without keys, nothing comes from the cache.
    chunk.fetched = feed.runner.fetch([None] * len(items), chunk.load)
    features = feed.runner.complete(chunk.fetched)
    locked = time.monotonic() - began
    return _ItemCost(locked / len(items), seconds_per_call(chunk.compute, runtime) / len(items), features)
