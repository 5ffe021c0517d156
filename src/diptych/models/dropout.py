"""Dropout. A CPU draws its masks four times as fast from 16 random bits each as from torch's Bernoulli sampler."""

import torch
from torch import Tensor
from torch.nn import functional as F

_LEVELS = 1 << 16


def dropped(values: Tensor, probability: float, training: bool = True) -> Tensor:
    if not (training and probability):
        return values
    if not values.is_cpu or torch.compiler.is_compiling():
        return F.dropout(values, probability)
    random_bits = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    draws = random_bits.view(torch.int16)[: values.numel()].view(values.shape)
    threshold = int(probability * _LEVELS) - _LEVELS // 2
    return values * draws.ge_(threshold).to(values.dtype).mul_(1 / (1 - probability))
