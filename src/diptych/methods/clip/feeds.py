"""How a batch's pictures and texts reach their towers: masked, augmented, or from the feature cache."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diptych import console
from diptych.data.images import Picture
from diptych.data.preprocess import Augmentation, Pixels
from diptych.data.workers import map_ahead
from diptych.engine.frozen import CachingRunner
from diptych.engine.randomness import generator
from diptych.methods.clip.config import ClipOptions
from diptych.methods.clip.masking import draw_patches, mask_text, text_window
from diptych.metrics.ranks import Indices
from diptych.models.encoder import Encoder, TokenIds, text_key
from diptych.models.image_tower import ImageInput
from diptych.models.runner import Loader, TowerRunner
from diptych.models.text_tower import TextInput


@dataclass
class Chunk:
    """A part of a batch. Unless it is preloaded, its input is in memory only while it is computed."""

    runner: TowerRunner
    keys: list[str]
    load: Loader
    fetched: Any = None

    def preload(self) -> "Chunk":
        self.fetched = self.runner.fetch(self.keys, self.load)
        return self

    def compute(self) -> Tensor:
        fetched = self.runner.fetch(self.keys, self.load) if self.fetched is None else self.fetched
        return self.runner.compute(fetched)


class Feed(ABC):
    """One tower's side of the training data. Random draws belong to the batch, not to its chunks."""

    unit: str
    keys: list[str]

    def __init__(self, encoder: Encoder, runner: TowerRunner, options: ClipOptions) -> None:
        self.encoder, self.runner, self.options = encoder, runner, options
        self.trains = any(parameter.requires_grad for parameter in runner.tower.parameters())

    @abstractmethod
    def is_random(self, masked: bool) -> bool:
        """Whether an item differs from one step to the next, which rules the cache out."""

    @abstractmethod
    def draw(self, count: int, step: int) -> Tensor | None:
        """The masks' randomness for a batch of `count` items, one row each."""

    @abstractmethod
    def load(self, items: Indices, draws: Tensor | None, step: int | None) -> Any:
        """The tower's input; without a `step`, as it is in evaluation."""

    @abstractmethod
    def batches(self, items: Indices) -> list[slice]:
        """Batches of the size that is fastest without gradients."""

    def caching_runner(self, masked: bool) -> CachingRunner | None:
        return self.runner if isinstance(self.runner, CachingRunner) and not self.is_random(masked) else None

    def chunks(self, items: Indices, size: int, step: int, masked: bool) -> list[Chunk]:
        runner = self.caching_runner(masked) or TowerRunner(self.runner.tower, self.runner.runtime)
        draws = self.draw(len(items), step) if masked else None
        # The last chunk is computed only once, so the short one comes first.
        parts = [slice(max(0, stop - size), stop) for stop in range(len(items), 0, -size)][::-1]
        return [self._chunk(runner, items[part], None if draws is None else draws[part], step) for part in parts]

    def plain_chunk(self, items: Indices) -> Chunk:
        return self._chunk(self.runner, items, None, None)

    def expect_again(self, keys: Iterable[str]) -> None:
        """Have the cache keep these items' features when they are first computed."""
        if isinstance(self.runner, CachingRunner):
            self.runner.will_recur.update(keys)

    def fill_cache(self, items: Indices) -> None:
        """Compute the locked stages of items that will be used again, until the cache is full."""
        runner = self.runner
        if not isinstance(runner, CachingRunner) or (store := runner.store) is None:
            return
        self.expect_again(self.keys[item] for item in items)
        # Batches are cut from all items, so that an interrupted fill goes on with the same ones.
        batches = [items[part] for part in self.batches(items)]
        batches = [batch for batch in batches if any(self.keys[item] not in store for item in batch)]
        chunks = map_ahead(lambda batch: self.plain_chunk(batch).preload(), batches, min(self.encoder.workers, 1), 2)
        with console.progress("Caching locked layers", sum(map(len, batches)), self.unit) as meter:
            for chunk in chunks:
                if store.is_full:
                    break
                runner.complete(chunk.fetched)
                meter.advance(len(chunk.keys))

    def _chunk(self, runner: TowerRunner, items: Indices, draws: Tensor | None, step: int | None) -> Chunk:
        def load(places: Sequence[int]) -> Any:
            return self.load(items[list(places)], None if draws is None else draws[list(places)], step)

        return Chunk(runner, [self.keys[item] for item in items], load)


class PictureFeed(Feed):
    unit = "pictures"

    def __init__(self, encoder: Encoder, pictures: list[Picture], options: ClipOptions) -> None:
        super().__init__(encoder, encoder.image_runner, options)
        self.pictures, self.keys = pictures, [picture.key for picture in pictures]
        self.config = encoder.model.config.image
        self.augmentation = Augmentation(options.random_crop, options.crop_aspect, options.flip)

    def is_random(self, masked: bool) -> bool:
        return self.augmentation.active or (masked and self.options.mask > 0)

    def draw(self, count: int, step: int) -> Tensor | None:
        random = generator(self.options.seed, "patches", step)
        return draw_patches(random, count, self.config.grid**2, self.options.mask) if self.options.mask else None

    def load(self, items: Indices, draws: Tensor | None, step: int | None) -> ImageInput:
        return replace(self.encoder.load_images(items.tolist(), partial(self._pixels, step=step)), kept=draws)

    def batches(self, items: Indices) -> list[slice]:
        return self.encoder.image_batches(len(items))

    def _pixels(self, item: int, step: int | None) -> Pixels:
        if step is None or not self.augmentation.active:
            return self.config.preprocess.pixels(self.pictures[item])
        random = generator(self.options.seed, "augment", step, item)
        return self.config.preprocess.augmented_pixels(self.pictures[item], self.augmentation, random)


class TextFeed(Feed):
    unit = "texts"

    def __init__(self, encoder: Encoder, texts: list[TokenIds], options: ClipOptions) -> None:
        super().__init__(encoder, encoder.text_runner, options)
        self.texts, self.keys = texts, [text_key(ids) for ids in texts]
        self.config = encoder.model.config.text

    def is_random(self, masked: bool) -> bool:
        return masked and self.options.text_mask > 0

    def draw(self, count: int, step: int) -> Tensor | None:
        if not self.options.text_mask:
            return None
        random = generator(self.options.seed, "tokens", step)
        return torch.from_numpy(random.random((count, text_window(self.config)), dtype=np.float32))

    def load(self, items: Indices, draws: Tensor | None, step: int | None) -> TextInput:
        ids = [self.texts[item] for item in items]
        text = self.encoder.load_texts(ids)
        if draws is None:
            return text
        word_counts = torch.tensor([len(row) for row in ids])
        padding_first = self.options.text_mask_order == "padding-first"
        return mask_text(text, word_counts, draws, self.config, self.options.text_mask, padding_first)

    def batches(self, items: Indices) -> list[slice]:
        return self.encoder.text_batches([self.texts[item] for item in items])
