"""The optimal-transport distance between two sets of tokens, by IPOT (Xie et al., 2019). Shapes: B sets of M and N."""

import torch
from torch import Tensor
from torch.nn import functional as F

_BETA = 0.5
_ROUNDS = 50


def transport_distance(first: Tensor, second: Tensor, first_real: Tensor, second_real: Tensor) -> Tensor:
    """[B,M,D], [B,N,D], and flags for what is not padding -> [B]. The plan is held constant in the gradient."""
    with torch.autocast(first.device.type, enabled=False):
        costs = 1 - F.normalize(first, dim=2, eps=1e-5) @ F.normalize(second, dim=2, eps=1e-5).transpose(1, 2)
        return (costs * transport_plan(costs.detach(), first_real, second_real)).sum((1, 2))


def transport_plan(costs: Tensor, first_real: Tensor, second_real: Tensor) -> Tensor:
    """[B,M,N], whose rows sum to 1/m and whose columns sum to 1/n."""
    rows = first_real[:, :, None]
    columns = second_real[:, None]
    m = rows.sum(1, keepdim=True)
    n = columns.sum(2, keepdim=True)
    plan = (rows & columns).to(costs)
    kernel = (-costs / _BETA).exp()
    by_row = rows / m.clamp(min=1)
    for _ in range(_ROUNDS):
        plan = plan * kernel
        by_column = (1 / (n * (plan * by_row).sum(1, keepdim=True))).where(columns & (m > 0), 0)
        by_row = (1 / (m * (plan * by_column).sum(2, keepdim=True))).where(rows & (n > 0), 0)
        plan = plan * by_row * by_column
    return plan
