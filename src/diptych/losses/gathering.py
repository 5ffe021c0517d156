"""Joining the rows that all ranks have computed, with gradients."""

from typing import Any

import torch
from torch import Tensor, distributed

from diptych.distributed import current_world


def gather_rows(local: Tensor) -> Tensor:
    """[n,...] -> [all n,...], by rank. A row's gradient is the sum over every rank's use of it."""
    return local if current_world().size == 1 else _Gather.apply(local)  # type: ignore[no-untyped-call]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: Tensor) -> Tensor:
        world = current_world()
        counts = world.gather(len(local))
        context.rows = slice(sum(counts[: world.rank]), sum(counts[: world.rank + 1]))
        padded = local.new_zeros(max(*counts, 1), *local.shape[1:])
        padded[: len(local)] = local
        parts = [torch.empty_like(padded) for _ in counts]
        distributed.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total[context.rows]
