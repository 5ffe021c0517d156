"""A tower as a row of branches on a residual stream, to be run and studied one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.models.attention import Attention
from diptych.models.layout import Tokens
from diptych.models.mlp import Mlp
from diptych.models.runtime import Runtime
from diptych.models.tower import Tower
from diptych.models.transformer import Block

TOKEN_POWER = 0.5
_LEAST_WEIGHT = 0.05  # of a token or a direction, against the mean


@dataclass(frozen=True)
class Branch:
    module: Attention | Mlp | None
    norm: nn.Module
    leftover: Tensor | None  # the bias of an empty branch
    post_norm: bool
    runtime: Runtime

    @property
    def out(self) -> nn.Linear:
        assert self.module is not None
        return self.module.out if isinstance(self.module, Attention) else self.module.down

    @property
    def group(self) -> int:
        """Inputs of `out` that can only be dropped together."""
        return self.module.head_width if isinstance(self.module, Attention) else 1

    def activations(self, tokens: Tokens) -> Tensor:
        source = tokens.hidden if self.post_norm else self.norm(tokens.hidden)
        with self.runtime.autocast():
            if isinstance(self.module, Attention):
                return self.module.activations(source, tokens.layout)
            assert self.module is not None
            return self.module.activations(source)

    def summed(
        self, tokens: Tokens, activations: Tensor | None = None, out: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """The stream plus the branch's output; `out` stands in for the output matrix and its bias."""
        if self.module is None:
            return tokens.hidden if self.leftover is None else tokens.hidden + self.leftover
        activations = self.activations(tokens) if activations is None else activations
        with self.runtime.autocast():
            return tokens.hidden + F.linear(activations, *(out or (self.out.weight, self.out.bias)))

    def finished(self, summed: Tensor, tokens: Tokens) -> Tokens:
        return Tokens(self.norm(summed) if self.post_norm else summed, tokens.layout)

    def __call__(self, tokens: Tokens) -> Tokens:
        return self.finished(self.summed(tokens), tokens)


def branches_of(tower: Tower[Any], runtime: Runtime) -> list[Branch]:
    """Each layer's attention, then its MLP."""
    branches = []
    for block in tower.transformer.blocks:
        assert isinstance(block, Block)
        branches.append(Branch(block.attention, block.attention_norm, block.attention_bias, block.post_norm, runtime))
        branches.append(Branch(block.mlp, block.mlp_norm, block.mlp_bias, block.post_norm, runtime))
    return branches


@torch.no_grad()
def first_tokens(tower: Tower[Any], inputs: Any, runtime: Runtime) -> Tokens:
    with runtime.autocast():
        return tower(inputs, stop=0)


def vectors_from(tower: Tower[Any], tokens: Tokens, runtime: Runtime) -> Tensor:
    """From the stream after the last branch to unit vectors."""
    if tower.pooled_token is not None:
        picked = tokens.layout.pick(tokens.hidden, tower.pooled_token)
        tokens = Tokens(picked, type(tokens.layout)(len(picked), 1))
    with runtime.autocast():
        return tower(tokens, start=tower.depth).hidden


@dataclass(frozen=True)
class Influence:
    """How much an error after one branch moves the tower's output."""

    tokens: list[Tensor]  # for each batch, [N] with a mean of about 1
    metric: Tensor  # [D,D]: an error e costs |metric·e|²


def measure_influence(
    tower: Tower[Any], batches: Sequence[Tokens], runtime: Runtime, advance: Callable[[], None]
) -> list[Influence]:
    """From the gradient of a random direction of each vector. Padding, for one, counts for little this way."""
    branches = branches_of(tower, runtime)
    width = batches[0].hidden.shape[1]
    norms: list[list[Tensor]] = [[] for _ in branches]
    products = torch.zeros(len(branches), width, width, device=runtime.device)
    for tokens in batches:
        with torch.enable_grad():
            tokens, sums = Tokens(tokens.hidden.detach().requires_grad_(), tokens.layout), []
            for branch in branches:
                sums.append(branch.summed(tokens))
                tokens = branch.finished(sums[-1], tokens)
            vectors = vectors_from(tower, tokens, runtime)
            gradients = torch.autograd.grad(vectors, sums, torch.randn(vectors.shape).to(vectors))
        for found, product, gradient in zip(norms, products, gradients, strict=True):
            found.append(gradient.square().sum(1) ** TOKEN_POWER)
            with runtime.autocast():
                product += gradient.T @ gradient
        advance()
    influences = []
    for found, product in zip(norms, products, strict=True):
        mean = torch.cat(found).mean().clamp(min=1e-30)
        product = product.double().cpu() / product.diagonal().mean().clamp(min=1e-30).item()
        # The second term outweighs the rounding of the products, which may be bf16.
        floor = torch.diag(_LEAST_WEIGHT * (1 + product.diagonal()))
        metric = torch.linalg.cholesky_ex(product + floor).L.T.float().to(runtime.device)
        influences.append(Influence([one / mean + _LEAST_WEIGHT for one in found], metric))
    return influences
