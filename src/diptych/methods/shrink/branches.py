"""A tower as a row of branches on a residual stream, to be run and studied one at a time."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from diptych.models.attention import Attention
from diptych.models.layout import Layout, Tokens
from diptych.models.mlp import Mlp
from diptych.models.runtime import Runtime
from diptych.models.tower import Tower
from diptych.models.transformer import Block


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

    def summed(self, tokens: Tokens, activations: Tensor | None = None) -> Tensor:
        """The stream plus the branch's output."""
        if self.module is None:
            return tokens.hidden if self.leftover is None else tokens.hidden + self.leftover
        activations = self.activations(tokens) if activations is None else activations
        with self.runtime.autocast():
            return tokens.hidden + self.out(activations)

    def at_rows(self, tokens: Tokens, rows: Tensor) -> tuple[Tokens, Tensor]:
        """Some tokens, and their activations. Only attention has to compute the others."""
        picked = Tokens(tokens.hidden[rows], Layout(len(rows), 1))
        if isinstance(self.module, Attention):
            return picked, self.activations(tokens)[rows]
        return picked, self.activations(picked)

    def cut(self, is_kept: Tensor, matrix: Tensor, bias: Tensor) -> "Branch":
        """With only these inputs of `out`, and a new `out`."""
        kept = is_kept.nonzero()[:, 0]
        if not len(kept):
            return replace(self, module=None, leftover=bias)
        assert self.module is not None
        module = copy.deepcopy(self.module, {id(parameter): parameter for parameter in self.module.parameters()})
        first, out = (module.qkv, module.out) if isinstance(module, Attention) else (module.up, module.down)
        rows = is_kept.repeat(len(first.weight) // len(is_kept))
        first.weight = nn.Parameter(first.weight[rows], requires_grad=False)
        first.bias = nn.Parameter(first.bias[rows], requires_grad=False)
        out.weight = nn.Parameter(matrix, requires_grad=False)
        out.bias = nn.Parameter(bias, requires_grad=False)
        if isinstance(module, Attention):
            module.heads = len(kept) // self.group
        return replace(self, module=module)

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


def embeddings_from(tower: Tower[Any], tokens: Tokens, runtime: Runtime) -> Tensor:
    """From the stream after the last branch to unit embeddings."""
    if tower.pooled_token is not None:
        picked = tokens.layout.pick(tokens.hidden, tower.pooled_token)
        tokens = Tokens(picked, Layout(len(picked), 1))
    with runtime.autocast():
        return tower(tokens, start=tower.depth).hidden
