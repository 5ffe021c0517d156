"""Captions by copying the text of the nearest training input. Shapes: n images, m inputs, T frames, width E."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from diptych.data.text.corpus import Corpus
from diptych.methods.caption.space import kept_in_bank, nearest


@dataclass(frozen=True)
class Copier:
    embeddings: Tensor  # [m,E] in fp16, as they are stored
    texts: Mapping[str, Sequence[str]]  # by language; empty where an input has none in it

    @classmethod
    def of(cls, corpus: Corpus, embeddings: Tensor) -> "Copier":
        """`embeddings` [m,T,E] are those of its inputs. Each gives its first text in a language."""
        kept = kept_in_bank(len(embeddings))
        keys = list(corpus.inputs)[kept]
        texts = {}
        for language in corpus.languages:
            first = {row.key: row.texts[language] for row in reversed(corpus.examples) if language in row.texts}
            texts[language] = [first.get(key, "") for key in keys]
        unit = F.normalize(embeddings[kept].mean(1), dim=1)
        return cls(unit.half(), {language: own for language, own in texts.items() if any(own)})

    def captions(self, images: Tensor, language: str) -> list[str]:
        """For the encoder's embeddings, [n,T,E]."""
        texts = self.texts[language]
        places = [place for place, text in enumerate(texts) if text]
        return [texts[places[match]] for match in nearest(images.mean(1), self.embeddings[places].float()).tolist()]
