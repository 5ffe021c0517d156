"""Products with frozen matrices on a CPU with bf16: each is cast once, and laid out as oneDNN reads it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# oneDNN applies these while a tile of the product is still in the registers.
FUSED = {
    None: ("none", ""),
    "silu": ("swish", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "relu": ("relu", ""),
}

_IS_OFFERED = torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
_USUAL_ROWS = 1024
_packs = WeakIdKeyDictionary()  # by matrix: the state that it was packed in, and its packed copy


def takes(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or not (_IS_OFFERED and inputs.is_cpu):
        return False
    if weight.requires_grad:
        _packs.pop(weight, None)  # Fused AdamW changes a matrix without counting up its version.
        return False
    needs_gradient = torch.is_grad_enabled() and (inputs.requires_grad or (bias is not None and bias.requires_grad))
    in_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    return in_bf16 and not needs_gradient and min(inputs.numel(), weight.numel()) > 0


def product(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None = None, scale: float = 1.0
) -> Tensor:
    """`scale` is folded into the matrix, and not into the bias."""
    state, packed = _packs.get(weight, (None, None))
    if state != (now := (weight.data_ptr(), weight._version, scale)):
        packed = torch.ops.mkldnn._reorder_linear_weight((scale * weight).bfloat16().contiguous(), _USUAL_ROWS)
        _packs[weight] = now, packed
    name, algorithm = FUSED[activation]
    bias = None if bias is None else bias.bfloat16()
    return torch.ops.mkldnn._linear_pointwise(inputs.bfloat16(), packed, bias, name, [], algorithm)


def flop_rules() -> dict[Any, Callable[..., int]]:
    """For torch's FLOP counter, which does not know this product."""

    def count(inputs: torch.Size, *_: object, out_shape: torch.Size, **__: object) -> int:
        return 2 * math.prod(out_shape) * inputs[-1]

    return {torch.ops.mkldnn._linear_pointwise: count} if _IS_OFFERED else {}
