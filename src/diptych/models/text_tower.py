"""The text transformer. Shapes: B texts of at most L tokens, N tokens in all, width D."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diptych.models.config import TextTowerConfig
from diptych.models.layout import Layout, Tokens
from diptych.models.tower import Tower
from diptych.models.transfer import to_device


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

    def split(self) -> list["TextInput"]:
        return list(map(TextInput, self.ids.split(1), self.positions.split(1), self.lengths.split(1)))


class TextTower(Tower[TextInput]):
    config: TextTowerConfig

    def __init__(self, config: TextTowerConfig, embed_width: int) -> None:
        super().__init__(config, embed_width)
        width = config.transformer.width
        compact = config.compact_words
        self.words = nn.Parameter(torch.zeros(len(compact.exact) if compact else config.vocab_size, width))
        self.positions = nn.Parameter(torch.zeros(config.positions, width))
        if compact:
            self.word_codes = nn.Parameter(torch.zeros(config.vocab_size - len(compact.exact), compact.rank))
            self.word_basis = nn.Parameter(torch.zeros(compact.rank, width))

    @cached_property
    def word_places(self) -> Tensor:
        """[V] With compact token embeddings: each token's row, among `words` and then `word_codes`."""
        assert self.config.compact_words is not None
        is_coded = torch.ones(self.config.vocab_size, dtype=torch.long)
        is_coded[list(self.config.compact_words.exact)] = 0
        return is_coded.argsort(stable=True).argsort()

    def look_up(self, ids: Tensor) -> Tensor:
        """[N] on the CPU -> [N,D]"""
        if self.config.compact_words is None:
            return F.embedding(to_device(ids, self.device), self.words)
        places = to_device(self.word_places[ids], self.device)
        exact = len(self.words)
        coded = F.embedding((places - exact).clamp(min=0), self.word_codes) @ self.word_basis
        return torch.where(places[:, None] < exact, F.embedding(places.clamp(max=exact - 1), self.words), coded)

    def embed(self, inputs: TextInput) -> Tokens:
        real = torch.arange(inputs.ids.shape[1]) < inputs.lengths[:, None]
        positions = to_device(inputs.positions[real], self.device)  # [N]
        hidden = self.look_up(inputs.ids[real]) + F.embedding(positions, self.positions)  # [N,D]
        return Tokens(hidden, Layout.of_lengths(inputs.lengths, self.device))
