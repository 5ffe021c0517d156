"""Gates that scale a tower's parts (Wu et al., 2023). A part whose gate is 0 is as good as absent."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class LayerGates(NamedTuple):
    heads: Tensor  # [H] on each head's output
    neurons: Tensor  # [U] on the MLP's activations
    branches: Tensor  # [2] on the whole output of attention and of the MLP


class TowerGates(NamedTuple):
    hidden: Tensor  # [D] on the embeddings and on every branch's output
    layers: list[LayerGates]


def gated_norm(norm: nn.Module, hidden: Tensor, gate: Tensor | None) -> Tensor:
    """A layer norm over the channels whose gate is open, with zeros in the others."""
    if gate is None or not isinstance(norm, nn.LayerNorm):
        return norm(hidden)
    is_open = (gate > 0).to(hidden.dtype)
    mean_weights = is_open / is_open.sum().clamp(min=1)
    # Not as matrix products, which mixed precision would round.
    centred = hidden - (hidden * mean_weights).sum(1, keepdim=True)
    inverse_std = torch.rsqrt((centred.square() * mean_weights).sum(1, keepdim=True) + norm.eps)
    return torch.addcmul(norm.bias * is_open, centred * inverse_std, norm.weight * is_open)
