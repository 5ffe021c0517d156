"""Contrastive training that is anchored to the base model."""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import methodcaller

from torch import Tensor

from diptych.data.general.inputs import general_inputs
from diptych.engine.passes import Passes
from diptych.engine.randomness import generator
from diptych.engine.task import Losses, Phase
from diptych.forgetting.anchoring import anchor_loss
from diptych.methods.clip.anchors import Anchors
from diptych.methods.clip.config import ClipOptions
from diptych.models.transfer import to_device
from diptych.shared.contrastive.feeds import Chunk
from diptych.shared.contrastive.task import UNMASKED, DualBatch, DualTask

_FEWEST_ANCHORS = 16  # images in a step, with twice as many texts
_ROWS_FOR_AN_ANCHOR = 4


@dataclass(frozen=True)
class AnchoredBatch(DualBatch):
    anchors: list[tuple[list[Chunk], Tensor]]  # for each tower, with their targets

    @property
    def sides(self) -> list[list[Chunk]]:
        return [[*chunks, *anchors] for chunks, (anchors, _) in zip(super().sides, self.anchors, strict=True)]


class ClipTask(DualTask[ClipOptions]):
    @cached_property
    def _anchors(self) -> tuple[Anchors, Anchors]:
        general = general_inputs("anchors")
        texts = self.encoder.tokenizer.encode(general.texts).ids
        return Anchors(self.feeds[0], general.images, is_varied=True), Anchors(self.feeds[1], texts, is_varied=False)

    def fix_anchors(self) -> None:
        """Call it while the model still has its base weights."""
        if self.options.anchor:
            for anchors in self._anchors:
                anchors.fix(generator(self.options.seed, "anchor shifts"))

    def batch(self, step: int, phase: Phase, most_rows: int | None = None) -> DualBatch:
        batch = super().batch(step, phase, most_rows)
        if not self.options.anchor:
            return batch
        wanted = max(_FEWEST_ANCHORS, int(self.order.mean_batch_size) // _ROWS_FOR_AN_ANCHOR)
        count = min(wanted, len(self._anchors[0].items))
        size = self.chunk_size(replace(phase, name=UNMASKED))  # Anchors are never masked.
        random = generator(self.options.seed, "anchors", step)
        anchors = [
            side.draw(random.permutation(len(side.items))[:drawn], step, size)
            for side, drawn in zip(self._anchors, (count, 2 * count), strict=True)
        ]
        return AnchoredBatch(**vars(batch), anchors=anchors)

    def losses(self, batch: DualBatch, passes: Passes) -> Losses:
        if not isinstance(batch, AnchoredBatch) or not self.options.anchor:
            return super().losses(batch, passes)
        images, texts = (
            passes.in_chunks(methodcaller("compute"), chunks, feed.trains)
            for (chunks, _), feed in zip(batch.anchors, self.feeds, strict=True)
        )
        base_images, base_texts = (to_device(targets, images.device) for _, targets in batch.anchors)
        loss = self.options.anchor * anchor_loss((images, texts), (base_images, base_texts))
        passes.backward(loss)  # first, so that its activations are gone before the batch's own are kept
        losses = super().losses(batch, passes)
        return replace(losses, terms={**losses.terms, "anchor": loss.detach()})
