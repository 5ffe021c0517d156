"""What a contrastive run costs. Its locked layers are paid for once, if the feature cache keeps their outputs."""

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from diptych.data.media.images import ImageRef
from diptych.distributed import current_world
from diptych.engine.feature_cache import Features
from diptych.engine.frozen import CachingRunner, Fetched
from diptych.engine.task import Phase
from diptych.engine.timing import seconds_per_call, seconds_per_step
from diptych.models.encoder import text_key
from diptych.shared.contrastive.feeds import Feed
from diptych.shared.contrastive.inventory import Inventory
from diptych.shared.contrastive.task import DualBatch, DualTask
from diptych.training.evaluator import Evaluator
from diptych.training.workload import Remaining, Workload

_SECONDS_AROUND_A_STEP = 0.002  # logging and handing batches over
Keys = tuple[Sequence[str], Sequence[str]]  # of images and of texts


@dataclass(frozen=True)
class Scored:
    """One set of inputs that is scored after training."""

    keys: Keys
    is_validated: bool
    is_scored_before: bool  # by the model that is trained
    is_scored_apart: bool  # before, by another model, at about the same cost and without the cache

    def scorings(self, rest: Remaining) -> int:
        """By the model that is trained."""
        before = int(self.is_scored_before and rest.has_baseline)
        return before + (rest.validations if self.is_validated else 0) + 1


def keys_of(task: DualTask[Any], images: Sequence[ImageRef], texts: Iterable[str]) -> Keys:
    text_keys = {text_key(ids) for ids in task.encoder.tokenizer.encode(sorted(texts)).ids}
    return [image.cache_key for image in images], sorted(text_keys)


@dataclass(frozen=True)
class _ItemCost:
    locked_seconds: float  # paid once if the cache keeps the result
    upper_seconds: float  # paid at every scoring
    samples: list[Features]  # the locked stages' outputs for a few items

    @property
    def cached_bytes(self) -> int:
        return sum(values.nbytes for values in self.samples) // max(len(self.samples), 1)


