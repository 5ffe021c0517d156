"""Scoring a dual encoder's splits."""

from collections.abc import Callable, Mapping, Sequence

from diptych.data.dataset import Dataset
from diptych.engine.loop import Validation
from diptych.evaluation.baseline import CommonestTexts
from diptych.evaluation.distributed import DistributedEmbedder
from diptych.evaluation.matching import check_scorable, score_agreement, score_matching
from diptych.evaluation.remembering import RememberingEmbedder
from diptych.evaluation.scores import Embedder, Scores
from diptych.metrics.calibration import best_softmax_scale
from diptych.training.evaluator import Evaluator
from diptych.training.splits import Splits


class MatchingEvaluator(Evaluator[Dataset]):
    """Scores a dual encoder. Splits without any text are scored against the `teacher`."""

    def __init__(
        self,
        splits: Splits[Dataset],
        model: Embedder,
        templates: Sequence[str],
        teacher: Embedder | None = None,
        advice: str = "Lower --lr",
    ) -> None:
        super().__init__(splits, advice)
        self._teacher = teacher and DistributedEmbedder(teacher)
        self._model: Embedder = DistributedEmbedder(model)
        self._templates = templates
        self._baseline: Embedder | None = None
        for dataset in splits.scored:
            check_scorable(dataset)

    def score_before(self, baseline: Embedder | None = None) -> Validation | None:
        # A made-up baseline costs nothing, and gives an input another embedding in each split.
        is_model = baseline is not None and not isinstance(baseline, CommonestTexts)
        self._baseline = RememberingEmbedder(baseline) if baseline and is_model else baseline
        validation = super().score_before()
        self._baseline = None  # It may be a whole second model.
        return validation

    def score_baseline(self, part: Dataset) -> Scores:
        return self.score(part, self._baseline if part.has_texts else self._teacher)

    def score(self, part: Dataset, other: Embedder | None = None) -> Scores:
        model = other or self._model
        if self._teacher is not None and not part.has_texts:
            return score_agreement(model, self._teacher, part)
        return score_matching(model, part, self._templates)

    def _score_all(self, score: Callable[[Dataset], Scores], known: Mapping[int, Scores]) -> dict[int, Scores]:
        """A split and its parts share their embeddings."""
        model = self._model
        self._model = RememberingEmbedder(self._model)
        scores = super()._score_all(score, known)
        self._model = model
        return scores


def fitted_label_scale(validations: Sequence[Scores]) -> float | None:
    """Fitted on the first validation split with labels, or else with captions."""
    labelled_first = sorted(validations, key=lambda scores: "top1" not in scores.values)
    choices = next(filter(None, (scores.choices for scores in labelled_first)), None)
    return None if choices is None else best_softmax_scale(*choices)
