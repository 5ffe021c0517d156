"""The distinct pictures and texts of the rows in memory, to plan what the feature cache should keep."""

from collections.abc import Sequence

import numpy as np

from diptych.data.dataset import Sample
from diptych.data.text.tokenizer import Tokenizer
from diptych.shared.contrastive.pairs import texts_of
from diptych.metrics.ranks import Indices


class Inventory:
    def __init__(self, samples: Sequence[Sample], templates: Sequence[str], tokenizer: Tokenizer) -> None:
        offered = [texts_of(sample, templates) for sample in samples]
        strings = list(dict.fromkeys(text for texts in offered for text in texts))
        ids = dict(zip(strings, tokenizer.encode(strings).ids, strict=True))
        pictures = {sample.picture.key: sample.picture for sample in samples}
        self.pictures, self.texts = list(pictures.values()), list(dict.fromkeys(ids.values()))
        spelled = {row: text for text, row in reversed(ids.items())}
        self.strings = [spelled[row] for row in self.texts]
        picture_place, text_place = ({one: place for place, one in enumerate(side)} for side in (pictures, self.texts))
        self._picture_of = np.array([picture_place[sample.picture.key] for sample in samples])
        # Each row has a stretch of these: one for a caption, or one for each template.
        self._texts_of = np.array([text_place[ids[text]] for texts in offered for text in texts])
        self._text_counts = np.array([len(texts) for texts in offered])

    def uses(self, visits: Indices) -> tuple[Indices, Indices]:
        """How often each picture is used, and each text at most, given the visits to each row."""
        pictures = np.bincount(self._picture_of, visits, len(self.pictures))
        texts = np.bincount(self._texts_of, np.repeat(visits, self._text_counts), len(self.texts))
        return pictures.astype(np.int64), texts.astype(np.int64)
