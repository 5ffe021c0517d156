"""Correcting a text search for hubs: images that lie near every text (Chowdhury et al., 2024). Imports no torch."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from diptych.data.arrays import reading_arrays
from diptych.metrics.ranks import Embeddings, Indices, best_ranks

HUBS_FILE = "hubs.npz"
FORMAT_VERSION = 1
_NEIGHBOURS = (16, 64)
_WEIGHTS = (0.5, 0.75, 1.0)
_IMAGES_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class HubCorrection:
    captions: Embeddings  # [M,E] of training captions
    neighbours: int
    weight: float

    def penalties(self, images: Embeddings) -> Embeddings:
        """[images]: a part of each one's mean cosine to its nearest captions."""
        means = np.empty(len(images), np.float32)
        for start in range(0, len(images), _IMAGES_AT_ONCE):
            cosines = images[start : start + _IMAGES_AT_ONCE] @ self.captions.T
            nearest = np.partition(cosines, -self.neighbours, axis=1)[:, -self.neighbours :]
            means[start : start + _IMAGES_AT_ONCE] = nearest.mean(1)
        return np.float32(self.weight) * means

    def write(self, folder: Path) -> None:
        np.savez(
            folder / HUBS_FILE,
            format_version=FORMAT_VERSION,
            captions=self.captions.astype(np.float16),
            neighbours=self.neighbours,
            weight=self.weight,
        )

    @classmethod
    def read(cls, folder: Path, width: int) -> "HubCorrection | None":
        if not (folder / HUBS_FILE).is_file():
            return None
        with reading_arrays(folder / HUBS_FILE, FORMAT_VERSION) as stored:
            hubs = cls(stored["captions"].astype(np.float32), int(stored["neighbours"]), float(stored["weight"]))
            if hubs.captions.shape[1:] != (width,) or not 0 < hubs.neighbours <= len(hubs.captions):
                raise ValueError("it does not fit the model")
            return hubs


def corrected_ranks(texts: Embeddings, images: Embeddings, links: Indices, penalties: Embeddings | float) -> Indices:
    """As `best_ranks`, with each image's penalty taken off its cosines."""
    if not np.any(penalties):
        return best_ranks(texts, images, links)
    ones = np.ones(len(texts), np.float32)
    return best_ranks(np.column_stack([texts, ones]), np.column_stack([images, -penalties]), links)


def fit_hubs(captions: Embeddings, texts: Embeddings, images: Embeddings, links: Indices) -> HubCorrection | None:
    """The setting under which validation `texts` find their `images` soonest. None if no correction wins."""

    def ranks_under(hubs: HubCorrection) -> Indices:
        return corrected_ranks(texts, images, links, hubs.penalties(images))

    def recall(ranks: Indices) -> float:
        return float(np.mean([ranks <= depth for depth in (1, 5, 10)]))

    as_stored = captions.astype(np.float16).astype(np.float32)
    candidates = [HubCorrection(as_stored, *setting) for setting in product(_NEIGHBOURS, _WEIGHTS)]
    best = min(candidates, key=lambda hubs: np.log(ranks_under(hubs)).mean())  # steadier than any one recall
    plain = best_ranks(texts, images, links)
    corrected = ranks_under(best)
    wins = np.log(corrected).mean() < np.log(plain).mean() and recall(corrected) > recall(plain)
    return best if wins else None
