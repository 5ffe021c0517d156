"""Muon (Jordan et al., 2024): momentum whose matrices are orthogonalised before each step.

Its steps are scaled to the size of AdamW's (Liu et al., 2025), so both take one learning rate and weight decay.
`torch.optim.Muon` has the same arithmetic. But it takes no slices of sharded matrices, goes through them one by one,
and computes in bf16 even on a CPU that has to emulate it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from diptych.engine.config import TrainOptions
from diptych.engine.parallel import is_sharded, slice_like
from diptych.losses.gathering import gather_rows
from diptych.models.linear import linear_layers
from diptych.models.transformer import Block

_MOMENTUM = 0.95
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_RMS_OF_ADAMW = 0.2
_VALUES_AT_ONCE = 1 << 25


def hidden_matrices(module: nn.Module) -> set[Tensor]:
    """Those of the transformer blocks. Embeddings and heads are better left to AdamW."""
    blocks = (block for block in module.modules() if isinstance(block, Block))
    return {layer.weight for block in blocks for layer in linear_layers(block)}


def check_optimizer(module: nn.Module, options: TrainOptions) -> None:
    if options.optimizer == "muon":
        trains_any = any(matrix.requires_grad for matrix in hidden_matrices(module))
        options.require(
            "Muon is for the matrices of Diptych's own blocks, and none is trained", trains_any, "optimizer"
        )


def orthogonalised(matrices: Tensor) -> Tensor:
    """[n,A,B] with their singular values moved close to 1, by Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    linear, cubic, quintic = _COEFFICIENTS
    matrices = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        grams = matrices @ matrices.mT  # [n,A,A]
        polynomials = torch.baddbmm(grams, grams, grams, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomials, matrices, beta=linear)
    return matrices


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], wholes: Mapping[Tensor, Tensor], dtype: torch.dtype) -> None:
        """The groups hold this process's slices. `wholes` has the parameter that each belongs to."""
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0})
        self._wholes = wholes
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[self._wholes[weight].shape].append(weight)
            for shape, weights in by_shape.items():
                count = max(1, _VALUES_AT_ONCE // shape.numel())
                for start in range(0, len(weights), count):
                    self._move(weights[start : start + count], group["lr"], group["weight_decay"])

    def _move(self, weights: list[Tensor], lr: float, weight_decay: float) -> None:
        """Matrices of one shape."""
        wholes = [self._wholes[weight] for weight in weights]
        pairs = zip(self._directions(weights), wholes, strict=True)
        directions = torch.stack([gather_rows(own) if is_sharded(whole) else own for own, whole in pairs])
        updates = orthogonalised(directions.to(self._dtype)).to(directions.dtype).contiguous()
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        size = lr * _RMS_OF_ADAMW * max(updates.shape[1:]) ** 0.5
        torch._foreach_add_(weights, list(map(slice_like, updates, wholes)), alpha=-size)

    def _directions(self, weights: list[Tensor]) -> Sequence[Tensor]:
        """Nesterov's momentum."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        momenta = [self.state[weight]["momentum"] for weight in weights]
        gradients: list[Any] = [weight.grad for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        return torch._foreach_lerp(gradients, momenta, _MOMENTUM)
