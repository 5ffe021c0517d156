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
_QUICK = 1.702


def _swiglu(units: Tensor) -> Tensor:
    gates, values = units.chunk(2, dim=-1)
    return F.silu(gates) * values


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda units: F.silu(_QUICK * units) / _QUICK,
    "relu": F.relu,
    "swiglu": _swiglu,
}


class Mlp(nn.Module):
    def __init__(self, width: int, units: int, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.up = Linear(width, 2 * units if activation == "swiglu" else units)
        self.down = Linear(units, width)

    def forward(self, tokens: Tensor, gates: Tensor | None = None) -> Tensor:
        up, down = self.up, self.down
        if (
            self.activation == "quick_gelu"
            and gates is None
            and all(one.is_prepacked_for(tokens) for one in (up, down))
        ):
            # It is a SiLU between two factors, which the matrices can take in.
            units = prepacked.product(tokens, up.weight, _QUICK * up.bias, "silu", _QUICK)
            return prepacked.product(units, down.weight, down.bias, scale=1 / _QUICK)
        return down(self.activations(tokens), gates)

    def activations(self, tokens: Tensor) -> Tensor:
        """[N,D] -> [N,U]: what the output matrix reads."""
        if self.activation in prepacked.FUSED and self.up.is_prepacked_for(tokens):
            return prepacked.product(tokens, self.up.weight, self.up.bias, self.activation)
        units = self.up(tokens)
        frozen_on_cpu = units.is_cpu and units.dtype == torch.float32 and not units.requires_grad
        if self.activation == "gelu_tanh" and frozen_on_cpu and not torch.compiler.is_compiling():
            return _gelu_tanh_in_place(units)
        return _ACTIVATIONS[self.activation](units)


def _gelu_tanh_in_place(units: Tensor) -> Tensor:
    """The same function as x·sigmoid(2u), in pieces that stay in the cache. The CPU's tanh kernel is slow."""
    linear = units.new_full((), 2 * math.sqrt(2 / math.pi))
    cubic = 0.044715 * 2 * math.sqrt(2 / math.pi)
    for piece in units.view(-1).split(_VALUES_IN_CACHE):
        piece.mul_(torch.addcmul(linear, piece, piece, value=cubic).mul_(piece).sigmoid_())
    return units
