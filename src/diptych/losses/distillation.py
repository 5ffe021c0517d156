"""Losses against a teacher's unit embeddings. Shapes: I images, T texts, E and F the two embedding widths.

As with the contrastive losses, each rank is given the whole batch, and the mean of what they return is its loss.
"""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from diptych.distributed import current_world

_LOGITS_PER_BLOCK = 1 << 23

Sides = tuple[Tensor, Tensor]  # the images' embeddings and the texts'


def affinity_loss(
    student: Sides, teacher: Sides, scale: Tensor, teacher_scale: float | Tensor, block_rows: int | None = None
) -> Tensor:
    """Cross-entropy from the teacher's distribution over texts for each image, and back (Wu et al., 2023)."""

    def block_loss(rows: Tensor, columns: Tensor, teacher_rows: Tensor, teacher_columns: Tensor) -> Tensor:
        wanted = (teacher_rows @ teacher_columns.T).softmax(1)  # [block,columns]
        return -(wanted * (rows @ columns.T).log_softmax(1)).sum()

    world = current_world()
    terms = []
    for (rows, columns), (teacher_rows, teacher_columns) in ((student, teacher), (student[::-1], teacher[::-1])):
        local = world.part(len(rows))
        size = block_rows or max(1, _LOGITS_PER_BLOCK // len(columns))
        blocks = zip((rows[local] * scale).split(size), (teacher_rows[local] * teacher_scale).split(size), strict=True)
        for block, teacher_block in blocks:
            arguments = block, columns, teacher_block, teacher_columns
            # A block's logits are dropped here and computed again in the backward pass.
            is_whole = local.stop - local.start <= size
            loss = block_loss(*arguments) if is_whole else checkpoint(block_loss, *arguments, use_reentrant=False)
            terms.append(loss * world.size / len(rows))
    return torch.stack(terms).sum() / 2


def matching_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """One minus the mean cosine of each embedding to the teacher's, which needs one space for both."""
    return (student - teacher).square().sum(1).mean() / 2
