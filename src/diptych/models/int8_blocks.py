"""The leading frozen blocks of a tower, in int8. They are calibrated on general inputs at their first use."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from diptych.models.int8_layers import Int8Attention, Int8Mlp, Spread
from diptych.models.layout import Layout, Tokens
from diptych.models.tower import Tower
from diptych.models.transformer import Block

NARROWEST_FOR_INT8 = 384  # In a narrower tower, converting the tokens costs about what the products save.


class Int8Blocks:
    def __init__(self, tower: Tower[Any], calibration_inputs: Callable[[], Any]) -> None:
        self._tower = tower
        self._calibration_inputs = calibration_inputs
        self._blocks: list[Block] = []
        self._versions: list[object] = []  # by stage, of the weights that the blocks were made from

    def count_frozen(self) -> int:
        """A last block that computes one token is left out, since it costs next to nothing."""
        tower = self._tower
        trained = (tower.stage_of(name) for name, weight in tower.named_parameters() if weight.requires_grad)
        return min(tower.depth - (tower.pooled_token is not None), min(trained, default=tower.depth))

    @torch.no_grad()
    def run(self, inputs: Any, start: int, stop: int) -> Tokens:
        """Blocks `start` to `stop`, from the tower's input or from tokens."""
        with torch.autocast("cpu", enabled=False):
            versions = self._current_versions(stop)
            if versions != self._versions[:stop]:
                self._blocks = self._quantised(stop)
                self._versions = versions
            tokens = inputs if isinstance(inputs, Tokens) else self._embedded(inputs)
            for block in self._blocks[start:stop]:
                tokens = _through(block, tokens)
        return tokens

    def _current_versions(self, stop: int) -> list[object]:
        blocks = self._tower.transformer.blocks[:stop]
        return [[(weight.data_ptr(), weight._version) for weight in block.parameters()] for block in blocks]

    def _embedded(self, inputs: Any) -> Tokens:
        """One by one, since the last bits of a product in floats depend on its batch."""
        sequences = [self._tower(item, stop=0).hidden for item in inputs.split()]
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        return Tokens(torch.cat(sequences), Layout.of_lengths(lengths, self._tower.device))

    def _quantised(self, count: int) -> list[Block]:
        """Each branch is calibrated on what the int8 branches before it give, and the tokens are never merged."""
        tokens = self._embedded(self._calibration_inputs())
        tokens = replace(tokens, layout=replace(tokens.layout, may_merge=False))
        blocks = []
        for original in self._tower.transformer.blocks[:count]:
            assert isinstance(original, Block)
            block = copy.deepcopy(original, {id(weight): weight for weight in original.parameters()}).eval()
            for name, kind in (("attention", Int8Attention), ("mlp", Int8Mlp)):
                if (branch := getattr(block, name)) is not None:
                    setattr(block, name, _Calibrating(block, name, kind, branch))
            tokens = _through(block, tokens)
            blocks.append(block)
        return blocks


class _Calibrating(nn.Module):
    """Stands in for a branch until it sees its first tokens, and then puts the int8 branch in its own place."""

    def __init__(self, block: Block, name: str, kind: Callable[[Any, Spread], nn.Module], branch: nn.Module) -> None:
        super().__init__()

        def install(spread: Spread) -> nn.Module:
            setattr(block, name, kind(branch, spread))
            return block.get_submodule(name)

        self._install = install

    def forward(self, tokens: Tensor, *arguments: Any) -> Tensor:
        return self._install(Spread.of(tokens))(tokens, *arguments)


def _through(block: Block, tokens: Tokens) -> Tokens:
    hidden, sizes = block(tokens.hidden, tokens.layout)
    return Tokens(hidden, tokens.layout.with_sizes(sizes))
