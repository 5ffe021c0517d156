"""What every model that writes captions does around its own decoder."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from diptych import console
from diptych.data.media.images import ImageLike, as_image_ref, is_video, open_image
from diptych.data.text.language import is_unreadable
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.engine.randomness import generator
from diptych.errors import InputError
from diptych.files import digest
from diptych.metrics.ranks import Embeddings
from diptych.models.decoding import Rules, Stepper, beam_search, sample
from diptych.models.decoding_options import DecodingOptions
from diptych.models.encoder import Encoder

_USUAL_BEAMS = 3
_BEAMS_TO_CHOOSE_FROM = 10
_IMAGES_AT_ONCE = 4096
# From the encoder's embeddings [B,T,E] and each item's beams, one beam for each.
Chooser = Callable[[Tensor, Sequence[Sequence[list[int]]]], list[list[int]]]


class CaptioningModel(ABC):
    beams_at_once = 384

    def __init__(self, encoder: FrozenEncoder, frames: int) -> None:
        self.runtime = encoder.encoder.runtime
        self.encoder = encoder
        self.frames = frames

    @abstractmethod
    def rules(self, options: DecodingOptions) -> Rules:
        """Refuses the options that this model cannot follow."""

    @abstractmethod
    def stepping(
        self, embeddings: Embeddings, rules: Rules, beams: int, options: DecodingOptions
    ) -> AbstractContextManager[Stepper]:
        """From the encoder's embeddings, [B,T,E]."""

    @abstractmethod
    def text_of(self, ids: Sequence[int]) -> str: ...

    def consensus(self, options: DecodingOptions) -> Chooser | None:
        return None

    def caption(self, images: Iterable[ImageLike], **options: Any) -> list[str]:
        """One for each path or PIL image. `options` are the fields of `DecodingOptions`, such as `beams`."""
        if isinstance(images, str | os.PathLike | Image.Image):
            raise InputError("caption takes a list. For one image, pass [image].")
        return self.captions_of(list(images), DecodingOptions.parse(options))

    def captions_of(self, items: Sequence[ImageLike], options: DecodingOptions) -> list[str]:
        self.rules(options)  # A wrong option should not wait for the encoder.
        blocks = (items[start : start + _IMAGES_AT_ONCE] for start in range(0, len(items), _IMAGES_AT_ONCE))
        return [text for block in blocks for text in self.write(block, self.look_at(block), options)]

    def look_at(self, items: Sequence[ImageLike]) -> Embeddings:
        """The encoder's embeddings, [n,T,E]."""
        return self.encoder.images.by_frame(items, self.frames if any(map(is_video, items)) else 1)

    def can_read(self, texts: Sequence[str]) -> bool:
        """Whether the encoder knows their language, as far as its vocabulary tells."""
        model = self.encoder.encoder
        return not (isinstance(model, Encoder) and is_unreadable(texts, model.tokenizer))

    @torch.no_grad()
    def write(self, items: Sequence[ImageLike], embeddings: Embeddings, options: DecodingOptions) -> list[str]:
        rules = self.rules(options)
        choose = self.consensus(options)
        beams = 1 if options.sample else options.beams or (_BEAMS_TO_CHOOSE_FROM if choose else _USUAL_BEAMS)
        size = max(1, self.beams_at_once // beams)
        decoded: list[list[list[int]]] = []  # for each item, the token ids of each beam
        with console.progress("Writing", len(items), "captions") as meter:
            for start in range(0, len(items), size):
                batch = items[start : start + size]
                with self.stepping(embeddings[start : start + size], rules, beams, options) as steps:
                    if options.sample:
                        draws = _draws(batch, options.seed, rules.max_length + 1)
                        decoded += ([ids] for ids in sample(steps, rules, draws, options.temperature, options.top_p))
                    else:
                        searched = beam_search(steps, rules, beams, options.length_penalty)
                        decoded += ([beam.tokens for beam in best] or [[]] for best in searched)
                if choose is not None:
                    chosen = choose(torch.from_numpy(embeddings[start : start + size]), decoded[start:])
                    decoded[start:] = [[ids] for ids in chosen]
                meter.advance(len(batch))
        if not options.rerank_beams:
            return [self.text_of(candidates[0]) for candidates in decoded]
        return self._reranked([list(map(self.text_of, candidates)) for candidates in decoded], embeddings)

    def _reranked(self, beams: list[list[str]], embeddings: Embeddings) -> list[str]:
        texts = list(dict.fromkeys(text for candidates in beams for text in candidates))
        if not self.can_read(texts):
            raise InputError("The encoder does not read this language, so it cannot rerank. Leave --rerank-beams out.")
        of_text = dict(zip(texts, self.encoder.texts.live(texts), strict=True))
        return [
            max(candidates, key=lambda text: of_text[text] @ image)
            for candidates, image in zip(beams, embeddings.mean(1), strict=True)
        ]


def _draws(items: Sequence[ImageLike], seed: int, count: int) -> Tensor:
    def key(item: ImageLike) -> str:
        return digest(open_image(item).tobytes()) if isinstance(item, Image.Image) else as_image_ref(item).key

    return torch.from_numpy(
        np.stack([generator(seed, "sampling", int(key(item), 16)).random(count, np.float32) for item in items])
    )
