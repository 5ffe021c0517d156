"""FlashAttention's kernel for sequences of different lengths, which needs no padding (Dao, 2023).

Shapes: N tokens of B sequences, H heads of width d.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

_DTYPES = (torch.bfloat16, torch.float16)
_HEAD_WIDTHS = range(8, 129, 8)


def takes(qkv: Tensor) -> bool:
    return qkv.dtype in _DTYPES and qkv.shape[3] in _HEAD_WIDTHS


def attend(qkv: Tensor, bounds: Tensor, longest: int, causal: bool) -> Tensor:
    """[N,3,H,d], and where each sequence begins and the last one ends, [B+1] in int32 -> [N,H,d]"""
    from torch.nn.attention.varlen import varlen_attn  # It takes a second, which a CPU has no use for.

    query, key, value = qkv.unbind(1)
    mixed = varlen_attn(query, key, value, bounds, bounds, longest, longest, window_size=(-1, 0 if causal else -1))
    assert isinstance(mixed, Tensor)
    return mixed


def is_offered(device: torch.device) -> bool:
    return device.type == "cuda" and agrees_with_plain(device)


@cache
def agrees_with_plain(device: torch.device) -> bool:
    """The kernel is missing on older GPUs and in some builds of torch, so it is tried once, with its gradient."""
    lengths = (5, 19)
    bounds = torch.tensor([0, 5, 24], dtype=torch.int32, device=device)
    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        qkv = torch.randn(24, 3, 2, 16, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
        try:
            fast = torch.cat([attend(qkv.half(), bounds, max(lengths), causal) for causal in (False, True)]).float()
            fast_gradient = torch.autograd.grad(fast.square().sum(), qkv)[0]
        except (ImportError, RuntimeError, TypeError):
            return False
        plain = torch.cat(
            [
                F.scaled_dot_product_attention(query, key, value, is_causal=causal).transpose(0, 1)
                for causal in (False, True)
                for query, key, value in (part.permute(1, 2, 0, 3) for part in qkv.split(lengths))
            ]
        )
        plain_gradient = torch.autograd.grad(plain.square().sum(), qkv)[0]
    pairs = [(fast, plain), (fast_gradient, plain_gradient)]
    return all(torch.allclose(*pair, atol=0.05, rtol=0.02) for pair in pairs)
