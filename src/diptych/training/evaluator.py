"""Scoring a run's splits before, during and after training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Generic

from diptych import console
from diptych.data.splits.groups import Part, rows_of
from diptych.data.text.corpus import Corpus
from diptych.engine.loop import Validation
from diptych.errors import TrainingError
from diptych.evaluation.matching import describe_collapse
from diptych.evaluation.scores import Scores
from diptych.evaluation.unseen import Unseen
from diptych.evaluation.verdict import Change, judge
from diptych.metrics.titles import TITLES, in_a_sentence
from diptych.training.splits import Splits


class Evaluator(ABC, Generic[Part]):
    def __init__(self, splits: Splits[Part], advice: str = "Lower --lr") -> None:
        """Adds a note to `splits` for each that overlaps training."""
        self._splits: Splits[Part] = splits
        self._advice = advice
        self._before: dict[int, Scores] = {}  # by the set's identity
        self.validated: dict[int, Scores] = {}  # the same, at the latest validation
        exposure = splits.seen.find([row for part in splits.scored for row in rows_of(part)], splits.group)
        self._unseen: dict[int, Unseen[Part]] = {
            id(part): Unseen.of(part, exposure, splits.seen.is_complete) for part in splits.scored
        }
        for part in splits.scored:
            if (unseen := self._unseen[id(part)]).trained:
                note = _describe_overlap(part, unseen)
                console.warn(note)
                splits.notes.append(note)

    @property
    def parts(self) -> list[Part]:
        """All that are scored: the splits, and then the unseen parts of those that the model has seen some of."""
        wholes = self._splits.scored
        unseen = (self._unseen[id(whole)].part for whole in wholes)
        return wholes + [part for part, whole in zip(unseen, wholes, strict=True) if part and part is not whole]

    @property
    def reporting(self) -> Part | None:
        """The rows that the verdict rests on."""
        return self._unseen[id(self._splits.test)].part

    @property
    def baseline(self) -> str:
        """Completes "Before is"."""
        return "the model before training"

    def work(self, part: Part) -> float:
        """Of scoring it, in training rows. A forward pass is a third of a step."""
        return len(rows_of(part)) / 3

    def baseline_work(self) -> float:
        return sum(map(self.work, self.parts))

    def validation_work(self) -> float:
        return sum(map(self.work, self._splits.val))

    def closing_work(self) -> float:
        return sum(map(self.work, self.parts))

    @abstractmethod
    def score(self, part: Part) -> Scores:
        """With the model as it is now."""

    @abstractmethod
    def score_baseline(self, part: Part) -> Scores:
        """With the starting model, or with the baseline that stands in for it."""

    def score_before(self) -> Validation | None:
        self._before = self._score_all(self.score_baseline, {})
        for part in self._splits.scored:
            console.note(f"Before: {_summary(part.name, self._before[id(part)])}")
        return self._validation([self._before[id(part)] for part in self._splits.val]) if self._splits.val else None

    def validate(self, step: int) -> Validation:
        self.validated = {id(part): self.score(part) for part in self._splits.val}
        return self._validation([self.validated[id(part)] for part in self._splits.val])

    def score_result(self, known: Mapping[int, Scores] | None = None) -> list[Change]:
        """One change for each of `splits.scored`. `known` are scores that these very weights already have."""
        before = self._before
        after = self._score_all(self.score, known or {})
        test = self._splits.test
        if collapse := describe_collapse(before[id(test)], after[id(test)]):
            raise TrainingError(f"Training failed: {collapse}. No model was saved. {self._advice}, with a new --out.")
        changes = []
        for part in self._splits.scored:
            unseen = self._unseen[id(part)]
            judged = None if unseen.part is None else (before[id(unseen.part)], after[id(unseen.part)])
            changes.append(judge(part.name, (before[id(part)], after[id(part)]), unseen, judged))
        return changes

    def against(self, other: Callable[[Part], Scores], test: Change) -> Change:
        """From another way of scoring the test split, to the trained model's scores of it."""
        part = self._splits.test
        whole = other(part), test.after
        judged = test.judged and whole
        if test.is_partial and test.judged and self.reporting:
            judged = other(self.reporting), test.judged[1]
        return judge(part.name, whole, test.unseen, judged)

    def _score_all(self, score: Callable[[Part], Scores], known: Mapping[int, Scores]) -> dict[int, Scores]:
        return {id(part): known.get(id(part)) or score(part) for part in self.parts}

    def _validation(self, scores: list[Scores]) -> Validation:
        splits = self._splits.val
        names = ["val" if number == 0 else f"val{number + 1}" for number in range(len(splits))]
        return Validation(
            {name: own_scores.values for name, own_scores in zip(names, scores, strict=True)},
            scores[0].goal,
            "; ".join(_summary(part.name, own_scores) for part, own_scores in zip(splits, scores, strict=True)),
            describe_collapse(self._before[id(splits[0])], scores[0]),
        )


def validation_scores(splits: Splits[Part], changes: Sequence[Change]) -> list[Scores]:
    after = {id(part): change.after for part, change in zip(splits.scored, changes, strict=True)}
    return [after[id(part)] for part in splits.val]


def _describe_overlap(part: Part, unseen: Unseen[Part]) -> str:
    unit = part.unit if isinstance(part, Corpus) else "image"
    total = unseen.count + unseen.trained + unseen.validated
    return (
        f"{unseen.trained:,} of the {total:,} {unit}s in {part.name} are also in the training data of this run or an "
        "earlier one, themselves, as near copies or by their group. No gain is claimed on them."
    )


def _summary(name: str, scores: Scores) -> str:
    loss = f", loss {scores.values['loss']:.3f}," if "loss" in scores.values else ""
    return f"{in_a_sentence(TITLES[scores.headline])} {scores.values[scores.headline]:.1f}{loss} on {name}"
