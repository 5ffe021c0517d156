"""A query that adds and subtracts texts and images."""

from collections.abc import Sequence

import numpy as np

from diptych.errors import InputError
from diptych.metrics.ranks import Embeddings

MOST_TERMS = 32
# All texts lie near each other, and so do all images. Taken away whole, one would leave little but noise of another.
_WEIGHT_OF_MINUS = 0.5


def combined(added: Sequence[Embeddings], subtracted: Sequence[Embeddings]) -> Embeddings:
    """At unit length, so that a hit's score is still a cosine."""
    if len(added) + len(subtracted) > MOST_TERMS:
        raise InputError(f"A query has at most {MOST_TERMS} texts and images.")
    query = np.mean(added, axis=0) - (_WEIGHT_OF_MINUS * np.mean(subtracted, axis=0) if subtracted else 0)
    return np.asarray(query / max(float(np.linalg.norm(query)), 1e-12), np.float32)
