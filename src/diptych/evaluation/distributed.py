"""Distributed evaluation: each rank embeds a part of the inputs, and all ranks gather every embedding."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from diptych.data.media.images import ImageLike
from diptych.distributed import current_world
from diptych.evaluation.scores import Embedder
from diptych.losses.gathering import gather_rows
from diptych.metrics.ranks import Embeddings


class DistributedEmbedder:
    def __init__(self, model: Embedder) -> None:
        self._model = model

    def embed_images(self, images: Iterable[ImageLike]) -> Embeddings:
        return _embed_across_ranks(self._model.embed_images, list(images))

    def embed_texts(self, texts: Iterable[str]) -> Embeddings:
        return _embed_across_ranks(self._model.embed_texts, list(texts))


def _embed_across_ranks(embed: Callable[[Any], Embeddings], items: Sequence[Any]) -> Embeddings:
    local_items = items[current_world().part(len(items))]
    return gather_rows(torch.from_numpy(embed(local_items))).numpy()
