"""Scoring a dual encoder's splits."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from diptych.data.dataset import Dataset
from diptych.engine.loop import Validation
from diptych.evaluation.baseline import CommonestTexts
from diptych.evaluation.distributed import DistributedEmbedder
from diptych.evaluation.matching import NOTHING_FITTED, Fitted, check_scorable, score_agreement, score_matching
from diptych.evaluation.remembering import RememberingEmbedder
from diptych.evaluation.retrieval import score_retrieval
from diptych.evaluation.scores import Embedder, Scores
from diptych.evaluation.verdict import Change
from diptych.files import digest
from diptych.metrics.calibration import best_softmax_scale
from diptych.models.hubs import HubCorrection, fit_hubs
from diptych.training.evaluator import Evaluator
from diptych.training.splits import Splits

_FEWEST_HUB_CAPTIONS = 200
_MOST_HUB_CAPTIONS = 1000
_FEWEST_IMAGES = 40


class MatchingEvaluator(Evaluator[Dataset]):
    """Scores a dual encoder. Splits without any text are scored against the `teacher`."""

    def __init__(
        self,
        splits: Splits[Dataset],
        model: Embedder,
        templates: Sequence[str],
        teacher: Embedder | None = None,
        advice: str = "Lower --lr",
        fitted: Fitted = NOTHING_FITTED,
        hub_captions: Sequence[str] = (),
    ) -> None:
        """With `hub_captions`, the models before and after each get a correction for hubs, if that wins."""
        super().__init__(splits, advice)
        self.fitted = fitted
        self._hubs_before: HubCorrection | None = None
        self._hub_captions = hub_captions
        self._teacher = teacher and DistributedEmbedder(teacher)
        self._model: Embedder = DistributedEmbedder(model)
        self._templates = templates
        self._baseline: Embedder | None = None
        for dataset in splits.scored:
            check_scorable(dataset, fitted)

    @property
    def was_corrected(self) -> bool:
        """For hubs, the model before."""
        return self._hubs_before is not None

    def keep_start(self) -> None:
        """The starting weights go with the correction that they were scored with."""
        self.fitted = replace(self.fitted, hubs=self._hubs_before)
        self._hub_captions = ()

    def score_before(self, baseline: Embedder | None = None, hubs: HubCorrection | None = None) -> Validation | None:
        """`hubs` is the starting model's own correction, which stands unless a new one wins."""
        # A made-up baseline costs nothing, and gives an input another embedding in each split.
        is_made_up = isinstance(baseline, CommonestTexts)
        fitted = self.fitted
        with self._remembering():
            self._baseline = baseline if is_made_up else RememberingEmbedder(baseline or self._model)
            if self._hub_captions and self._baseline and not is_made_up:
                self._fit_hubs(self._baseline)
            if hubs is not None and self.fitted.hubs is None:
                self.fitted = replace(fitted, hubs=hubs)
            self._hubs_before = self.fitted.hubs
            validation = super().score_before()
            self.fitted = fitted
            if validation is not None and self.was_corrected:  # Checkpoints are compared without a new correction.
                validation = self._validation([self.score_baseline(part) for part in self._splits.val])
        self._baseline = None  # It may be a whole second model.
        return validation

    def score_result(self, known: Mapping[int, Scores] | None = None) -> list[Change]:
        with self._remembering():
            if self._hub_captions:
                self._fit_hubs(self._model)
            return super().score_result(known)

    def score_baseline(self, part: Dataset) -> Scores:
        return self.score(part, self._baseline if part.has_texts else self._teacher)

    def score(self, part: Dataset, other: Embedder | None = None) -> Scores:
        model = other or self._model
        if self._teacher is not None and not part.has_texts:
            return score_agreement(model, self._teacher, part)
        return score_matching(model, part, self._templates, fitted=self.fitted)

    def _fit_hubs(self, model: Embedder) -> None:
        val = self._splits.val[0]
        plain = score_retrieval(model, val, model.embed_images(val.images), "any-match").searches
        captions = model.embed_texts(self._hub_captions)
        hubs = fit_hubs(captions, plain.text_embeddings, plain.image_embeddings, plain.links)
        self.fitted = replace(self.fitted, hubs=hubs)

    @contextmanager
    def _remembering(self) -> Iterator[None]:
        """A split and its parts share their embeddings."""
        model = self._model
        self._model = RememberingEmbedder(model)
        yield
        self._model = model


def hub_captions(splits: Splits[Dataset]) -> list[str]:
    """A fixed sample of the training captions. None if there are too few, or too few images to validate on."""
    captions = set(splits.train.captions) - {""}
    val = splits.val[0] if splits.val else None
    if len(captions) < _FEWEST_HUB_CAPTIONS or val is None or not val.has_captions or len(val.images) < _FEWEST_IMAGES:
        return []
    return heapq.nsmallest(_MOST_HUB_CAPTIONS, captions, key=partial(digest, "hubs"))


def fitted_label_scale(validations: Sequence[Scores]) -> float | None:
    """Fitted on the first validation split with labels, or else with captions."""
    labelled_first = sorted(validations, key=lambda scores: "top1" not in scores.values)
    choices = next(filter(None, (scores.choices for scores in labelled_first)), None)
    return None if choices is None else best_softmax_scale(*choices)
