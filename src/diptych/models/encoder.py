"""A dual encoder with its tokenizer and preprocessing: the object that `diptych.load` returns."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image

from diptych import console
from diptych.data.media.images import ImageLike, ImageRef, is_video, open_frames
from diptych.data.media.preprocess import Pixels
from diptych.data.media.video import USUAL_FRAMES
from diptych.data.text.templates import resolve_templates
from diptych.data.text.tokenizer import Tokenizer
from diptych.data.workers import default_workers, map_ahead
from diptych.errors import InputError
from diptych.files import digest
from diptych.metrics.ranks import Embeddings
from diptych.models.dual_encoder import DualEncoder
from diptych.models.image_tower import ImageInput
from diptych.models.labelling import check_labels, embed_classes, label_scores
from diptych.models.readability import unreadable_text_warnings
from diptych.models.runner import TowerRunner
from diptych.models.runtime import Runtime
from diptych.models.tagging import NOUNS, tag_scores
from diptych.models.text_tower import TextInput

Item = TypeVar("Item")
TokenIds = tuple[int, ...]
DUAL_ENCODER = "dual_encoder"  # the kind that its folder names

# On a CPU, a batch is fastest while its activations stay in the cache.
_TOKENS_PER_BATCH = {"cpu": 1600, "mps": 12_000, "cuda": 50_000}
_CLASSIFIED_AT_ONCE = 256


@dataclass(frozen=True)
class Pretrained:
    """Everything that a model folder holds."""

    model: DualEncoder
    tokenizer: Tokenizer


class Encoder:
    """Embeds images and texts into one space, and labels images.

    The public methods are `embed_images`, `embed_texts` and `classify`.
    """

    KIND = DUAL_ENCODER

    def __init__(self, parts: Pretrained, runtime: Runtime, workers: int | None = None) -> None:
        self.model = parts.model.to(runtime.device)
        self.tokenizer = parts.tokenizer
        self.runtime = runtime
        self.workers = default_workers(workers)
        self.frames = USUAL_FRAMES
        self.image_runner = TowerRunner(self.model.image, runtime)
        self.text_runner = TowerRunner(self.model.text, runtime)
        self.origin = ""  # the name that it was loaded by
        self._reported_long_texts: set[str] = set()

    @property
    def width(self) -> int:
        return self.model.config.embed_width

    def embed_images(self, images: Iterable[ImageLike]) -> Embeddings:
        """Unit float32 rows, one for each path or PIL image. A video gives the mean of its frames."""
        items = _as_items(images)
        video_mask = [is_video(item) for item in items]
        if not any(video_mask):
            return self._embed_images(items)
        embeddings = np.empty((len(items), self.model.config.embed_width), np.float32)
        stills = np.flatnonzero(np.logical_not(video_mask))
        embeddings[stills] = self._embed_images([items[place] for place in stills])
        with console.progress("Embedding", sum(video_mask), "videos") as meter:
            for place in np.flatnonzero(video_mask):
                with console.silenced():
                    mean = self._embed_images(open_frames(items[place], self.frames)).mean(0)
                embeddings[place] = mean / np.linalg.norm(mean)
                meter.advance()
        return embeddings

    def _embed_images(self, items: Sequence[ImageLike]) -> Embeddings:
        keys = [item.cache_key if isinstance(item, ImageRef) else None for item in items]
        return self._embed(self.image_runner, items, keys, self.load_images, self.image_batches(len(items)), "images")

    def embed_texts(self, texts: Iterable[str]) -> Embeddings:
        """Unit float32 rows, one for each string."""
        if isinstance(texts, str):
            raise InputError("embed_texts takes a list. For one text, pass [text].")
        ids = self.tokenize(list(texts))
        # Texts with the same tokens are computed once, and texts of like length together.
        distinct = sorted(dict.fromkeys(ids), key=len)
        keys = [text_key(row) for row in distinct]
        embeddings = self._embed(
            self.text_runner, distinct, keys, self.load_texts, self.text_batches(distinct), "texts"
        )
        place = {row: number for number, row in enumerate(distinct)}
        return embeddings[[place[row] for row in ids]]

    def classify(
        self,
        images: Iterable[ImageLike],
        labels: Sequence[str],
        *,
        multi_label: bool = False,
        templates: str | Sequence[str] | None = None,
    ) -> list[dict[str, float]]:
        """For each image, every label's score from 0 to 1, best first.

        Scores sum to 1, unless `multi_label` is set: then each label is judged on its own.
        Without `templates`, the model's own are used.
        """
        return list(self.classify_each(images, labels, multi_label, templates))

    def classify_each(
        self,
        images: Iterable[ImageLike],
        labels: Sequence[str],
        multi_label: bool,
        templates: str | Sequence[str] | None,
    ) -> Iterator[dict[str, float]]:
        """A few images at a time, so that memory does not grow with their number."""
        check_labels(labels, multi_label)
        for note in unreadable_text_warnings(self, labels, "the labels"):
            console.warn(note)
        items = _as_items(images)
        resolved_templates = resolve_templates(templates) if templates else self.model.templates
        classes = embed_classes(self.embed_texts, labels, resolved_templates)
        nouns = embed_classes(self.embed_texts, NOUNS, resolved_templates) if multi_label else None
        with console.progress("Classifying", len(items), "images") as meter:
            for start in range(0, len(items), _CLASSIFIED_AT_ONCE):
                with console.silenced():
                    embeddings = self.embed_images(items[start : start + _CLASSIFIED_AT_ONCE])
                if nouns is None:
                    scores = label_scores(embeddings, classes, self.model.label_scale)
                else:
                    scores = tag_scores(embeddings, classes, nouns)
                meter.advance(len(embeddings))
                for row in scores:
                    order = np.argsort(-row, kind="stable")
                    yield dict(zip((labels[place] for place in order.tolist()), row[order].tolist(), strict=True))

    @property
    def most_tokens(self) -> int:
        return self.tokenizer.rules.room

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return list(map(len, self.tokenizer.pieces(texts)))

    def tokenize(self, texts: Sequence[str]) -> list[TokenIds]:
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

    def load_images(self, images: Sequence[Item], prepare: Callable[[Item], Pixels] | None = None) -> ImageInput:
        convert: Callable[[Any], Pixels] = prepare or self.model.config.image.preprocess.pixels
        # One PIL image may be listed twice, and must not be loaded by two threads at once.
        is_serial = len(images) == 1 or any(isinstance(image, Image.Image) for image in images)
        workers = 0 if is_serial else self.workers
        pixels = torch.from_numpy(np.stack(list(map_ahead(convert, images, workers))))
        if self.runtime.device.type != "cuda":
            return ImageInput(pixels)
        with torch.cuda.device(self.runtime.device):  # A background thread would take the first GPU.
            return ImageInput(pixels.pin_memory())

    def load_texts(self, ids: Sequence[TokenIds]) -> TextInput:
        return TextInput.of_ids(ids, self.model.config.text)

    def image_batches(self, count: int) -> list[slice]:
        return self._batches([self.model.config.image.tokens] * count)

    def text_batches(self, ids: Sequence[TokenIds]) -> list[slice]:
        config = self.model.config.text
        return self._batches([config.positions if config.attends_to_padding else len(row) for row in ids])

    def _batches(self, tokens: Sequence[int]) -> list[slice]:
        batches = []
        start = 0
        used = 0
        for place, count in enumerate(tokens):
            if used and used + count > _TOKENS_PER_BATCH[self.runtime.device.type]:
                batches.append(slice(start, place))
                start = place
                used = 0
            used += count
        return [*batches, slice(start, len(tokens))] if tokens else []

    @torch.no_grad()
    def _embed(
        self,
        runner: TowerRunner,
        items: Sequence[Item],
        keys: Sequence[str | None],
        load: Callable[[Sequence[Item]], Any],
        batches: list[slice],
        unit: str,
    ) -> Embeddings:
        def fetch(batch: slice) -> Any:
            return runner.fetch(keys[batch], lambda places: load([items[batch.start + place] for place in places]))

        self.model.eval()
        embeddings = np.empty((len(items), self.model.config.embed_width), dtype=np.float32)
        prefetch_threads = 1 if self.workers > 0 and len(batches) > 1 else 0
        fetched = map_ahead(fetch, batches, prefetch_threads, ahead=2)
        with console.progress("Embedding", len(items), unit) as meter:
            for batch, inputs in zip(batches, fetched, strict=True):
                embeddings[batch] = runner.compute(inputs).cpu().numpy()
                meter.advance(batch.stop - batch.start)
        return embeddings


def _as_items(images: Iterable[ImageLike]) -> list[ImageLike]:
    if isinstance(images, str | os.PathLike | Image.Image):
        raise InputError("This takes a list of images. For one, pass [image].")
    return list(images)


def text_key(ids: TokenIds) -> str:
    return digest(repr(ids))
