"""The machine's best rate of matrix products, and the arithmetic that a job cannot do without."""

import itertools
import os
import time
from collections.abc import Sequence
from functools import partial
from unittest import mock

import torch
from torch.nn import functional as F

from diptych.allocator import keep_freed_memory
from diptych.models.runtime import Runtime

_SHAPES = {"cpu": [(1568, 768, 3072), (1568, 3072, 768), (2048,) * 3], "other": [(8192,) * 3, (16384, 4096, 16384)]}


@torch.no_grad()
def peak_flops(runtime: Runtime, seconds: float = 10) -> float:
    """A second, in the fastest of all single products, by any kernel."""
    with mock.patch.dict(os.environ):  # The peers must not inherit our settings.
        keep_freed_memory()
    is_cpu, products = runtime.device.type == "cpu", []
    for rows, inner, columns in _SHAPES["cpu" if is_cpu else "other"]:
        left, right = (torch.randn(size, inner, device=runtime.device, dtype=runtime.dtype) for size in (rows, columns))
        kernels = [partial(F.linear, left, right)]
        if is_cpu and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
            packed = torch.ops.mkldnn._reorder_linear_weight(right, rows)
            kernels.append(partial(torch.ops.mkldnn._linear_pointwise, left, packed, None, "none", [], ""))
        products += [(2 * rows * inner * columns, kernel) for kernel in kernels]
    best, until = 0.0, time.perf_counter() + seconds
    with runtime.learning():
        for flops, kernel in itertools.takewhile(lambda _: time.perf_counter() < until, itertools.cycle(products)):
            runtime.synchronize()
            began = time.perf_counter()
            kernel()
            runtime.synchronize()
            best = max(best, flops / (time.perf_counter() - began))
    return best


def image_flops(patch: int, patches: int, has_class_token: bool) -> float:
    """One pass of a ViT-B. The last block computes a class token alone, which is next to nothing."""
    blocks = _block_flops(patches + has_class_token, 768, causal=False) * (12 - has_class_token)
    return patch_flops(patch, patches) + blocks


def patch_flops(patch: int, patches: int) -> float:
    return 2 * patches * 3 * patch**2 * 768


def caption_flops(lengths: Sequence[int]) -> float:
    """One pass of CLIP's text tower over a mean caption, with no padding, and one token in the last block."""
    return sum(11 * _block_flops(one, 512, causal=True) + _block_flops(1, 512, True) for one in lengths) / len(lengths)


def _block_flops(tokens: int, width: int, causal: bool) -> float:
    return 24 * tokens * width**2 + (2 if causal else 4) * tokens**2 * width
