"""Transformers' layer settings and weight names, in our terms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diptych.models.config import Activation, TransformerConfig, uniform_layers
from diptych.models.dual_encoder import MAX_RESIDENT_BYTES, Weights

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "swiglu": "swiglu",
}
_OLD_NORM_PARTS = {"gamma": "weight", "beta": "bias"}


@dataclass(frozen=True)
class BlockNames:
    query_key_value: tuple[str, str, str]
    attention_out: str
    attention_norm: str
    mlp_up: str
    mlp_down: str
    mlp_norm: str


def transformer_config(settings: dict[str, Any], **layout: bool) -> TransformerConfig:
    width = settings["hidden_size"]
    heads = settings["num_attention_heads"]
    return TransformerConfig(
        width=width,
        head_width=width // heads,
        layers=uniform_layers(settings["num_hidden_layers"], heads, settings["intermediate_size"]),
        activation=ACTIVATIONS[settings["hidden_act"]],
        norm_eps=settings["layer_norm_eps"],
        **layout,
    )


def backbone(stored: Weights) -> Weights:
    """The weights without the prefix that a task head adds, and with today's names for norms."""
    weights = {}
    for name, tensor in stored.items():
        first, _, rest = name.partition(".")
        name = rest if first in ("vit", "dinov2", "bert", "roberta", "uniter") else name
        layer, _, part = name.rpartition(".")
        weights[f"{layer}.{_OLD_NORM_PARTS[part]}" if part in _OLD_NORM_PARTS else name] = tensor
    return weights


def block_weights(stored: Weights, prefix: str, names: BlockNames, depth: int) -> Weights:
    weights: Weights = {}
    for number in range(depth):
        theirs = f"{prefix}.{number}"
        ours = f"transformer.blocks.{number}"
        matrices = [stored[f"{theirs}.{name}.weight"] for name in names.query_key_value]
        biases = [stored.get(f"{theirs}.{name}.bias", torch.zeros(len(matrices[0]))) for name in names.query_key_value]
        weights[f"{ours}.attention.qkv.weight"] = torch.cat(matrices)
        weights[f"{ours}.attention.qkv.bias"] = torch.cat(biases)
        for target, name in (
            ("attention.out", names.attention_out),
            ("attention_norm", names.attention_norm),
            ("mlp.up", names.mlp_up),
            ("mlp.down", names.mlp_down),
            ("mlp_norm", names.mlp_norm),
        ):
            weights |= layer_weights(stored, f"{theirs}.{name}", f"{ours}.{target}")
    return weights


def layer_weights(stored: Weights, theirs: str, ours: str) -> Weights:
    return {f"{ours}.{part}": stored[f"{theirs}.{part}"] for part in ("weight", "bias")}


def patch_matrix(kernel: Tensor) -> Tensor:
    """A convolution's [D,3,p,p] as a matrix over patches whose colour comes last, as decoded images have it."""
    return kernel.permute(0, 2, 3, 1).flatten(1)


def patch_kernel(matrix: Tensor, side: int) -> Tensor:
    """The inverse of `patch_matrix`."""
    return matrix.unflatten(1, (side, side, 3)).permute(0, 3, 1, 2)


def prefixed(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": tensor for name, tensor in weights.items()}


def detached(weights: Weights, map_words: Callable[[], Tensor]) -> Weights:
    """Copies, so that the mapped file can be released, and can change without changing the model.

    Very large token embeddings are mapped anew instead, and only the rows that texts use are ever read.
    """
    is_large = weights["text.words"].nbytes > MAX_RESIDENT_BYTES
    return {
        name: map_words() if is_large and name == "text.words" else tensor.clone() for name, tensor in weights.items()
    }
