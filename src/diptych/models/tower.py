"""What image and text towers share: embed, run the blocks, pool, project."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.models.config import ImageTowerConfig, TextTowerConfig
from diptych.models.gates import TowerGates, gated_norm
from diptych.models.layout import Layout, Tokens
from diptych.models.transformer import Transformer

Input = TypeVar("Input")


class Tower(nn.Module, ABC, Generic[Input]):
    """A tower has `depth + 1` stages: its blocks, the first with the embeddings, then its head.

    It can stop after any stage and go on from there, which is how locked stages are cached.
    """

    def __init__(
        self, config: ImageTowerConfig | TextTowerConfig, embed_width: int, pooled_width: int | None = None
    ) -> None:
        super().__init__()
        self.config = config
        shape = config.transformer
        self.depth = len(shape.layers)
        self.pooling = config.pooling
        self.pooled_token = self.pooling if self.pooling in ("first", "last") else None
        self.input_norm = nn.LayerNorm(shape.width, shape.norm_eps) if shape.input_norm else nn.Identity()
        self.transformer = Transformer(shape)
        self.final_norm = nn.Identity() if shape.post_norm else nn.LayerNorm(shape.width, shape.norm_eps)
        self.projection: nn.Module = nn.Identity()
        if config.projection != "none":
            self.projection = nn.Linear(pooled_width or shape.width, embed_width, bias=config.projection == "affine")

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @abstractmethod
    def embed(self, inputs: Input) -> Tokens:
        """The tokens that enter the first block."""

    def pool(self, hidden: Tensor, layout: Layout) -> Tensor:
        """[N,D] -> [B,D]. Under `first` and `last` pooling, the last block has left one token each."""
        return layout.mean(hidden)

    def forward(
        self, inputs: Input | Tokens, start: int = 0, stop: int | None = None, gates: TowerGates | None = None
    ) -> Tokens:
        """Run stages `start` to `stop`. After the head, each sequence is one unit fp32 embedding."""
        stop = self.depth + 1 if stop is None else stop
        channels = gates.hidden if gates else None
        if isinstance(inputs, Tokens):
            tokens = inputs
        else:
            tokens = self.embed(inputs)
            # The residual stream stays in fp32 under mixed precision.
            hidden = tokens.hidden.to(next(self.parameters()).dtype)
            hidden = hidden if channels is None else hidden * channels
            tokens = Tokens(gated_norm(self.input_norm, hidden, channels), tokens.layout)
        tokens = self.transformer(tokens, start, stop, self.pooled_token, gates)
        if start <= self.depth < stop:
            pooled = self.projection(self.pool(gated_norm(self.final_norm, tokens.hidden, channels), tokens.layout))
            embeddings = F.normalize(pooled.to(tokens.hidden.dtype), dim=1)
            tokens = Tokens(embeddings, Layout(len(embeddings), 1))
        return tokens

    def stage_of(self, parameter_name: str) -> int:
        part, *rest = parameter_name.split(".")
        if part == "transformer":
            return int(rest[1])
        return self.depth if part in ("final_norm", "pooler", "projection") else 0
