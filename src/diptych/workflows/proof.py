"""Scoring a run's sets before, during and after training."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic

from diptych import console
from diptych.data.dataset import Dataset
from diptych.engine.loop import Validation
from diptych.errors import TrainingError
from diptych.evaluation.dividing import DividedEmbedder
from diptych.evaluation.matching import check_scorable, describe_collapse, score_agreement, score_matching
from diptych.evaluation.scores import Embedder, Scores
from diptych.evaluation.verdict import Change, judge
from diptych.metrics.calibration import best_softmax_scale
from diptych.metrics.titles import TITLES, in_a_sentence
from diptych.workflows.sets import Part, RunSets, Sets


class Proof(ABC, Generic[Part]):
    def __init__(self, sets: Sets[Part], advice: str) -> None:
        self._sets: Sets[Part] = sets
        self._advice = advice
        self._before: dict[int, Scores] = {}  # by the set's identity
        self.validated: dict[int, Scores] = {}  # the same, at the latest validation

    @abstractmethod
    def score(self, part: Part) -> Scores:
        """With the model as it is now."""

    @abstractmethod
    def score_baseline(self, part: Part) -> Scores:
        """With the starting model, or with the baseline that stands in for it."""

    def score_start(self) -> Validation | None:
        for part in self._sets.scored:
            scores = self._before[id(part)] = self.score_baseline(part)
            console.note(f"Before: {_summary(part.name, scores)}")
        return self._validation([self._before[id(part)] for part in self._sets.val]) if self._sets.val else None

    def validate(self) -> Validation:
        self.validated = {id(part): self.score(part) for part in self._sets.val}
        return self._validation([self.validated[id(part)] for part in self._sets.val])

    def score_result(self, known: Mapping[int, Scores] | None = None) -> list[Change]:
        """One change for each of `sets.scored`. `known` are scores that these very weights already have."""
        changes = []
        for part in self._sets.scored:
            before, after = self._before[id(part)], (known or {}).get(id(part)) or self.score(part)
            is_proof = part is self._sets.proof
            if is_proof and (collapse := describe_collapse(before, after)):
                raise TrainingError(
                    f"Training failed: {collapse}. No model was saved. {self._advice}, with a new --out."
                )
            changes.append(judge(part.name, before, after, held_out=self._sets.is_held_out or not is_proof))
        return changes

    def _validation(self, scores: list[Scores]) -> Validation:
        sets = self._sets.val
        names = ["val" if number == 0 else f"val{number + 1}" for number in range(len(sets))]
        return Validation(
            {name: one.values for name, one in zip(names, scores, strict=True)},
            scores[0].goal,
            "; ".join(_summary(part.name, one) for part, one in zip(sets, scores, strict=True)),
            describe_collapse(self._before[id(sets[0])], scores[0]),
        )


class MatchingProof(Proof[Dataset]):
    """Of a dual encoder. Sets without any text are scored against the `teacher`."""

    def __init__(
        self,
        sets: RunSets,
        model: Embedder,
        templates: Sequence[str],
        teacher: Embedder | None = None,
        advice: str = "Lower --lr",
    ) -> None:
        super().__init__(sets, advice)
        self._teacher, self._model = teacher and DividedEmbedder(teacher), DividedEmbedder(model)
        self._templates = templates
        self._baseline: Embedder | None = None
        for dataset in sets.scored:
            check_scorable(dataset)

    def score_start(self, baseline: Embedder | None = None) -> Validation | None:
        self._baseline = baseline
        validation, self._baseline = super().score_start(), None  # It may be a whole second model.
        return validation

    def score_baseline(self, part: Dataset) -> Scores:
        return self.score(part, self._baseline if part.has_texts else self._teacher)

    def score(self, part: Dataset, other: Embedder | None = None) -> Scores:
        model = other or self._model
        if self._teacher is not None and not part.has_texts:
            return score_agreement(model, self._teacher, part)
        return score_matching(model, part, self._templates)


def fitted_label_scale(changes: list[Change]) -> float | None:
    """A scale changes no ranking, so fitting it on the set of the proof flatters no score."""
    if changes[0].outcome in ("too_few", "not_held_out") or not changes[0].after.searches.texts:
        return None
    searches = changes[0].after.searches
    return best_softmax_scale(searches.picture_vectors, searches.text_vectors, searches.links[:, ::-1])


def _summary(name: str, scores: Scores) -> str:
    loss = f", loss {scores.values['loss']:.3f}," if "loss" in scores.values else ""
    return f"{in_a_sentence(TITLES[scores.headline])} {scores.values[scores.headline]:.1f}{loss} on {name}"
