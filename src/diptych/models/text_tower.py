"""The text transformer. Shapes: B texts of at most L tokens, N tokens in all, width D."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.models.config import TextTowerConfig
from diptych.models.layout import Layout, Tokens
from diptych.models.tower import Tower


@dataclass(frozen=True)
class TextInput:
    """On the CPU. What lies beyond a text's length is ignored."""

    ids: Tensor  # [B,L]
    positions: Tensor  # [B,L] rising, with gaps after masking
    lengths: Tensor  # [B]

    @classmethod
    def of_ids(cls, texts: Sequence[Sequence[int]], config: TextTowerConfig) -> "TextInput":
        length = config.positions if config.attends_to_padding else max(map(len, texts))
        ids = torch.tensor([[*text, *[config.rules.pad_id] * (length - len(text))] for text in texts])
        lengths = torch.tensor([length if config.attends_to_padding else len(text) for text in texts])
        return cls(ids, torch.arange(length).expand(len(texts), -1), lengths)


class TextTower(Tower[TextInput]):
    config: TextTowerConfig

    def __init__(self, config: TextTowerConfig, embed_width: int) -> None:
        super().__init__(config, embed_width)
        self.words = nn.Parameter(torch.zeros(config.vocab_size, config.transformer.width))
        self.positions = nn.Parameter(torch.zeros(config.positions, config.transformer.width))

    def embed(self, inputs: TextInput) -> Tokens:
        real = torch.arange(inputs.ids.shape[1]) < inputs.lengths[:, None]
        ids, positions = inputs.ids[real].to(self.device), inputs.positions[real].to(self.device)  # [N]
        hidden = F.embedding(ids, self.words) + F.embedding(positions, self.positions)  # [N,D]
        return Tokens(hidden, Layout.of_lengths(inputs.lengths, self.device))
