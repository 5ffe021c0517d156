"""The token and generation losses, for each example apart."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from diptych.losses.tokens import token_losses
from diptych.methods.ground.language import LanguageModel
from diptych.methods.ground.sequences import Rows
from diptych.models.transfer import to_device

_LABELS_AT_ONCE = 1024
_LABELS_ON_A_CPU = 128


def label_sums(lm: LanguageModel, img_rows: Tensor, rows: Rows, hidden: Tensor, examples: int) -> Tensor:
    """[examples,kinds,4]: the sums of its labels' losses, their hits, their number, and their hits in the top five."""
    sums = torch.zeros(2 * examples, 4, device=hidden.device)
    head = partial(lm.logits, more_rows=img_rows)
    labels = torch.tensor(rows.labels, dtype=torch.long).view(-1, 5)
    for is_frozen in (False, True):
        # At a frozen place only the IMG rows learn, so the vocabulary's head needs no backward pass.
        selected = to_device(labels[labels[:, 4] == is_frozen], hidden.device)
        source = hidden.detach() if is_frozen else hidden
        if not len(selected):
            continue
        for part in selected.split(_LABELS_ON_A_CPU if hidden.is_cpu else _LABELS_AT_ONCE):
            places, targets, owners, kinds, _ = part.unbind(1)
            # Logits are the largest tensors of a step, so they are computed again instead of kept.
            losses, ranks = checkpoint(
                _losses_and_ranks, head, source.index_select(0, places), targets, use_reentrant=False
            )
            terms = torch.stack([losses, ranks == 0, torch.ones_like(losses), ranks < 5], dim=1)
            sums = sums.index_add(0, 2 * owners + kinds, terms)
    return sums.view(examples, 2, 4)


def _losses_and_ranks(head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    losses, logits = token_losses(head, hidden, targets)
    return losses, (logits > logits.gather(1, targets[:, None])).sum(1)


def generation_losses(conditions: Tensor, targets: Tensor) -> Tensor:
    """[B,tokens,width] twice -> [B]. The norm is not squared, and its gradient at zero is zero."""
    return torch.linalg.vector_norm(conditions - targets, dim=2).mean(1)
