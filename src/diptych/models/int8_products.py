"""Matrix products in int8 on x86, through oneDNN. Shapes: N tokens, I inputs, O outputs."""

import platform
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

# oneDNN applies these inside the product. Its tanh GELU is slow, and is within 0.0005 of the exact one.
FUSED = {None: ("none", ""), "gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "none"), "relu": ("relu", "")}
_MOST_LEVEL = 127
# Added to a float from 0 to 255, this rounds it and leaves it in the lowest byte. A cast would be several times slower.
ROUNDER = 1.5 * 2**23


def quantise_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """[O,I] as int8 levels, and the [O] steps between them.

    Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits. So each two neighbouring levels add up
    to 128 at most, and every processor gets the exact sums. That loses less than 7-bit weights would.
    """
    pairs = F.pad(matrix, (0, matrix.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2)
    steps = torch.maximum(matrix.abs().amax(1), pairs.abs().amax(1)).clamp(min=1e-30) / _MOST_LEVEL
    return (matrix / steps[:, None]).round().to(torch.int8), steps


def as_bytes(rounded: Tensor) -> Tensor:
    """Of floats that have had `ROUNDER` added."""
    return rounded.view(torch.int32).to(torch.uint8)


class Int8Matrix:
    def __init__(self, matrix: Tensor) -> None:
        levels, self._steps = quantise_rows(matrix)
        self.row_sums = levels.sum(1) * self._steps  # [O]
        self._packed = torch.ops.onednn.qlinear_prepack(levels.contiguous(), None)
        self._zero_points = torch.zeros(len(levels), dtype=torch.long)

    def product(self, inputs: Tensor, zero_point: int, bias: Tensor | None, activation: str | None = None) -> Tensor:
        """[N,I] uint8 -> [N,O] fp32"""
        name, algorithm = FUSED[activation]
        weights = self._packed, self._steps, self._zero_points
        return torch.ops.onednn.qlinear_pointwise(
            inputs, 1.0, zero_point, *weights, bias, 1.0, 0, torch.float32, name, [], algorithm
        )


@cache
def is_offered() -> bool:
    """The operators are private to torch, so they are tried, on the largest sums that can occur."""
    if platform.machine().lower() not in ("x86_64", "amd64") or not torch.cpu.get_capabilities().get("avx2"):
        return False
    matrix = torch.tensor([[127.0, 0.0], [0.0, -127.0], [64.0, 63.0], [-127.0, 127.0]], device="cpu").repeat(16, 32)
    inputs = torch.full((16, 64), 255, dtype=torch.uint8, device="cpu")
    try:
        packed = Int8Matrix(matrix)
        sums = [packed.product(inputs, 0, None), packed.product(inputs, 128, torch.zeros(64), "gelu")]
    except (AttributeError, RuntimeError, TypeError):
        return False
    expected = [255 * matrix.sum(1), (127 * matrix.sum(1)).relu()]
    return all(torch.allclose(ours, exact.expand(16, -1)) for ours, exact in zip(sums, expected, strict=True))
