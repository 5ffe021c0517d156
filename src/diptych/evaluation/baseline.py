"""What a model with new heads has to beat. Random weights would be too weak a baseline."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from diptych.data.media.images import ImageLike
from diptych.metrics.ranks import Embeddings

_WIDTH = 1024


class CommonestTexts:
    """Ignores the images: it offers the training set's commonest texts first, and images at random.

    A text's first coordinate is its frequency, and every image's is the same. The others break ties.
    """

    NAME = "a baseline that ignores the images (commonest texts first)"

    def __init__(self, texts: Iterable[str]) -> None:
        self._counts = Counter(texts)

    def embed_images(self, images: Iterable[ImageLike]) -> Embeddings:
        return _unit_embeddings(np.full(len(list(images)), 0.995), seed=1)

    def embed_texts(self, texts: Iterable[str]) -> Embeddings:
        most = max(self._counts.values())
        return _unit_embeddings(np.array([0.9 * self._counts[text] / most for text in texts]), seed=2)


def _unit_embeddings(first: np.ndarray, seed: int) -> Embeddings:
    rest = np.random.default_rng(seed).standard_normal((len(first), _WIDTH - 1), dtype=np.float32)
    rest *= np.sqrt(1 - first[:, None] ** 2) / np.linalg.norm(rest, axis=1, keepdims=True)
    return np.concatenate([first[:, None], rest], axis=1, dtype=np.float32)
