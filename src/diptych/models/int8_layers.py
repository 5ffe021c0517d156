"""A block's branches in int8. Shapes: N tokens, I inputs, O outputs.

No scale depends on another token, so no result depends on its batch. All between the products stays in fp32.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.models.attention import Attention
from diptych.models.int8_products import FUSED, ROUNDER, Int8Matrix, as_bytes
from diptych.models.layout import Layout
from diptych.models.mlp import ACTIVATIONS, Mlp

_SMOOTHING = 0.6  # how much of a channel's range moves into the weights
_MIDDLE = 128


class Spread(NamedTuple):
    """Of each of a matrix's inputs, over the calibration tokens."""

    mean: Tensor
    reach: Tensor  # the furthest from the mean

    @classmethod
    def of(cls, tokens: Tensor) -> "Spread":
        mean = tokens.mean(0)
        return cls(mean, (tokens - mean).abs().amax(0))


class CalibratedLinear(nn.Module):
    """For a layer norm's output, whose range is much the same for any data. SmoothQuant (Xiao et al., 2023)."""

    def __init__(self, layer: nn.Linear, spread: Spread, activation: str | None = None) -> None:
        super().__init__()
        # A channel that is quiet in the calibration may not be so elsewhere.
        reach = spread.reach.clamp(min=spread.reach.median().item() / 4 + 1e-12)
        columns = layer.weight.norm(dim=0)
        columns = columns.clamp(min=columns.mean().item() / 100 + 1e-12)
        steps = reach**_SMOOTHING / columns ** (1 - _SMOOTHING)
        steps *= (reach / steps).max() / (_MIDDLE - 1)
        centres = (spread.mean / steps).round()
        self._scales = 1 / steps
        self._offsets = ROUNDER + _MIDDLE - centres
        self._matrix = Int8Matrix(layer.weight * steps)
        self._bias = torch.addmv(layer.bias, layer.weight, centres * steps)
        self._activation = activation

    def forward(self, tokens: Tensor) -> Tensor:
        levels = (tokens * self._scales).add_(self._offsets).clamp_(ROUNDER, ROUNDER + 255)
        return self._matrix.product(as_bytes(levels), _MIDDLE, self._bias, self._activation)


class PerTokenLinear(nn.Module):
    """For inputs with rare large values. Each token has its own scale and zero point, and is overwritten."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._matrix = Int8Matrix(layer.weight)
        self._bias = layer.bias.detach()

    def forward(self, tokens: Tensor) -> Tensor:
        lowest = tokens.amin(1, keepdim=True).clamp_(max=0)
        highest = tokens.amax(1, keepdim=True).clamp_(min=0)
        steps = ((highest - lowest) / 254).clamp_(min=1e-30)  # Rounding the zero point takes up the last level.
        zero_points = (-lowest / steps).ceil_()
        levels = tokens.mul_(1 / steps).add_(zero_points + ROUNDER)
        sums = self._matrix.product(as_bytes(levels), 0, None)
        return sums.sub_(zero_points * self._matrix.row_sums).mul_(steps).add_(self._bias)


class Int8Attention(nn.Module):
    def __init__(self, attention: Attention, spread: Spread) -> None:
        super().__init__()
        self._heads = attention.heads
        self._is_causal = attention.causal
        self._mean_key = attention.mean_key()
        self.qkv = CalibratedLinear(attention.qkv, spread)
        self.out = PerTokenLinear(attention.out)

    def mean_key(self) -> tuple[Tensor, Tensor]:
        return self._mean_key

    def forward(self, tokens: Tensor, layout: Layout, *_: Any) -> Tensor:
        qkv = self.qkv(tokens)
        if layout.real is None:
            bias = None if layout.sizes is None else layout.sizes.log()[:, None, None]
            return self.out(self._attend(layout.pad(qkv), bias))
        # Padding would change the last bits of the sums, and rounding to 8 bits would magnify that.
        return self.out(torch.cat([self._attend(sequence[None], None) for sequence in layout.split(qkv)]))

    def _attend(self, qkv: Tensor, bias: Tensor | None) -> Tensor:
        query, key, value = qkv.unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)  # [B,H,L,d]
        mixed = F.scaled_dot_product_attention(query, key, value, bias, is_causal=self._is_causal)
        return mixed.transpose(1, 2).flatten(2).flatten(0, 1)


class Int8Mlp(nn.Module):
    def __init__(self, mlp: Mlp, spread: Spread) -> None:
        super().__init__()
        is_fused = mlp.activation in FUSED
        self.up = CalibratedLinear(mlp.up, spread, mlp.activation if is_fused else None)
        self._activate = None if is_fused else ACTIVATIONS[mlp.activation]
        self.down = PerTokenLinear(mlp.down)

    def forward(self, tokens: Tensor, *_: Any) -> Tensor:
        hidden = self.up(tokens)
        if self._activate is not None:
            hidden = self._activate(hidden)
        return self.down(hidden)
