"""The token and generation losses, for each example apart."""

from functools import partial

import torch
from torch import Tensor

from diptych.losses.tokens import token_losses
from diptych.methods.ground.language import LanguageModel
from diptych.methods.ground.sequences import Rows
from diptych.models.sending import sent

_LABELS_AT_ONCE = 512


def label_sums(lm: LanguageModel, img_rows: Tensor, rows: Rows, hidden: Tensor, examples: int) -> Tensor:
    """[examples,kinds,3]: the sums of its labels' losses and of their hits, and their number."""
    sums, head = torch.zeros(2 * examples, 3, device=hidden.device), partial(lm.logits, more_rows=img_rows)
    labels = torch.tensor(rows.labels, dtype=torch.long).view(-1, 5)
    for is_frozen in (False, True):
        # At a frozen place only the IMG rows learn, so the vocabulary's head needs no backward pass.
        own, source = sent(labels[labels[:, 4] == is_frozen], hidden.device), hidden.detach() if is_frozen else hidden
        for part in own.split(_LABELS_AT_ONCE) if len(own) else ():
            places, targets, owners, kinds, _ = part.unbind(1)
            losses, logits = token_losses(head, source.index_select(0, places), targets)
            hits = logits.detach().gather(1, targets[:, None])[:, 0] >= logits.detach().amax(1)
            sums = sums.index_add(0, 2 * owners + kinds, torch.stack([losses, hits, torch.ones_like(losses)], dim=1))
    return sums.view(examples, 2, 3)


def generation_losses(conditions: Tensor, targets: Tensor) -> Tensor:
    """[B,tokens,width] twice -> [B]. The norm is not squared, and its gradient at zero is zero."""
    return torch.linalg.vector_norm(conditions - targets, dim=2).mean(1)
