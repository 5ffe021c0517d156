"""Products on a CPU with bf16, with the matrix laid out as oneDNN reads it. A frozen one is cast and packed once."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

# oneDNN applies these while a tile of the product is still in the registers.
FUSED = {
    None: ("none", ""),
    "silu": ("swish", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "relu": ("relu", ""),
}

_USUAL_ROWS = 1024
_FEWEST_ROWS = 512  # for which packing pays within one product
_packs = WeakIdKeyDictionary()  # by matrix: the state that it was packed in, and its packed copy


def operators_work() -> bool:
    """They are private to torch, and any release may drop or change them."""
    inputs, weight, bias = (torch.ones(shape, dtype=torch.bfloat16, device="cpu") for shape in ((2, 8), (4, 8), (4,)))
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
        results = [
            torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, name, [], algorithm)
            for name, algorithm in FUSED.values()
        ]
        return all(result.shape == (2, 4) and (result - 9).abs().max() < 0.1 for result in results)
    except (AttributeError, RuntimeError, TypeError):
        return False


_IS_OFFERED = bool(torch.cpu.get_capabilities().get("avx512_bf16")) and operators_work()


def _is_for_onednn(inputs: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or not (_IS_OFFERED and inputs.is_cpu):
        return False
    in_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    return in_bf16 and min(inputs.numel(), weight.numel()) > 0


def takes(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if torch.compiler.is_compiling():
        return False
    if weight.requires_grad:
        _packs.pop(weight, None)  # Fused AdamW changes a matrix without counting up its version.
        return False
    needs_gradient = torch.is_grad_enabled() and (inputs.requires_grad or (bias is not None and bias.requires_grad))
    return _is_for_onednn(inputs, weight) and not needs_gradient


def product(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None = None, scale: float = 1.0
) -> Tensor:
    """`scale` is folded into the matrix, and not into the bias."""
    state, packed = _packs.get(weight, (None, None))
    current_state = (weight.data_ptr(), weight._version, scale)
    if state != current_state:
        packed = torch.ops.mkldnn._reorder_linear_weight((scale * weight).bfloat16().contiguous(), _USUAL_ROWS)
        _packs[weight] = current_state, packed
    name, algorithm = FUSED[activation]
    bias = None if bias is None else bias.bfloat16()
    return torch.ops.mkldnn._linear_pointwise(inputs.bfloat16(), packed, bias, name, [], algorithm)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for a matrix that may change. That one copies the bias into every row, and reads it back."""
    if inputs.ndim != 2 or len(inputs) < _FEWEST_ROWS or not _is_for_onednn(inputs, weight):
        return F.linear(inputs, weight, bias)
    bias = None if bias is None else bias.bfloat16()
    return _Product.apply(inputs.bfloat16(), weight.bfloat16(), bias)  # type: ignore[no-untyped-call]


class _Product(torch.autograd.Function):
    """[N,I], [O,I], [O] -> [N,O]. Packing does not pay in the backward pass, which would have to transpose first."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
        return torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias = context.needs_input_grad
        return (
            gradient @ weight if for_inputs else None,
            gradient.T @ inputs if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def flop_rules() -> dict[Any, Callable[..., int]]:
    """For torch's FLOP counter, which does not know this product."""

    def count(inputs: torch.Size, *_: object, out_shape: torch.Size, **__: object) -> int:
        return 2 * math.prod(out_shape) * inputs[-1]

    return {torch.ops.mkldnn._linear_pointwise: count} if _IS_OFFERED else {}
