"""Which tokens and directions of the residual stream matter to a tower's embeddings, after each branch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diptych.methods.shrink.branches import branches_of, embeddings_from
from diptych.models.config import TextTowerConfig
from diptych.models.layout import Tokens
from diptych.models.runtime import Runtime
from diptych.models.tower import Tower

_CONTENT, _PADDING, _POOLED = _KINDS = range(3)
_LEAST_WEIGHT = 0.05  # of a token or a direction, against the mean
_SAMPLED = 0.3  # of the tokens; neighbours are much alike, so the time is better spent on more samples
_FEWEST_PER_CHANNEL = 16  # tokens, where there are that many


@dataclass(frozen=True)
class Influence:
    weights: Tensor  # of each kind of token, with a mean over the tokens of about 1
    metric: Tensor  # [D,D]: an error e costs |metric·e|²
    sampled: float  # about the fraction of the tokens that is drawn

    def sample(self, kinds: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens drawn by their weight, and the weights that make up for the drawing."""
        weights = self.weights[kinds]
        chances = (self.sampled * weights).clamp(max=1)
        chances[0] = 1  # never none
        rows = (torch.rand(len(kinds)) < chances).nonzero()[:, 0]
        return rows.to(self.metric.device), (weights / chances)[rows].to(self.metric.device)


def token_kinds(tower: Tower[Any], inputs: Any, tokens: Tokens) -> Tensor:
    kinds = torch.full((len(tokens.hidden),), _CONTENT)
    if isinstance(tower.config, TextTowerConfig) and tower.config.attends_to_padding:
        kinds[inputs.ids.flatten() == tower.config.rules.pad_id] = _PADDING
    if tower.pooled_token is not None:
        places = torch.arange(len(kinds), device=tokens.hidden.device)[:, None]
        kinds[tokens.layout.pick(places, tower.pooled_token)[:, 0].cpu()] = _POOLED
    return kinds


def measure_influence(
    tower: Tower[Any], batches: Sequence[Tokens], kinds: Sequence[Tensor], runtime: Runtime
) -> list[Influence]:
    """From the gradient of a random direction of each embedding."""
    branches = branches_of(tower, runtime)
    width = batches[0].hidden.shape[1]
    products = torch.zeros(len(branches), width, width, device=runtime.device)
    norms = torch.zeros(len(branches), len(_KINDS))
    counts = torch.zeros(len(_KINDS))
    for tokens, batch_kinds in zip(batches, kinds, strict=False):
        with torch.enable_grad():
            tokens = Tokens(tokens.hidden.detach().requires_grad_(), tokens.layout)
            sums = []
            for branch in branches:
                sums.append(branch.summed(tokens))
                tokens = branch.finished(sums[-1], tokens)
            embeddings = embeddings_from(tower, tokens, runtime)
            gradients = torch.autograd.grad(embeddings, sums, torch.randn(embeddings.shape).to(embeddings))
        counts += batch_kinds.bincount(minlength=len(_KINDS))
        for norm, product, gradient in zip(norms, products, gradients, strict=True):
            # Lengths and not their squares, so that a few tokens with huge gradients do not decide alone.
            lengths = gradient.norm(dim=1)
            norm.index_add_(0, batch_kinds, lengths.cpu())
            scaled = gradient * lengths.clamp(min=1e-30).rsqrt()[:, None]
            product.addmm_(scaled.T, scaled)
    influences = []
    sampled = max(_SAMPLED, _FEWEST_PER_CHANNEL * width / sum(map(len, kinds)))
    for norm, product in zip(norms, products, strict=True):
        weights = norm / counts.clamp(min=1) / (norm.sum() / counts.sum()).clamp(min=1e-30) + _LEAST_WEIGHT
        product = product.cpu() / product.diagonal().mean().clamp(min=1e-30).item()
        metric = torch.linalg.cholesky_ex(product + _LEAST_WEIGHT * torch.eye(width)).L.T.to(runtime.device)
        influences.append(Influence(weights, metric, sampled))
    return influences
