"""The general inputs that anchor a run, with what its base model made of them.

Shapes: V variants of each of n inputs, locked features of width D, embeddings of width E.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from diptych.engine.frozen import CachingRunner
from diptych.metrics.ranks import Indices
from diptych.shared.contrastive.feeds import Chunk, Feed

_VARIANTS = 32


@dataclass
class ShiftedChunk(Chunk):
    """All the tokens of an input move alike, so that pooling does not average the shift away."""

    shifts: NDArray[np.float32] | None = None  # [n,D]

    def compute(self) -> Tensor:
        if self.shifts is None:
            return super().compute()
        assert isinstance(self.runner, CachingRunner)
        features = [
            tokens + shift for tokens, shift in zip(self.runner.complete(self.fetched), self.shifts, strict=True)
        ]
        return self.runner.compute(replace(self.fetched, features=features))


class Anchors:
    """One tower's anchors. A head would memorise a few photos, so noise on their locked features varies them."""

    def __init__(self, feed: Feed[Any], items: Sequence[Any], is_varied: bool) -> None:
        self.feed = feed
        self.items = items
        runner = feed.runner
        # Below the last block, the variants' targets would cost too much.
        is_cheap = isinstance(runner, CachingRunner) and runner.locked >= runner.tower.depth - 1
        self._is_varied = is_varied and is_cheap and feed.trains
        self._shifts: NDArray[np.float32] | None = None  # [V,n,D]
        self._targets = torch.eye(len(items), feed.encoder.width)[None]  # [V,n,E]; any will do to time a step

    @torch.no_grad()
    def fix(self, random: np.random.Generator) -> None:
        """Call it while the tower still has its base weights."""
        runner = self.feed.runner
        parts = self.feed.batches(self.items)
        runner.tower.eval()
        chunks = [self._chunk(np.arange(len(self.items))[part], 0) for part in parts]
        variants = [chunks]
        if self._is_varied:
            assert isinstance(runner, CachingRunner)
            tokens = np.concatenate([features for chunk in chunks for features in runner.complete(chunk.fetched)])
            deviations = tokens.std(0, dtype=np.float32)
            if runner.locked <= runner.tower.depth:
                deviations[runner.tower.config.transformer.width :] = 0  # merged tokens' sizes
            self._shifts = deviations * random.standard_normal(
                (_VARIANTS, len(self.items), len(deviations)), np.float32
            )
            variants = [
                [replace(chunk, shifts=shifts[part]) for chunk, part in zip(chunks, parts, strict=True)]
                for shifts in self._shifts
            ]
        self._targets = torch.stack([torch.cat([chunk.compute().cpu() for chunk in variant]) for variant in variants])

    def draw(self, places: Indices, step: int, chunk_size: int) -> tuple[list[Chunk], Tensor]:
        """These inputs in the step's variant, and their targets."""
        variant = step % len(self._targets)
        parts = (places[start : start + chunk_size] for start in range(0, len(places), chunk_size))
        return [self._chunk(part, variant) for part in parts], self._targets[variant, places]

    def _chunk(self, places: Indices, variant: int) -> ShiftedChunk:
        plain = self.feed.plain_chunk([self.items[place] for place in places]).preload()
        return ShiftedChunk(**vars(plain), shifts=None if self._shifts is None else self._shifts[variant, places])
