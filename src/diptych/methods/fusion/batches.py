"""From rows to a batch of chunks, and from a chunk to its losses. Training and validation share both."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from diptych.distributed import World
from diptych.engine.randomness import generator
from diptych.methods.fusion import corruptions
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.corruptions import Draft
from diptych.methods.fusion.dataset import FusionDataset
from diptych.methods.fusion.losses import Chunk, HeadLoss, Outputs
from diptych.methods.fusion.network import FusionNetwork, Shifts
from diptych.methods.fusion.objectives import OBJECTIVES
from diptych.methods.fusion.region_classes import ClassWords
from diptych.methods.fusion.regions import view_of
from diptych.metrics.ranks import Indices


@dataclass(frozen=True)
class Batch:
    objective: str
    chunks: list[Chunk]  # this process's
    rows: int  # of the whole batch

    def own_counts(self) -> tuple[int, int]:
        """Picks, and rows that match."""
        drafts = [draft for chunk in self.chunks if chunk.weight for draft in chunk.drafts]
        return sum(map(OBJECTIVES[self.objective].count, drafts)), sum(draft.labels == [1] for draft in drafts)


@dataclass(frozen=True)
class Batcher:
    dataset: FusionDataset
    options: FusionOptions
    class_words: ClassWords | None

    def batch(
        self, name: str, rows: Indices, number: int, world: World, finish: Callable[[list[Draft]], None] | None = None
    ) -> Batch:
        """A row's draws depend on the batch's `number` and on its place, so not on the processes or the chunks."""
        objective = OBJECTIVES[name]
        options = self.options
        places = np.arange(len(rows))[world.part(len(rows))]
        if not len(places):  # A process without rows still has to make its passes.
            places = np.zeros(1, np.int64)
        drafts = []
        for place, regions in zip(places.tolist(), self.dataset.regions(rows[places]), strict=True):
            random = generator(options.seed, "fusion", number, place)
            drafts.append(Draft(self.dataset, int(rows[place]), regions, random, options, self.class_words))
            for step in objective.steps:
                step(drafts[-1])
        if finish is not None:
            finish(drafts)
        rivals = self._rivals(rows, number) if objective.has(corruptions.mask_or_replace_regions) else None
        most_rows = -(-len(rows) // world.size)  # of any process
        chunk_count = -(-most_rows // (options.chunk_size or most_rows))
        local_rows = rows[world.part(len(rows))]
        chunks = [
            Chunk([drafts[index] for index in part] or drafts[:1], float(len(part) > 0), rivals)
            for part in np.array_split(np.arange(len(local_rows)), chunk_count)
        ]
        for chunk in chunks:
            _ = chunk.packed  # while this is still a background thread
        return Batch(name, chunks, len(rows))

    def _rivals(self, rows: Indices, number: int) -> tuple[torch.Tensor, dict[int, int]]:
        """The regions of the whole batch and of some other images, each once."""
        dataset = self.dataset
        random = generator(self.options.seed, "rivals", number)
        others = random.choice(
            dataset.image_rows, min(self.options.nce_negatives, len(dataset.image_rows)), replace=False
        )
        views = {view_of(dataset.samples[row]): row for row in (*others.tolist(), *rows.tolist())}
        features = [regions.features for regions in dataset.regions(list(views.values())) if regions is not None]
        starts = dict(zip(views, np.cumsum([0, *map(len, features)]).tolist(), strict=False))
        row_starts = {row: starts[view_of(dataset.samples[row])] for row in rows.tolist()}
        return torch.from_numpy(np.concatenate(features)), row_starts


def compute_losses(
    network: FusionNetwork, name: str, chunk: Chunk, matched_fraction: float = 0.5, shifts: Shifts = (None, None)
) -> list[HeadLoss]:
    objective = OBJECTIVES[name]
    is_aligned = "match" in objective.heads and chunk.drafts[0].options.ot_weight > 0
    pooled_only = not is_aligned and not {"words", "features", "classes", "nodes"} & set(objective.heads)
    outputs = Outputs(network, chunk, network(chunk.packed, pooled_only, shifts), matched_fraction)
    return [scored for compute_loss in objective.losses for scored in compute_loss(outputs)]
