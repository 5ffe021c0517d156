"""`train classifier` for the server, which has the encoder in memory and the embeddings in an index."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diptych.engine.recipes import build_options
from diptych.methods import METHODS
from diptych.metrics.ranks import Embeddings
from diptych.models.encoder import Encoder, Pretrained
from diptych.training.lineage import Name
from diptych.training.loading import LoadSettings, ModelOpener
from diptych.training.trainer import run_training


class _ServedOpener(ModelOpener):
    def __init__(self, encoder: Encoder, embeddings: Mapping[str, Embeddings]) -> None:
        super().__init__(METHODS)
        self._encoder = encoder
        self._embeddings = embeddings

    def dual_encoder(self, name: Name) -> Pretrained:
        if os.fspath(name) != self._encoder.origin:
            return super().dual_encoder(name)
        return Pretrained(self._encoder.model, self._encoder.tokenizer)

    def stored_embeddings(self, name: Name) -> Mapping[str, Embeddings]:
        return self._embeddings if os.fspath(name) == self._encoder.origin else {}


def train_on_embeddings(
    table: Path, out: Path, encoder: Encoder, embeddings: Mapping[str, Embeddings], is_int8: bool
) -> dict[str, Any]:
    """Views and a tuned pooling head would need the images embedded again, so they are off."""
    entry = METHODS["classifier"]
    options = {
        "data": table,
        "out": out,
        "encoder": encoder.origin,
        "views": False,
        "tune_pooling": False,
        "device": encoder.runtime.device.type,
        "precision": "int8" if is_int8 and encoder.runtime.offers_int8 else encoder.runtime.precision,
    }
    requested = build_options(entry.options, options, None)
    return run_training(entry, requested, _ServedOpener(encoder, embeddings), None, time.monotonic())


def open_beside(folder: Path, encoder: Encoder) -> Encoder:
    """The classifier in `folder`. If it names the encoder, the two share their weights."""
    return _ServedOpener(encoder, {}).load(folder, LoadSettings(encoder.runtime, workers=0))
