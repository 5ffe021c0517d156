"""Weighing heads by the likelihood of held-out labels, which also calibrates the sum (Wolpert, 1992).

Shapes: n images, C classes, H heads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from diptych.methods.classifier.heads import (
    CENTRED_NAMES,
    DISCRIMINANT,
    LOGISTIC,
    NAMES,
    OFFSET,
    PRIOR,
    Heads,
    Key,
    Linear,
    loss_of,
)

MIX = "a mix of discriminant, regression and names"
CANDIDATES = {
    "zero-shot": (NAMES, OFFSET),
    "Gaussian discriminant with the names": (DISCRIMINANT, NAMES, CENTRED_NAMES, PRIOR, OFFSET),
    "logistic regression": (LOGISTIC, PRIOR),
    MIX: (DISCRIMINANT, LOGISTIC, NAMES, CENTRED_NAMES, PRIOR, OFFSET),
}
# Few rows leave the weights near these.
_USUAL_WEIGHTS = {NAMES: 0.5, CENTRED_NAMES: 0.5, DISCRIMINANT: 1.7, LOGISTIC: 0.4, PRIOR: 0.5, OFFSET: 0.5}
_USUAL_SETTINGS = {DISCRIMINANT: 3.0, LOGISTIC: 0.01}
_SPREAD_OF_WEIGHTS = 1.0
_TRUST_IN_NAMES = 0.8  # beside examples that cannot be validated, of the weight that they have alone
HeldOut = Mapping[Key, Tensor]  # [n,C] each head's scores


@dataclass(frozen=True)
class Mix:
    name: str
    weights: dict[Key, float]
    loss: float = 0.0  # for each held-out image
    score: float = 0.0  # top-1 accuracy, or F1, in percent
    is_tuned: bool = False  # whether its heads stand on a tuned pooling head

    def of(self, heads: Heads) -> Linear:
        weighted = [(weight * heads[key].weight, weight * heads[key].bias) for key, weight in self.weights.items()]
        return Linear(*(torch.stack(parts).sum(0) for parts in zip(*weighted, strict=True)))


def fit_candidates(scores: HeldOut, targets: Tensor, is_multi_label: bool, names: Sequence[str]) -> list[Mix]:
    """Each family of heads enters at the setting under which it is best alone."""

    def mixed(name: str, keys: Sequence[Key]) -> Mix:
        return _fit(name, {key: scores[key] for key in keys}, targets, is_multi_label)

    constants = [key for key in scores if key[0] in (PRIOR, OFFSET)]
    best: dict[str, Key] = {}
    for family in dict.fromkeys(key[0] for key in scores):
        keys = [key for key in scores if key[0] == family]
        best[family] = min(keys, key=lambda key: mixed("", [key, *constants]).loss) if len(keys) > 1 else keys[0]
    offered = [name for name in names if CANDIDATES[name][0] in best]
    return [mixed(name, [best[family] for family in CANDIDATES[name] if family in best]) for name in offered]


def unvalidated_mix(scores: HeldOut, targets: Tensor, is_multi_label: bool) -> Mix:
    """From the training rows' own scores. These flatter every head but the names', so the others get usual weights."""
    weights = {key: _USUAL_WEIGHTS[key[0]] for key in scores if key[1] == _USUAL_SETTINGS.get(key[0], 0)}
    if names := {key: scores[key] for key in scores if key[0] in (NAMES, CENTRED_NAMES)}:
        constants = {key: scores[key] for key in scores if key[0] in (PRIOR, OFFSET)}
        alone = _fit("", names | constants, targets, is_multi_label).weights
        weights |= {key: _TRUST_IN_NAMES * alone[key] for key in names}
    return Mix("a mix at the usual weights", weights)


def _fit(name: str, scores: HeldOut, targets: Tensor, is_multi_label: bool) -> Mix:
    stacked = torch.stack(list(scores.values()), dim=2)  # [n,C,H]
    usual = torch.tensor([_USUAL_WEIGHTS[family] for family, _ in scores])
    # A few rows that are all right prove no certainty (Platt, 1999).
    smoothed = targets.lerp(torch.tensor(0.5 if is_multi_label else 1 / targets.shape[1]), 1 / (len(targets) + 2))
    roots = usual.sqrt().requires_grad_()  # No weight is negative.
    solver = torch.optim.LBFGS([roots], max_iter=25, tolerance_change=1e-5, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        weights = roots.square()
        surprise = ((weights - usual) / _SPREAD_OF_WEIGHTS).square().sum() / 2
        total = (loss_of(stacked @ weights, smoothed, is_multi_label).sum() + surprise) / len(targets)
        total.backward()
        return total

    solver.step(objective)
    weights = roots.detach().square()
    logits = stacked @ weights
    if is_multi_label:
        is_given = logits > 0
        hits = 2 * (is_given * targets).sum(1) / (is_given.sum(1) + targets.sum(1)).clamp(min=1)
    else:
        hits = (targets.gather(1, logits.argmax(1, keepdim=True)) > 0).float()
    loss = float(loss_of(logits, targets, is_multi_label).mean())
    return Mix(name, dict(zip(scores, weights.tolist(), strict=True)), loss, 100 * float(hits.mean()))
