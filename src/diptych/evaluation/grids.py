"""A set's examples as one image, for TensorBoard."""

import textwrap

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from diptych.data.media.images import ImageLike, open_image
from diptych.evaluation.scores import Scores

_ROWS, _FOUND, _SIDE, _GAP, _TEXT_WIDTH, _LETTERS = 6, 3, 96, 6, 300, 46


def example_grid(scores: Scores) -> Image.Image:
    """In each row: an image, its own and the written caption, what its own finds, and what is generated from that."""
    painted, searches = {one.image.key: one.generated for one in scores.paintings}, scores.searches
    shown = [one for one in scores.captions if one.image.key in painted] or list(scores.captions)
    shown, places = shown[:: max(1, len(shown) // _ROWS)][:_ROWS], {text: n for n, text in enumerate(searches.texts)}
    step, font = _SIDE + _GAP, ImageFont.load_default(12)
    grid = Image.new(
        "RGB", (_TEXT_WIDTH + step * (1 + _FOUND * bool(places) + bool(painted)), step * len(shown)), "white"
    )
    for row, one in enumerate(shown):
        images: list[ImageLike] = []
        if places:
            best = np.argsort(-searches.image_embeddings @ searches.text_embeddings[places[one.references[0]]])
            images = [searches.images[place] for place in best[:_FOUND]]
        images += [painted[one.image.key]] if painted else []
        lefts = [0, *range(step + _TEXT_WIDTH, grid.width, step)]
        for left, image in zip(lefts, [one.image, *images], strict=False):
            grid.paste(ImageOps.pad(open_image(image, _SIDE), (_SIDE, _SIDE), color="white"), (left, row * step))
        texts = f"Given: {one.references[0]}", f"Written: {one.text}"
        lines = [line for text in texts for line in textwrap.wrap(text[:300], _LETTERS, max_lines=3)]
        ImageDraw.Draw(grid).multiline_text((step, row * step), "\n".join(lines), "black", font)
    return grid
