"""Scoring a caption run's splits."""

from functools import cached_property
from typing import Any

from torch import Tensor

from diptych import console
from diptych.data.text.corpus import Corpus
from diptych.distributed import current_world
from diptych.evaluation.captions import score_captions
from diptych.evaluation.scores import Scores
from diptych.evaluation.verdict import Change
from diptych.methods.caption.copying import Copier
from diptych.methods.caption.data import CaptionSplits
from diptych.methods.caption.model import Captioner
from diptych.methods.caption.sentence_scores import Sentences
from diptych.methods.caption.targets import Targets
from diptych.models.decoding_options import DecodingOptions
from diptych.shared.frozen_embeddings import embeddings_of
from diptych.training.evaluator import Evaluator

# The cost of scoring, in training rows.
_ROWS_FOR_A_CAPTION = 4
_ROWS_FOR_A_CONSENSUS = 10
_ROWS_FOR_A_SENTENCE = 2


def captions_for(model: Captioner, pairs: Corpus, embeddings: Tensor, options: DecodingOptions) -> list[str]:
    """In the language of `pairs`. Each rank writes a part."""
    images = list[Any](pairs.inputs.values())
    options = options.replace(lang=pairs.languages[0])
    return current_world().divide(
        lambda places: model.write([images[place] for place in places], embeddings[list(places)].numpy(), options),
        range(len(images)),
    )


class CaptionEvaluator(Evaluator[Corpus]):
    def __init__(
        self, splits: CaptionSplits, model: Captioner, trained_on: Tensor, targets: Targets, earlier: Captioner | None
    ) -> None:
        super().__init__(splits)
        self._model = model
        self._trained_on = trained_on
        self._targets = targets
        self._earlier = earlier

    @cached_property
    def _embeddings(self) -> dict[int, Tensor]:
        model = self._model
        return {id(part): embeddings_of(list(part.inputs.values()), model.encoder, model.frames) for part in self.parts}

    @cached_property
    def _copier(self) -> Copier:
        return Copier.of(self._splits.train, self._trained_on)

    def embed(self) -> None:
        """Ahead of the first scoring, so that the run's length is planned with this behind it."""
        self._embeddings  # noqa: B018

    def work(self, part: Corpus) -> float:
        for_a_caption = _ROWS_FOR_A_CONSENSUS if self._model.decoder.config.bag_size else _ROWS_FOR_A_CAPTION
        return len(part.inputs) * (for_a_caption if part.has_images else _ROWS_FOR_A_SENTENCE)

    def baseline_work(self) -> float:
        return sum(self.work(part) for part in self.parts if self._knew(part))

    @property
    def baseline(self) -> str:
        part = self._splits.test
        if self._knew(part):
            return "the model that the run started from"
        if not part.has_images:
            return "a baseline that guesses the commonest token"
        if self._splits.train.has_images:
            return "a baseline that copies a caption of the nearest training image"
        return "a baseline that copies the nearest training sentence"

    def score(self, part: Corpus) -> Scores:
        return self._score(part, self._model)

    def score_baseline(self, part: Corpus) -> Scores:
        if self._earlier is not None and self._knew(part):
            return self._score(part, self._earlier)
        if not part.has_images:
            return self._sentences(part).score_commonest(self._targets.counts(self._model.decoder.config.vocab_size))
        return score_captions(self._copier.captions(self._embeddings[id(part)], part.languages[0]), part)

    def lost_on(self, changes: list[Change]) -> tuple[Corpus, Change] | None:
        """The split that finds the trained model worse than a baseline which can be handed over.

        Without validation pairs, the test pairs may find it clearly worse. Falling back then claims no gain.
        """
        splits = self._splits
        by_split = {id(part): change for part, change in zip(splits.scored, changes, strict=True)}
        for part in splits.val[:1]:
            change = by_split[id(part)]
            if self._has_fallback(part) and change.after.goal < change.before.goal:
                return part, change
            if part.has_images:
                return None
        is_hurt = changes[0].outcome == "hurt" and self._has_fallback(splits.test)
        return (splits.test, changes[0]) if is_hurt else None

    def fall_back(self) -> Captioner:
        """Make the baseline the model that is scored."""
        if self._earlier is not None:
            self._model = self._earlier
        else:
            self._model.copier = self._copier
        return self._model

    def _has_fallback(self, part: Corpus) -> bool:
        """An earlier model is none for a run that adds a language."""
        return part.has_images if self._earlier is None else self._earlier.languages == self._model.languages

    def _knew(self, part: Corpus) -> bool:
        return self._earlier is not None and set(part.languages) <= set(self._earlier.languages)

    def _score(self, part: Corpus, model: Captioner) -> Scores:
        if not part.has_images:
            return self._sentences(part).score(model.decoder)
        embeddings = self._embeddings[id(part)]
        with console.silenced():
            return score_captions(captions_for(model, part, embeddings, DecodingOptions()), part)

    def _sentences(self, part: Corpus) -> Sentences:
        config = self._model.decoder.config
        places = {key: place for place, key in enumerate(part.inputs)}
        targets = Targets(part, config.languages, self._model.tokenizer, config.max_tokens)
        return Sentences(targets, self._embeddings[id(part)][[places[example.key] for example in part.examples]])
