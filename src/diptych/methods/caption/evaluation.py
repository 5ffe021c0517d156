"""Scoring a caption run's sets."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from diptych import console
from diptych.data.text.corpus import Corpus
from diptych.data.media.images import is_video
from diptych.engine.frozen_encoder import FrozenEncoder, share_store
from diptych.evaluation.captions import score_captions
from diptych.evaluation.scores import Scores
from diptych.losses.gathering import gather_rows
from diptych.methods.caption.model import Captioner
from diptych.methods.caption.sentence_scores import Sentences, nearest_texts
from diptych.methods.caption.targets import Targets
from diptych.models.decoding_options import DecodingOptions
from diptych.distributed import current_team
from diptych.methods.caption.data import CaptionSets
from diptych.training.evaluator import Proof


def vectors_of(items: Sequence[Any], encoder: FrozenEncoder, frames: int) -> Tensor:
    """[n,T,E] of sentences, or of pictures and videos. Each process embeds a part."""
    is_text, own = isinstance(items[0], str), items[current_team().part(len(items))]
    frames = frames if not is_text and any(map(is_video, items)) else 1
    vectors = encoder.sides[is_text].by_frame(own, frames)
    share_store(encoder.sides[is_text].store)  # Later work may divide the items in another way.
    return gather_rows(torch.from_numpy(vectors))


def captions_for(model: Captioner, pairs: Corpus, vectors: Tensor, options: DecodingOptions) -> list[str]:
    """In the set's language. Each process writes a part."""
    pictures, options = list[Any](pairs.inputs.values()), options.replace(lang=pairs.languages[0])
    return current_team().divide(
        lambda places: model.write([pictures[one] for one in places], vectors[list(places)].numpy(), options),
        range(len(pictures)),
    )


class CaptionProof(Proof[Corpus]):
    def __init__(
        self, sets: CaptionSets, model: Captioner, trained_on: Tensor, targets: Targets, earlier: Captioner | None
    ) -> None:
        super().__init__(sets, "Lower --lr")
        self._model, self._trained_on, self._targets, self._earlier = model, trained_on, targets, earlier

    @cached_property
    def _vectors(self) -> dict[int, Tensor]:
        model = self._model
        return {id(one): vectors_of(list(one.inputs.values()), model.encoder, model.frames) for one in self.parts}

    def baseline(self, part: Corpus) -> str:
        if self._knew(part):
            return "the model that the run started from"
        if not part.has_pictures:
            return "a baseline that guesses the commonest token"
        if self._sets.train.has_pictures:
            return "a baseline that copies a caption of the nearest training picture"
        return "a baseline that copies the nearest training sentence"

    def score(self, part: Corpus) -> Scores:
        return self._score(part, self._model)

    def score_baseline(self, part: Corpus) -> Scores:
        if self._earlier is not None and self._knew(part):
            return self._score(part, self._earlier)
        if not part.has_pictures:
            return self._sentences(part).score_commonest(self._targets.counts(self._model.decoder.config.vocab_size))
        copied = nearest_texts(self._vectors[id(part)], self._sets.train, self._trained_on, part.languages[0])
        return score_captions(list(copied), part)

    def _knew(self, part: Corpus) -> bool:
        return self._earlier is not None and set(part.languages) <= set(self._earlier.languages)

    def _score(self, part: Corpus, model: Captioner) -> Scores:
        if not part.has_pictures:
            return self._sentences(part).score(model.decoder)
        vectors = self._vectors[id(part)]
        with console.silenced():
            return score_captions(captions_for(model, part, vectors, DecodingOptions()), part)

    def _sentences(self, part: Corpus) -> Sentences:
        config, places = self._model.decoder.config, {key: place for place, key in enumerate(part.inputs)}
        targets = Targets(part, config.languages, self._model.tokenizer, config.max_tokens)
        return Sentences(targets, self._vectors[id(part)][[places[example.key] for example in part.examples]])
