"""What a model that is trained on text keeps of its corpus. Shapes: n sentences, width E."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.data.text.corpus import Corpus
from diptych.methods.caption.concepts import mentions_in
from diptych.methods.caption.decoder import CaptionDecoder
from diptych.methods.caption.space import kept_in_bank
from diptych.methods.caption.targets import Targets

_MOST_IN_A_SET = 32


@dataclass(frozen=True)
class Bank:
    """A set is a row of numbers that count from 1, and then zeros."""

    embeddings: Tensor  # [n,E]
    mentions: Tensor  # [n,M] a set of concepts
    bags: Tensor  # [n,languages,K] a set of tokens

    @classmethod
    def of_corpus(cls, corpus: Corpus, embeddings: Tensor, targets: Targets, concepts: Sequence[str]) -> "Bank":
        """`embeddings` are those of its sentences."""
        kept = kept_in_bank(len(embeddings))
        sentences = list(corpus.inputs)[kept]
        places = {sentence: place for place, sentence in enumerate(sentences)}
        languages = targets.of_row.shape[1]
        bags: list[set[int]] = [set() for _ in range(len(sentences) * languages)]
        for target, (row, language) in enumerate(zip(targets.rows, targets.languages, strict=True)):
            if (place := places.get(corpus.examples[row].key)) is not None:
                bags[place * languages + language].update(targets.ids(target))
        mentions = _sets(mentions_in(sentences, concepts)) if concepts else torch.zeros(len(sentences), 0)
        return cls(embeddings[kept].half().float(), mentions, _sets(bags).unflatten(0, (-1, languages)))

    @classmethod
    def of_model(cls, decoder: CaptionDecoder) -> "Bank":
        space = decoder.space
        none = torch.zeros(len(space.bank), len(decoder.config.languages), 0)
        mentions = none[:, 0] if space.mentions is None else space.mentions
        return cls(space.bank.cpu(), mentions.cpu(), none if decoder.bags is None else decoder.bags.cpu())

    def joined(self, other: "Bank") -> "Bank":
        kept = kept_in_bank(len(self.embeddings) + len(other.embeddings))
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Bank(*(_stacked(first, second)[kept] for first, second in pairs))


def _sets(rows: Sequence[Collection[int]]) -> Tensor:
    """Of a long row the highest numbers stay, which stand for the rarer tokens and concepts."""
    sets = np.zeros((len(rows), min(_MOST_IN_A_SET, max(1, *map(len, rows)))), np.float32)
    for padded, row in zip(sets, rows, strict=True):
        padded[: len(row)] = 1 + np.sort(list(row))[::-1][: len(padded)]
    return torch.from_numpy(sets)


def _stacked(*tensors: Tensor) -> Tensor:
    """One after the other, with zeros where one is narrower."""
    shape = np.max([tensor.shape[1:] for tensor in tensors], axis=0)
    gaps = ((shape - tensor.shape[1:])[::-1].tolist() for tensor in tensors)
    pads = ([side for gap in own for side in (0, gap)] for own in gaps)
    return torch.cat(list(map(F.pad, tensors, pads)))
