"""The training rows as indices into distinct pictures and distinct texts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from diptych.data.dataset import Dataset, Sample
from diptych.data.templates import fill
from diptych.errors import InputError
from diptych.losses.contrastive import Matches
from diptych.metrics.ranks import Indices
from diptych.models.encoder import TokenIds


def texts_of(sample: Sample, templates: Sequence[str]) -> list[str]:
    """What is true of a row's picture: its caption, or else its label in every template."""
    return [sample.caption] if sample.caption else [fill(template, sample.label) for template in templates]


def training_texts(dataset: Dataset, templates: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(text for sample in dataset.samples for text in texts_of(sample, templates)))


@dataclass(frozen=True)
class Selection:
    """The distinct pictures and texts of a batch, each of which is embedded once."""

    pictures: Indices
    texts: Indices
    matches: Matches


class Pairs:
    """Pictures are equal by content, and texts by their tokens: to the model, they are the same input."""

    def __init__(
        self, dataset: Dataset, templates: Sequence[str], tokenize: Callable[[list[str]], list[TokenIds]]
    ) -> None:
        strings = training_texts(dataset, templates)
        ids = tokenize(strings)
        self.pictures, self.texts = dataset.pictures, list(dict.fromkeys(ids))
        id_place = {row: number for number, row in enumerate(self.texts)}
        text_place = {text: id_place[row] for text, row in zip(strings, ids, strict=True)}
        picture_place = {picture.key: number for number, picture in enumerate(self.pictures)}
        true, counts = [], []
        for sample in dataset.samples:
            links = [(picture_place[sample.picture.key], text_place[text]) for text in texts_of(sample, templates)]
            counts.append(len(links))
            true += links
        # Each row has a stretch of the links: one for a caption, or one for each template.
        self._links: Indices = np.array(true)  # [L,2] a picture and a text
        self._link_counts = np.array(counts)
        self._first_links = np.cumsum(counts) - counts
        self.rows = len(counts)
        self._true: Indices = np.unique(self._links, axis=0)  # sorted by picture
        self._starts = np.searchsorted(self._true[:, 0], np.arange(len(self.pictures) + 1))
        if len(self._true) == len(self.pictures) * len(self.texts):
            raise InputError(
                f"In {dataset.name}, every text is true of every picture, so there is nothing to tell apart. "
                "Training needs at least two different pictures with different captions or labels."
            )

    def uses(self, visits: Indices) -> tuple[Indices, Indices]:
        """How often each picture is used, and each text at most, given the visits to each row."""
        pictures = np.bincount(self._links[self._first_links, 0], visits, len(self.pictures))
        texts = np.bincount(self._links[:, 1], np.repeat(visits, self._link_counts), len(self.texts))
        return pictures.astype(np.int64), texts.astype(np.int64)

    def select(self, rows: Indices, random: np.random.Generator) -> Selection:
        """A text that belongs to a picture anywhere in the data is a match, whichever rows were drawn."""
        drawn = self._links[self._first_links[rows] + random.integers(self._link_counts[rows])]
        pictures, picture_of = np.unique(drawn[:, 0], return_inverse=True)
        texts, text_of = np.unique(drawn[:, 1], return_inverse=True)
        counts = self._starts[pictures + 1] - self._starts[pictures]
        owners = np.repeat(np.arange(len(pictures)), counts)
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        their_texts = self._true[self._starts[pictures][owners] + within, 1]
        places = np.minimum(np.searchsorted(texts, their_texts), len(texts) - 1)
        known = np.stack([owners, places], axis=1)[texts[places] == their_texts]
        pairs = np.stack([picture_of, text_of], axis=1)
        return Selection(pictures, texts, Matches(torch.from_numpy(pairs), torch.from_numpy(known)))
