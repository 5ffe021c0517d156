"""Scoring a run's sets before, during and after training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Generic

from diptych import console
from diptych.data.text.corpus import Corpus
from diptych.data.dataset import Dataset
from diptych.data.splits.groups import Part, rows_of
from diptych.engine.loop import Validation
from diptych.errors import TrainingError
from diptych.evaluation.baseline import CommonestTexts
from diptych.evaluation.distributed import DividedEmbedder
from diptych.evaluation.matching import check_scorable, describe_collapse, score_agreement, score_matching
from diptych.evaluation.remembering import RememberingEmbedder
from diptych.evaluation.scores import Embedder, Scores
from diptych.evaluation.unseen import Unseen
from diptych.evaluation.verdict import Change, judge
from diptych.metrics.calibration import best_softmax_scale
from diptych.metrics.titles import TITLES, in_a_sentence
from diptych.training.splits import RunSets, Sets


class Proof(ABC, Generic[Part]):
    def __init__(self, sets: Sets[Part], advice: str) -> None:
        """Adds a note to `sets` for each that overlaps training."""
        self._sets: Sets[Part] = sets
        self._advice = advice
        self._before: dict[int, Scores] = {}  # by the set's identity
        self.validated: dict[int, Scores] = {}  # the same, at the latest validation
        exposure = sets.seen.find([row for part in sets.scored for row in rows_of(part)], sets.group)
        self._unseen: dict[int, Unseen[Part]] = {
            id(part): Unseen.of(part, exposure, sets.seen.is_complete) for part in sets.scored
        }
        for part in sets.scored:
            if (unseen := self._unseen[id(part)]).trained:
                note = _describe_overlap(part, unseen)
                console.warn(note)
                sets.notes.append(note)

    @property
    def parts(self) -> list[Part]:
        """All that are scored: the sets, and then the unseen parts of those that the model has seen some of."""
        wholes = self._sets.scored
        unseen = (self._unseen[id(whole)].part for whole in wholes)
        return wholes + [part for part, whole in zip(unseen, wholes, strict=True) if part and part is not whole]

    @property
    def reporting(self) -> Part | None:
        """The rows that the verdict rests on."""
        return self._unseen[id(self._sets.proof)].part

    @abstractmethod
    def score(self, part: Part) -> Scores:
        """With the model as it is now."""

    @abstractmethod
    def score_baseline(self, part: Part) -> Scores:
        """With the starting model, or with the baseline that stands in for it."""

    def score_start(self) -> Validation | None:
        self._before = self._score_all(self.score_baseline, {})
        for part in self._sets.scored:
            console.note(f"Before: {_summary(part.name, self._before[id(part)])}")
        return self._validation([self._before[id(part)] for part in self._sets.val]) if self._sets.val else None

    def validate(self) -> Validation:
        self.validated = {id(part): self.score(part) for part in self._sets.val}
        return self._validation([self.validated[id(part)] for part in self._sets.val])

    def score_result(self, known: Mapping[int, Scores] | None = None) -> list[Change]:
        """One change for each of `sets.scored`. `known` are scores that these very weights already have."""
        before, after, proof = self._before, self._score_all(self.score, known or {}), self._sets.proof
        if collapse := describe_collapse(before[id(proof)], after[id(proof)]):
            raise TrainingError(f"Training failed: {collapse}. No model was saved. {self._advice}, with a new --out.")
        changes = []
        for part in self._sets.scored:
            unseen = self._unseen[id(part)]
            judged = None if unseen.part is None else (before[id(unseen.part)], after[id(unseen.part)])
            changes.append(judge(part.name, (before[id(part)], after[id(part)]), unseen, judged))
        return changes

    def _score_all(self, score: Callable[[Part], Scores], known: Mapping[int, Scores]) -> dict[int, Scores]:
        return {id(part): known.get(id(part)) or score(part) for part in self.parts}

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
        self._teacher = teacher and DividedEmbedder(teacher)
        self._model: Embedder = DividedEmbedder(model)
        self._templates = templates
        self._baseline: Embedder | None = None
        for dataset in sets.scored:
            check_scorable(dataset)

    def score_start(self, baseline: Embedder | None = None) -> Validation | None:
        # A made-up baseline costs nothing, and gives an input another vector in each set.
        is_model = baseline is not None and not isinstance(baseline, CommonestTexts)
        self._baseline = RememberingEmbedder(baseline) if baseline and is_model else baseline
        validation, self._baseline = super().score_start(), None  # It may be a whole second model.
        return validation

    def score_baseline(self, part: Dataset) -> Scores:
        return self.score(part, self._baseline if part.has_texts else self._teacher)

    def score(self, part: Dataset, other: Embedder | None = None) -> Scores:
        model = other or self._model
        if self._teacher is not None and not part.has_texts:
            return score_agreement(model, self._teacher, part)
        return score_matching(model, part, self._templates)

    def _score_all(self, score: Callable[[Dataset], Scores], known: Mapping[int, Scores]) -> dict[int, Scores]:
        """A set and its parts share their vectors."""
        model, self._model = self._model, RememberingEmbedder(self._model)
        scores, self._model = super()._score_all(score, known), model
        return scores


def fitted_label_scale(validations: Sequence[Scores]) -> float | None:
    """On the first with labels, or else with captions."""
    labelled_first = sorted(validations, key=lambda scores: "top1" not in scores.values)
    choices = next(filter(None, (scores.choices for scores in labelled_first)), None)
    return None if choices is None else best_softmax_scale(*choices)


def validation_scores(sets: Sets[Part], changes: Sequence[Change]) -> list[Scores]:
    after = {id(part): change.after for part, change in zip(sets.scored, changes, strict=True)}
    return [after[id(part)] for part in sets.val]


def _describe_overlap(part: Part, unseen: Unseen[Part]) -> str:
    unit = part.unit if isinstance(part, Corpus) else "picture"
    total = unseen.count + unseen.trained + unseen.validated
    return (
        f"{unseen.trained:,} of the {total:,} {unit}s in {part.name} are also in the training data of this run or an "
        "earlier one, themselves, as near copies or by their group. No gain is claimed on them."
    )


def _summary(name: str, scores: Scores) -> str:
    loss = f", loss {scores.values['loss']:.3f}," if "loss" in scores.values else ""
    return f"{in_a_sentence(TITLES[scores.headline])} {scores.values[scores.headline]:.1f}{loss} on {name}"
