"""Sentence embeddings that a user has computed beforehand."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from diptych.data.rows import clean
from diptych.data.writers.embeddings import read_text_embeddings
from diptych.engine.feature_cache import Features
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.errors import InputError

_SENTENCES_CHECKED = 8
_LEAST_COSINE = 0.95  # It leaves room for another precision.


def given_embeddings(path: Path, sentences: Sequence[str], encoder: FrozenEncoder) -> dict[str, Features]:
    """[1,E] for each of the sentences that the file has. A few are checked against the encoder's own."""
    texts, embeddings = read_text_embeddings(path)
    if embeddings.shape[1] != encoder.width:
        raise InputError(
            f"The embeddings in {path} have width {embeddings.shape[1]}, and the encoder's {encoder.width}. "
            "Name the model that made them as --encoder."
        )
    rows = {" ".join(clean(text).split()): row for row, text in enumerate(texts)}
    known = [sentence for sentence in sentences if sentence in rows]
    if not known:
        raise InputError(f"{path} has none of the training sentences.")
    given = {}
    for sentence in known:
        embedding = embeddings[rows[sentence]].astype(np.float64)
        if not 0 < (length := np.linalg.norm(embedding)) < np.inf:
            raise InputError(f"In {path}, the embedding of '{sentence[:80]}' is zero or not a number.")
        given[sentence] = (embedding / length).astype(np.float16)[None]
    checked = known[:: 1 + len(known) // _SENTENCES_CHECKED]
    for sentence, own in zip(checked, encoder.texts.live(checked), strict=True):
        if (cosine := float(given[sentence][0] @ own)) < _LEAST_COSINE:
            raise InputError(
                f"{path} does not hold this encoder's embeddings: for '{sentence[:80]}', the cosine to its own is "
                f"{cosine:.2f}. Name the model that made them as --encoder."
            )
    return given
