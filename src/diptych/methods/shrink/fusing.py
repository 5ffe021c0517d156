"""From a tower and its gates to a plain, smaller tower with the same output. Every way to prune ends here."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diptych.models.config import ImageTowerConfig, LayerConfig, TextTowerConfig, TransformerConfig
from diptych.models.dual_encoder import DualEncoder, Weights
from diptych.models.gates import LayerGates, TowerGates
from diptych.models.image_tower import sincos_positions
from diptych.models.importers.blocks import prefixed
from diptych.models.tower import Tower
from diptych.models.transformer import fold_layer_scales

TowerConfig = ImageTowerConfig | TextTowerConfig
BRANCHES = {"attention": "attention.out", "mlp": "mlp.down"}  # with their output matrices
_EMBEDDINGS = ("words", "word_basis", "positions", "class_token", "patches.bias")


class TowerParts(NamedTuple):
    config: TowerConfig
    weights: Weights


def towers_of(model: DualEncoder) -> dict[str, Tower[Any]]:
    return {"image": model.image, "text": model.text}


def parts_of(tower: Tower[Any]) -> TowerParts:
    return TowerParts(tower.config, dict(tower.state_dict()))


def with_towers(model: DualEncoder, towers: Mapping[str, TowerParts], **changes: Any) -> DualEncoder:
    """A model on the CPU that shares no tensor with `model`, and has its other towers."""
    towers = {name: parts_of(tower) for name, tower in towers_of(model).items()} | dict(towers)
    weights = {"log_scale": model.log_scale, "logit_bias": model.logit_bias} | {
        key: tensor for name, parts in towers.items() for key, tensor in prefixed(name, parts.weights).items()
    }
    config = model.config.model_copy(update={name: parts.config for name, parts in towers.items()} | changes)
    return DualEncoder.with_weights(
        config, {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}
    )


def without_layer_scale(parts: TowerParts) -> TowerParts:
    """So that pruning has one kind of block to deal with."""
    weights = dict(parts.weights)
    fold_layer_scales(parts.config.transformer, weights)
    return TowerParts(_reshaped(parts.config, layer_scale=False), weights)


def leading_gates(shape: TransformerConfig, width: int, kept: Sequence[LayerConfig]) -> TowerGates:
    """Open for the first channels, and for the first heads and MLP neurons of each layer."""

    def leading(count: int, total: int) -> Tensor:
        return (torch.arange(total) < count).float()

    layers = [
        LayerGates(leading(new.heads, old.heads), leading(new.mlp_width, old.mlp_width), torch.ones(2))
        for old, new in zip(shape.layers, kept, strict=True)
    ]
    return TowerGates(leading(width, shape.width), layers)


def narrowed(config: TowerConfig, width: int) -> TowerConfig:
    """Sin-cos positions have no narrower form, and the pooler goes on writing the embedding's width."""
    if isinstance(config, ImageTowerConfig) and width != config.transformer.width:
        changes: dict[str, Any] = {"positions": "learned"}
        if config.pooling == "attention":
            changes["pooler_width"] = config.pooler_width or config.transformer.width
        config = config.model_copy(update=changes)
    return _reshaped(config, width=width)


@torch.no_grad()
def fuse(parts: TowerParts, gates: TowerGates, layers: Sequence[int] | None = None) -> TowerParts:
    """Multiply the gates into the weights, and delete what they close. `layers` keeps only those."""
    config = parts.config
    shape = parts.config.transformer
    weights = {name: tensor.cpu() for name, tensor in parts.weights.items()}
    hidden = gates.hidden.cpu()
    channels = hidden.nonzero()[:, 0]
    if isinstance(config, ImageTowerConfig):
        if config.pooling == "attention":
            config = config.model_copy(update={"pooler": config.pooler or shape.layers[-1]})
        if config.positions == "sincos" and not bool((hidden == 1).all()):
            config = config.model_copy(update={"positions": "learned"})
            weights["positions"] = sincos_positions(config.grid, shape.width, hidden.device)
    fused = _fuse_outside_blocks(weights, hidden, channels)
    shapes = []
    for new, old in enumerate(range(len(shape.layers)) if layers is None else layers):
        prefix = f"transformer.blocks.{old}."
        block = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
        layer, block = _fuse_block(block, shape, LayerGates(*(gate.cpu() for gate in gates.layers[old])), hidden)
        fused |= prefixed(f"transformer.blocks.{new}", block)
        shapes.append(layer.model_copy(update={"merged": shape.layers[old].merged}))
    return TowerParts(_reshaped(narrowed(config, len(channels)), layers=tuple(shapes)), fused)


def _reshaped(config: TowerConfig, **changes: Any) -> TowerConfig:
    return config.model_copy(update={"transformer": config.transformer.model_copy(update=changes)})


def _fuse_outside_blocks(weights: Weights, hidden: Tensor, channels: Tensor) -> Weights:
    fused = {}
    for name, tensor in weights.items():
        if name in _EMBEDDINGS:
            fused[name] = (tensor * hidden)[..., channels]
        elif name == "patches.weight":
            fused[name] = (tensor * hidden[:, None])[channels]
        elif name.startswith(("input_norm.", "final_norm.", "pooler.query", "pooler.attention.qkv.weight")) or (
            name == "projection.weight" and "pooler.query" not in weights
        ):
            fused[name] = tensor[..., channels]
        elif not name.startswith("transformer."):
            fused[name] = tensor
    if "pooler.query" in weights:
        # The learned query is not gated, so what its closed channels gave becomes a part of the bias.
        lost = weights["pooler.attention.qkv.weight"] @ (weights["pooler.query"] * (hidden == 0))
        lost[len(lost) // 3 :] = 0
        fused["pooler.attention.qkv.bias"] = weights["pooler.attention.qkv.bias"] + lost
    return fused


def _fuse_block(
    block: Weights, shape: TransformerConfig, gates: LayerGates, hidden: Tensor
) -> tuple[LayerConfig, Weights]:
    channels = hidden.nonzero()[:, 0]
    fused = {}
    counts = []
    inner = gates.heads.repeat_interleave(shape.head_width), gates.neurons
    for (branch, out), first, values, whole in zip(
        BRANCHES.items(), ("attention.qkv", "mlp.up"), inner, gates.branches, strict=True
    ):
        kept = (values * whole).nonzero()[:, 0]
        scale = whole * hidden
        bias = block.get(f"{out}.bias", block.get(f"{branch}_bias", torch.zeros_like(hidden)))
        fused[f"{out}.bias" if len(kept) else f"{branch}_bias"] = (bias * scale)[channels]
        if len(kept):
            fused[f"{out}.weight"] = (block[f"{out}.weight"] * values * scale[:, None])[channels][:, kept]
            # Queries, keys and values lie one after another, as do SwiGLU's two halves.
            rows = torch.cat([kept + start for start in range(0, len(block[f"{first}.bias"]), len(values))])
            fused[f"{first}.weight"] = block[f"{first}.weight"][rows][:, channels]
            fused[f"{first}.bias"] = block[f"{first}.bias"][rows]
        if len(kept) or shape.post_norm:
            fused |= {f"{branch}_norm.{part}": block[f"{branch}_norm.{part}"][channels] for part in ("weight", "bias")}
        counts.append(len(kept))
    return LayerConfig(heads=counts[0] // shape.head_width, mlp_width=counts[1], keeps_biases=0 in counts), fused
