"""Tuning the last matrix of the pooling head under a fixed linear head (Kumar et al., 2022), with a low rank."""

import torch
from torch import Tensor

from diptych.methods.classifier.examples import Change, Examples
from diptych.methods.classifier.heads import Linear, loss_of

_RANK = 16
_STEPS = 40
_BATCH = 256
_LEARNING_RATE = 3e-3


def tune_pooling(examples: Examples, rows: Tensor, head: Linear, seed: int) -> Change:
    assert examples.pooled is not None
    inputs, outputs = (values[0, rows] for values in examples.pooled)
    targets = examples.targets(rows)
    generator = torch.Generator().manual_seed(seed)
    # In these units, one learning rate fits every encoder.
    input_size = inputs.norm(dim=1).mean().clamp(min=1e-6)
    output_size = outputs.norm(dim=1).mean()
    down = (torch.randn(_RANK, inputs.shape[1], generator=generator) / 10).requires_grad_()
    up = torch.zeros(outputs.shape[1], _RANK, requires_grad=True)
    optimizer = torch.optim.Adam([down, up], _LEARNING_RATE)
    with torch.enable_grad():
        for _ in range(_STEPS):
            batch = torch.randperm(len(rows), generator=generator)[:_BATCH]
            embeddings = Change(down / input_size, up * output_size).embeddings(inputs[batch], outputs[batch])
            optimizer.zero_grad()
            loss_of(head(embeddings), targets[batch], examples.is_multi_label).mean().backward()
            optimizer.step()
    return Change(down.detach() / input_size, up.detach() * output_size)
