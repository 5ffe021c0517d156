"""Whether a vision-language model's reply begins with the IMG tokens: a linear head on its state at that place."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.methods.ground.inference import GroundedInference
from diptych.methods.ground.network import INTENTS
from diptych.methods.ground.requests import labelled_messages

_PENALTY = 0.02
_ITERATIONS = 100


def intent_logits(model: GroundedInference, texts: Sequence[str]) -> Tensor:
    """[n,INTENTS]"""
    head = model.network.intents.cpu()
    return F.linear(_states(model, texts), head[:, :-1], head[:, -1])


def fit_intents(model: GroundedInference, captions: Sequence[str]) -> None:
    """Those states depend on nothing that is trained, so this is a logistic regression, solved once."""
    texts, intents = zip(*labelled_messages(captions), strict=True)
    states = _states(model, texts)
    mean = states.mean(0)
    deviation = states.std(0).clamp(min=1e-6)
    standardised = F.pad((states - mean) / deviation, (0, 1), value=1.0)
    head = torch.zeros(INTENTS, standardised.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([head], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = F.cross_entropy(standardised @ head.T, torch.tensor(intents)) + _PENALTY * head[:, :-1].square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    weight = head.detach()[:, :-1] / deviation
    model.network.intents.copy_(torch.cat([weight, (head.detach()[:, -1] - weight @ mean)[:, None]], dim=1))


def _states(model: GroundedInference, texts: Sequence[str]) -> Tensor:
    return model.through(lambda states: states[:, 0], model.text_contexts(texts), range(-1, 0))
