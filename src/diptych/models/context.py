"""What a decoder's layers read beside their own tokens. Shapes: B sequences, H heads of width d, width D."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Memory:
    tokens: Tensor  # [B,M,D]
    bias: Tensor | None = None  # [M] added to the scores of cross-attention


class LayerCache:
    """One layer's keys and values. Tokens are only ever appended: beams share them, and differ in what they see."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._stored: Tensor | None = None  # [2,B,H,room,d]
        self.visible = torch.zeros(0)  # [B,1,new,all] True for the tokens that each new one may read
        self.memory: Tensor | None = None  # what cross-attention has made of the memory, [parts,B,...]

    def extended(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """[B,H,new,d] -> [B,H,all,d]"""
        batch, heads, new, width = keys.shape
        if self._stored is None:
            self._stored = keys.new_empty(2, batch, heads, self._room, width)
        end = self.visible.shape[3]
        self._stored[0, :, :, end - new : end] = keys
        self._stored[1, :, :, end - new : end] = values
        return self._stored[0, :, :, :end], self._stored[1, :, :, :end]

    def keep(self, sequences: Tensor) -> None:
        if self._stored is not None:
            self._stored = self._stored[:, sequences]
        if self.memory is not None:
            self.memory = self.memory[:, sequences]


class Cache:
    """A key-value cache for all layers, which holds up to `room` tokens of each sequence, its beams together."""

    def __init__(self, layers: int, room: int) -> None:
        self.layers = [LayerCache(room) for _ in range(layers)]
        self._seen = torch.zeros(0)  # [B,beams,all]

    def begin(self, batch: int, length: int, device: torch.device) -> None:
        """The next pass has the first `length` tokens of each sequence."""
        causal = torch.ones(length, length, dtype=torch.bool, device=device).tril()
        self._show(causal.expand(batch, -1, -1))
        self._seen = causal[-1:].expand(batch, -1, -1)

    def branch(self, parents: Tensor) -> None:
        """The next pass has one token for each beam. [B,beams] says which of the last beams it continues."""
        batch, beams = parents.shape
        inherited = self._seen.take_along_dim(parents[:, :, None], dim=1)
        itself = torch.eye(beams, dtype=torch.bool, device=parents.device).expand(batch, -1, -1)
        self._seen = torch.cat([inherited, itself], dim=2)
        self._show(self._seen)

    def keep(self, sequences: Tensor) -> None:
        self._seen = self._seen[sequences]
        for layer in self.layers:
            layer.keep(sequences)

    def _show(self, visible: Tensor) -> None:
        for layer in self.layers:
            layer.visible = visible[:, None]
