"""Dropping inputs of a matrix and refitting the rest by least squares (Hassibi and Stork, 1993).

Shapes: N tokens, C inputs in groups (a head's channels, or one MLP neuron), D outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from diptych.errors import TrainingError
from diptych.models.runtime import Runtime

# A ridge is a fraction of each input's variance. It pulls toward the present weights, not toward zero.
FIRST_RIDGE = 0.04
_RIDGE_STEP = 4
_LEAST_RIDGE, _MOST_RIDGE = 0.002, 200
_TOKENS_AT_ONCE = 2048  # Each product is rounded to the arithmetic's precision, and added up in fp32.
_ROUNDS = 48  # in which all of a matrix's groups are dropped


class _Refit(NamedTuple):
    loss: float
    matrix: Tensor
    bias: Tensor
    ridge: float


class Moments:
    """Weighted means and covariances of a matrix's inputs, and of the error in its outputs."""

    def __init__(self, runtime: Runtime) -> None:
        # In fp16 the sums would overflow.
        self._runtime = Runtime(runtime.device, "fp32") if runtime.precision == "fp16" else runtime
        self._sums: list[Tensor] = []
        self._waiting: list[tuple[Tensor, ...]] = []
        self._origin: Tensor | None = None

    def add(self, inputs: Tensor, errors: Tensor | None, weights: Tensor) -> None:
        """[N,C], [N,D] and [N]. Without errors, the outputs are right as they are."""
        self._waiting.append((inputs, weights) if errors is None else (inputs, weights, errors))
        if sum(len(part[0]) for part in self._waiting) >= _TOKENS_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        inputs, weights, *errors = map(torch.cat, zip(*self._waiting, strict=True))
        self._waiting = []
        if self._origin is None:
            # Products of nearly centred values keep their digits in bf16.
            self._origin = (weights @ inputs.float() / weights.sum()).to(inputs.dtype)
        roots = weights.sqrt()[:, None].to(inputs.dtype)
        scaled = (inputs - self._origin).mul_(roots)
        sides = torch.cat([roots, *((error * roots).to(inputs.dtype) for error in errors)], dim=1)  # [N,1+D]
        with self._runtime.autocast():
            products = [scaled.T @ scaled, scaled.T @ sides]
        products.append((roots.float() * sides).sum(0))
        if self._sums:
            torch._foreach_add_(self._sums, products)
        else:
            self._sums = [product.float() for product in products]

    def fit(self, matrix: Tensor, bias: Tensor) -> "Fit":
        if self._waiting:
            self._flush()
        assert self._origin is not None
        # An Apple GPU lacks some of the solvers.
        device = torch.device("cpu") if matrix.device.type == "mps" else matrix.device
        squares, products, sides = ((total / self._sums[2][0]).to(device) for total in self._sums)
        matrix = matrix.to(device)
        bias = bias.to(device)
        shift = products[:, 0]
        mean_error = sides[1:]
        covariance = squares.addr_(shift, shift, alpha=-1)
        mean = self._origin.to(device) + shift
        if not covariance.diagonal().isfinite().all():
            raise TrainingError("The model's hidden states are not numbers. Try --precision fp32.")
        if not len(mean_error):
            return Fit(covariance, torch.zeros_like(matrix.T), matrix, mean, matrix @ mean + bias)
        return Fit(
            covariance,
            products[:, 1:].addr(shift, mean_error, alpha=-1),
            matrix,
            mean,
            matrix @ mean + bias + mean_error,
        )


@dataclass(frozen=True)
class Ranking:
    order: Tensor  # groups, the least needed first
    dropped: list[int]  # after each round, from 0
    errors: list[float]  # the rise in squared error by then


