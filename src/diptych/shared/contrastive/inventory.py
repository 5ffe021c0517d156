"""The distinct images and texts of the rows in memory, to plan what the feature cache should keep."""

from collections.abc import Sequence

import numpy as np

from diptych.data.dataset import Sample
from diptych.data.text.tokenizer import Tokenizer
from diptych.metrics.ranks import Indices
from diptych.shared.contrastive.pairs import texts_of


class Inventory:
    def __init__(self, samples: Sequence[Sample], templates: Sequence[str], tokenizer: Tokenizer) -> None:
        offered = [texts_of(sample, templates) for sample in samples]
        strings = list(dict.fromkeys(text for texts in offered for text in texts))
        ids = dict(zip(strings, tokenizer.encode(strings).ids, strict=True))
        images = {sample.image.key: sample.image for sample in samples}
        self.images = list(images.values())
        self.texts = list(dict.fromkeys(ids.values()))
        spelled = {row: text for text, row in reversed(ids.items())}
        self.strings = [spelled[row] for row in self.texts]
        image_place = {key: place for place, key in enumerate(images)}
        text_place = {row: place for place, row in enumerate(self.texts)}
        self._image_of = np.array([image_place[sample.image.key] for sample in samples])
        # Each row has a stretch of these: one for a caption, or one for each template.
        self._texts_of = np.array([text_place[ids[text]] for texts in offered for text in texts])
        self._text_counts = np.array([len(texts) for texts in offered])

    def uses(self, visits: Indices) -> tuple[Indices, Indices]:
        """How often each image is used, and each text at most, given the visits to each row."""
        images = np.bincount(self._image_of, visits, len(self.images))
        texts = np.bincount(self._texts_of, np.repeat(visits, self._text_counts), len(self.texts))
        return images.astype(np.int64), texts.astype(np.int64)
