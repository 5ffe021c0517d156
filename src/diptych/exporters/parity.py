"""Whether an export gives our embeddings, from raw images and text through its own files."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image, ImageDraw

from diptych.exporters.config import TOWERS, Tower
from diptych.metrics.ranks import Embeddings
from diptych.models.encoder import Pretrained
from diptych.models.image_tower import ImageInput
from diptych.models.text_tower import TextInput

MIN_COSINE = 0.999
MIN_INT8_COSINE = 0.95


class Reader(Protocol):
    """An export, opened as its users would open it."""

    def embed_images(self, images: Sequence[Image.Image]) -> Embeddings: ...

    def embed_texts(self, texts: Sequence[str]) -> Embeddings: ...


@torch.no_grad()
def measure_parity(parts: Pretrained, reader: Reader, towers: Sequence[Tower] = TOWERS) -> dict[str, float]:
    """The lowest cosines, with the inputs taken one by one and as one batch."""
    model = parts.model
    config = model.config
    parity = {}
    if "image" in towers:
        images = awkward_images(config.image.preprocess.size)
        pixels = np.stack([config.image.preprocess.pixels(image) for image in images])
        ours = model.image(ImageInput(torch.from_numpy(pixels))).hidden.numpy()
        parity["images"] = _lowest_cosine(ours, reader.embed_images, images)
    if "text" in towers:
        texts = awkward_texts(config.text.positions)
        ours = model.text(TextInput.of_ids(parts.tokenizer.encode(texts).ids, config.text)).hidden.numpy()
        parity["texts"] = _lowest_cosine(ours, reader.embed_texts, texts)
    return parity


def awkward_images(size: int) -> list[Image.Image]:
    """Wide, tall, small and grey, with edges that show a wrong crop or filter.

    Resized to `size`, each sticks out by an even number of pixels, since libraries split an odd one differently.
    """
    random = np.random.default_rng(0)
    extra = 2 * max(1, size // 5)
    wide = (3 * (size + extra), 3 * size)
    tall = (2 * size, 2 * (size + 2 * extra))
    small = (size // 2 + 1, size // 2 + 1)
    images = []
    for width, height in (wide, tall, small):
        colours = random.integers(0, 256, (3, 4, 3), dtype=np.uint8)
        image = Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)
        for _ in range(6):
            centre = random.uniform(0, (width, height)).tolist()
            colour = tuple(random.integers(0, 256, 3).tolist())
            ImageDraw.Draw(image).circle(centre, random.uniform(0.05, 0.25) * width, colour)
        images.append(image)
    return [*images, images[0].convert("L")]


def awkward_texts(positions: int) -> list[str]:
    return [
        "a photo of a red disc",
        "A DOG, a black/white Cat & 2 birds: isn't that odd?!",
        "a",
        "Crème brûlée in 東京",
        " ".join(["a green bar that is far too long"] * (positions // 4 + 1)),
    ]


def _lowest_cosine(ours: Embeddings, embed: Callable[[Sequence[Any]], Embeddings], inputs: Sequence[Any]) -> float:
    theirs = np.stack([np.concatenate([embed([item]) for item in inputs]), embed(inputs)]).astype(float)  # [2,B,D]
    cosines = (theirs * ours).sum(2) / np.linalg.norm(theirs, axis=2) / np.linalg.norm(ours.astype(float), axis=1)
    return round(float(cosines.min()), 7)
