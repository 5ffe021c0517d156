"""A pruned tower as one of equal layers whose heads fill its width, computing the same function.

Shapes: width D, H heads of width d, U MLP neurons.
"""

import math
from typing import TypeVar

import torch
from torch import Tensor

from diptych.exporters.target import refusal
from diptych.models.config import ImageTowerConfig, LayerConfig, TextTowerConfig, TransformerConfig, uniform_layers
from diptych.models.dual_encoder import Weights

Config = TypeVar("Config", ImageTowerConfig, TextTowerConfig)

# What adds to the residual stream, with the axis that has its channels.
_WRITERS = {"words": 1, "positions": 1, "class_token": 0, "patches.weight": 0, "patches.bias": 0} | {
    f"{layer}.{part}": 0 for layer in ("attention.out", "mlp.down") for part in ("weight", "bias")
}


def pad_tower(config: Config, weights: Weights, library: str) -> tuple[Config, Weights]:
    """For pre-norm towers with learned positions and no layer scale."""
    old = config.transformer
    pooler = pooled_width = None
    if isinstance(config, ImageTowerConfig) and config.pooling == "attention":
        pooler = config.pooler or old.layers[-1]
        pooled_width = config.pooler_width or old.width
    new = _even_shape(old, pooler, pooled_width, library)
    weights = dict(weights)
    for number, layer in enumerate(old.layers):
        block = f"transformer.blocks.{number}"
        _add_empty_branches(weights, block, old.width, layer)
        _pad_branches(weights, block, layer, old, new)
    changes: dict[str, object] = {"transformer": new}
    if pooler is not None:
        _pad_branches(weights, "pooler", pooler, old, new)
        changes |= {"pooler": new.layers[0], "pooler_width": None}
    if new.width > old.width:
        weights = {name: _widened(name, tensor, old.width, new.width) for name, tensor in weights.items()}
    return config.model_copy(update=changes), weights


def _even_shape(
    old: TransformerConfig, pooler: LayerConfig | None, pooled_width: int | None, library: str
) -> TransformerConfig:
    layers = list(old.layers)
    if pooler:
        layers.append(pooler)
    heads = max(1, *(layer.heads for layer in layers))
    neurons = max(1, *(layer.mlp_width for layer in layers))
    # Both libraries have a pooler as wide as the blocks, and its output is the embedding.
    width = pooled_width or old.width
    if pooled_width is None and not old.input_norm:
        width = old.head_width * max(heads, math.ceil(width / old.head_width))
    # The output of an input norm cannot be centred, which widening relies on.
    if width < old.width or (width > old.width and old.input_norm):
        raise refusal(library, f"its blocks are {old.width} wide and its pooler {width}")
    head_width = next((size for size in range(old.head_width, width // heads + 1) if width % size == 0), None)
    if head_width is None:
        raise refusal(
            library,
            f"a tower's width of {width} does not divide into {heads} or more heads of {old.head_width} or more "
            "channels, and this tower cannot be widened exactly",
        )
    even = uniform_layers(len(old.layers), width // head_width, neurons)
    return old.model_copy(update={"width": width, "head_width": head_width, "layers": even})


def _add_empty_branches(weights: Weights, block: str, width: int, layer: LayerConfig) -> None:
    for branch, size, first, last in (("attention", layer.heads, "qkv", "out"), ("mlp", layer.mlp_width, "up", "down")):
        if not size:
            name = f"{block}.{branch}"
            weights[f"{name}_norm.weight"] = torch.ones(width)
            weights[f"{name}_norm.bias"] = torch.zeros(width)
            weights[f"{name}.{first}.weight"] = torch.zeros(0, width)
            weights[f"{name}.{first}.bias"] = torch.zeros(0)
            weights[f"{name}.{last}.weight"] = torch.zeros(width, 0)
            weights[f"{name}.{last}.bias"] = weights.pop(f"{name}_bias", torch.zeros(width))


def _pad_branches(
    weights: Weights, block: str, layer: LayerConfig, old: TransformerConfig, new: TransformerConfig
) -> None:
    old_heads = (layer.heads, old.head_width)
    new_heads = (new.layers[0].heads, new.head_width)
    for part in ("weight", "bias"):
        qkv = weights[f"{block}.attention.qkv.{part}"].unflatten(0, (3, *old_heads))
        qkv = _padded(qkv, 1, *new_heads)  # [3,H,d,...]
        qkv[0] *= math.sqrt(new.head_width / old.head_width)  # Scores are divided by the root of d.
        weights[f"{block}.attention.qkv.{part}"] = qkv.flatten(0, 2)
        weights[f"{block}.mlp.up.{part}"] = _padded(weights[f"{block}.mlp.up.{part}"], 0, new.layers[0].mlp_width)
    out = weights[f"{block}.attention.out.weight"].unflatten(1, old_heads)  # [D,H,d]
    weights[f"{block}.attention.out.weight"] = _padded(out, 1, *new_heads).flatten(1)
    weights[f"{block}.mlp.down.weight"] = _padded(weights[f"{block}.mlp.down.weight"], 1, new.layers[0].mlp_width)


def _widened(name: str, tensor: Tensor, old: int, new: int) -> Tensor:
    """Zero channels alone would change each LayerNorm's mean and variance.

    A norm ignores the stream's mean, so everything that adds to the stream is centred, and the zeros leave that
    mean at zero. Stretching the stream by the root of new/old restores the variance, and the gains undo the stretch.
    """
    stretch = math.sqrt(new / old)
    if name.startswith("pooler."):  # Its output has the new width already.
        return _padded(tensor, tensor.ndim - 1, new) if name.endswith(("query", "qkv.weight")) else tensor
    for ending, axis in _WRITERS.items():
        if name.endswith(ending):
            return _padded(stretch * (tensor - tensor.mean(axis, keepdim=True)), axis, new)
    if name.endswith(("norm.weight", "norm.bias")):
        return _padded(tensor / stretch if name.endswith("weight") else tensor, 0, new)
    return _padded(tensor, 1, new) if name.endswith("weight") else tensor


def _padded(tensor: Tensor, first_axis: int, *sizes: int) -> Tensor:
    """A copy, with zeros appended to reach `sizes` on the axes from `first_axis` on."""
    shape = (*tensor.shape[:first_axis], *sizes, *tensor.shape[first_axis + len(sizes) :])
    padded = tensor.new_zeros(shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded
