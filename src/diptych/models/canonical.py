"""Canonical correlation analysis (Hotelling, 1936), which initialises a pair of linear heads."""

from collections.abc import Sequence

import torch
from torch import Tensor


def canonical_maps(sides: Sequence[Tensor], ridges: Sequence[float]) -> tuple[list[Tensor], float]:
    """Two sides of n pairs, [n,D] and [n,E] -> their maps [D,K] and [E,K], and the strongest correlation.

    Each component counts by its correlation, strongest first. A ridge is added to each of its side's variances.
    """
    centred = [side.cpu().double() - side.cpu().double().mean(0) for side in sides]
    whitening = []
    for side, ridge in zip(centred, ridges, strict=True):
        variances, axes = torch.linalg.eigh(side.T @ side / len(side))
        whitening.append(axes * (variances.clamp(min=0) + ridge).rsqrt())
    cross_covariance = (centred[0] @ whitening[0]).T @ (centred[1] @ whitening[1]) / len(centred[0])
    left, correlations, right = torch.linalg.svd(cross_covariance, full_matrices=False)
    maps = [white @ axes * correlations for white, axes in zip(whitening, (left, right.T), strict=True)]
    return maps, float(correlations[0])
