"""A dual encoder with its tokenizer and preprocessing: the object that `diptych.load` returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from diptych.data.media.images import ImageLike, ImageRef
from diptych.data.media.preprocess import Pixels
from diptych.data.text.tokenizer import Tokenizer
from diptych.files import digest
from diptych.metrics.ranks import Embeddings
from diptych.models.base_encoder import BaseEncoder, batches_by_tokens
from diptych.models.dual_encoder import DualEncoder
from diptych.models.folder_kinds import DUAL_ENCODER
from diptych.models.image_tower import ImageInput
from diptych.models.runner import TowerRunner
from diptych.models.runtime import Runtime
from diptych.models.text_tower import TextInput

Item = TypeVar("Item")
TokenIds = tuple[int, ...]


@dataclass(frozen=True)
class Pretrained:
    """Everything that a model folder holds."""

    model: DualEncoder
    tokenizer: Tokenizer


class Encoder(BaseEncoder):
    """Runs the towers in torch. The public methods are `embed_images`, `embed_texts` and `classify`."""

    KIND = DUAL_ENCODER

    def __init__(self, parts: Pretrained, runtime: Runtime, workers: int | None = None) -> None:
        super().__init__(workers)
        self.model = parts.model.to(runtime.device)
        self.tokenizer = parts.tokenizer
        self.runtime = runtime
        self.image_runner = TowerRunner(self.model.image, runtime)
        self.text_runner = TowerRunner(self.model.text, runtime)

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
        return self._embed_batches(batches, fetch, lambda inputs: runner.compute(inputs).cpu().numpy(), unit)


def text_key(ids: TokenIds) -> str:
    return digest(repr(ids))
