"""General images and texts for calibration, so that pruning keeps what the user's data does not show."""

import re
from itertools import cycle, islice

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from diptych.data.general.inputs import general_inputs
from diptych.data.media.images import open_image
from diptych.data.text.tokenizer import Tokenizer

_WORD = re.compile(r"[^\W\d_]{3,}")
_FRAMES = ("a photo of a {}.", "{}", "a picture of the {}")
_NAMES_IN_A_LIST = 24
_COMMONEST_TOKENS = 32_000


def general_images(count: int, random: np.random.Generator) -> list[Image.Image]:
    """The package's photos, and once those are used up, varied crops of them."""
    photos = [open_image(image) for image in general_inputs("anchors").images]
    return [*photos[:count], *(_varied(photos[place % len(photos)], random) for place in range(len(photos), count))]


def general_texts(count: int, tokenizer: Tokenizer, random: np.random.Generator) -> list[str]:
    """The package's texts, and names made of words from all over the vocabulary.

    A neuron that knows a rare word looks idle unless that word occurs. So every other text is a long list of names.
    """
    texts = general_inputs("anchors").texts[: count // 4]
    tokens = random.permutation(tokenizer.ordinary_ids()[:_COMMONEST_TOKENS]).tolist()
    words = [word for token in tokens if _WORD.fullmatch(word := tokenizer.decode([token]).strip())]
    coming = cycle(words)

    def name() -> str:
        return " ".join(islice(coming, int(random.integers(1, 4))))

    while words and len(texts) < count:
        names = [name() for _ in range(1 if len(texts) % 2 else _NAMES_IN_A_LIST)]
        texts.append(_FRAMES[len(texts) % len(_FRAMES)].format(", ".join(names)))
    return texts


def _varied(photo: Image.Image, random: np.random.Generator) -> Image.Image:
    size = np.array(photo.size) * random.uniform(0.4, 0.95) * random.uniform(0.85, 1, 2)
    corner = (photo.size - size) * random.random(2)
    crop = photo.crop((*corner, *(corner + size)))
    if random.random() < 0.5:
        crop = ImageOps.mirror(crop)
    hue, saturation, value = crop.convert("HSV").split()
    turn = int(random.integers(-40, 41))
    crop = Image.merge("HSV", [hue.point(lambda level: (level + turn) % 256), saturation, value]).convert("RGB")
    return ImageEnhance.Brightness(crop).enhance(random.uniform(0.7, 1.3))
