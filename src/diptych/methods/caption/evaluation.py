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
from diptych.training.evaluator import Evaluator, validation_scores

# The cost of scoring, in training rows.
_ROWS_FOR_A_CAPTION = 4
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
        self._copier = Copier.of(splits.train, trained_on)
        self._targets = targets
        self._earlier = earlier

    @cached_property
    def _embeddings(self) -> dict[int, Tensor]:
        model = self._model
        return {id(part): embeddings_of(list(part.inputs.values()), model.encoder, model.frames) for part in self.parts}

    def embed(self) -> None:
        """Ahead of the first scoring, so that the run's length is planned with this behind it."""
        self._embeddings  # noqa: B018

    def work(self, part: Corpus) -> float:
        return len(part.inputs) * (_ROWS_FOR_A_CAPTION if part.has_images else _ROWS_FOR_A_SENTENCE)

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
        return self._score_copier(part, self._copier)

    def choose_writer(self) -> tuple[list[Change], Copier | None, list[str]]:
        """The changes, what copies captions in place of a decoder that loses to it, and a note on that.

        Without validation pairs, the test pairs may tell that the decoder is clearly worse. That claims no gain.
        """
        changes = self.score_result()
        splits = self._splits
        if splits.val and splits.val[0].has_images:
            part, scores = splits.val[0], validation_scores(splits, changes)[0]
        elif splits.test.has_images and changes[0].outcome == "hurt":
            part, scores = splits.test, changes[0].after
        else:
            return changes, None, []
        offered = self._copier, self._earlier and self._earlier.copier
        copiers = [copier for copier in offered if copier and part.languages[0] in copier.texts]
        goals = [self._score_copier(part, copier).goal for copier in copiers]
        if not goals or max(goals) <= scores.goal:
            return changes, None, []
        self._model.copier = copiers[goals.index(max(goals))]
        note = (
            f"On {part.name}, the decoder's CIDEr is {scores.goal:.1f}, and copying the nearest training text gives "
            f"{max(goals):.1f}. So the model copies. With a decoding option, such as --beams 3, the decoder writes."
        )
        return self.score_result(), self._model.copier, [note]

    @property
    def starts_able(self) -> bool:
        """Whether the starting model's decoder is what validation compares with."""
        earlier = self._earlier
        return earlier is not None and earlier.copier is None and all(map(self._knew, self._splits.val[:1]))

    def _score_copier(self, part: Corpus, copier: Copier) -> Scores:
        return score_captions(copier.captions(self._embeddings[id(part)], part.languages[0]), part)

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
