"""Manual inheritance (Wu et al., 2023): some of the layers, and the leading entries of every tensor."""

import bisect
from collections.abc import Callable
from typing import Literal

from diptych.errors import InputError
from diptych.methods.shrink.fusing import TowerParts, fuse, leading_gates
from diptych.methods.shrink.sizes import TowerSize
from diptych.models.config import LayerConfig, TransformerConfig

LayerChoice = Literal["even", "stride"]


def chosen_layers(depth: int, kept: int, choice: LayerChoice) -> list[int]:
    """`stride` is the paper's rule, under which 9 of 12 layers are the first nine. `even` keeps both ends."""
    if choice == "stride":
        return [number * (depth // kept) for number in range(kept)]
    return [round(number * (depth - 1) / max(kept - 1, 1)) for number in range(kept)]


def inherit(parts: TowerParts, width: int, depth: int, choice: LayerChoice, neurons: int | None = None) -> TowerParts:
    """Heads and MLP neurons shrink with the width. `neurons` caps the latter, in all layers together."""
    shape = parts.config.transformer
    layers = chosen_layers(len(shape.layers), depth, choice)
    kept = dict(zip(layers, _narrowed_layers(shape, width, layers, neurons), strict=True))
    gates = leading_gates(shape, width, [kept.get(number, layer) for number, layer in enumerate(shape.layers)])
    return fuse(parts, gates, layers)


def inherit_within(parts: TowerParts, size: TowerSize, parameters: int, choice: LayerChoice) -> TowerParts:
    """Drop up to half of the layers, then narrow by whole heads, and meet the size with the MLPs' last neurons."""
    shape = parts.config.transformer
    width, depth = shape.width, len(shape.layers)

    def count(width: int, depth: int, neurons: int | None = None) -> int:
        layers = chosen_layers(len(shape.layers), depth, choice)
        return size.exact(width, _narrowed_layers(shape, width, layers, neurons))

    while 2 * (depth - 1) >= len(shape.layers) and count(width, depth - 1) >= parameters:
        depth -= 1
    while width > shape.head_width and count(width - shape.head_width, depth) >= parameters:
        width -= shape.head_width
    while depth > 1 and count(width, depth - 1) >= parameters:
        depth -= 1
    # Where even the MLPs' last neurons cannot make up the difference, channels go one by one.
    while width > 2 and count(width, depth, 0) > parameters:
        width -= 1
    if count(width, depth, 0) > parameters:
        raise InputError(f"One layer of one head has {count(width, depth, 0):,} parameters. Raise --keep.")
    most = sum(layer.mlp_width for layer in shape.layers)
    return inherit(
        parts, width, depth, choice, _nearest(lambda neurons: count(width, depth, neurons), parameters, most)
    )


def _narrowed_layers(shape: TransformerConfig, width: int, layers: list[int], neurons: int | None) -> list[LayerConfig]:
    def scaled(count: int) -> int:
        return max(min(count, 1), count * width // shape.width)

    sources = [shape.layers[number] for number in layers]
    widths = [scaled(layer.mlp_width) for layer in sources]
    if neurons is not None and neurons < sum(widths):
        ends = [neurons * sum(widths[:place]) // sum(widths) for place in range(len(widths) + 1)]
        widths = [ends[place + 1] - ends[place] for place in range(len(widths))]
    return [LayerConfig(heads=scaled(layer.heads), mlp_width=kept) for layer, kept in zip(sources, widths, strict=True)]


def _nearest(rising: Callable[[int], int], wanted: int, most: int) -> int:
    above = min(bisect.bisect_left(range(most + 1), wanted, key=rising), most)
    return min(above, max(above - 1, 0), key=lambda value: abs(rising(value) - wanted))
