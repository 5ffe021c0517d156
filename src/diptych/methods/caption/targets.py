"""A corpus's texts as token ids."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from diptych.data.text.corpus import Corpus
from diptych.data.text.tidying import tidy
from diptych.data.text.tokenizer import Tokenizer
from diptych.metrics.ranks import Indices

_TEXTS_AT_ONCE = 20_000


class Targets:
    def __init__(self, corpus: Corpus, languages: Sequence[str], tokenizer: Tokenizer, max_tokens: int) -> None:
        has_text = np.array([[language in example.texts for language in languages] for example in corpus.examples])
        # [rows,languages] each target's number, or -1 for none
        self.of_row = np.where(has_text, has_text.cumsum().reshape(has_text.shape) - 1, -1)
        self.rows, self.languages = has_text.nonzero()  # of each target
        texts = [
            example.texts[language]
            for example in corpus.examples
            for language in languages
            if language in example.texts
        ]
        tokens = [np.empty(0, np.int32)]
        lengths = list[int]()
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            pieces = tokenizer.pieces(list(map(tidy, texts[start : start + _TEXTS_AT_ONCE])))
            tokens.append(np.fromiter(chain.from_iterable(row[:max_tokens] for row in pieces), np.int32))
            lengths += map(len, pieces)
        self.tokens = np.concatenate(tokens)
        self.lengths = np.minimum(lengths, max_tokens).astype(np.int64)
        self.cut = sum(length > max_tokens for length in lengths)
        self._starts = self.lengths.cumsum() - self.lengths

    def ids(self, target: int) -> list[int]:
        start = self._starts[target]
        return self.tokens[start : start + self.lengths[target]].tolist()

    def padded(self, chosen: Indices) -> tuple[Tensor, Tensor, Tensor]:
        """Ids [B,L], lengths [B] and languages [B]."""
        lengths = self.lengths[chosen]
        places = self._starts[chosen, None] + np.arange(lengths.max())
        ids = self.tokens.take(places, mode="clip").astype(np.int64)
        return torch.from_numpy(ids), torch.from_numpy(lengths), torch.from_numpy(self.languages[chosen])

    def counts(self, vocab_size: int) -> Indices:
        """[languages,V] of each token. The last one ends every text."""
        languages = self.of_row.shape[1]
        cells = self.languages.repeat(self.lengths) * vocab_size + self.tokens
        counts = np.bincount(cells, minlength=languages * vocab_size).reshape(languages, vocab_size)
        counts[:, -1] = np.bincount(self.languages, minlength=languages)
        return counts
