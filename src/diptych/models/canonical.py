"""Canonical correlation analysis (Hotelling, 1936), which gives a pair of linear heads their start."""

from collections.abc import Sequence

import torch
from torch import Tensor


def canonical_maps(sides: Sequence[Tensor], ridges: Sequence[float]) -> tuple[list[Tensor], float]:
    """Two sides of n pairs, [n,D] and [n,E] -> their maps [D,K] and [E,K], and the strongest correlation.

    Each component counts by its correlation, strongest first. A ridge is added to each of its side's variances.
    """
    centred, whitening = [one.cpu().double() - one.cpu().double().mean(0) for one in sides], []
    for side, ridge in zip(centred, ridges, strict=True):
        variances, axes = torch.linalg.eigh(side.T @ side / len(side))
        whitening.append(axes * (variances.clamp(min=0) + ridge).rsqrt())
    together = (centred[0] @ whitening[0]).T @ (centred[1] @ whitening[1]) / len(centred[0])
    left, correlations, right = torch.linalg.svd(together, full_matrices=False)
    maps = [white @ axes * correlations for white, axes in zip(whitening, (left, right.T), strict=True)]
    return maps, float(correlations[0])
