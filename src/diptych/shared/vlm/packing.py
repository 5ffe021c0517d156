"""Sequences as prefix trees, side by side in rows, so that what they begin with in common is computed once.

Shapes: R rows of L tokens. A tree's tokens lie in depth-first order, and each attends to its ancestors alone.
A negative token stands for one of an image's embeddings.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from diptych.shared.vlm.template import Ids

_LARGEST_TREE = 1024  # tokens beyond its first sequence, since attention's cost grows with the square of a row


@dataclass
class _Tree:
    tokens: Ids = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # where each token's descendants end
    paths: dict[int, list[int]] = field(default_factory=dict)  # the places of a sequence's tokens, by its number

    def add(self, number: int, sequence: Ids, shared: int) -> None:
        """Its first `shared` tokens are those of the last sequence."""
        path = next(reversed(self.paths.values()), [])[:shared]
        path += range(len(self.tokens), len(self.tokens) + len(sequence) - shared)
        self.tokens += sequence[shared:]
        self.depths += range(shared, len(sequence))
        self.ends += [0] * (len(sequence) - shared)
        for place in path:
            self.ends[place] = len(self.tokens)
        self.paths[number] = path


@dataclass(frozen=True)
class Packed:
    tokens: Tensor  # [R,L]
    depths: Tensor  # each token's position in its own sequence
    ends: Tensor
    rows: list[int]  # of each sequence
    paths: list[list[int]]  # the columns of each sequence's tokens

    def visible(self, images_see_ahead: bool) -> Tensor:
        """[R,L,L] True where a token may attend to another. Padding attends to itself."""
        columns = torch.arange(self.tokens.shape[1])
        visible = (columns[:, None] >= columns) & (columns[:, None] < self.ends[:, None])
        if images_see_ahead:
            is_image = self.tokens < 0
            goes_on = is_image & is_image.roll(1, 1) & (self.depths == self.depths.roll(1, 1) + 1)
            runs = (~goes_on).cumsum(1)
            visible |= runs[:, :, None] == runs[:, None]
        return visible


def pack(sequences: Sequence[Ids], even_length: int) -> Packed:
    """In a row of `even_length` tokens, attention costs as much as all else."""
    trees = sorted(_trees(sequences), key=lambda tree: -len(tree.tokens))
    sizes = [len(tree.tokens) for tree in trees]
    layouts = []
    for count in range(1, len(trees) + 1):
        length, starts = _balanced(sizes, count)
        layouts.append((count * length * (even_length + length), count, length, starts))
    _, count, length, starts = min(layouts)
    tokens, depths = torch.zeros(2, count, length, dtype=torch.long)
    ends = torch.arange(1, length + 1).repeat(count, 1)
    rows = [0] * len(sequences)
    paths: list[list[int]] = [[]] * len(sequences)
    for tree, (row, start) in zip(trees, starts, strict=True):
        columns = slice(start, start + len(tree.tokens))
        tokens[row, columns] = torch.tensor(tree.tokens)
        depths[row, columns] = torch.tensor(tree.depths)
        ends[row, columns] = start + torch.tensor(tree.ends)
        for number, path in tree.paths.items():
            rows[number] = row
            paths[number] = [start + place for place in path]
    return Packed(tokens, depths, ends, rows, paths)


def _trees(sequences: Sequence[Ids]) -> list[_Tree]:
    """One for each first image."""
    trees: list[_Tree] = []
    previous: Ids = []
    room = 0
    for number in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[number]
        differing = (place for place, pair in enumerate(zip(previous, sequence, strict=False)) if pair[0] != pair[1])
        shared = next(differing, len(previous))
        room -= len(sequence) - shared
        if not trees or room < 0 or _first_image(sequence) != _first_image(previous):
            trees.append(_Tree())
            shared = 0
            room = _LARGEST_TREE
        trees[-1].add(number, sequence, shared)
        previous = sequence
    return trees


def _first_image(sequence: Ids) -> int:
    return next((token for token in sequence if token < 0), 0)


def _balanced(sizes: Sequence[int], rows: int) -> tuple[int, list[tuple[int, int]]]:
    """The rows' length, and each tree's row and first column. The largest come first, each into the shortest row."""
    loads = [(0, row) for row in range(rows)]
    starts = []
    for size in sizes:
        load, row = loads[0]
        starts.append((row, load))
        heapq.heapreplace(loads, (load + size, row))
    return max(loads)[0], starts
