"""Embedding each input once, for datasets that overlap."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from diptych.data.media.images import ImageLike, ImageRef
from diptych.evaluation.scores import Embedder
from diptych.metrics.ranks import Embeddings


class RememberingEmbedder:
    """For a model that does not change meanwhile."""

    def __init__(self, model: Embedder) -> None:
        self._model = model
        self._images: dict[object, Embeddings] = {}
        self._texts: dict[object, Embeddings] = {}

    def know(self, images: Sequence[ImageRef], embeddings: Embeddings) -> None:
        self._images.update(zip((image.key for image in images), embeddings, strict=True))

    def embed_images(self, images: Iterable[ImageLike]) -> Embeddings:
        items = list(images)
        keys = [item.key if isinstance(item, ImageRef) else object() for item in items]
        return _embedded(self._model.embed_images, items, keys, self._images)

    def embed_texts(self, texts: Iterable[str]) -> Embeddings:
        items = list(texts)
        return _embedded(self._model.embed_texts, items, items, self._texts)


def _embedded(
    embed: Callable[[Any], Embeddings], items: Sequence[Any], keys: Sequence[object], known: dict[object, Embeddings]
) -> Embeddings:
    if new := {key: item for key, item in zip(keys, items, strict=True) if key not in known}:
        known.update(zip(new, embed(list(new.values())), strict=True))
    return np.stack([known[key] for key in keys])
