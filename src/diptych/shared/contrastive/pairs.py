"""A batch's distinct images and texts, and which of them belong together.

Images are equal by content, and texts by their tokens: to the model, they are the same input.
Between ranks, each is known by a 60-bit part of its hash.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diptych import console
from diptych.data.dataset import Dataset, Sample
from diptych.data.media.images import ImageRef
from diptych.data.sampling.mixture import Drawn
from diptych.data.text.templates import fill
from diptych.data.text.tokenizer import Tokenizer
from diptych.errors import InputError
from diptych.losses.contrastive import Matches
from diptych.losses.gathering import gather_rows
from diptych.metrics.ranks import Indices
from diptych.models.encoder import TokenIds, text_key
from diptych.models.transfer import to_device

_TEXTS_REMEMBERED = 20_000


def texts_of(sample: Sample, templates: Sequence[str]) -> list[str]:
    """What is true of a row's image: its caption, or else its label in every template."""
    return [sample.caption] if sample.caption else [fill(template, sample.label) for template in templates]


def training_texts(dataset: Dataset, templates: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(text for sample in dataset.samples for text in texts_of(sample, templates)))


def number_of(key: str) -> int:
    return int(key[:15], 16)


@dataclass(frozen=True)
class Selection:
    """One rank's part of a batch. Each of its distinct images and texts is embedded once."""

    images: list[ImageRef]
    texts: list[TokenIds]
    strings: list[str]  # what `texts` were made from
    numbers: tuple[Tensor, Tensor]  # of `images` and of `texts`
    pairs: Tensor  # [P,2] the rows, as the numbers of an image and a text
    known: Tensor  # [K,2] every text that is true of these images, in the batch or not


class Pairs:
    def __init__(self, held: Dataset, templates: Sequence[str], tokenizer: Tokenizer) -> None:
        """`held` is the training data that is in memory. Of streamed rows, only those in the batch are known."""
        self._templates = templates
        self._tokenizer = tokenizer
        self._filler = held.samples[0]
        self._tokens: dict[str, tuple[TokenIds, int]] = {}
        self._guard = threading.Lock()
        counts = Counter(sample.image.key for sample in held.samples)
        self._rows_of: dict[str, list[Sample]] = {}  # for the images that have several
        for sample in held.samples:
            if counts[sample.image.key] > 1:
                self._rows_of.setdefault(sample.image.key, []).append(sample)
        if held.has_texts:
            self._check(held)

    def select(self, drawn: Drawn, random: np.random.Generator) -> Selection:
        """A text that belongs to an image anywhere in the data is a match, whichever rows were drawn."""
        # A rank whose rows were all unusable still has to run the towers with the others.
        samples, places = (drawn.samples, drawn.places) if drawn.samples else ([self._filler], [0])
        choices = random.random(places[-1] + 1)[places]
        offered = [texts_of(sample, self._templates) for sample in samples]
        chosen = [texts[int(choice * len(texts))] for texts, choice in zip(offered, choices, strict=True)]
        true = {(sample.image.key, text) for sample in samples for text in self._true_texts(sample)}
        tokens = self._tokenize({text for _, text in true})
        images = {number_of(sample.image.key): sample.image for sample in samples}
        texts = {tokens[text][1]: text for text in chosen}
        pairs = [(number_of(row.image.key), tokens[text][1]) for row, text in zip(samples, chosen, strict=True)]
        known = [(number_of(key), tokens[text][1]) for key, text in true]
        usable = None if drawn.samples else 0  # as the end of a slice: all, or none of the filler's
        numbers = torch.tensor(list(images))[:usable], torch.tensor(list(texts))[:usable]
        return Selection(
            list(images.values()),
            [tokens[text][0] for text in texts.values()],
            list(texts.values()),
            numbers,
            torch.tensor(pairs)[:usable],
            torch.tensor(known)[:usable],
        )

    def _true_texts(self, sample: Sample) -> list[str]:
        rows = (sample, *self._rows_of.get(sample.image.key, ()))
        return [text for row in rows for text in texts_of(row, self._templates)]

    def _tokenize(self, texts: Iterable[str]) -> dict[str, tuple[TokenIds, int]]:
        with self._guard:
            if len(self._tokens) > _TEXTS_REMEMBERED:
                self._tokens = {}
            new = [text for text in texts if text not in self._tokens]
            for text, ids in zip(new, self._tokenizer.encode(new).ids, strict=True):
                self._tokens[text] = ids, number_of(text_key(ids))
            return self._tokens

    def _check(self, held: Dataset) -> None:
        def true_of(sample: Sample) -> set[int]:
            texts = self._true_texts(sample)
            tokens = self._tokenize(texts)
            return {tokens[text][1] for text in texts}

        first = true_of(held.samples[0])
        if all(true_of(sample) == first for sample in {row.image.key: row for row in held.samples}.values()):
            raise InputError(
                f"In {held.name}, every text is true of every image, so there is nothing to tell apart. "
                "Training needs at least two different images with different captions or labels."
            )
        texts = training_texts(held, self._templates)
        blocks = (texts[start : start + _TEXTS_REMEMBERED] for start in range(0, len(texts), _TEXTS_REMEMBERED))
        if cut := sum(self._tokenizer.encode(block).truncated for block in blocks):
            console.warn(f"{cut:,} of {len(texts):,} texts were cut to {self._tokenizer.rules.max_length} tokens.")


def join_batch(local: Selection, images: Tensor, texts: Tensor) -> tuple[Tensor, Tensor, Matches]:
    """From this rank's embeddings to the distinct ones of the whole batch, [I,E] and [T,E], with their matches."""
    links = gather_rows(local.pairs).numpy(), gather_rows(local.known).numpy()
    embeddings = []
    places = []
    for side, (local_numbers, local_embeddings) in enumerate(zip(local.numbers, (images, texts), strict=True)):
        # What two ranks have both embedded counts once.
        numbers, first = np.unique(gather_rows(local_numbers).numpy(), return_index=True)
        joined = gather_rows(local_embeddings[: len(local_numbers)])
        embeddings.append(joined.index_select(0, to_device(torch.from_numpy(first), joined.device)))
        places.append([_find(link[:, side], numbers) for link in links])
    pairs, known = (np.stack(sides, axis=1) for sides in zip(*places, strict=True))
    known = np.unique(known[known[:, 1] >= 0], axis=0)
    return embeddings[0], embeddings[1], Matches(torch.from_numpy(pairs), torch.from_numpy(known))


def _find(wanted: Indices, ordered: Indices) -> Indices:
    """Places in `ordered`, or -1."""
    places = np.searchsorted(ordered, wanted)
    return np.where(np.append(ordered, -1)[places] == wanted, places, -1)
