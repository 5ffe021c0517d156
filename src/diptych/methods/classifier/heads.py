"""The linear heads that a classifier is mixed from.

Shapes: n images, C classes, embeddings of width E.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.methods.classifier.examples import Examples

_RIDGES = (0.3, 1.0, 3.0, 10.0)  # of the discriminant, relative to the mean variance
_PENALTIES = (0.3, 0.01)  # of the logistic regression, on inputs of unit spread; each starts from the one before
_ITERATIONS = 30
_ROWS_FOR_SPREAD = 2000
NAMES, CENTRED_NAMES, DISCRIMINANT, LOGISTIC, PRIOR, OFFSET = "names centred discriminant logistic prior offset".split()


class Linear(NamedTuple):
    weight: Tensor  # [C,E]
    bias: Tensor  # [C]

    def __call__(self, embeddings: Tensor) -> Tensor:
        return torch.addmm(self.bias, embeddings, self.weight.T)


Key = tuple[str, float]  # a family of heads, and its setting
Heads = dict[Key, Linear]


def fit_heads(examples: Examples, rows: Tensor) -> Heads:
    """Each gives scores of about unit spread, so that a head's weight in a mix holds for a fit on more rows."""
    sample = examples.embeddings[rows[:: 1 + len(rows) // _ROWS_FOR_SPREAD]]
    counts = examples.counts(rows).clamp(min=0.5)
    nothing = torch.zeros(examples.classes, sample.shape[1])
    heads = {(DISCRIMINANT, ridge): head for ridge, head in _discriminants(examples, rows)}
    logistic = {(LOGISTIC, penalty): head for penalty, head in _logistic_regressions(examples, rows)}
    if (names := examples.names) is not None:
        heads[NAMES, 0] = Linear(names, torch.zeros(examples.classes))
    if examples.is_multi_label:
        odds = counts / (len(rows) - counts).clamp(min=0.5)
        constants = {(PRIOR, 0.0): Linear(nothing, odds.log()), (OFFSET, 0.0): Linear(nothing, -torch.ones_like(odds))}
        return {key: _standardised_by_class(head, sample) for key, head in heads.items()} | logistic | constants
    if names is not None:
        # Some names lie nearer to every image of a domain than others do.
        heads[CENTRED_NAMES, 0] = Linear(names, -names @ examples.means(rows).mean(0))
    prior = Linear(nothing, counts.log() - counts.log().mean())
    return {key: _standardised(head, sample) for key, head in (heads | logistic).items()} | {(PRIOR, 0): prior}


def loss_of(logits: Tensor, targets: Tensor, is_multi_label: bool) -> Tensor:
    """[n]"""
    if is_multi_label:
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)
    return F.cross_entropy(logits, targets, reduction="none")


def _discriminants(examples: Examples, rows: Tensor) -> Iterator[tuple[float, Linear]]:
    """Gaussian classes with one covariance (Wang et al., 2024). The views show what does not matter to a class."""
    means = examples.means(rows, len(examples.views))
    centre = means.mean(0)
    width = len(centre)
    scatter = torch.zeros(width, width)
    for chunk in examples.chunks(rows):
        expected = centre if examples.is_multi_label else examples.targets(chunk) @ means
        residuals = (examples.views[:, chunk] - expected).flatten(0, 1)
        scatter.addmm_(residuals.T, residuals)
    variances, axes = torch.linalg.eigh(scatter.double())
    # With one image of each class and no views there is no scatter, and the nearest mean wins.
    variances = (variances.clamp(min=0) / variances.mean().clamp(min=1e-6)).float()
    axes = axes.float()
    turned = (means - centre) @ axes
    for ridge in _RIDGES:
        weight = (turned / (variances + ridge)) @ axes.T
        yield ridge, Linear(weight, -(weight * (means + centre)).sum(1) / 2)


def _logistic_regressions(examples: Examples, rows: Tensor) -> Iterator[tuple[float, Linear]]:
    """With one label each, all classes weigh alike. How common each is enters the mix apart."""
    sample = examples.embeddings[rows[:: 1 + len(rows) // _ROWS_FOR_SPREAD]]
    centre = sample.mean(0)
    spread = (sample - centre).norm(dim=1).mean().clamp(min=1e-6)
    counts = examples.counts(rows)
    balance = counts.sum() / (counts > 0).sum() / counts.clamp(min=1)
    weight = torch.zeros(examples.classes, len(centre))
    bias = torch.zeros(examples.classes)

    def batch_of(chunk: Tensor) -> tuple[Tensor, Tensor]:
        inputs = examples.embeddings.index_select(0, chunk).sub_(centre).div_(spread)
        targets = examples.targets(chunk)
        return inputs, targets if examples.is_multi_label else targets * balance

    chunks = list(examples.chunks(rows))
    kept = [batch_of(chunks[0])] if len(chunks) == 1 else None

    def objective(penalty: float) -> Tensor:
        total = penalty / 2 * weight.square().sum()
        weight.grad = penalty * weight
        bias.grad = torch.zeros_like(bias)
        for inputs, targets in kept or map(batch_of, chunks):
            logits = Linear(weight, bias)(inputs)
            total += loss_of(logits, targets, examples.is_multi_label).sum()
            expected = logits.sigmoid() if examples.is_multi_label else logits.softmax(1) * targets.sum(1, keepdim=True)
            errors = expected - targets
            weight.grad.addmm_(errors.T, inputs)
            bias.grad += errors.sum(0)
        return total

    for penalty in _PENALTIES:
        solver = torch.optim.LBFGS([weight, bias], max_iter=_ITERATIONS, history_size=8, line_search_fn="strong_wolfe")
        solver.step(partial(objective, penalty))
        yield penalty, Linear(weight / spread, bias - weight @ centre / spread)


def _standardised(head: Linear, sample: Tensor) -> Linear:
    centred = Linear(head.weight - head.weight.mean(0), head.bias - head.bias.mean())
    spread = centred(sample).square().mean().sqrt().clamp(min=1e-6)
    return Linear(centred.weight / spread, centred.bias / spread)


def _standardised_by_class(head: Linear, sample: Tensor) -> Linear:
    scores = head(sample)
    spread = scores.std(0, correction=0).clamp(min=1e-6)
    return Linear(head.weight / spread[:, None], (head.bias - scores.mean(0)) / spread)
