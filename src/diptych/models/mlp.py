"""The feed-forward branch of a transformer layer."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.models import prepacked
from diptych.models.config import Activation
from diptych.models.linear import Linear

_VALUES_IN_CACHE = 1 << 17
_QUICK_GELU_SCALE = 1.702


def _swiglu(hidden: Tensor) -> Tensor:
    gates, values = hidden.chunk(2, dim=-1)
    return F.silu(gates) * values


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda hidden: F.silu(_QUICK_GELU_SCALE * hidden) / _QUICK_GELU_SCALE,
    "relu": F.relu,
    "swiglu": _swiglu,
}


class Mlp(nn.Module):
    def __init__(self, width: int, neurons: int, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.up = Linear(width, 2 * neurons if activation == "swiglu" else neurons)
        self.down = Linear(neurons, width)

    def forward(self, tokens: Tensor, gates: Tensor | None = None) -> Tensor:
        up = self.up
        down = self.down
        can_fuse = self.activation == "quick_gelu" and gates is None
        if can_fuse and up.is_prepacked_for(tokens) and down.is_prepacked_for(tokens):
            # QuickGELU is a SiLU between two constant factors, which are folded into the matrices.
            hidden = prepacked.product(tokens, up.weight, _QUICK_GELU_SCALE * up.bias, "silu", _QUICK_GELU_SCALE)
            return prepacked.product(hidden, down.weight, down.bias, scale=1 / _QUICK_GELU_SCALE)
        return down(self.activations(tokens), gates)

    def activations(self, tokens: Tensor) -> Tensor:
        """[N,D] -> [N,U]: what the output matrix reads."""
        if self.activation in prepacked.FUSED and self.up.is_prepacked_for(tokens):
            return prepacked.product(tokens, self.up.weight, self.up.bias, self.activation)
        hidden = self.up(tokens)
        frozen_on_cpu = hidden.is_cpu and hidden.dtype == torch.float32 and not hidden.requires_grad
        if self.activation == "gelu_tanh" and frozen_on_cpu and not torch.compiler.is_compiling():
            return _gelu_tanh_in_place(hidden)
        return ACTIVATIONS[self.activation](hidden)


def _gelu_tanh_in_place(hidden: Tensor) -> Tensor:
    """The same function as x·sigmoid(2u), in pieces that stay in the cache. The CPU's tanh kernel is slow."""
    linear = hidden.new_full((), 2 * math.sqrt(2 / math.pi))
    cubic = 0.044715 * 2 * math.sqrt(2 / math.pi)
    for piece in hidden.view(-1).split(_VALUES_IN_CACHE):
        piece.mul_(torch.addcmul(linear, piece, piece, value=cubic).mul_(piece).sigmoid_())
    return hidden
