"""Weights that lie on a grid of 255 levels for each row, and so are stored in a byte each, without loss."""

import torch
from torch import Tensor

from diptych.errors import InputError
from diptych.models.dual_encoder import Weights

_STEPS = ".int8_steps"  # ends the name of a matrix's [R,1] steps
_FEWEST_VALUES = 1024
_ROWS_AT_ONCE = 8192  # Token embeddings are too large to copy several times.


def is_worth_rounding(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and tensor.numel() >= _FEWEST_VALUES


def round_in_place(matrix: Tensor) -> None:
    """Onto the grid. Rounding it again changes nothing."""
    for rows in matrix.detach().split(_ROWS_AT_ONCE):
        levels, steps = _on_grid(rows)
        rows.copy_(levels * steps)


def packed(weights: Weights) -> Weights:
    """Matrices that are on the grid become levels and steps. The others, such as trained ones, stay as they are."""
    stored = {}
    for name, tensor in weights.items():
        if (parts := _lossless(tensor)) is None:
            stored[name] = tensor
        else:
            stored[name], stored[name + _STEPS] = parts
    return stored


def unpacked(stored: Weights, source: object) -> Weights:
    weights = {name: tensor for name, tensor in stored.items() if not name.endswith(_STEPS)}
    for name, tensor in weights.items():
        if tensor.dtype == torch.int8:
            steps = stored.get(name + _STEPS)
            if steps is None or tensor.ndim != 2 or steps.shape != (len(tensor), 1):
                raise InputError(f"The weights of {source} are damaged: '{name}' is in int8, and lacks its scales.")
            weights[name] = tensor.float().mul_(steps)
    return weights


def stored_bytes(weights: Weights) -> int:
    return sum(tensor.nbytes for tensor in packed(weights).values())


def _on_grid(rows: Tensor) -> tuple[Tensor, Tensor]:
    # A step of few bits has exact multiples, so the same step is found again from the rounded rows.
    steps = (rows.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30).bfloat16().float()
    return (rows / steps).round_().clamp_(-127, 127).to(torch.int8), steps


def _lossless(matrix: Tensor) -> tuple[Tensor, Tensor] | None:
    if not is_worth_rounding(matrix):
        return None
    pieces = []
    for rows in (matrix[:1], *matrix[1:].split(_ROWS_AT_ONCE)):  # The first row settles it for most.
        rows = rows.detach().cpu()
        levels, steps = _on_grid(rows)
        if not torch.equal(levels * steps, rows):
            return None
        pieces.append((levels, steps))
    levels, steps = map(torch.cat, zip(*pieces, strict=True))
    return levels, steps
