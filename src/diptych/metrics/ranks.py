"""Where the first right answer stands in each query's ranking."""

from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import NDArray

Embeddings = NDArray[np.float32]
Indices = NDArray[np.int64]

# Equal embeddings can score a last bit apart, depending on where they sit in a matrix product.
TIE_TOLERANCE = 1e-6
_SCORES_PER_BLOCK = 1 << 25


def best_ranks(queries: Embeddings, candidates: Embeddings, links: Indices, block_rows: int | None = None) -> Indices:
    """The rank, from 1, of each query's best true candidate. A tie with a wrong one counts against it.

    `links` is [L,2]: a query and one of its true candidates. Every query needs at least one.
    """
    links = links[np.argsort(links[:, 0], kind="stable")]
    block_rows = block_rows or max(1, _SCORES_PER_BLOCK // len(candidates))
    ranks = np.empty(len(queries), dtype=np.int64)
    for start in range(0, len(queries), block_rows):
        scores = queries[start : start + block_rows] @ candidates.T  # [block, candidates]
        first, last = np.searchsorted(links[:, 0], [start, start + block_rows])
        rows = links[first:last, 0] - start
        columns = links[first:last, 1]
        best = np.full(len(scores), -np.inf, dtype=scores.dtype)
        np.fmax.at(best, rows, scores[rows, columns])
        # Counting what is clearly behind leaves ties, and scores that are not numbers, ahead.
        behind = scores < (best - TIE_TOLERANCE)[:, None]
        behind[rows, columns] = True
        ranks[start : start + block_rows] = 1 + len(candidates) - np.count_nonzero(behind, axis=1)
    return ranks


def numbered(keys: Iterable[Hashable]) -> Indices:
    """Each key as a number, in the order of first use."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
