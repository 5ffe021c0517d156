"""A decoder with its frozen encoder: the object that `diptych.load` returns for a caption model."""

import os
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from diptych import console
from diptych.data.corpus import TextHashes
from diptych.data.images import ImageLike, Picture, inspect_picture, is_video, open_image
from diptych.data.language import is_unreadable
from diptych.data.tokenizer import Tokenizer
from diptych.data.video import USUAL_FRAMES
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.engine.randomness import generator
from diptych.errors import InputError, suggest
from diptych.files import digest
from diptych.methods.caption.config import DecodingOptions
from diptych.methods.caption.decoder import CachedSteps, CaptionDecoder
from diptych.methods.caption.vocabulary import text_of, tidy
from diptych.metrics.ranks import Vectors
from diptych.models.decoding import Rules, beam_search, sample
from diptych.models.encoder import Encoder

_USUAL_BEAMS = 3
_BEAMS_AT_ONCE = 384
_PICTURES_AT_ONCE = 4096


@dataclass(frozen=True)
class CaptionParts:
    decoder: CaptionDecoder
    tokenizer: Tokenizer
    seen_texts: TextHashes


class Captioner:
    """Writes captions for pictures and videos. `caption` and `languages` are public."""

    def __init__(self, parts: CaptionParts, encoder: FrozenEncoder, frames: int = USUAL_FRAMES) -> None:
        self.runtime, self.encoder, self.frames = encoder.encoder.runtime, encoder, frames
        self.decoder, self.tokenizer = parts.decoder.to(self.runtime.device), parts.tokenizer
        self.seen_texts = parts.seen_texts

    @property
    def languages(self) -> list[str]:
        return list(self.decoder.config.languages)

    def caption(self, images: Iterable[ImageLike], **options: Any) -> list[str]:
        """One for each path or PIL image. `options` are the decoding flags of `diptych caption`, such as `lang`."""
        if isinstance(images, str | os.PathLike | Image.Image):
            raise InputError("caption takes a list. For one picture, pass [picture].")
        return self.captions_of(list(images), DecodingOptions.parse(options))

    def captions_of(self, items: Sequence[ImageLike], options: DecodingOptions) -> list[str]:
        self.rules(options)  # A wrong option should not wait for the encoder.
        blocks = (items[start : start + _PICTURES_AT_ONCE] for start in range(0, len(items), _PICTURES_AT_ONCE))
        return [text for block in blocks for text in self.write(block, self.look_at(block), options)]

    def look_at(self, items: Sequence[ImageLike]) -> Vectors:
        """The encoder's vectors, [n,T,E]."""
        return self.encoder.pictures.by_frame(items, self.frames if any(map(is_video, items)) else 1)

    def can_read(self, texts: Sequence[str]) -> bool:
        """Whether the encoder knows their language, as far as its vocabulary tells."""
        model = self.encoder.encoder
        return not (isinstance(model, Encoder) and is_unreadable(texts, model.tokenizer))

    @torch.no_grad()
    def write(self, items: Sequence[ImageLike], vectors: Vectors, options: DecodingOptions) -> list[str]:
        rules, decoder = self.rules(options), self.decoder.eval()
        language = self.languages.index(options.lang or self.languages[0])
        beams, averaged = 1 if options.sample else options.beams or _USUAL_BEAMS, self._averages(options)
        size, found = max(1, _BEAMS_AT_ONCE // beams), list[list[list[int]]]()
        with console.progress("Writing", len(items), "captions") as meter:
            for start in range(0, len(items), size):
                features = decoder.space.of_pictures(torch.from_numpy(vectors[start : start + size]), averaged)
                # On a CPU, 16 bits would compile a kernel whenever a caption ends.
                with nullcontext() if features.is_cpu else self.runtime.autocast():
                    steps = CachedSteps(decoder, features, language, rules.prompt, beams * rules.max_length)
                    if options.sample:
                        draws = _draws(items[start : start + size], options.seed, rules.max_length + 1)
                        found += ([ids] for ids in sample(steps, rules, draws, options.temperature, options.top_p))
                    else:
                        searched = beam_search(steps, rules, beams, options.length_penalty)
                        found += ([one.tokens for one in own] or [[]] for own in searched)
                meter.advance(len(features))
        if not options.rerank_beams:
            return [text_of(own[0], self.tokenizer) for own in found]
        return self._reranked([[text_of(ids, self.tokenizer) for ids in own] for own in found], vectors)

    def rules(self, options: DecodingOptions) -> Rules:
        options.check_decoding()
        config = self.decoder.config
        if options.lang not in (None, *config.languages):
            known, hint = ", ".join(config.languages), suggest(str(options.lang), config.languages)
            raise InputError(f"This model does not write '{options.lang}'. It knows: {known}.{hint}")
        self._averages(options)
        (prompt,) = self.tokenizer.pieces([tidy(options.prompt)])
        if self.tokenizer.rules.unknown_id in prompt:
            raise InputError("--prompt has a character that the model's vocabulary lacks. Leave it out.")
        fewest = max(options.min_length, len(prompt))
        most = options.max_length or min(config.max_tokens, max(config.longest_text, 2 * fewest))
        if max(most, fewest) > config.max_tokens:
            raise InputError(f"This model writes at most {config.max_tokens} tokens. Ask for a shorter text.")
        if len(prompt) > most:
            raise InputError(f"--prompt has {len(prompt)} tokens, which is above --max-length.")
        return Rules(config.boundary, options.min_length, most, options.no_repeat, tuple(prompt))

    def _averages(self, options: DecodingOptions) -> bool:
        config = self.decoder.config
        if options.frames_as == "memory" and not config.transformer.cross_attention:
            raise InputError("--frames-as memory needs cross-attention, and this model reads its feature as a prefix.")
        return (options.frames_as or config.frames_as) == "mean"

    def _reranked(self, beams: list[list[str]], vectors: Vectors) -> list[str]:
        texts = list(dict.fromkeys(text for own in beams for text in own))
        if not self.can_read(texts):
            raise InputError("The encoder does not read this language, so it cannot rerank. Leave --rerank-beams out.")
        of_text = dict(zip(texts, self.encoder.texts.live(texts), strict=True))
        return [
            max(own, key=lambda text: of_text[text] @ picture)
            for own, picture in zip(beams, vectors.mean(1), strict=True)
        ]


def _draws(items: Sequence[ImageLike], seed: int, count: int) -> Tensor:
    def key(item: ImageLike) -> str:
        if isinstance(item, Image.Image):
            return digest(open_image(item).tobytes())
        return item.key if isinstance(item, Picture) else inspect_picture(os.fspath(item), Path(item)).key

    return torch.from_numpy(
        np.stack([generator(seed, "sampling", int(key(one), 16)).random(count, np.float32) for one in items])
    )
