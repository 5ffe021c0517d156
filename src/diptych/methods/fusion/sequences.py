"""One input of the model, and a batch of them packed into tensors.

Shapes: B sequences, of W words, R regions and K nodes in all, and N tokens of any kind.
"""

from collections.abc import Sequence as Several
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from diptych.data.questions.graphs import Graph
from diptych.data.questions.region_stores import Floats, Regions
from diptych.metrics.ranks import Indices

Kind = Literal["words", "regions", "nodes"]
Flags = NDArray[np.bool_]
NO_PLACES: Indices = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Words:
    ids: Indices
    types: Indices
    positions: Indices
    is_ordinary: Flags  # not a start or an end

    def __len__(self) -> int:
        return len(self.ids)


NO_WORDS = Words(NO_PLACES, NO_PLACES, NO_PLACES, np.zeros(0, bool))


@dataclass(frozen=True)
class Picks:
    """The places, among the tokens of one kind, whose outputs are scored, and what they should give."""

    places: Indices
    truths: Indices | Floats


@dataclass(frozen=True)
class Sequence:
    words: Words
    regions: Regions | None = None
    graph: Graph | None = None
    masked: Indices | None = None  # of the regions
    is_referred_to: bool = False  # so that its given boxes carry their references
    meaning: Floats | None = None  # the encoder's embedding of its text

    def size(self, kind: Kind) -> int:
        if kind == "nodes":
            return 0 if self.graph is None else len(self.graph.nodes)
        return len(self.words if kind == "words" else self.regions or ())

    def __len__(self) -> int:
        return self.size("words") + self.size("regions") + self.size("nodes")


@dataclass(frozen=True)
class Packed:
    """On the CPU. Sequences that have the same regions may share their rows."""

    words: Tensor  # [3,W] ids, types and positions
    features: Tensor  # [R,F]
    geometry: Tensor  # [R,7]
    is_masked: Tensor  # [R]
    references: Tensor  # [R] the number of a given box, or -1
    graphs: list[Graph]
    order: Tensor  # [N] each token's row among the words, then the regions, then the nodes
    sizes: Indices  # [B,3] by kind
    meanings: Tensor | None  # [B,E]

    @property
    def lengths(self) -> Tensor:
        return torch.from_numpy(self.sizes.sum(1))

    def starts(self, kind: Kind) -> Indices:
        """[B] where each sequence's tokens of this kind begin among the N."""
        ends = self.sizes.flatten().cumsum().reshape(-1, 3)
        return (ends - self.sizes)[:, ("words", "regions", "nodes").index(kind)]


def pack(sequences: Several[Sequence], share_regions: bool = True) -> Packed:
    sizes = np.array(
        [(sequence.size("words"), sequence.size("regions"), sequence.size("nodes")) for sequence in sequences], np.int64
    )
    word_starts = sizes[:, 0].cumsum() - sizes[:, 0]
    node_starts = sizes[:, 2].cumsum() - sizes[:, 2]
    firsts: dict[object, int] = {}
    region_starts = []
    features = []
    boxes = []
    masked = []
    references = []
    count = 0
    for place, sequence in enumerate(sequences):
        key = (id(sequence.regions), sequence.is_referred_to) if share_regions and sequence.masked is None else place
        if key not in firsts and (regions := sequence.regions) is not None:
            firsts[key] = count
            count += len(regions)
            features.append(regions.features)
            boxes.append(regions.boxes)
            masked.append(np.zeros(len(regions), bool))
            masked[-1][NO_PLACES if sequence.masked is None else sequence.masked] = True
            references.append(np.full(len(regions), -1))
            if sequence.is_referred_to:
                references[-1][regions.given.start : regions.given.stop] = np.arange(len(regions.given))
        region_starts.append(firsts.get(key, 0))
    words = int(sizes[:, 0].sum())
    sources = np.stack([word_starts, words + np.array(region_starts), words + count + node_starts], axis=1).flatten()
    lengths = sizes.flatten()
    order = np.repeat(sources - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
    corners = _joined(boxes, (0, 4), torch.float32)
    sides = corners[:, 2:] - corners[:, :2]
    word_rows = [(sequence.words.ids, sequence.words.types, sequence.words.positions) for sequence in sequences]
    meanings = None
    if sequences[0].meaning is not None:
        meanings = torch.from_numpy(np.array([sequence.meaning for sequence in sequences]))
    return Packed(
        torch.from_numpy(np.concatenate(word_rows, 1)),
        _joined(features, (0, 0), torch.float32),
        torch.cat([corners, sides, sides.prod(1, keepdim=True)], dim=1),
        _joined(masked, (0,), torch.bool),
        _joined(references, (0,), torch.long),
        [sequence.graph for sequence in sequences if sequence.graph is not None],
        torch.from_numpy(order),
        sizes,
        meanings,
    )


def _joined(parts: Several[NDArray[np.generic]], empty: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.concatenate(parts)).to(dtype) if parts else torch.zeros(empty, dtype=dtype)
