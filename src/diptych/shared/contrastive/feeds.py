"""How a batch's images and texts reach their towers: masked, augmented, or from the feature cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from diptych.data.media.images import ImageRef
from diptych.data.media.preprocess import Augmentation, Pixels, Preprocess
from diptych.data.workers import map_ahead
from diptych.engine.feature_cache import FeatureStore
from diptych.engine.frozen import CachingRunner
from diptych.engine.randomness import generator
from diptych.models.encoder import Encoder, TokenIds, text_key
from diptych.models.image_tower import ImageInput
from diptych.models.runner import Loader, TowerRunner
from diptych.models.text_tower import TextInput
from diptych.shared.contrastive.config import DualOptions
from diptych.shared.contrastive.masking import draw_patches, mask_text, text_window
from diptych.shared.contrastive.pairs import number_of

Item = TypeVar("Item")


@dataclass(frozen=True)
class View:
    """How a training step sees its items."""

    step: int
    masked: bool
    decoded: dict[str, Pixels]  # by key, the streamed images whose check has already made their pixels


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


class Feed(ABC, Generic[Item]):
    """One tower's side of the training data. Random draws belong to an item and a step, not to a chunk or rank."""

    unit: str

    def __init__(self, encoder: Encoder, runner: TowerRunner, options: DualOptions) -> None:
        self.encoder = encoder
        self.runner = runner
        self.options = options
        self.trains = any(parameter.requires_grad for parameter in runner.tower.parameters())

    @abstractmethod
    def key(self, item: Item) -> str: ...

    @abstractmethod
    def is_random(self, masked: bool) -> bool:
        """Whether an item differs from one step to the next, which rules the cache out."""

    @abstractmethod
    def load(self, items: Sequence[Item], view: View | None) -> Any:
        """The tower's input; without a `view`, as it is in evaluation."""

    @abstractmethod
    def batches(self, items: Sequence[Item]) -> list[slice]:
        """Batches of the size that is fastest without gradients."""

    def caching_runner(self, masked: bool) -> CachingRunner | None:
        return self.runner if isinstance(self.runner, CachingRunner) and not self.is_random(masked) else None

    def store(self, masked: bool) -> FeatureStore | None:
        runner = self.caching_runner(masked)
        return runner.store if runner else None

    def chunks(self, items: Sequence[Item], size: int, view: View) -> list[Chunk]:
        runner = self.caching_runner(view.masked) or self.runner.uncached()
        # The last chunk is computed only once, so the short one comes first.
        parts = [slice(max(0, stop - size), stop) for stop in range(len(items), 0, -size)][::-1]
        return [self._chunk(runner, items[part], view) for part in parts]

    def plain_chunk(self, items: Sequence[Item]) -> Chunk:
        return self._chunk(self.runner, items, None)

    def expect_again(self, keys: Iterable[str]) -> None:
        """Have the cache keep these items' features when they are first computed."""
        if isinstance(self.runner, CachingRunner):
            self.runner.will_recur.update(keys)

    def fill_cache(self, batches: Sequence[Sequence[Item]], advance: Callable[[int], None]) -> None:
        """Compute and store the locked stages of what the cache lacks, until it is full."""
        runner = self.runner
        assert isinstance(runner, CachingRunner) and runner.store is not None
        chunks = map_ahead(lambda batch: self.plain_chunk(batch).preload(), batches, min(self.encoder.workers, 1), 2)
        for chunk in chunks:
            if runner.store.is_full:
                break
            runner.complete(chunk.fetched, stores_all=True)
            advance(len(chunk.keys))

    def _random(self, item: Item, purpose: str, view: View) -> np.random.Generator:
        return generator(self.options.seed, purpose, view.step, number_of(self.key(item)))

    def _chunk(self, runner: TowerRunner, items: Sequence[Item], view: View | None) -> Chunk:
        keys = list(map(self.key, items))
        return Chunk(runner, keys, lambda places: self.load([items[place] for place in places], view))


class ImageFeed(Feed[ImageRef]):
    unit = "images"

    def __init__(self, encoder: Encoder, options: DualOptions) -> None:
        super().__init__(encoder, encoder.image_runner, options)
        self.config = encoder.model.config.image
        self.augmentation = Augmentation(options.random_crop, options.crop_aspect, options.flip)

    def key(self, item: ImageRef) -> str:
        return item.cache_key

    def is_random(self, masked: bool) -> bool:
        return self.augmentation.active or (masked and self.options.mask > 0)

    def load(self, items: Sequence[ImageRef], view: View | None) -> ImageInput:
        images = self.encoder.load_images(items, partial(self.pixels, view=view))
        if view is None or not view.masked or not self.options.mask:
            return images
        randoms = (self._random(item, "patches", view) for item in items)
        kept = [draw_patches(random, 1, self.config.grid**2, self.options.mask) for random in randoms]
        return replace(images, kept=torch.cat(kept))

    def batches(self, items: Sequence[ImageRef]) -> list[slice]:
        return self.encoder.image_batches(len(items))

    def pixels(self, image: ImageRef, view: View | None) -> Pixels:
        if view is not None and (decoded := view.decoded.pop(image.key, None)) is not None:
            return decoded
        if view is None or not self.augmentation.active:
            return self.config.preprocess.pixels(image)
        return self.augmented(image, view, self.config.preprocess)

    def augmented(self, image: ImageRef, view: View, rules: Preprocess) -> Pixels:
        return rules.augmented_pixels(image, self.augmentation, self._random(image, "augment", view))


class TextFeed(Feed[TokenIds]):
    unit = "texts"

    def __init__(self, encoder: Encoder, options: DualOptions) -> None:
        super().__init__(encoder, encoder.text_runner, options)
        self.config = encoder.model.config.text

    def key(self, item: TokenIds) -> str:
        return text_key(item)

    def is_random(self, masked: bool) -> bool:
        return masked and self.options.text_mask > 0

    def load(self, items: Sequence[TokenIds], view: View | None) -> TextInput:
        text = self.encoder.load_texts(items)
        if view is None or not self.is_random(view.masked):
            return text
        randoms = (self._random(item, "tokens", view) for item in items)
        window = text_window(self.config)
        noise = torch.from_numpy(np.stack([random.random(window, dtype=np.float32) for random in randoms]))
        word_counts = torch.tensor([len(row) for row in items])
        padding_first = self.options.text_mask_order == "padding-first"
        return mask_text(text, word_counts, noise, self.config, self.options.text_mask, padding_first)

    def batches(self, items: Sequence[TokenIds]) -> list[slice]:
        return self.encoder.text_batches(items)
