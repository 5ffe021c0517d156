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
    no_repeat: int = 0  # No n-gram of this size comes twice.
    prompt: tuple[int, ...] = ()  # which the stepper has already read

    def applied(self, logits: Tensor, written: Tensor) -> Tensor:
        """Log-probabilities [B,W,V], and minus infinity for what may not follow `written` [B,W,L]."""
        scores = logits.float().log_softmax(2)
        length = written.shape[2]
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
    active = list(range(len(logits)))
    written = _prompted(rules, logits)
    sums = torch.zeros(len(logits), 1, device=logits.device)
    finished: list[list[Hypothesis]] = [[] for _ in active]
    while True:
        scores = rules.applied(logits, written)
        top_scores, tokens = scores.topk(min(beams + 1, scores.shape[2]), dim=2)
        candidates = (top_scores + sums[:, :, None]).flatten(1)
        # Twice as many as there are beams, since each beam may end.
        totals, places = candidates.topk(min(2 * beams, candidates.shape[1]), dim=1)
        tokens = tokens.flatten(1).gather(1, places)
        parents = places // top_scores.shape[2]
        divisor = (written.shape[2] - len(rules.prompt) + 1) ** length_penalty
        ends = tokens == rules.end
        rows, ranks = (ends & totals.isfinite())[:, :beams].nonzero(as_tuple=True)
        ended_ids = written[rows, parents[rows, ranks]].tolist()
        ended_totals = totals[rows, ranks].tolist()
        for row, ids, total in zip(rows.tolist(), ended_ids, ended_totals, strict=True):
            hypotheses = [*finished[active[row]], Hypothesis(ids, total / divisor)]
            finished[active[row]] = sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)[:beams]
        sums, best = totals.masked_fill(ends, -torch.inf).topk(min(beams, totals.shape[1]), dim=1)
        tokens = tokens.gather(1, best)
        parents = parents.gather(1, best)
        written = torch.cat([written.take_along_dim(parents[:, :, None], dim=1), tokens[:, :, None]], dim=2)
        to_beat = [finished[index][-1].score if len(finished[index]) == beams else -torch.inf for index in active]
        continuing = [row for row, total in enumerate(sums[:, 0].tolist()) if total / divisor > to_beat[row]]
        if not continuing:
            return finished
        if len(continuing) < len(active):
            kept = torch.tensor(continuing, device=sums.device)
            stepper.keep(kept)
            sums = sums[kept]
            tokens = tokens[kept]
            parents = parents[kept]
            written = written[kept]
            active = [active[row] for row in continuing]
        logits = stepper.step(tokens, parents)


def sample(stepper: Stepper, rules: Rules, draws: Tensor, temperature: float, top_p: float) -> list[list[int]]:
    """`draws` [B,max_length+1] are uniform numbers, so that a sequence does not depend on its batch."""
    logits = stepper.first()
    active = torch.arange(len(logits), device=logits.device)
    written = _prompted(rules, logits)
    finished: list[list[int]] = [[] for _ in range(len(logits))]
    while True:
        step_draws = draws.to(logits.device)[active, written.shape[2]]
        tokens = drawn_tokens(rules.applied(logits, written)[:, 0], step_draws, temperature, top_p)[:, None]
        ends = tokens[:, 0] == rules.end
        for sequence, ids in zip(active[ends].tolist(), written[ends, 0].tolist(), strict=True):
            finished[sequence] = ids
        if ends.all() or written.shape[2] >= rules.max_length:
            return finished
        if ends.any():
            kept = (~ends).nonzero()[:, 0]
            stepper.keep(kept)
            tokens = tokens[kept]
            written = written[kept]
            active = active[kept]
        written = torch.cat([written, tokens[:, :, None]], dim=2)
        logits = stepper.step(tokens, torch.zeros_like(tokens))


def drawn_tokens(logits: Tensor, draws: Tensor, temperature: float, top_p: float) -> Tensor:
    """[B,V] and uniform numbers [B] -> [B]"""
    probabilities, order = (logits / temperature).softmax(1).sort(1, descending=True)
    before = F.pad(probabilities.cumsum(1), (1, 0))[:, :-1]
    nucleus = (before < top_p) & (probabilities > 0)
    drawn = draws[:, None] * (probabilities * nucleus).sum(1, keepdim=True)
    return order.gather(1, ((before <= drawn) & nucleus).sum(1, keepdim=True).clamp(min=1) - 1)[:, 0]


def _prompted(rules: Rules, logits: Tensor) -> Tensor:
    return torch.tensor(rules.prompt, dtype=torch.long, device=logits.device).expand(len(logits), 1, -1)
