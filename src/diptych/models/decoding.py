"""From a decoder's logits to sequences: beam search, greedy search and sampling.

Shapes: B sequences, W beams, V tokens in the vocabulary, L tokens so far.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F


class Stepper(Protocol):
    def first(self) -> Tensor:
        """[B,1,V] logits of the first token to choose."""

    def step(self, tokens: Tensor, parents: Tensor) -> Tensor:
        """[B,W] tokens, each of which continues one of the last step's beams -> [B,W,V] logits."""

    def keep(self, sequences: Tensor) -> None:
        """Go on with these of the B alone."""


@dataclass(frozen=True)
class Rules:
    """Lengths count the prompt's tokens, and not the end token."""

    end: int
    min_length: int
    max_length: int
    no_repeat: int = 0  # No run of this many tokens comes twice.
    prompt: tuple[int, ...] = ()  # which the stepper has already read

    def applied(self, logits: Tensor, written: Tensor) -> Tensor:
        """Log-probabilities [B,W,V], and minus infinity for what may not follow `written` [B,W,L]."""
        scores, length = logits.float().log_softmax(2), written.shape[2]
        ending = scores[:, :, self.end].clone()
        if length >= self.max_length:
            scores.fill_(-torch.inf)
        elif 0 < self.no_repeat <= length:
            runs = written.unfold(2, self.no_repeat, 1)  # [B,W,runs,n]
            repeats = (runs[..., :-1] == written[:, :, None, length - self.no_repeat + 1 :]).all(3)
            scores.scatter_add_(2, runs[..., -1], torch.where(repeats, -torch.inf, 0.0))
        if length < min(self.min_length, self.max_length):
            scores[:, :, self.end] = -torch.inf
            ending = ending.masked_fill(scores.amax(2).isfinite(), -torch.inf)  # unless nothing else is left
        scores[:, :, self.end] = ending
        return scores


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]  # with the prompt, and without the end token
    score: float


def beam_search(stepper: Stepper, rules: Rules, beams: int, length_penalty: float) -> list[list[Hypothesis]]:
    """Each sequence's best `beams`, best first, by log-probability over length to the penalty. One beam is greedy."""
    logits = stepper.first()
    open_ones, written = list(range(len(logits))), _prompted(rules, logits)
    sums = torch.zeros(len(logits), 1, device=logits.device)
    finished: list[list[Hypothesis]] = [[] for _ in open_ones]
    while True:
        # Twice as many as there are beams, since each beam may end.
        scores = rules.applied(logits, written)
        own, tokens = scores.topk(min(beams + 1, scores.shape[2]), dim=2)
        totals, places = (own + sums[:, :, None]).flatten(1).topk(min(2 * beams, own[0].numel()), dim=1)
        tokens, parents = tokens.flatten(1).gather(1, places), places // own.shape[2]
        divisor, ends = (written.shape[2] - len(rules.prompt) + 1) ** length_penalty, tokens == rules.end
        rows, ranks = (ends & totals.isfinite())[:, :beams].nonzero(as_tuple=True)
        ended = rows.tolist(), written[rows, parents[rows, ranks]].tolist(), totals[rows, ranks].tolist()
        for row, ids, total in zip(*ended, strict=True):
            hypotheses = [*finished[open_ones[row]], Hypothesis(ids, total / divisor)]
            finished[open_ones[row]] = sorted(hypotheses, key=lambda one: -one.score)[:beams]
        sums, best = totals.masked_fill(ends, -torch.inf).topk(min(beams, totals.shape[1]), dim=1)
        tokens, parents = tokens.gather(1, best), parents.gather(1, best)
        written = torch.cat([written.take_along_dim(parents[:, :, None], dim=1), tokens[:, :, None]], dim=2)
        bars = [finished[one][-1].score if len(finished[one]) == beams else -torch.inf for one in open_ones]
        going = [row for row, total in enumerate(sums[:, 0].tolist()) if total / divisor > bars[row]]
        if not going:
            return finished
        if len(going) < len(open_ones):
            stepper.keep(kept := torch.tensor(going, device=sums.device))
            sums, tokens, parents, written = sums[kept], tokens[kept], parents[kept], written[kept]
            open_ones = [open_ones[row] for row in going]
        logits = stepper.step(tokens, parents)


def sample(stepper: Stepper, rules: Rules, draws: Tensor, temperature: float, top_p: float) -> list[list[int]]:
    """`draws` [B,max_length+1] are uniform numbers, so that a sequence does not depend on its batch."""
    logits = stepper.first()
    open_ones, written = torch.arange(len(logits), device=logits.device), _prompted(rules, logits)
    finished: list[list[int]] = [[] for _ in range(len(logits))]
    while True:
        own = draws.to(logits.device)[open_ones, written.shape[2]]
        tokens = drawn_tokens(rules.applied(logits, written)[:, 0], own, temperature, top_p)[:, None]
        ends = tokens[:, 0] == rules.end
        for sequence, ids in zip(open_ones[ends].tolist(), written[ends, 0].tolist(), strict=True):
            finished[sequence] = ids
        if ends.all() or written.shape[2] >= rules.max_length:
            return finished
        if ends.any():
            stepper.keep(kept := (~ends).nonzero()[:, 0])
            tokens, written, open_ones = tokens[kept], written[kept], open_ones[kept]
        written = torch.cat([written, tokens[:, :, None]], dim=2)
        logits = stepper.step(tokens, torch.zeros_like(tokens))


def drawn_tokens(logits: Tensor, draws: Tensor, temperature: float, top_p: float) -> Tensor:
    """[B,V] and uniform numbers [B] -> [B]"""
    chances, order = (logits / temperature).softmax(1).sort(1, descending=True)
    before = F.pad(chances.cumsum(1), (1, 0))[:, :-1]
    nucleus = (before < top_p) & (chances > 0)
    drawn = draws[:, None] * (chances * nucleus).sum(1, keepdim=True)
    return order.gather(1, ((before <= drawn) & nucleus).sum(1, keepdim=True).clamp(min=1) - 1)[:, 0]


def _prompted(rules: Rules, logits: Tensor) -> Tensor:
    return torch.tensor(rules.prompt, dtype=torch.long, device=logits.device).expand(len(logits), 1, -1)
