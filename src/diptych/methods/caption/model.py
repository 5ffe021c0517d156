"""A decoder with its frozen encoder: the object that `diptych.load` returns for a caption model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from diptych.data.media.images import ImageLike
from diptych.data.media.video import USUAL_FRAMES
from diptych.data.text.tidying import tidy
from diptych.data.text.tokenizer import Tokenizer
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.errors import InputError, suggest
from diptych.methods.caption.consensus import Consensus
from diptych.methods.caption.copying import Copier
from diptych.methods.caption.decoder import CachedSteps, CaptionDecoder
from diptych.methods.caption.shape import CAPTIONER
from diptych.methods.caption.vocabulary import text_of
from diptych.metrics.ranks import Embeddings
from diptych.models.decoding import Rules, Stepper
from diptych.models.decoding_options import DecodingOptions
from diptych.shared.captioning import CaptioningModel, Chooser


@dataclass(frozen=True)
class CaptionParts:
    decoder: CaptionDecoder
    tokenizer: Tokenizer
    copier: Copier | None = None  # which writes the captions unless the decoder is asked for


class Captioner(CaptioningModel):
    """Writes captions for images and videos. `caption` and `languages` are public."""

    KIND = CAPTIONER

    def __init__(self, parts: CaptionParts, encoder: FrozenEncoder, frames: int = USUAL_FRAMES) -> None:
        super().__init__(encoder, frames)
        self.decoder = parts.decoder.to(self.runtime.device)
        self.tokenizer = parts.tokenizer
        self.copier = parts.copier
        self.origin = ""  # the name that it was loaded by
        self._consensus: dict[int, Consensus] = {}  # by language

    @property
    def languages(self) -> list[str]:
        return list(self.decoder.config.languages)

    def write(self, items: Sequence[ImageLike], embeddings: Embeddings, options: DecodingOptions) -> list[str]:
        language = options.lang or self.languages[0]
        settings = DecodingOptions.model_fields.items()
        wants_decoder = any(getattr(options, name) != field.default for name, field in settings if name != "lang")
        if self.copier is None or wants_decoder or language not in self.copier.texts:
            return super().write(items, embeddings, options)
        return self.copier.captions(torch.from_numpy(embeddings), language)

    def consensus(self, options: DecodingOptions) -> Chooser | None:
        decoder = self.decoder
        language = self._language(options)
        has_choice = options.consensus and not (options.rerank_beams or options.sample or options.beams == 1)
        if decoder.bags is None or not has_choice or not self._has_bags(options):
            return None
        if language not in self._consensus:
            about = decoder.config.vocab_size, decoder.config.space.gap_scale
            self._consensus[language] = Consensus(decoder.space.bank, decoder.bags[:, language], *about)
        return self._consensus[language].best

    @contextmanager
    def stepping(self, embeddings: Embeddings, rules: Rules, beams: int, options: DecodingOptions) -> Iterator[Stepper]:
        decoder = self.decoder.eval()
        language = self._language(options)
        features = decoder.space.of_images(torch.from_numpy(embeddings), self._averages(options))
        # On a CPU, 16 bits would compile a kernel whenever a caption ends.
        with nullcontext() if features.is_cpu else self.runtime.autocast():
            yield CachedSteps(decoder, features, language, rules.prompt, beams * rules.max_length)

    def text_of(self, ids: Sequence[int]) -> str:
        return text_of(ids, self.tokenizer)

    def rules(self, options: DecodingOptions) -> Rules:
        options.check_decoding()
        config = self.decoder.config
        if options.lang not in (None, *config.languages):
            known = ", ".join(config.languages)
            hint = suggest(str(options.lang), config.languages)
            raise InputError(f"This model does not write '{options.lang}'. It knows: {known}.{hint}")
        self._averages(options)
        options.require("this model keeps no tokens of its sentences", self._has_bags(options), "consensus")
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

    def _language(self, options: DecodingOptions) -> int:
        return self.languages.index(options.lang or self.languages[0])

    def _has_bags(self, options: DecodingOptions) -> bool:
        bags = self.decoder.bags
        return bags is not None and bool(bags[:, self._language(options), 0].any())

    def _averages(self, options: DecodingOptions) -> bool:
        config = self.decoder.config
        if options.frames_as == "memory" and not config.transformer.cross_attention:
            raise InputError("--frames-as memory needs cross-attention, and this model reads its feature as a prefix.")
        return (options.frames_as or config.frames_as) == "mean"
