"""How many parameters a tower has once it is pruned, embeddings and heads included."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import TypeVar

import torch
from torch import Tensor

from diptych.methods.shrink.fusing import TowerConfig, narrowed
from diptych.models.config import ImageTowerConfig, LayerConfig
from diptych.models.dual_encoder import count_parameters
from diptych.models.gates import TowerGates
from diptych.models.image_tower import ImageTower
from diptych.models.text_tower import TextTower

Amount = TypeVar("Amount", int, Tensor)


@dataclass(frozen=True)
class Budget:
    """These towers may have this many parameters together."""

    towers: tuple[str, ...]
    parameters: int
    original: int  # in the base model

    def current(self, sizes: Mapping[str, Amount]) -> Amount:
        return reduce(add, (sizes[name] for name in self.towers))


class TowerSize:
    def __init__(self, config: TowerConfig, embed_width: int) -> None:
        self.shape = shape = config.transformer

        def outside_blocks(width: int) -> int:
            narrow = narrowed(config, width)
            with torch.device("meta"):
                is_image = isinstance(narrow, ImageTowerConfig)
                tower = ImageTower(narrow, embed_width) if is_image else TextTower(narrow, embed_width)  # type: ignore[arg-type]
            return count_parameters(tower) - count_parameters(tower.transformer)

        self._at_full_width = outside_blocks(shape.width)
        self._per_channel = outside_blocks(shape.width + 2) - outside_blocks(shape.width + 1)
        self._fixed = outside_blocks(shape.width + 1) - (shape.width + 1) * self._per_channel

    def branch(self, is_mlp: bool, width: Amount, parts: Amount, is_present: Amount) -> Amount:
        """With its norm, and with the bias that even an empty one keeps."""
        mlp_inputs = 2 if self.shape.activation == "swiglu" else 1
        inputs = mlp_inputs if is_mlp else 3
        per_part = ((inputs + 1) * width + inputs) * (1 if is_mlp else self.shape.head_width)
        norm = 2 * width if self.shape.post_norm else 2 * width * is_present  # `is_present` may be a probability
        return parts * per_part + width + norm

    def blocks(self, width: int, layers: Sequence[LayerConfig]) -> int:
        return sum(
            self.branch(is_mlp, width, parts, min(parts, 1))
            for layer in layers
            for is_mlp, parts in ((False, layer.heads), (True, layer.mlp_width))
        )

    def exact(self, width: int, layers: Sequence[LayerConfig]) -> int:
        outside = self._at_full_width if width == self.shape.width else self._fixed + width * self._per_channel
        return outside + self.blocks(width, layers)

    def expected(self, chances: TowerGates) -> Tensor:
        """Given each gate's chance to be open. The gates are independent, so sums multiply."""
        width = chances.hidden.sum().double() if chances.hidden.is_cpu else chances.hidden.sum()
        total = self._fixed + width * self._per_channel
        for layer in chances.layers:
            for is_mlp, parts in ((False, layer.heads.sum()), (True, layer.neurons.sum())):
                whole = layer.branches[int(is_mlp)]
                total = total + self.branch(is_mlp, width, whole * parts, whole * parts.clamp(max=1))
        return total
