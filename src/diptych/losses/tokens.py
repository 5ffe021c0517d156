"""The loss of predicting tokens, with the vocabulary's head at labelled positions alone."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.models.layout import rounded_rows

_IGNORED = -100


def token_losses(
    head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """[N,D] and [N] -> each target's loss and the logits, [N] and [N,V]."""
    spare = rounded_rows(hidden) - len(hidden)
    logits = head(F.pad(hidden, (0, 0, 0, spare)))
    with torch.autocast(hidden.device.type, enabled=False):
        padded = F.pad(targets, (0, spare), value=_IGNORED)
        losses = F.cross_entropy(logits.float(), padded, reduction="none", label_smoothing=smoothing)
    return losses[: len(hidden)], logits[: len(hidden)]
