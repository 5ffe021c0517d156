"""Each embedding's nearest others: exactly, or for a large collection within nearby clusters."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from diptych import console

MOST_EXACT = 100_000  # embeddings
_PROBED = 12  # clusters
_ROUNDS = 8
_SAMPLES_FOR_A_CLUSTER = 40
_COSINES_AT_ONCE = 1 << 25


class Neighbours(NamedTuple):
    """[N,K], the nearest first. Where fewer were found, the cosine is minus infinity."""

    cosines: Tensor
    places: Tensor


def nearest_neighbours(embeddings: Tensor, count: int, is_exact: bool) -> Neighbours:
    total = len(embeddings)
    found = Neighbours(torch.full((total, count), -torch.inf), torch.zeros(total, count, dtype=torch.long))
    everything = torch.arange(total)
    searches = [(everything, everything)] if is_exact else _by_cluster(embeddings)
    with console.progress("Finding neighbours", sum(len(queries) for queries, _ in searches), "images") as meter:
        for queries, members in searches:
            candidates = embeddings[members]
            for rows in queries.split(max(1, _COSINES_AT_ONCE // len(members))):
                cosines = (embeddings[rows] @ candidates.T).masked_fill_(rows[:, None] == members, -torch.inf)
                new = cosines.topk(min(count, len(members)))
                best = torch.cat([found.cosines[rows], new.values], dim=1).topk(count)
                found.places[rows] = torch.cat([found.places[rows], members[new.indices]], dim=1).gather(
                    1, best.indices
                )
                found.cosines[rows] = best.values
                meter.advance(len(rows))
    return found


def _by_cluster(embeddings: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For each cluster of spherical k-means, the embeddings that search it and its members."""
    clusters = 2 * math.isqrt(len(embeddings))
    order = torch.randperm(len(embeddings), generator=torch.Generator().manual_seed(0))
    sample = embeddings[order[: _SAMPLES_FOR_A_CLUSTER * clusters]]
    centres = sample[:clusters]
    for _ in range(_ROUNDS):
        # An old centre counts a little, so that an empty cluster keeps its place.
        centres = F.normalize((1e-3 * centres).index_add_(0, _nearest_centres(sample, centres, 1)[:, 0], sample), dim=1)
    probes = _nearest_centres(embeddings, centres, min(_PROBED, len(centres)))

    def grouped(assignments: Tensor) -> tuple[Tensor, ...]:
        flat = assignments.flatten()
        return (flat.argsort(stable=True) // assignments.shape[1]).split(flat.bincount(minlength=len(centres)).tolist())

    return [pair for pair in zip(grouped(probes), grouped(probes[:, :1]), strict=True) if len(pair[1])]


def _nearest_centres(embeddings: Tensor, centres: Tensor, count: int) -> Tensor:
    parts = embeddings.split(max(1, _COSINES_AT_ONCE // len(centres)))
    return torch.cat([(part @ centres.T).topk(count).indices for part in parts])
