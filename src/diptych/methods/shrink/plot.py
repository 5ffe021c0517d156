"""A plot of what survives in each layer."""

from collections.abc import Mapping

from PIL import Image, ImageDraw, ImageFont

from diptych.methods.shrink.config import TOWERS
from diptych.models.config import DualEncoderConfig, TransformerConfig
from diptych.models.gates import TowerGates

# In pixels:
_PANEL = 900
_MARGIN = 30
_BARS = 150
_ROW = 215

_INK = "#1d2330"
_SOFT = "#626b7d"
_GONE = "#e1e4ea"
_KEPT = ("#2458d6", "#15803d")  # heads, MLP neurons


def draw_structure(
    original: DualEncoderConfig, now: DualEncoderConfig, chances: Mapping[str, TowerGates]
) -> Image.Image:
    """A tower that has `chances` for its gates is drawn with its expected counts."""
    image = Image.new("RGB", (2 * _PANEL, 80 + 2 * _ROW + 20), "white")
    canvas = ImageDraw.Draw(image)
    for place, name in enumerate(TOWERS):
        whole = getattr(original, name).transformer
        shape = getattr(now, name).transformer
        _draw_tower(canvas, place * _PANEL + _MARGIN, name, whole, *_counts(shape, chances.get(name)))
    return image


def _counts(shape: TransformerConfig, chances: TowerGates | None) -> tuple[float, list[tuple[float, float]]]:
    if chances is None:
        return shape.width, [(layer.heads, layer.mlp_width) for layer in shape.layers]
    layers = [
        (float(layer.heads.sum() * layer.branches[0]), float(layer.neurons.sum() * layer.branches[1]))
        for layer in chances.layers
    ]
    return float(chances.hidden.sum()), layers


def _draw_tower(
    canvas: ImageDraw.ImageDraw,
    left: int,
    name: str,
    whole: TransformerConfig,
    width: float,
    layers: list[tuple[float, float]],
) -> None:
    large = ImageFont.load_default(26)
    step = (_PANEL - 2 * _MARGIN) / len(whole.layers)
    medium = ImageFont.load_default(21)
    small = ImageFont.load_default(min(19, max(7, step / 2.7)))
    title = f"{name.title()} tower: width {width:.0f} of {whole.width}, {len(layers)} of {len(whole.layers)} layers"
    canvas.text((left, 18), title, _INK, large)
    totals = [(layer.heads, layer.mlp_width) for layer in whole.layers]
    for row, title in enumerate(("Heads", "MLP neurons")):
        bottom = 80 + row * _ROW + 45 + _BARS
        most = max(1, *(total[row] for total in totals))
        kept = sum(layer[row] for layer in layers)
        before = sum(total[row] for total in totals)
        canvas.text((left, bottom - _BARS - 52), f"{title} by layer: {kept:,.0f} of {before:,}", _SOFT, medium)
        for number, total in enumerate(totals):
            count = layers[number][row] if number < len(layers) else 0
            start, stop = left + number * step, left + (number + 0.85) * step
            for height, colour in ((total[row], _GONE), (count, _KEPT[row])):
                if height > 0:
                    canvas.rectangle((start, bottom - _BARS * height / most, stop, bottom), colour)
            canvas.text(((start + stop) / 2, bottom - _BARS * count / most - 3), f"{count:.0f}", _INK, small, "mb")
            if row == 1:
                canvas.text(((start + stop) / 2, bottom + 6), str(number + 1), _SOFT, small, "mt")
