"""Sequences of different lengths, side by side in rows of nearly equal length.

Each sequence has a frozen start, which depends on nothing that is trained, and a rest. The starts of a row
are read first and without gradients. Its rests are read next, and attend to them through the key-value cache.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diptych.metrics.ranks import Indices

_TOKENS_IN_A_ROW = 160  # Attention's cost grows with the square of this.


@dataclass(frozen=True)
class Stage:
    """[rows,width] each. Padding has the owner -1."""

    places: Tensor  # among all tokens
    owners: Tensor
    positions: Tensor

    @property
    def width(self) -> int:
        return self.places.shape[1]


def packed(lengths: Indices, frozen: Indices, multiple: int) -> list[Stage]:
    """The stages that have any token. Their widths are rounded up to a `multiple`."""
    sizes = np.stack([frozen, lengths - frozen], axis=1)  # [sequences,2]
    loads = np.zeros((max(1, int(lengths.sum()) // max(_TOKENS_IN_A_ROW, 2 * int(lengths.max()))), 2), np.int64)
    rows = np.zeros(len(lengths), np.int64)
    offsets = np.zeros_like(sizes)
    for sequence in np.argsort(-lengths, kind="stable").tolist():
        row = (loads @ sizes[sequence]).argmin()
        rows[sequence] = row
        offsets[sequence] = loads[row]
        loads[row] += sizes[sequence]
    starts = lengths.cumsum() - lengths
    stages = []
    for stage in np.flatnonzero(loads.max(0)):
        stage_sizes = sizes[:, stage]
        width = -(-loads[:, stage].max() // multiple) * multiple
        owners = np.repeat(np.arange(len(lengths)), stage_sizes)
        steps = np.arange(len(owners)) - (stage_sizes.cumsum() - stage_sizes)[owners]
        positions = steps + frozen[owners] if stage else steps
        grids = np.zeros((3, len(loads), width), np.int64)
        grids[1] = -1
        grids[:, rows[owners], offsets[owners, stage] + steps] = starts[owners] + positions, owners, positions
        stages.append(Stage(*torch.from_numpy(grids)))
    return stages


def visible(stages: list[Stage]) -> Tensor:
    """[rows,1,width,all] True for what the last stage's tokens may attend to. Padding attends to padding."""
    owners = torch.cat([stage.owners for stage in stages], 1)
    positions = torch.cat([stage.positions for stage in stages], 1)
    last = stages[-1]
    return ((last.owners[:, :, None] == owners[:, None]) & (last.positions[:, :, None] >= positions[:, None]))[:, None]
