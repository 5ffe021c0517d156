"""Dropping inputs of a matrix and refitting the rest by least squares (Hassibi and Stork, 1993).

Shapes: N tokens, C inputs in groups (a head's channels, or one MLP unit), D outputs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from diptych.errors import TrainingError
from diptych.models.runtime import Runtime

RIDGE = 0.01  # of an input's variance; it pulls toward the present weights, not toward zero
_ROUNDS = 48  # in which all of a matrix's groups are dropped


class Moments:
    """Weighted means and covariances of a matrix's inputs, and of the error in its outputs."""

    def __init__(self, runtime: Runtime) -> None:
        # In fp16 the sums would overflow.
        self._runtime = Runtime(runtime.device, "fp32") if runtime.precision == "fp16" else runtime
        self._sums: list[Tensor] = []
        self._origin: Tensor | None = None

    def add(self, inputs: Tensor, errors: Tensor | None, weights: Tensor) -> None:
        """[N,C], [N,D] and [N]. Without errors, the outputs are right as they are."""
        if self._origin is None:
            # Products of nearly centred values keep their digits in bf16.
            self._origin = (weights @ inputs.float() / weights.sum()).to(inputs.dtype)
        roots = weights.sqrt()[:, None].to(inputs.dtype)
        scaled = (inputs - self._origin).mul_(roots)
        sides = roots if errors is None else torch.cat([roots, (errors * roots).to(inputs.dtype)], dim=1)  # [N,1+D]
        with self._runtime.autocast():
            products = [scaled.T @ scaled, scaled.T @ sides]
        products.append((roots.float() * sides).sum(0))
        if self._sums:
            torch._foreach_add_(self._sums, products)
        else:
            self._sums = [product.float() for product in products]

    def fit(self, matrix: Tensor, bias: Tensor) -> "Fit":
        assert self._origin is not None
        squares, products, sides = (one / self._sums[2][0] for one in self._sums)
        shift, mean_error = products[:, 0], sides[1:]
        covariance, ridge = squares.addr_(shift, shift, alpha=-1), RIDGE
        variances = covariance.diagonal().clamp(min=0)
        while True:
            damped = covariance + torch.diag(ridge * (variances + variances.mean()) / 2 + 1e-12)
            factor, failed = torch.linalg.cholesky_ex(damped)
            if not failed:
                break
            if (ridge := 4 * ridge) > 1e3:
                raise TrainingError("The model's hidden states are not numbers. Try --precision fp32.")
        inverse, mean = torch.cholesky_inverse(factor), self._origin + shift
        output = matrix @ mean + bias
        if len(mean_error):
            matrix = matrix + products[:, 1:].addr(shift, mean_error, alpha=-1).T @ inverse
            output = output + mean_error
        return Fit(damped, inverse, matrix, mean, output)


@dataclass(frozen=True)
class Ranking:
    order: Tensor  # groups, the least needed first
    dropped: list[int]  # after each round, from 0
    errors: list[float]  # the rise in squared error by then


@dataclass(frozen=True)
class Fit:
    """The best matrix over all inputs, and what it takes to find the best over some."""

    covariance: Tensor  # [C,C]
    inverse: Tensor
    matrix: Tensor  # [D,C]
    mean_input: Tensor
    mean_output: Tensor

    def rank(self, group: int, metric: Tensor) -> Ranking:
        """Drop the cheapest groups, refit, and repeat. An error e costs |metric·e|²."""
        inverse, matrix = self.inverse.clone(), (metric @ self.matrix).T.contiguous()  # [C,D]
        count = len(inverse) // group
        left, offsets = torch.arange(count, device=matrix.device), torch.arange(group, device=matrix.device)
        order, dropped, errors = [], [0], [0.0]
        while len(left):
            places = left[:, None] * group + offsets  # [groups,group]
            rows, own = matrix[places], inverse[places[:, :, None], places[:, None]]
            costs = (rows * (rows / own if group == 1 else torch.linalg.solve(own, rows))).sum((1, 2))
            chosen, kept = costs.argsort(stable=True).tensor_split([max(1, count // _ROUNDS)])
            gone = places[chosen].flatten()
            links, weights = inverse[gone], matrix[gone]
            solved = torch.linalg.solve(links[:, gone], torch.cat([weights, links], dim=1))
            change, inverse_change = solved.tensor_split([matrix.shape[1]], dim=1)
            errors.append(errors[-1] + max(0.0, float((weights * change).sum())))
            matrix.addmm_(links.T, change, alpha=-1)
            inverse.addmm_(links.T, inverse_change, alpha=-1)
            order.append(left[chosen])
            dropped.append(dropped[-1] + len(chosen))
            left = left[kept]
        return Ranking(torch.cat(order), dropped, errors)

    def keeping(self, is_kept: Tensor) -> tuple[Tensor, Tensor]:
        """The matrix, with zeros for the other inputs, and the bias."""
        kept, gone = is_kept.nonzero()[:, 0], (~is_kept).nonzero()[:, 0]
        matrix = self.matrix * is_kept
        if len(kept) and len(gone):
            rows = self.covariance[kept]
            handed_over = rows[:, gone] @ self.matrix[:, gone].T  # [kept,D]
            matrix[:, kept] += torch.cholesky_solve(handed_over, torch.linalg.cholesky(rows[:, kept])).T
        return matrix, self.mean_output - matrix @ self.mean_input