@dataclass(frozen=True)
class Fit:
    """What it takes to find the best matrix over any of the inputs."""

    covariance: Tensor  # [C,C]
    errors: Tensor  # [C,D] the covariance of the inputs with what the present matrix misses
    matrix: Tensor  # [D,C]
    mean_input: Tensor
    mean_output: Tensor

    def rank(self, group: int, metric: Tensor, ridge: float, fewest: int = 0) -> Ranking:
        """Drop the cheapest groups, refit, and repeat until the `fewest` are left. An error e costs |metric·e|²."""
        inverse = torch.cholesky_inverse(self._factor(self.covariance, ridge)).T.contiguous()
        matrix = self.matrix.T @ metric.to(self.matrix.device).T  # [C,D]
        count = len(inverse) // group
        left = torch.arange(count, device=matrix.device)
        places = torch.arange(len(inverse), device=matrix.device).view(count, group)  # of the groups that are left
        order = []
        dropped = [0]
        errors = [0.0]
        while len(left):
            rows = matrix[places]
            blocks = inverse[places[:, :, None], places[:, None]]
            costs = (rows * (rows / blocks if group == 1 else torch.linalg.solve(blocks, rows))).sum((1, 2))
            if len(left) <= fewest:
                order.append(left[costs.argsort(stable=True)])
                break
            at_once = min(max(1, count // _ROUNDS), len(left) - fewest)
            chosen, kept = costs.argsort(stable=True).tensor_split([at_once])
            gone = places[chosen].flatten()
            links = inverse[gone]
            weights = matrix[gone]
            solved = torch.linalg.inv(links[:, gone]) @ torch.cat([weights, links], dim=1)
            change, inverse_change = solved.tensor_split([matrix.shape[1]], dim=1)
            errors.append(errors[-1] + max(0.0, float((weights * change).sum())))
            matrix.addmm_(links.T, change, alpha=-1)
            inverse.addmm_(links.T, inverse_change, alpha=-1)
            order.append(left[chosen])
            dropped.append(dropped[-1] + len(chosen))
            left = left[kept]
            places = places[kept]
            if places.numel() < 0.85 * len(inverse):  # Now and then, the dead rows are worth taking out.
                alive = places.flatten()
                inverse = inverse[alive].index_select(1, alive)
                matrix = matrix[alive]
                places = torch.arange(len(alive), device=matrix.device).view(-1, group)
        return Ranking(torch.cat(order).to(metric.device), dropped, errors)

    def keeping(
        self, is_kept: Tensor, ridge: float, loss: Callable[[Tensor, Tensor], float] | None = None
    ) -> tuple[Tensor, Tensor, float]:
        """The matrix over these inputs, its bias, and the ridge, which moves for as long as that lowers `loss`.

        A few hundred samples are soon fitted perfectly, so `loss` is on samples that the moments lack.
        """
        kept, gone = (mask.nonzero()[:, 0].to(self.matrix.device) for mask in (is_kept, ~is_kept))
        rows = self.covariance[kept]
        covariance = rows[:, kept]  # [K,K]
        missed = self.errors[kept] + rows[:, gone] @ self.matrix[:, gone].T  # [K,D]

        def solved(ridge: float) -> _Refit:
            matrix = self.matrix[:, kept] + torch.cholesky_solve(missed, self._factor(covariance, ridge)).T
            bias = self.mean_output - matrix @ self.mean_input[kept]
            matrix = matrix.to(is_kept.device)
            bias = bias.to(is_kept.device)
            return _Refit(loss(matrix, bias) if loss else 0.0, matrix, bias, ridge)

        best = solved(ridge)
        if loss and len(kept):
            for factor in (_RIDGE_STEP, 1 / _RIDGE_STEP):
                while _LEAST_RIDGE <= best.ridge * factor <= _MOST_RIDGE:
                    other = solved(best.ridge * factor)
                    if not other.loss < best.loss:  # which a NaN never is
                        break
                    best = other
                if best.ridge != ridge:
                    break
        return best.matrix, best.bias, best.ridge

    def _factor(self, covariance: Tensor, ridge: float) -> Tensor:
        # The median stands in for what an input that is quiet in these samples might do in others.
        scales = (covariance.diagonal().clamp(min=0) + self.covariance.diagonal().clamp(min=0).median()) / 2 + 1e-10
        for _ in range(20):
            factor, failed = torch.linalg.cholesky_ex(covariance + torch.diag(ridge * scales))
            if not failed:
                break
            ridge *= _RIDGE_STEP  # Rounding has outweighed it.
        return factor
