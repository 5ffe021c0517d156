"""Our one transformer. Layers may differ in heads and MLP width, and may lack either branch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from diptych.models.attention import Attention, CrossAttention
from diptych.models.config import LayerConfig, TransformerConfig
from diptych.models.context import Cache, LayerCache, Memory
from diptych.models.dropout import dropped
from diptych.models.gates import LayerGates, TowerGates, gated_norm
from diptych.models.layout import ROWS_ROUNDED_TO, Layout, Tokens, rounded_rows
from diptych.models.merging import merge_tokens
from diptych.models.mlp import Mlp

_COMPILED_VARIANTS = 32  # Two towers, with their pooled and masked blocks, need more than torch's limit of eight.


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, layer: LayerConfig) -> None:
        super().__init__()
        self.shape = layer
        self.post_norm = config.post_norm
        self.dropout = 0.0
        self.drop_path = 0.0
        width = config.width
        self.attention = Attention(width, layer.heads, config.head_width, config.causal) if layer.heads else None
        self.mlp = Mlp(width, layer.mlp_width, config.activation) if layer.mlp_width else None

        def norm(present: int) -> nn.Module:
            # A post-norm acts on the residual stream, so it outlives its branch.
            return nn.LayerNorm(width, config.norm_eps) if present or config.post_norm else nn.Identity()

        def scale(present: int) -> nn.Parameter | None:
            return nn.Parameter(torch.ones(width)) if present and config.layer_scale else None

        def bias(present: int) -> nn.Parameter | None:
            return nn.Parameter(torch.zeros(width)) if not present and layer.keeps_biases else None

        self.attention_norm = norm(layer.heads)
        self.attention_scale = scale(layer.heads)
        self.mlp_norm = norm(layer.mlp_width)
        self.mlp_scale = scale(layer.mlp_width)
        self.attention_bias = bias(layer.heads)
        self.mlp_bias = bias(layer.mlp_width)
        crosses = config.cross_attention and layer.heads
        self.cross = CrossAttention(width, layer.heads, config.head_width) if crosses else None
        self.cross_norm = norm(1) if crosses else nn.Identity()

    def forward(
        self,
        hidden: Tensor,
        layout: Layout,
        only: str | None = None,
        channels: Tensor | None = None,
        gates: LayerGates | None = None,
        memory: Memory | None = None,
        cache: LayerCache | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """[N,D] -> [N,D], or fewer after merging; or -> [B,D], computing `only` the `first` or `last` tokens.

        Also returns the tokens' sizes.
        """
        hidden, layout = self._merged(hidden, layout)
        sizes = layout.sizes
        head_gates = neuron_gates = None
        scales: Sequence[Tensor | None] = self.attention_scale, self.mlp_scale
        if gates is not None and channels is not None:
            assert scales[0] is None and scales[1] is None, "layer scales are folded in before gating"
            head_gates = gates.heads
            neuron_gates = gates.neurons
            scales = (gates.branches[:, None] * channels).unbind()
        source = hidden if self.post_norm else gated_norm(self.attention_norm, hidden, channels)
        source_layout = layout
        queries = None
        if only is not None:
            hidden = layout.pick(hidden, only)
            queries = layout.pick(source, only)
            layout = Layout(layout.batch, 1)
        if self.attention:
            update = self.attention(source, source_layout, queries, head_gates, cache)
        else:
            update = self.attention_bias
        hidden = self._add(hidden, update, scales[0], layout)
        if self.post_norm:
            hidden = gated_norm(self.attention_norm, hidden, channels)
        if self.cross is not None:
            source = hidden if self.post_norm else self.cross_norm(hidden)
            hidden = self._add(hidden, self.cross(source, layout, memory, cache), None, layout)
            hidden = self.cross_norm(hidden) if self.post_norm else hidden
        source = hidden if self.post_norm else gated_norm(self.mlp_norm, hidden, channels)
        hidden = self._add(hidden, self.mlp(source, neuron_gates) if self.mlp else self.mlp_bias, scales[1], layout)
        if self.post_norm:
            hidden = gated_norm(self.mlp_norm, hidden, channels)
        return hidden, sizes

    def _merged(self, hidden: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        count = self.shape.tokens_merged(layout.length) if self.shape.merged and layout.may_merge else 0
        if not count:
            return hidden, layout
        with torch.autocast(hidden.device.type, enabled=False):
            with torch.no_grad():
                keys = hidden if self.post_norm else self.attention_norm(hidden)
                if self.attention is not None:
                    keys = F.linear(keys, *self.attention.mean_key())
            return merge_tokens(hidden, layout, keys, count)

    def _add(self, hidden: Tensor, update: Tensor | None, scale: Tensor | None, layout: Layout) -> Tensor:
        if update is None:
            return hidden
        if scale is not None:
            update = update * scale
        if self.training and self.dropout:
            update = dropped(update, self.dropout)
        if self.training and self.drop_path:
            update = update * layout.repeat(dropped(update.new_ones(layout.batch, 1), self.drop_path))
        return hidden + update


def _call_block(block: nn.Module, *arguments: Any) -> Any:
    return block(*arguments)


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.blocks = nn.ModuleList(Block(config, layer) for layer in config.layers)
        self.recompute = False  # activation checkpointing
        self._call: Callable[..., Any] = _call_block

    def forward(
        self,
        tokens: Tokens,
        start: int = 0,
        stop: int | None = None,
        only: str | None = None,
        gates: TowerGates | None = None,
        memory: Memory | None = None,
        cache: Cache | None = None,
    ) -> Tokens:
        """Run blocks `start` to `stop`. The stack's last block computes `only` the pooled token."""
        hidden = tokens.hidden
        layout = tokens.layout
        if layout.places is not None and rounded_rows(hidden) > len(hidden):
            layout = layout.rounded_up(ROWS_ROUNDED_TO)
            assert layout.places is not None
            hidden = F.pad(hidden, (0, 0, 0, len(layout.places) - len(hidden)))
        learning = self.training and torch.is_grad_enabled()
        for number, block in list(enumerate(self.blocks))[start:stop]:
            # Compiled code draws its dropout in its own way, and a chunk's first pass must draw as its replay does.
            draws_dropout = self.training and (block.dropout or block.drop_path)
            call = self._call if learning or draws_dropout else _call_block
            if learning and self.recompute:
                call = partial(checkpoint, call, use_reentrant=False)
            pooled = only if number == len(self.blocks) - 1 else None
            gating = (gates.hidden, gates.layers[number]) if gates else (None, None)
            layer_cache = cache.layers[number] if cache else None
            hidden, sizes = call(block, hidden, layout, pooled, *gating, memory, layer_cache)
            layout = layout.with_sizes(sizes)
            if pooled is not None:
                return Tokens(hidden, Layout(layout.batch, 1))
        if layout.places is None:
            return Tokens(hidden, layout)
        return Tokens(hidden[: len(tokens.hidden)], tokens.layout)

    def set_dropout(self, dropout: float, drop_path: float, first_block: int) -> None:
        """Regularise the blocks from `first_block` on. Drop-path rises with depth, to `drop_path` at the top."""
        for number, block in list(enumerate(self.blocks))[first_block:]:
            assert isinstance(block, Block)
            block.dropout = dropout
            block.drop_path = drop_path * number / max(len(self.blocks) - 1, 1)
            for attention in (block.attention, block.cross):
                if attention is not None:
                    attention.dropout = dropout

    def set_compiled(self, compiled: bool) -> None:
        """Compile one block's code, which all blocks share, for any number of tokens."""
        self._call = _call_block
        if compiled:
            self._call = torch.compile(_call_block, dynamic=True)
            torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _COMPILED_VARIANTS)


def fold_layer_scales(shape: TransformerConfig, weights: dict[str, Tensor]) -> TransformerConfig:
    """Move DINOv2's scales into the output matrices of these `weights`, and return the shape without them."""
    for name in [name for name in weights if name.endswith(("attention_scale", "mlp_scale"))]:
        layer = name.replace("attention_scale", "attention.out").replace("mlp_scale", "mlp.down")
        scale = weights.pop(name)
        weights[f"{layer}.weight"] = scale[:, None] * weights[f"{layer}.weight"]
        weights[f"{layer}.bias"] = scale * weights[f"{layer}.bias"]
    return shape.model_copy(update={"layer_scale": False})