class ContrastiveWorkload(Workload):
    _task: DualTask[Any]

    def __init__(self, task: DualTask[Any], evaluator: Evaluator[Any], scored: Sequence[Scored]) -> None:
        super().__init__(task, evaluator)
        self._scored = scored
        self._training_keys: dict[int, list[str]] = {}  # by tower
        self._seconds_by_phase: dict[str, float] = {}

    @property
    def validation_items(self) -> int:
        return sum(len(scored.keys[0]) for scored in self._scored if scored.is_validated)

    def probe_batch(self, step: int = 0) -> DualBatch:
        return self._first_chunk(self._task.phases(self._task.options.steps, 0)[0])

    def step_seconds(self, phase: Phase) -> float:
        if phase.name not in self._seconds_by_phase:
            self._seconds_by_phase[phase.name] = self._measure_step(phase)
        return self._seconds_by_phase[phase.name]

    def baseline_seconds(self) -> float:
        trained = self._scoring_seconds(scored for scored in self._scored if scored.is_scored_before)
        apart = self._scoring_seconds((scored for scored in self._scored if scored.is_scored_apart), is_whole=True)
        return trained + apart

    def validation_seconds(self) -> float:
        return self._scoring_seconds(scored for scored in self._scored if scored.is_validated)

    def closing_seconds(self) -> float:
        return self._scoring_seconds(self._scored)

    def other_seconds(self, rest: Remaining) -> float:
        seconds = sum(cost.locked_seconds * self._locked_work(side, rest)[0] for side, cost in enumerate(self._items))
        return seconds / current_world().size

    def cache_bytes(self, rest: Remaining) -> int:
        return sum(cost.cached_bytes * self._locked_work(side, rest)[1] for side, cost in enumerate(self._items))

    def model_bytes(self, rest: Remaining) -> int:
        return sum(parameter.nbytes for parameter in self._task.module.parameters())

    def memory_bytes(self) -> int:
        """Only one chunk was timed, so the pixels and embeddings of the others are added."""
        task = self._task
        config = self._task.model.config
        rows = task.order.mean_batch_size / current_world().size
        if rows <= (task.options.chunk_size or rows):
            return super().memory_bytes()
        pixels = 2 * min(rows * 3 * config.image.preprocess.size**2, 2**29)
        return int(super().memory_bytes() + pixels + 32 * rows * config.embed_width)

    def parameter_counts(self) -> dict[str, int]:
        return self._task.parameter_counts()

    @cached_property
    def _items(self) -> list[_ItemCost]:
        """For each tower."""
        task = self._task
        inventory = Inventory(task.order.held[:2000], task.templates, task.encoder.tokenizer)
        return [_measure_items(task.feeds[0], inventory.images), _measure_items(task.feeds[1], inventory.texts)]

    def _scoring_seconds(self, scored_splits: Iterable[Scored], is_whole: bool = False) -> float:
        """Of the trained layers alone, unless the model runs `is_whole`."""
        per_item = [cost.upper_seconds + (cost.locked_seconds if is_whole else 0) for cost in self._items]
        seconds = sum(len(keys) * per_item[side] for scored in scored_splits for side, keys in enumerate(scored.keys))
        return seconds / current_world().size

    def _locked_work(self, side: int, rest: Remaining) -> tuple[int, int]:
        """How often one tower's locked stages are computed outside the timed steps, and how many results are stored."""
        feed = self._task.feeds[side]
        if not isinstance(feed.runner, CachingRunner):
            return 0, 0
        uses: dict[str, int] = {}
        streamed, streamed_again = 0, 0
        for phase in rest.phases:
            if feed.caching_runner(self._task.is_masked(phase)):
                items, visits = self._task.uses(phase)[side]
                if side not in self._training_keys:
                    self._training_keys[side] = list(map(feed.key, items))
                uses = dict(zip(self._training_keys[side], visits.tolist(), strict=True))
                streamed, streamed_again = self._task.order.streamed(phase.start, phase.stop)
        for scored in self._scored:
            for key in scored.keys[side]:
                uses[key] = uses.get(key, 0) + scored.scorings(rest)
        store = feed.runner.store
        counts = [count for key, count in uses.items() if count and not (store and key in store)]
        recurring = [count for count in counts if count > 1]
        room = store.room() // self._items[side].cached_bytes if store else 0
        stored = min(len(recurring), room)
        stored_streamed = min(streamed_again, room - stored)
        saved = sum(count - 1 for count in recurring[:stored]) + stored_streamed
        return sum(counts) + streamed - saved, stored + stored_streamed

    def _measure_step(self, phase: Phase) -> float:
        task = self._task
        runtime = self._task.encoder.runtime
        batch = self._first_chunk(phase)
        # Any features take the same time, and computing the batch's own could take minutes.
        for side, cost in zip(batch.sides, self._items, strict=True):
            for fetched in (chunk.fetched for chunk in side if isinstance(chunk.fetched, Fetched)):
                fetched.features[:] = itertools.islice(itertools.cycle(cost.samples), len(fetched.keys))
        computing = seconds_per_step(task, batch, task.options, runtime)
        loading = seconds_per_call(lambda: self._first_chunk(phase), runtime)
        # A GPU computes while the CPU loads; on a CPU the two share the cores.
        seconds = computing + loading if runtime.device.type == "cpu" else max(computing, loading)
        chunks = max(1, task.order.mean_batch_size / current_world().size / self._rows_in_a_chunk(phase))
        # Every chunk but the last has a second forward pass, a third of its work.
        return seconds * (chunks + max(chunks - 1, 0) / 3) + _SECONDS_AROUND_A_STEP

    def _first_chunk(self, phase: Phase) -> DualBatch:
        return self._task.batch(0, phase, most_rows=self._rows_in_a_chunk(phase))

    def _rows_in_a_chunk(self, phase: Phase) -> int:
        """A chunk counts distinct images."""
        return max(2, self._task.chunk_size(phase) * self._task.options.captions_per_image)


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
