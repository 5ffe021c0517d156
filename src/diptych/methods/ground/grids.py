"""A dataset's examples as one image, for TensorBoard."""

import textwrap

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from diptych.data.media.images import ImageLike, open_image
from diptych.evaluation.scores import Captioned, Scores

_ROWS = 6
_RETRIEVED = 3
_SIDE = 96
_GAP = 6
_TEXT_WIDTH = 300
_CHARACTERS_PER_LINE = 46


def example_grid(scores: Scores) -> Image.Image:
    """In each row: an image, its reference and written captions, and what the reference retrieves and generates."""
    generated = {painting.image.key: painting.generated for painting in scores.paintings}
    searches = scores.searches
    given = {int(image): searches.texts[text] for text, image in searches.links}
    unwritten = [Captioned(searches.images[image], "", [text], 0.0) for image, text in given.items()]
    examples = list(scores.captions) or unwritten
    examples = [example for example in examples if example.image.key in generated] or examples
    examples = examples[:: max(1, len(examples) // _ROWS)][:_ROWS]
    text_places = {text: place for place, text in enumerate(searches.texts)}
    columns = 1
    if text_places:
        columns += _RETRIEVED
    if generated:
        columns += 1
    step = _SIDE + _GAP
    font = ImageFont.load_default(12)
    grid = Image.new("RGB", (_TEXT_WIDTH + step * columns, step * len(examples)), "white")
    for row, example in enumerate(examples):
        images: list[ImageLike] = [example.image]
        if text_places:
            query = searches.text_embeddings[text_places[example.references[0]]]
            best = np.argsort(-searches.image_embeddings @ query)
            images += [searches.images[place] for place in best[:_RETRIEVED]]
        if generated:
            images.append(generated[example.image.key])
        lefts = [0, *range(step + _TEXT_WIDTH, grid.width, step)]
        for left, image in zip(lefts, images, strict=False):
            grid.paste(ImageOps.pad(open_image(image, _SIDE), (_SIDE, _SIDE), color="white"), (left, row * step))
        texts = [f"Given: {example.references[0]}"]
        if scores.captions:
            texts.append(f"Written: {example.text}")
        lines = [line for text in texts for line in textwrap.wrap(text[:300], _CHARACTERS_PER_LINE, max_lines=3)]
        ImageDraw.Draw(grid).multiline_text((step, row * step), "\n".join(lines), "black", font)
    return grid
