"""What an evaluator asks of a model, and what it returns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from diptych.data.media.images import ImageLike, ImageRef
from diptych.metrics.bootstrap import Tally
from diptych.metrics.ranks import Embeddings, Indices

_HEADLINES = """mean_r1 mean_recall f1 top1 teacher_cosine cider token_accuracy mean_score joint_accuracy auroc word_f1
    accuracy""".split()


class Embedder(Protocol):
    def embed_images(self, images: Iterable[ImageLike]) -> Embeddings: ...

    def embed_texts(self, texts: Iterable[str]) -> Embeddings: ...


@dataclass(frozen=True)
class Searches:
    """Each text of a dataset as a query against its images: what the report's examples are drawn from."""

    images: list[ImageRef]
    image_embeddings: Embeddings
    texts: list[str]
    text_embeddings: Embeddings
    links: Indices  # [L,2] a text and one of its images
    ranks: Indices  # of each text's first true image
    best: Indices | None = None  # [texts,k] the images found first, if it is not by the embeddings
    penalties: Embeddings | float = 0.0  # [images] that are taken off their cosines


_NO_EMBEDDINGS = np.zeros((0, 0), np.float32)
_NO_LINKS = np.zeros((0, 2), np.int64)
NO_SEARCHES = Searches([], _NO_EMBEDDINGS, [], _NO_EMBEDDINGS, _NO_LINKS, _NO_LINKS[:, 0])


class Choices(NamedTuple):
    """Each image picks among class names or captions: what a model's label scale is fitted on."""

    images: Embeddings
    texts: Embeddings
    links: Indices  # [L,2] an image and one of its texts


@dataclass(frozen=True)
class Labelled:
    """The labels that a model gave to a dataset's images. Links are [L,2]: an image and a class."""

    images: list[ImageRef]
    classes: list[str]
    truths: Indices
    predictions: Indices
    confidences: NDArray[np.floating]  # [L] of the predictions; cosines if they are no probabilities
    are_probabilities: bool


@dataclass(frozen=True)
class Captioned:
    image: ImageRef
    text: str
    references: list[str]
    cider: float


@dataclass(frozen=True)
class Answered:
    image: ImageRef
    text: str
    answer: str
    confidence: float
    truth: str
    score: float  # from 0 to 1


@dataclass(frozen=True)
class Painted:
    image: ImageRef
    text: str
    generated: Image  # from the text
    cosine: float  # to the image, by the encoder


@dataclass(frozen=True)
class Scores:
    values: dict[str, float]
    tallies: dict[str, Tally]  # for the values that are percentages
    searches: Searches = field(default=NO_SEARCHES, repr=False)
    captions: Sequence[Captioned] = field(default=(), repr=False)
    answers: Sequence[Answered] = field(default=(), repr=False)
    paintings: Sequence[Painted] = field(default=(), repr=False)
    predictions: Sequence[Mapping[str, object]] = field(default=(), repr=False)  # for a file
    choices: Choices | None = field(default=None, repr=False)
    labelled: Labelled | None = field(default=None, repr=False)
    # What each of the dataset's rows earns, for the scores whose queries are rows. NaN for a row that is none.
    row_hits: Mapping[str, NDArray[np.float64]] = field(default_factory=dict, repr=False)

    @property
    def headline(self) -> str:
        """The one score that decides whether training helped."""
        return headline_of(self.values)

    @property
    def goal(self) -> float:
        """Higher is better. A loss is steadier than the accuracy beside it."""
        return -self.values["loss"] if "loss" in self.values else self.values[self.headline]


def headline_of(values: Mapping[str, float]) -> str:
    return next(name for name in _HEADLINES if name in values)


def merged(parts: Sequence[Scores]) -> Scores:
    """Different scores of the same dataset."""
    return Scores(
        {name: value for part in parts for name, value in part.values.items()},
        {name: tally for part in parts for name, tally in part.tallies.items()},
        next((part.searches for part in parts if part.searches is not NO_SEARCHES), NO_SEARCHES),
        [caption for part in parts for caption in part.captions],
        paintings=[painting for part in parts for painting in part.paintings],
        row_hits={name: hits for part in parts for name, hits in part.row_hits.items()},
    )


def mean_of(tallies: Iterable[Tally]) -> Tally:
    """The mean of scores. Their tallies must have equally many parts."""
    parts = list(tallies)
    return Tally(np.concatenate([part.hits for part in parts]), np.concatenate([part.queries for part in parts]))


def scores_of(tallies: dict[str, Tally], others: Mapping[str, float], **examples: Any) -> Scores:
    return Scores(
        {name: round(tally.score(), 2) for name, tally in tallies.items()} | dict(others), tallies, **examples
    )


def tally_hits(hits: np.ndarray, owners: Indices, images: int) -> Tally:
    """`owners` gives the image that each query belongs to."""
    return Tally(
        np.bincount(owners, weights=hits, minlength=images)[None].astype(np.float64),
        np.bincount(owners, minlength=images)[None].astype(np.float64),
    )
