"""What a dual encoder does around its towers, whichever library runs them. Imports no torch."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from diptych import console
from diptych.data.media.images import ImageLike, is_video, open_frames
from diptych.data.media.preprocess import Pixels
from diptych.data.media.video import USUAL_FRAMES
from diptych.data.text.templates import resolve_templates
from diptych.data.text.tokenizer import Tokenizer
from diptych.data.workers import default_workers, map_ahead
from diptych.errors import InputError
from diptych.files import digest
from diptych.metrics.ranks import Embeddings
from diptych.models.class_head import ClassHead
from diptych.models.hubs import HubCorrection
from diptych.models.labelling import best_first, check_labels, embed_classes, label_scores
from diptych.models.readability import unreadable_text_warnings
from diptych.models.tagging import NOUNS, tag_scores

Item = TypeVar("Item")
Inputs = TypeVar("Inputs")

# On a CPU, a batch is fastest while its activations stay in the cache.
_TOKENS_PER_BATCH = {"cpu": 1600, "mps": 12_000, "cuda": 50_000}
_CLASSIFIED_AT_ONCE = 256


class BaseEncoder(ABC):
    """Embeds images and texts into one space, and labels images."""

    KIND: str
    tokenizer: Tokenizer

    def __init__(self, workers: int | None) -> None:
        self.workers = default_workers(workers)
        self.frames = USUAL_FRAMES
        self.origin = ""  # the name that it was loaded by
        self.labels: list[str] = []  # the classes that it carries
        self.head: ClassHead | None = None
        self.hubs: HubCorrection | None = None
        self._reported_long_texts: set[str] = set()

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    @abstractmethod
    def templates(self) -> list[str]: ...

    @property
    @abstractmethod
    def label_scale(self) -> float: ...

    @abstractmethod
    def _embed_images(self, items: Sequence[ImageLike]) -> Embeddings:
        """None of them is a video."""

    @abstractmethod
    def _embed_token_ids(self, ids: Sequence[tuple[int, ...]]) -> Embeddings:
        """The rows are distinct, and sorted by length."""

    def embed_images(self, images: Iterable[ImageLike]) -> Embeddings:
        """Unit float32 rows, one for each path or PIL image. A video gives the mean of its frames."""
        items = _as_items(images)
        video_mask = [is_video(item) for item in items]
        if not any(video_mask):
            return self._embed_images(items)
        embeddings = np.empty((len(items), self.width), np.float32)
        stills = np.flatnonzero(np.logical_not(video_mask))
        embeddings[stills] = self._embed_images([items[place] for place in stills])
        with console.progress("Embedding", sum(video_mask), "videos") as meter:
            for place in np.flatnonzero(video_mask):
                with console.silenced():
                    mean = self._embed_images(open_frames(items[place], self.frames)).mean(0)
                embeddings[place] = mean / np.linalg.norm(mean)
                meter.advance()
        return embeddings

    def embed_texts(self, texts: Iterable[str]) -> Embeddings:
        """Unit float32 rows, one for each string."""
        if isinstance(texts, str):
            raise InputError("embed_texts takes a list. For one text, pass [text].")
        ids = self.tokenize(list(texts))
        # Texts with the same tokens are computed once, and texts of like length together.
        distinct = sorted(dict.fromkeys(ids), key=len)
        embeddings = self._embed_token_ids(distinct)
        place = {row: number for number, row in enumerate(distinct)}
        return embeddings[[place[row] for row in ids]]

    def classify(
        self,
        images: Iterable[ImageLike],
        labels: Sequence[str] | None = None,
        *,
        multi_label: bool = False,
        templates: str | Sequence[str] | None = None,
    ) -> list[dict[str, float]]:
        """For each image, every label's score from 0 to 1, best first.

        Scores sum to 1, unless `multi_label` is set or the model was trained so: then each label is judged on its own.
        Without `labels` or `templates`, the model's own are used.
        """
        return [scores for scores, _ in self.classify_each(images, labels, multi_label, templates)]

    def predict(self, images: Iterable[ImageLike]) -> list[list[str]]:
        """For each image, those of the model's own classes that it gets: none if it is unlike them all."""
        is_multi_label = bool(self.head and self.head.is_multi_label)
        predictions = []
        for scores, is_unfamiliar in self.classify_each(images, None, False, None):
            passed = [label for label, score in scores.items() if score >= 0.5] if is_multi_label else list(scores)[:1]
            predictions.append([] if is_unfamiliar else passed)
        return predictions

    def classify_each(
        self,
        images: Iterable[ImageLike],
        labels: Sequence[str] | None,
        multi_label: bool,
        templates: str | Sequence[str] | None,
    ) -> Iterator[tuple[dict[str, float], bool]]:
        """Each image's scores, and whether it is unfamiliar. A few at a time, so that memory does not grow."""
        labels = self.labels_or_own(labels)
        items = _as_items(images)
        return self._classified(items, labels, self._scorer(labels, multi_label, templates))

    def _classified(
        self, items: Sequence[ImageLike], labels: Sequence[str], score: Callable[[Embeddings], NDArray[np.float64]]
    ) -> Iterator[tuple[dict[str, float], bool]]:
        with console.progress("Classifying", len(items), "images") as meter:
            for start in range(0, len(items), _CLASSIFIED_AT_ONCE):
                with console.silenced():
                    embeddings = self.embed_images(items[start : start + _CLASSIFIED_AT_ONCE])
                unfamiliar = self.head.is_unfamiliar(embeddings) if self.head else np.zeros(len(embeddings), bool)
                meter.advance(len(embeddings))
                for row, is_unfamiliar in zip(score(embeddings), unfamiliar.tolist(), strict=True):
                    yield best_first(labels, row), is_unfamiliar

    def _scorer(
        self, labels: Sequence[str], multi_label: bool, templates: str | Sequence[str] | None
    ) -> Callable[[Embeddings], NDArray[np.float64]]:
        if self.head is not None:
            check_labels(labels, self.head.is_multi_label)
            self.head.check(labels, multi_label, templates)
            return partial(self.head.scores, labels=labels)
        check_labels(labels, multi_label)
        resolved_templates = resolve_templates(templates) if templates else self.templates
        classes = self.stored_classes(labels, resolved_templates)
        if classes is None:
            for note in unreadable_text_warnings(self, labels, "the labels"):
                console.warn(note)
            classes = embed_classes(self.embed_texts, labels, resolved_templates)
        if not multi_label:
            return partial(label_scores, classes=classes, scale=self.label_scale)
        nouns = self.stored_classes(NOUNS, resolved_templates)
        if nouns is None:
            nouns = embed_classes(self.embed_texts, NOUNS, resolved_templates)
        return partial(tag_scores, classes=classes, nouns=nouns)

    def labels_or_own(self, labels: Sequence[str] | None) -> Sequence[str]:
        if labels is None and not self.labels:
            raise InputError("This model carries no classes. Give --labels, or train it on labelled images.")
        return self.labels if labels is None else labels

    def stored_classes(self, labels: Sequence[str], templates: Sequence[str]) -> Embeddings | None:
        """[labels,E], if the model carries all of them under these templates."""
        return None

    @property
    def most_tokens(self) -> int:
        return self.tokenizer.rules.room

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return list(map(len, self.tokenizer.pieces(texts)))

    def tokenize(self, texts: Sequence[str]) -> list[tuple[int, ...]]:
        for text in texts:
            if not isinstance(text, str):
                raise InputError(f"A text must be a string, not {type(text).__name__}.")
        encoded = self.tokenizer.encode(texts)
        # Validation embeds the same texts again and again, and one warning is enough.
        if encoded.truncated and (key := digest(*texts)) not in self._reported_long_texts:
            self._reported_long_texts = {*list(self._reported_long_texts)[:100], key}
            limit = self.tokenizer.rules.max_length
            console.warn(f"{encoded.truncated:,} of {len(texts):,} texts were cut to {limit} tokens.")
        return encoded.ids

    def _stack_pixels(self, images: Sequence[Item], convert: Callable[[Item], Pixels]) -> NDArray[np.uint8]:
        # One PIL image may be listed twice, and must not be loaded by two threads at once.
        is_serial = len(images) == 1 or any(isinstance(image, Image.Image) for image in images)
        workers = 0 if is_serial else self.workers
        return np.stack(list(map_ahead(convert, images, workers)))

    def _embed_batches(
        self, batches: list[slice], fetch: Callable[[slice], Inputs], compute: Callable[[Inputs], Embeddings], unit: str
    ) -> Embeddings:
        """A background thread fetches the next batches while one is computed."""
        count = batches[-1].stop if batches else 0
        embeddings = np.empty((count, self.width), dtype=np.float32)
        prefetch_threads = 1 if self.workers > 0 and len(batches) > 1 else 0
        fetched = map_ahead(fetch, batches, prefetch_threads, ahead=2)
        with console.progress("Embedding", count, unit) as meter:
            for batch, inputs in zip(batches, fetched, strict=True):
                embeddings[batch] = compute(inputs)
                meter.advance(batch.stop - batch.start)
        return embeddings


def batches_by_tokens(tokens: Sequence[int], device: str) -> list[slice]:
    batches = []
    start = 0
    used = 0
    for place, count in enumerate(tokens):
        if used and used + count > _TOKENS_PER_BATCH[device]:
            batches.append(slice(start, place))
            start = place
            used = 0
        used += count
    return [*batches, slice(start, len(tokens))] if tokens else []


def _as_items(images: Iterable[ImageLike]) -> list[ImageLike]:
    if isinstance(images, str | os.PathLike | Image.Image):
        raise InputError("This takes a list of images. For one, pass [image].")
    return list(images)
