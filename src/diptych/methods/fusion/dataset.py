"""A set of rows, tokenised and indexed, from which sequences are made."""

from collections.abc import Callable
from collections.abc import Sequence as Several
from dataclasses import replace
from functools import cached_property

import numpy as np

from diptych.data.dataset import Sample
from diptych.data.questions.graphs import Graph, read_graph
from diptych.data.questions.region_stores import Regions
from diptych.errors import InputError
from diptych.methods.fusion.regions import RegionSource, distinct_views, view_of
from diptych.methods.fusion.sequences import Sequence, Words
from diptych.methods.fusion.shape import FusionConfig
from diptych.methods.fusion.vocabulary import Example, Vocabulary
from diptych.metrics.ranks import Indices, numbered

_TRIES = 50


class FusionDataset:
    def __init__(
        self, samples: Several[Sample], vocabulary: Vocabulary, source: RegionSource, config: FusionConfig
    ) -> None:
        self.samples = samples
        self.vocabulary = vocabulary
        self.source = source
        self._node_width = config.node_width
        self.examples = vocabulary.examples(samples)
        texts = list(dict.fromkeys(sample.caption for sample in samples)) if config.compares_texts else []
        self._meanings = dict(zip(texts, source.meanings(texts), strict=True)) if texts else {}

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def images(self) -> Indices:
        """Each row's image, as a number in the order of first use."""
        return numbered([sample.image.key for sample in self.samples])

    @cached_property
    def texts(self) -> Indices:
        return numbered([sample.caption for sample in self.samples])

    @cached_property
    def image_rows(self) -> Indices:
        """Each image's first row."""
        return np.unique(self.images, return_index=True)[1]

    @cached_property
    def text_rows(self) -> Indices:
        return np.unique(self.texts, return_index=True)[1]

    @cached_property
    def _true_pairs(self) -> Indices:
        return np.unique(self.texts * len(self.image_rows) + self.images)

    @cached_property
    def region_counts(self) -> Indices:
        views = distinct_views(self.samples)
        counts = dict(zip(map(view_of, views), self.source.counts(views), strict=True))
        return np.array([counts[view_of(sample)] for sample in self.samples])

    def are_true(self, text_rows: Indices | int, image_rows: Indices | int) -> np.ndarray:
        """Whether any row pairs the text of `text_rows` with the image of `image_rows`."""
        pairs = self.texts[text_rows] * len(self.image_rows) + self.images[image_rows]
        nearest = self._true_pairs.searchsorted(pairs).clip(max=len(self._true_pairs) - 1)
        return np.asarray(self._true_pairs[nearest] == pairs)

    def wrong(self, row: int, kind: str, count: int, random: np.random.Generator) -> Indices:
        """Up to `count` different rows whose `kind`, "picture" or "text", does not go with this row's other half."""
        among = self.image_rows if kind == "picture" else self.text_rows
        for size in (min(len(among), 2 * count + 8), len(among)):
            drawn = among[random.choice(len(among), size, replace=False)]
            drawn = drawn[~(self.are_true(row, drawn) if kind == "picture" else self.are_true(drawn, row))]
            if len(drawn) >= count:
                break
        return drawn[:count]

    def other(self, fits: Callable[[Example], object], random: np.random.Generator) -> Example | None:
        drawn = (self.examples[row] for row in random.integers(len(self), size=_TRIES))
        return next(filter(fits, drawn), None)

    def regions(self, rows: Several[int] | Indices) -> list[Regions | None]:
        return self.source.shared([self.samples[row] for row in rows])

    def graph(self, example: Example) -> Graph | None:
        if (path := example.sample.details.graph) is None:
            return None
        graph = read_graph(path)
        if graph.nodes.shape[1] != self._node_width:
            wanted = f"takes {self._node_width}" if self._node_width else "was trained without graphs"
            raise InputError(f"{path} has nodes of width {graph.nodes.shape[1]}, and the model {wanted}.")
        return graph

    def sequence(self, example: Example, regions: Regions | None, words: Words | None = None) -> Sequence:
        words = self.vocabulary.joined(example.true_segments()) if words is None else words
        meaning = self._meanings.get(example.sample.caption)
        return Sequence(words, regions, self.graph(example), is_referred_to=example.has_mentions, meaning=meaning)

    def plain(self, example: Example, regions: Regions | None) -> Sequence:
        """Without any answer."""
        return self.sequence(example, regions, self.vocabulary.joined(example.segments()))

    def alternatives(
        self, example: Example, regions: Regions | None, picks: Several[tuple[int, int | None]]
    ) -> list[Sequence]:
        """One for each choice, or choice and rationale."""
        first = self.plain(example, regions)
        return [replace(first, words=self.vocabulary.joined(example.segments(*pick))) for pick in picks]

    def pairs(self, text_rows: Several[int] | Indices, image_rows: Several[int] | Indices) -> list[Sequence]:
        texts = {row: self.plain(self.examples[row], None) for row in set(text_rows)}
        return [
            replace(texts[row], regions=regions)
            for row, regions in zip(text_rows, self.regions(image_rows), strict=True)
        ]
