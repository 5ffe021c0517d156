"""Pruning without a gradient step: measure what each branch can spare, then cut and refit them in order."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from diptych import console
from diptych.allocator import return_freed_memory
from diptych.methods.shrink.allocation import Curve
from diptych.methods.shrink.branches import Branch, branches_of, embeddings_from, first_tokens
from diptych.methods.shrink.fusing import TowerParts, fuse, parts_of
from diptych.methods.shrink.influence import Influence, measure_influence, token_kinds
from diptych.methods.shrink.surgeon import FIRST_RIDGE, Moments
from diptych.models.gates import LayerGates, TowerGates
from diptych.models.layout import Tokens
from diptych.models.runtime import Runtime
from diptych.models.tower import Tower

# Fractions of the batches. Of each there is at least one, and no more than `_MOST_BATCHES`.
_SURVEYED = 1 / 8  # to predict each branch's errors
_TRIED = 1 / 100  # to try those predictions out
_HELD_OUT = 1 / 20  # to choose each refit's ridge
_MOST_BATCHES = 16
_SURVEY_RIDGE = 0.16


class Surgery:
    """One tower with its calibration batches. The tower itself is never changed."""

    def __init__(self, name: str, tower: Tower[Any], inputs: Sequence[Any], runtime: Runtime) -> None:
        self._name = name
        self._runtime = runtime
        self._tower = copy.deepcopy(tower).to(runtime.device).eval().requires_grad_(False)
        self._branches = branches_of(self._tower, runtime)
        self._batches = [first_tokens(self._tower, batch, runtime) for batch in inputs]
        self._kinds = [token_kinds(self._tower, *pair) for pair in zip(inputs, self._batches, strict=True)]
        self._influences = measure_influence(self._tower, self._batches[: self._count(_TRIED)], self._kinds, runtime)

    @torch.no_grad()
    def survey(self, fraction: float) -> list[Curve]:
        """For each branch, the error in the embeddings if it alone loses some parts.

        Least squares gives the curve's shape. Its height is measured, by a run with `fraction` of the parts.
        """
        stream = self._batches[: self._count(_SURVEYED)]
        unseen = self._batches[-self._count(_TRIED) :]
        exact = self._embeddings(unseen, 0)
        spread = float(exact.var(0, correction=0).sum()) + 1e-6
        curves = []
        with console.progress(f"Measuring the {self._name} tower", len(self._branches), "branches") as meter:
            for number, (branch, influence) in enumerate(zip(self._branches, self._influences, strict=True)):
                if branch.module is None:
                    curves.append(Curve([0], [0.0]))
                    stream = list(map(branch, stream))
                else:
                    fit = self._observe(branch, influence, stream).fit(branch.out.weight, branch.out.bias)
                    ranking = fit.rank(branch.group, influence.metric, _SURVEY_RIDGE)
                    point = max(1, round((1 - fraction) * (len(ranking.dropped) - 1)))
                    is_kept = _survivors(ranking.order, ranking.dropped[point]).repeat_interleave(branch.group)
                    cut = list(map(branch.cut(is_kept, *fit.keeping(is_kept, _SURVEY_RIDGE)[:2]), unseen))
                    error = float((self._embeddings(cut, number + 1) - exact).square().sum(1).mean()) / spread
                    height = error / max(ranking.errors[point], 1e-6 * ranking.errors[-1], 1e-30)
                    kept = [ranking.dropped[-1] - dropped for dropped in ranking.dropped]
                    curves.append(Curve(kept, [height * error for error in ranking.errors]))
                unseen = list(map(branch, unseen))
                return_freed_memory()
                meter.advance()
        return curves

    @torch.no_grad()
    def prune(self, kept: Sequence[int]) -> tuple[TowerParts, list[Tensor]]:
        """Keep so many heads or MLP neurons of each branch. Also ranks the survivors of each, the least needed first.

        Each branch is fitted to bring the pruned stream back to the whole tower's, so it mends earlier cuts too.
        This uses the calibration batches up.
        """
        pruned = copy.deepcopy(self._tower)
        whole = self._batches
        stream = list(whole)
        masks = []
        orders = []
        ridges = {branch.group: FIRST_RIDGE for branch in self._branches}  # each starts from the last of its kind
        steps = zip(self._branches, branches_of(pruned, self._runtime), self._influences, kept, strict=True)
        with console.progress(f"Pruning the {self._name} tower", len(kept), "branches") as meter:
            for branch, twin, influence, count in steps:
                order = torch.zeros(0, dtype=torch.long)
                if branch.module is None:
                    whole[:] = map(branch, whole)
                else:
                    moments, loss = self._compare(branch, influence, whole, stream)
                    fit = moments.fit(branch.out.weight, branch.out.bias)
                    ridge = ridges[branch.group]
                    order = fit.rank(branch.group, influence.metric, max(ridge, FIRST_RIDGE), fewest=count).order
                    is_kept = _survivors(order, len(order) - count).repeat_interleave(branch.group)
                    matrix, bias, ridges[branch.group] = fit.keeping(is_kept, ridge, partial(loss, is_kept))
                    twin.out.weight[:, is_kept] = matrix
                    twin.out.bias.copy_(bias)
                    branch = branch.cut(is_kept, matrix, bias)
                for place, tokens in enumerate(stream):
                    stream[place] = branch(tokens)
                masks.append(_survivors(order, len(order) - count).float())
                orders.append(order[len(order) - count :].argsort().argsort().cpu())
                return_freed_memory()  # The replaced hidden states leave holes that no later tensor fits.
                meter.advance()
        layers = [
            LayerGates(heads, neurons, torch.ones(2)) for heads, neurons in zip(masks[::2], masks[1::2], strict=True)
        ]
        return fuse(parts_of(pruned), TowerGates(torch.ones(pruned.config.transformer.width), layers)), orders

    def _count(self, fraction: float) -> int:
        return min(math.ceil(fraction * len(self._batches)), _MOST_BATCHES)

    def _observe(self, branch: Branch, influence: Influence, stream: list[Tokens]) -> Moments:
        """Also moves `stream` past the branch."""
        moments = Moments(self._runtime)
        for place, tokens in enumerate(stream):
            activations = branch.activations(tokens)
            rows, weights = influence.sample(self._kinds[place])
            moments.add(activations[rows], None, weights)
            stream[place] = branch.finished(branch.summed(tokens, activations), tokens)
        return moments

    def _compare(
        self, branch: Branch, influence: Influence, whole: list[Tokens], stream: list[Tokens]
    ) -> tuple[Moments, Callable[[Tensor, Tensor, Tensor], float]]:
        """The moments, and the loss of a refit on the batches that are held out. Also moves `whole` past the branch."""
        moments = Moments(self._runtime)
        held_out = []
        for place, tokens in enumerate(stream):
            target = branch.summed(whole[place])
            rows, weights = influence.sample(self._kinds[place])
            sampled, activations = branch.at_rows(tokens, rows)
            if place < len(stream) - self._count(_HELD_OUT):
                moments.add(activations, target[rows] - branch.summed(sampled, activations), weights)
            else:
                held_out.append((activations, target[rows] - sampled.hidden, weights))
            whole[place] = branch.finished(target, tokens)
        inputs, wanted, weights = map(torch.cat, zip(*held_out, strict=True))

        def loss(is_kept: Tensor, matrix: Tensor, bias: Tensor) -> float:
            with self._runtime.autocast():
                errors = (wanted - F.linear(inputs[:, is_kept], matrix, bias)) @ influence.metric.T
            return float(errors.float().square().sum(1) @ weights)

        return moments, loss

    def _embeddings(self, batches: list[Tokens], first_branch: int) -> Tensor:
        for branch in self._branches[first_branch:]:
            batches = list(map(branch, batches))
        return torch.cat([embeddings_from(self._tower, tokens, self._runtime) for tokens in batches])


def _survivors(order: Tensor, dropped: int) -> Tensor:
    return order.argsort() >= dropped
