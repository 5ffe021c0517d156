"""Smaller token embeddings that still cover every token, after adaptive inputs (Baevski and Auli, 2019)."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from diptych.data.text.tokenizer import Tokenizer
from diptych.methods.shrink.allocation import block_fraction, whole_sizes
from diptych.methods.shrink.fusing import TowerParts
from diptych.methods.shrink.sizes import Budget, TowerSize
from diptych.models.config import CompactWords, TextTowerConfig

_EXACT_FRACTION = 1 / 8  # of the vocabulary
# Where the blocks would keep less than the first fraction, rare tokens go down to the second, of the width.
_DEEP_CUT = 0.6, 1 / 4
_LIGHT_CUT = 0.85, 1 / 2  # only for a general model, whose blocks know far more than its data shows
_MOST_IN_CODES = 1 / 4  # of a budget, since gates cannot narrow them
_LEAST_SAVING = 0.05  # of the token embeddings
_MOST_TEXTS = 200_000  # that are counted


def usual_rank(
    config: TextTowerConfig, sizes: Mapping[str, TowerSize], first: Budget, last: Budget, is_general: bool
) -> int:
    """What spares the blocks as far as the first stage goes; 0 if the embeddings are to stay whole."""
    width = config.transformer.width
    coded = config.vocab_size - _exact_count(config)
    blocks = last.current({name: size.blocks(size.shape.width, size.shape.layers) for name, size in sizes.items()})
    first_cut = first.current(whole_sizes(sizes)) - first.parameters
    ranks = []
    for fraction_for_blocks, lowest_rank in (_DEEP_CUT, _LIGHT_CUT) if is_general else (_DEEP_CUT,):
        wanted = min((fraction_for_blocks - block_fraction(last, sizes)) * blocks, first_cut)
        if not config.compact_words and wanted >= _LEAST_SAVING * config.vocab_size * width:
            lowest = min(round(lowest_rank * width), int(_MOST_IN_CODES * last.parameters / coded))
            ranks.append(max(1, lowest, math.ceil((coded * width - wanted) / (coded + width))))
    return min(ranks, default=0)


def compacted(config: TextTowerConfig, rank: int, exact: Sequence[int] | None = None) -> TextTowerConfig:
    """Without `exact`, for its size alone."""
    compact = CompactWords(rank=rank, exact=tuple(exact or range(_exact_count(config))))
    return config.model_copy(update={"compact_words": compact})


def with_compact_words(parts: TowerParts, rank: int, tokenizer: Tokenizer, texts: Sequence[str]) -> TowerParts:
    """The commonest tokens of `texts` keep their rows. All others keep their leading principal components."""
    config = parts.config
    table = parts.weights["words"].cpu()
    assert isinstance(config, TextTowerConfig)
    exact = _exact_count(config)
    counted = tokenizer.encode(texts[:: 1 + len(texts) // _MOST_TEXTS]).ids
    counts = Counter(token for ids in counted for token in ids)
    counts[config.rules.pad_id] += len(counted)
    # Vocabularies tend to begin with their commonest tokens, so those fill the places that are left.
    order = sorted(range(config.vocab_size), key=lambda token: -counts[token])
    kept = sorted(order[:exact])
    others = table[sorted(order[exact:])]
    basis = torch.linalg.eigh(others.T @ others).eigenvectors[:, -rank:]  # [D,R]
    weights = parts.weights | {"words": table[kept], "word_codes": others @ basis, "word_basis": basis.T}
    return TowerParts(compacted(config, rank, kept), weights)


def _exact_count(config: TextTowerConfig) -> int:
    return max(1, round(_EXACT_FRACTION * config.vocab_size))
