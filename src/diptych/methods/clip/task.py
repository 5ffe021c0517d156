"""Contrastive training that is anchored to the starting model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from diptych import console
from diptych.dual.feeds import Chunk
from diptych.dual.task import UNMASKED, DualBatch, DualTask
from diptych.engine.passes import Passes
from diptych.engine.randomness import generator
from diptych.engine.task import Losses, Phase
from diptych.forgetting.anchoring import anchor_loss
from diptych.forgetting.general import general_inputs
from diptych.methods.clip.config import ClipOptions
from diptych.metrics.ranks import Indices
from diptych.models.sending import sent

_FEWEST_ANCHORS, _ROWS_FOR_AN_ANCHOR = 16, 4  # pictures in a step, with twice as many texts


@dataclass(frozen=True)
class AnchoredBatch(DualBatch):
    places: list[Indices]  # of the step's anchors, for each tower
    anchors: list[list[Chunk]]

    @property
    def sides(self) -> list[list[Chunk]]:
        return [[*own, *anchors] for own, anchors in zip(super().sides, self.anchors, strict=True)]


class ClipTask(DualTask[ClipOptions]):
    @cached_property
    def _anchors(self) -> tuple[Sequence[Any], Sequence[Any]]:
        general = general_inputs("anchors")
        return general.pictures, self.encoder.tokenizer.encode(general.texts).ids

    @cached_property
    def _base_vectors(self) -> list[Tensor]:
        """Any take the same time, so these serve to measure a step before `fix_anchors`."""
        return [torch.eye(len(items), self.encoder.width) for items in self._anchors]

    def fix_anchors(self) -> None:
        """Call it while the model still has its starting weights."""
        if self.options.anchor:
            general = general_inputs("anchors")
            with console.silenced():
                vectors = self.encoder.embed_images(general.pictures), self.encoder.embed_texts(general.texts)
            self._base_vectors[:] = map(torch.from_numpy, vectors)

    def batch(self, step: int, phase: Phase, most_rows: int | None = None) -> DualBatch:
        batch = super().batch(step, phase, most_rows)
        if not self.options.anchor:
            return batch
        wanted = max(_FEWEST_ANCHORS, int(self.order.mean_batch_size) // _ROWS_FOR_AN_ANCHOR)
        count, size = min(wanted, len(self._anchors[0])), self.chunk_size(replace(phase, name=UNMASKED))
        random, places, anchors = generator(self.options.seed, "anchors", step), [], []
        for feed, items, drawn in zip(self.feeds, self._anchors, (count, 2 * count), strict=True):
            places.append(random.permutation(len(items))[:drawn])
            own = [items[place] for place in places[-1]]
            anchors.append([feed.plain_chunk(own[start : start + size]).preload() for start in range(0, drawn, size)])
        return AnchoredBatch(**vars(batch), places=places, anchors=anchors)

    def losses(self, batch: DualBatch, passes: Passes) -> Losses:
        if not isinstance(batch, AnchoredBatch) or not self.options.anchor:
            return super().losses(batch, passes)
        pictures, texts = (
            passes.in_chunks(Chunk.compute, chunks, feed.trains)
            for chunks, feed in zip(batch.anchors, self.feeds, strict=True)
        )
        base = [
            sent(side[places], pictures.device) for side, places in zip(self._base_vectors, batch.places, strict=True)
        ]
        loss = self.options.anchor * anchor_loss((pictures, texts), (base[0], base[1]))
        passes.backward(loss)  # first, so that its activations are gone before the batch's own are kept
        losses = super().losses(batch, passes)
        return replace(losses, terms={**losses.terms, "anchor": loss.detach()})
