"""Joining the rows that the processes of a job have computed, with gradients."""

from typing import Any

import torch
from torch import Tensor, distributed

from diptych.distributed import current_world


def gather_rows(own: Tensor) -> Tensor:
    """[n,...] -> [all n,...], by rank. A row's gradient is the sum over every process's use of it."""
    return own if current_world().size == 1 else _Gather.apply(own)  # type: ignore[no-untyped-call]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor) -> Tensor:
        world = current_world()
        counts = world.gather(len(own))
        context.rows = slice(sum(counts[: world.rank]), sum(counts[: world.rank + 1]))
        padded = own.new_zeros(max(*counts, 1), *own.shape[1:])
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in counts]
        distributed.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total[context.rows]
