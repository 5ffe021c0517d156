"""Choosing the beam that agrees most with the sentences nearest to an image, after Devlin et al. (2015).

Agreement is the cosine of TF-IDF vectors of tokens. Shapes: m sentences of up to K tokens, n images, width E.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn import functional as F

_RETRIEVED = 100


class Consensus:
    def __init__(self, bank: Tensor, bags: Tensor, vocab_size: int, scale: float) -> None:
        """`bank` [m,E] has the sentences' embeddings, and `bags` [m,K] their tokens in one language."""
        self._bank = bank
        self._has_text = bags[:, 0] > 0
        self._bags = bags[self._has_text].long().cpu().numpy()
        self._scale = scale
        # One more than there are, so that a token of every sentence still counts.
        self._rarities = np.log(
            (len(self._bags) + 1) / np.bincount(self._bags.ravel(), minlength=vocab_size + 1).clip(1)
        )
        self._rarities[0] = 0
        weights = self._rarities[self._bags]
        self._weights = weights / np.linalg.norm(weights, axis=1, keepdims=True)

    def best(self, images: Tensor, beams: Sequence[Sequence[list[int]]]) -> list[list[int]]:
        """For the encoder's embeddings, [n,T,E]. On a tie, the likelier beam wins."""
        cosines = F.normalize(images.to(self._bank).mean(1), dim=1) @ self._bank.T
        cosines, rows = cosines[:, self._has_text].topk(min(_RETRIEVED, len(self._bags)), dim=1)
        shares = (self._scale * cosines).softmax(1)
        return list(map(self._best, shares.cpu().numpy(), rows.cpu().numpy(), beams))

    def _best(self, shares: np.ndarray, rows: np.ndarray, beams: Sequence[list[int]]) -> list[int]:
        weights = shares[:, None] * self._weights[rows]
        expected = np.bincount(self._bags[rows].ravel(), weights.ravel(), len(self._rarities))

        def agreement(ids: list[int]) -> float:
            """A token that is repeated adds to the length alone."""
            tokens, counts = np.unique(np.array(ids, np.int64) + 1, return_counts=True)
            rarities = self._rarities[tokens]
            return float(rarities @ expected[tokens] / (np.linalg.norm(counts * rarities) or 1))

        return max(beams, key=agreement)
