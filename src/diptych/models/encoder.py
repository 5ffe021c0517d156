"""A dual encoder with its tokenizer and preprocessing: the object that `diptych.load` returns."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from diptych.data.general.inputs import Purpose, general_inputs
from diptych.data.media.images import ImageLike, ImageRef
from diptych.data.media.preprocess import Pixels
from diptych.data.text.tokenizer import Tokenizer
from diptych.files import digest
from diptych.metrics.ranks import Embeddings
from diptych.models.base_encoder import BaseEncoder, batches_by_tokens
from diptych.models.class_head import ClassHead
from diptych.models.config import ImageTowerConfig, TextTowerConfig
from diptych.models.dual_encoder import DualEncoder
from diptych.models.folder_kinds import DUAL_ENCODER
from diptych.models.hubs import HubCorrection
from diptych.models.image_tower import ImageInput
from diptych.models.int8_blocks import NARROWEST_FOR_INT8, Int8Blocks
from diptych.models.runner import TowerRunner
from diptych.models.runtime import Runtime
from diptych.models.text_tower import TextInput

Item = TypeVar("Item")
TokenIds = tuple[int, ...]
_CALIBRATED_IMAGES = 8
_CALIBRATED_TEXTS = 16
_TRIED = 4
_LEAST_INT8_COSINE = 0.995


@dataclass(frozen=True)
class Pretrained:
    """Everything that a model folder holds."""

    model: DualEncoder
    tokenizer: Tokenizer
    # Both hold for these very weights, so whatever changes those leaves them behind.
    head: ClassHead | None = None
    hubs: HubCorrection | None = None

    def write_fitted(self, folder: Path) -> None:
        if self.head is not None:
            self.head.write(folder)
        if self.hubs is not None:
            self.hubs.write(folder)


class Encoder(BaseEncoder):
    """Runs the towers in torch. The public methods are `embed_images`, `embed_texts`, `classify` and `predict`."""

    KIND = DUAL_ENCODER

    def __init__(self, parts: Pretrained, runtime: Runtime, workers: int | None = None) -> None:
        super().__init__(workers)
        self.model = parts.model.to(runtime.device)
        self.tokenizer = parts.tokenizer
        self.runtime = runtime
        config = self.model.config
        self.head = parts.head
        self.hubs = parts.hubs
        self.labels = list(parts.head.labels if parts.head else config.labels)
        image_blocks = Int8Blocks(
            self.model.image, partial(_general_images, config.image, "anchors", _CALIBRATED_IMAGES)
        )
        text_blocks = Int8Blocks(
            self.model.text, partial(_general_texts, config.text, self.tokenizer, "anchors", _CALIBRATED_TEXTS)
        )
        self.image_runner = TowerRunner(self.model.image, runtime, image_blocks, config.int8_blocks[0])
        self.text_runner = TowerRunner(self.model.text, runtime, text_blocks, config.int8_blocks[1])

    @property
    def int8_blocks(self) -> tuple[int, int]:
        return self.image_runner.int8_blocks, self.text_runner.int8_blocks

    def with_int8(self, int8: bool | None) -> "Encoder":
        """The same weights in another precision, and without any cache."""
        twin = copy.copy(self)
        twin.runtime = self.runtime.with_int8(int8)
        twin.image_runner = self.image_runner.uncached(twin.runtime)
        twin.text_runner = self.text_runner.uncached(twin.runtime)
        return twin

    @torch.no_grad()
    def suits_int8(self, texts_too: bool) -> bool:
        """Whether int8 is faster for the frozen blocks, and hardly moves the embeddings of a few general inputs."""
        config = self.model.config
        if not self.runtime.offers_int8 or config.image.transformer.width < NARROWEST_FOR_INT8:
            return False
        trials: list[tuple[TowerRunner, Any]] = [(self.image_runner, _general_images(config.image, "probe", _TRIED))]
        if texts_too:
            trials.append((self.text_runner, _general_texts(config.text, self.tokenizer, "probe", _TRIED)))
        self.model.eval()
        for runner, inputs in trials:
            exact, rounded = (runner.uncached(self.runtime.with_int8(int8)).compute(inputs) for int8 in (False, True))
            if not (exact * rounded).sum(1).mean() >= _LEAST_INT8_COSINE:
                return False
        return True

    @property
    def width(self) -> int:
        return self.model.config.embed_width

    @property
    def templates(self) -> list[str]:
        return self.model.templates

    @property
    def label_scale(self) -> float:
        return self.model.label_scale

    def _embed_images(self, items: Sequence[ImageLike]) -> Embeddings:
        keys = [item.cache_key if isinstance(item, ImageRef) else None for item in items]
        return self._embed(self.image_runner, items, keys, self.load_images, self.image_batches(len(items)), "images")

    def _embed_token_ids(self, ids: Sequence[TokenIds]) -> Embeddings:
        keys = [text_key(row) for row in ids]
        return self._embed(self.text_runner, ids, keys, self.load_texts, self.text_batches(ids), "texts")

    def load_images(self, images: Sequence[Item], prepare: Callable[[Item], Pixels] | None = None) -> ImageInput:
        convert: Callable[[Any], Pixels] = prepare or self.model.config.image.preprocess.pixels
        pixels = torch.from_numpy(self._stack_pixels(images, convert))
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
        return batches_by_tokens(tokens, self.runtime.device.type)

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
        if keyed := sum(key is not None for key in keys):
            runner.expect(keyed)
        return self._embed_batches(batches, fetch, lambda inputs: runner.compute(inputs).cpu().numpy(), unit)


def _general_images(config: ImageTowerConfig, purpose: Purpose, count: int) -> ImageInput:
    images = general_inputs(purpose).images
    pixels = [config.preprocess.pixels(image) for image in images[:: len(images) // count]]
    return ImageInput(torch.from_numpy(np.stack(pixels)))


def _general_texts(config: TextTowerConfig, tokenizer: Tokenizer, purpose: Purpose, count: int) -> TextInput:
    """Each has a few more sentences than the last, so that all positions occur."""
    texts = general_inputs(purpose).texts
    starts = range(0, len(texts), len(texts) // count)
    joined = [" ".join(texts[start : start + 1 + number]) for number, start in enumerate(starts)]
    return TextInput.of_ids(tokenizer.encode(joined).ids, config)


def text_key(ids: TokenIds) -> str:
    return digest(repr(ids))
