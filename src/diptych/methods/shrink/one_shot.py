"""Pruning without a gradient step: measure what each branch can spare, then cut and refit them in order."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diptych import console
from diptych.methods.shrink.allocation import Curve
from diptych.methods.shrink.branches import Branch, branches_of, first_tokens, measure_influence, vectors_from
from diptych.methods.shrink.fusing import TowerParts, fuse, parts_of
from diptych.methods.shrink.surgeon import Moments
from diptych.models.gates import LayerGates, TowerGates
from diptych.models.layout import Tokens
from diptych.models.runtime import Runtime
from diptych.models.tower import Tower

# Of the batches: those from which each branch's errors are predicted, and those on which they are tried out.
_SURVEYED, _TRIED = 1 / 4, 1 / 16
_MOST_SURVEYED, _MOST_TRIED = 16, 3


class Surgery:
    """One tower with its calibration batches. The tower itself is never changed."""

    def __init__(self, name: str, tower: Tower[Any], inputs: Sequence[Any], runtime: Runtime) -> None:
        self._name, self._runtime = name, runtime
        self._tower = copy.deepcopy(tower).to(runtime.device).eval().requires_grad_(False)
        self._branches = branches_of(self._tower, runtime)
        self._batches = [first_tokens(self._tower, one, runtime) for one in inputs]
        with console.progress(f"Weighing the {name} tower's tokens", len(inputs), "batches") as meter:
            self._influences = measure_influence(self._tower, self._batches, runtime, meter.advance)

    @torch.no_grad()
    def survey(self, share: float) -> list[Curve]:
        """For each branch, the error in the vectors if it alone loses some parts.

        Least squares gives the curve's shape. Its height is measured, by running the tower with `share` of the parts.
        """
        stream = self._batches[: min(math.ceil(len(self._batches) * _SURVEYED), _MOST_SURVEYED)]
        tried = min(math.ceil(len(self._batches) * _TRIED), _MOST_TRIED)
        stream += self._batches[-tried:]
        right = self._vectors(stream[-tried:], 0)
        spread = float(right.var(0, correction=0).sum()) + 1e-6
        curves = []
        with console.progress(f"Measuring the {self._name} tower", len(self._branches), "branches") as meter:
            for number, (branch, influence) in enumerate(zip(self._branches, self._influences, strict=True)):
                meter.advance()
                if branch.module is None:
                    curves.append(Curve([0], [0.0]))
                    stream = list(map(branch, stream))
                    continue
                moments, unseen = Moments(self._runtime), stream[-tried:]
                for place, tokens in enumerate(stream):
                    activations = branch.activations(tokens)
                    if place < len(stream) - tried:
                        moments.add(activations, None, influence.tokens[place])
                    stream[place] = branch.finished(branch.summed(tokens, activations), tokens)
                fit = moments.fit(branch.out.weight, branch.out.bias)
                ranking = fit.rank(branch.group, influence.metric)
                point = max(1, round((1 - share) * (len(ranking.dropped) - 1)))
                out = fit.keeping(_survivors(ranking.order, ranking.dropped[point]).repeat_interleave(branch.group))
                cut = [branch.finished(branch.summed(tokens, out=out), tokens) for tokens in unseen]
                error = float((self._vectors(cut, number + 1) - right).square().sum(1).mean()) / spread
                height = error / max(ranking.errors[point], 1e-6 * ranking.errors[-1], 1e-30)
                kept = [ranking.dropped[-1] - dropped for dropped in ranking.dropped]
                curves.append(Curve(kept, [height * error for error in ranking.errors]))
        return curves

    @torch.no_grad()
    def prune(self, kept: Sequence[int]) -> tuple[TowerParts, list[Tensor]]:
        """Keep so many heads or units of each branch. Also ranks the survivors of each, the least needed first.

        Each branch is fitted to bring the pruned stream back to the whole tower's, so it mends earlier cuts too.
        """
        pruned = copy.deepcopy(self._tower)
        whole, stream, masks, orders = list(self._batches), list(self._batches), [], []
        steps = zip(self._branches, branches_of(pruned, self._runtime), self._influences, kept, strict=True)
        with console.progress(f"Pruning the {self._name} tower", len(kept), "branches") as meter:
            for branch, twin, influence, count in steps:
                order = torch.zeros(0, dtype=torch.long)
                if branch.module is None:
                    whole = list(map(branch, whole))
                else:
                    fit = self._compare(branch, whole, stream, influence.tokens).fit(branch.out.weight, branch.out.bias)
                    order = fit.rank(branch.group, influence.metric).order
                    matrix, bias = fit.keeping(_survivors(order, len(order) - count).repeat_interleave(branch.group))
                    twin.out.weight.copy_(matrix)
                    twin.out.bias.copy_(bias)
                for place, tokens in enumerate(stream):
                    stream[place] = twin(tokens)
                masks.append(_survivors(order, len(order) - count).float())
                orders.append(order[len(order) - count :].argsort().argsort().cpu())
                meter.advance()
        layers = [LayerGates(heads, units, torch.ones(2)) for heads, units in zip(masks[::2], masks[1::2], strict=True)]
        return fuse(parts_of(pruned), TowerGates(torch.ones(pruned.config.transformer.width), layers)), orders

    def _compare(self, branch: Branch, whole: list[Tokens], stream: list[Tokens], weights: list[Tensor]) -> Moments:
        """Also moves `whole` past the branch."""
        moments = Moments(self._runtime)
        for place, tokens in enumerate(stream):
            target, activations = branch.summed(whole[place]), branch.activations(tokens)
            moments.add(activations, target - branch.summed(tokens, activations), weights[place])
            whole[place] = branch.finished(target, tokens)
        return moments

    def _vectors(self, batches: list[Tokens], first_branch: int) -> Tensor:
        for branch in self._branches[first_branch:]:
            batches = list(map(branch, batches))
        return torch.cat([vectors_from(self._tower, tokens, self._runtime) for tokens in batches])


def _survivors(order: Tensor, dropped: int) -> Tensor:
    return order.argsort() >= dropped
