"""Wrong images for a text, and wrong texts for an image: random ones, and hard ones from a pool or the model."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from diptych import console
from diptych.distributed import current_world
from diptych.engine.randomness import generator
from diptych.engine.stages import is_whole, kept_stage
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.corruptions import Draft
from diptych.methods.fusion.dataset import FusionDataset
from diptych.metrics.ranks import Embeddings, Indices
from diptych.models.folder import read_weights, write_weights

KINDS = {"text": ("picture",), "image": ("text",), "both": ("picture", "text")}  # of negatives, by their anchor
Pools = dict[str, Indices]  # by the negatives' kind: [anchors,pool] rows, hardest first, and -1 where there is none
Score = Callable[[Indices, Indices], Embeddings]  # of the texts of some rows with the images of others
_POOLS_FILE = "pools.safetensors"
_SCORES_AT_ONCE = 1 << 22


def _anchors(dataset: FusionDataset, kind: str) -> Indices:
    return dataset.text_rows if kind == "picture" else dataset.image_rows


def _paired(anchors: Indices, others: Indices, kind: str) -> tuple[Indices, Indices]:
    """The rows of the texts and of the images."""
    anchors, others = np.broadcast_arrays(anchors, others)
    return (anchors, others) if kind == "picture" else (others, anchors)


def _hardest(rows: Indices, scores: Embeddings, size: int) -> Indices:
    best, places = torch.from_numpy(scores).topk(min(size, scores.shape[1]), dim=1)
    best_rows = np.take_along_axis(np.broadcast_to(rows, scores.shape), places.numpy(), 1)
    return np.where(best.isfinite().numpy(), best_rows, -1)


def encoder_pools(dataset: FusionDataset, texts: Embeddings, images: Embeddings, options: FusionOptions) -> Pools:
    """From the embeddings of the distinct texts and images."""
    pools = {}
    for kind in KINDS[options.hard_from]:
        queries, among = (texts, images) if kind == "picture" else (images, texts)
        rows = dataset.image_rows if kind == "picture" else dataset.text_rows
        size = max(1, _SCORES_AT_ONCE // len(among))
        parts = []
        for start in range(0, len(queries), size):
            is_true = dataset.are_true(*_paired(_anchors(dataset, kind)[start : start + size, None], rows, kind))
            scores = np.where(is_true, np.float32(-np.inf), queries[start : start + size] @ among.T)
            parts.append(_hardest(rows, scores, options.hard_pool or 1))
        pools[kind] = np.concatenate(parts)
    return pools


def mined_pools(dataset: FusionDataset, score: Score, options: FusionOptions, period: int) -> Pools:
    """The model ranks a random sample for each anchor."""
    pools = {}
    random = generator(options.seed, "mining", period)
    for kind in KINDS[options.hard_from]:
        anchors = _anchors(dataset, kind)
        rows = np.full((len(anchors), options.hard_among or 1), -1)
        for candidates, anchor in zip(rows, anchors.tolist(), strict=True):
            wrong = dataset.wrong(anchor, kind, len(candidates), random)
            candidates[: len(wrong)] = wrong
        scores = np.full(rows.shape, -np.inf, np.float32)
        scores[rows >= 0] = score(*(side[rows >= 0] for side in _paired(anchors[:, None], rows, kind)))
        pools[kind] = _hardest(rows, scores, options.hard_pool or 1)
    return pools


class Negatives:
    def __init__(self, dataset: FusionDataset, options: FusionOptions, pools: Pools | None, stages: Path) -> None:
        """Mined pools are kept in `stages`, since a resumed run no longer has the weights that found them."""
        self._dataset = dataset
        self._options = options
        self._stages = stages
        self._pools = pools or {}
        self._period = -1

    def is_due(self, step: int) -> bool:
        return self._options.hard_negatives == "mined" and step // (self._options.mine_every or 1) != self._period

    def mine(self, step: int, score: Score) -> None:
        self._period = step // (self._options.mine_every or 1)
        folder = self._stages / f"negatives-{self._period}"
        if not current_world().on_main_process(lambda: is_whole(folder)):
            console.note(f"Mining negatives at step {step:,}.")
            self._pools = mined_pools(self._dataset, score, self._options, self._period)

        def write(draft: Path) -> None:
            draft.mkdir()
            write_weights(draft / _POOLS_FILE, {kind: torch.from_numpy(pool) for kind, pool in self._pools.items()})

        self._pools = {
            kind: pool.numpy() for kind, pool in read_weights(kept_stage(folder, write) / _POOLS_FILE).items()
        }

    def add_to(self, drafts: list[Draft], score: Score) -> None:
        """Each draft gets its true pair, and then its negatives."""
        dataset = self._dataset
        options = self._options
        pairs = []
        for draft in drafts:
            blocks = [(np.array([draft.row]),) * 2]
            for kind in ("picture", "text"):
                wrong = dataset.wrong(draft.row, kind, options.negatives, draft.random)
                hard = self._hard(draft, kind, score) if kind in KINDS[options.hard_from] else wrong[:0]
                blocks.append(_paired(np.array(draft.row), np.concatenate([wrong, hard]), kind))
            pairs.append(np.concatenate(blocks, axis=1))
        sequences = iter(dataset.pairs(*np.concatenate(pairs, axis=1)))
        for draft, draft_pairs in zip(drafts, pairs, strict=True):
            draft.sequences = [next(sequences) for _ in draft_pairs[0]]

    def _hard(self, draft: Draft, kind: str, score: Score) -> Indices:
        dataset = self._dataset
        options = self._options
        count = options.hard_count or 0
        if options.hard_negatives == "online":
            rows = dataset.wrong(draft.row, kind, options.hard_among or 1, draft.random)
            scores = score(*_paired(np.array(draft.row), rows, kind)) if len(rows) else rows
            return rows[np.argsort(-scores, kind="stable")[:count]]
        if kind not in self._pools:
            return dataset.wrong(draft.row, kind, count, draft.random)
        pool = self._pools[kind][(dataset.texts if kind == "picture" else dataset.images)[draft.row]]
        return draft.random.permutation(pool[pool >= 0])[:count]
