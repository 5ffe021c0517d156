"""Scoring a run's sets before, during and after training."""

from collections.abc import Mapping, Sequence

from diptych import console
from diptych.data.dataset import Dataset
from diptych.engine.loop import Validation
from diptych.errors import TrainingError
from diptych.evaluation.dividing import DividedEmbedder
from diptych.evaluation.matching import check_scorable, describe_collapse, score_agreement, score_matching
from diptych.evaluation.scores import Embedder, Scores
from diptych.evaluation.verdict import Change, judge
from diptych.metrics.calibration import best_softmax_scale
from diptych.metrics.titles import TITLES
from diptych.workflows.sets import RunSets


class Proof:
    def __init__(
        self,
        sets: RunSets,
        model: Embedder,
        templates: Sequence[str],
        teacher: Embedder | None = None,
        advice: str = "Lower --lr",
    ) -> None:
        """Sets without any text are scored against the `teacher`."""
        self._teacher, self._advice = teacher and DividedEmbedder(teacher), advice
        self._sets, self._model, self._templates = sets, DividedEmbedder(model), templates
        self._before: dict[int, Scores] = {}  # by the set's identity
        self.validated: dict[int, Scores] = {}  # the same, at the latest validation
        for dataset in sets.scored:
            check_scorable(dataset)

    def score_start(self, baseline: Embedder | None) -> Validation | None:
        """Score every set with the starting model, or with the baseline that stands in for it."""
        for dataset in self._sets.scored:
            scores = self._before[id(dataset)] = self.score(dataset, baseline if dataset.has_texts else self._teacher)
            console.note(f"Before: {_summary(dataset, scores)}")
        return self._validation([self._before[id(dataset)] for dataset in self._sets.val]) if self._sets.val else None

    def validate(self) -> Validation:
        self.validated = {id(dataset): self.score(dataset) for dataset in self._sets.val}
        return self._validation([self.validated[id(dataset)] for dataset in self._sets.val])

    def score_result(self, known: Mapping[int, Scores] | None = None) -> list[Change]:
        """One change for each of `sets.scored`. `known` are scores that these very weights already have."""
        changes = []
        for dataset in self._sets.scored:
            before, after = self._before[id(dataset)], (known or {}).get(id(dataset)) or self.score(dataset)
            is_proof = dataset is self._sets.proof
            if is_proof and (collapse := describe_collapse(before, after)):
                raise TrainingError(
                    f"Training failed: {collapse}. No model was saved. {self._advice}, with a new --out."
                )
            changes.append(judge(dataset.name, before, after, held_out=self._sets.is_held_out or not is_proof))
        return changes

    def score(self, dataset: Dataset, other: Embedder | None = None) -> Scores:
        model = other or self._model
        if self._teacher is not None and not dataset.has_texts:
            return score_agreement(model, self._teacher, dataset)
        return score_matching(model, dataset, self._templates)

    def _validation(self, scores: list[Scores]) -> Validation:
        sets = self._sets.val
        names = ["val" if number == 0 else f"val{number + 1}" for number in range(len(sets))]
        return Validation(
            {name: one.values for name, one in zip(names, scores, strict=True)},
            scores[0].values[scores[0].headline],
            "; ".join(_summary(dataset, one) for dataset, one in zip(sets, scores, strict=True)),
            describe_collapse(self._before[id(sets[0])], scores[0]),
        )


def fitted_label_scale(changes: list[Change]) -> float | None:
    """A scale changes no ranking, so fitting it on the set of the proof flatters no score."""
    if changes[0].outcome in ("too_few", "not_held_out") or not changes[0].after.searches.texts:
        return None
    searches = changes[0].after.searches
    return best_softmax_scale(searches.picture_vectors, searches.text_vectors, searches.links[:, ::-1])


def _summary(dataset: Dataset, scores: Scores) -> str:
    return f"{TITLES[scores.headline].lower()} {scores.values[scores.headline]:.1f} on {dataset.name}"
