"""Scoring a run's splits."""

from dataclasses import replace

from diptych import console
from diptych.data.dataset import Dataset
from diptych.engine.loop import Validation
from diptych.evaluation.scores import Scores
from diptych.evaluation.verdict import Change
from diptych.methods.vlm.scores import Scorer
from diptych.training.evaluator import Evaluator
from diptych.training.splits import DatasetSplits

# Scoring, in training rows.
_ROWS_FOR_A_REPLY = 0.6
_ROWS_FOR_A_BLIND_REPLY = 0.3
_ROWS_FOR_A_LOSS = 0.4


class VlmEvaluator(Evaluator[Dataset]):
    def __init__(self, splits: DatasetSplits, tuned: Scorer, start: Scorer, baseline: str) -> None:
        """Both scorers have the same weights, and differ in their prompts."""
        super().__init__(splits)
        self._tuned = tuned
        self._start = start
        self._baseline = baseline
        self._is_validating = False

    @property
    def baseline(self) -> str:
        return self._baseline

    def work(self, part: Dataset) -> float:
        extras = _ROWS_FOR_A_BLIND_REPLY * self._is_reported(part) + _ROWS_FOR_A_LOSS * self._chooses(part)
        return len(part.samples) * (_ROWS_FOR_A_REPLY + extras)

    def closing_work(self) -> float:
        validated = {id(part) for part in self._splits.val if part is not self._splits.test}
        return sum(self.work(part) for part in self.parts if id(part) not in validated)

    def score(self, part: Dataset) -> Scores:
        return self._scored(self._tuned, part)

    def score_baseline(self, part: Dataset) -> Scores:
        return self._scored(self._start, part)

    def validate(self, step: int) -> Validation:
        self._is_validating = True
        with console.silenced():
            validation = super().validate(step)
        self._is_validating = False
        return validation

    def changes(self, is_as_validated: bool) -> list[Change]:
        known = {key: scores for key, scores in self.validated.items() if key != id(self._splits.test)}
        return self.score_result(known if is_as_validated else None)

    def _scored(self, scorer: Scorer, part: Dataset) -> Scores:
        with console.collected():  # A reply that is cut is simply wrong.
            scores = scorer.score(part, also_blind=self._is_reported(part) and not self._is_validating)
        # The untuned model writes no JSON, so that score has nothing to be compared with.
        values = {name: value for name, value in scores.values.items() if name != "valid_json"}
        tallies = {name: tally for name, tally in scores.tallies.items() if name in values}
        if self._chooses(part):
            values["loss"] = scorer.loss(part)
        return replace(scores, values=values, tallies=tallies)

    def _chooses(self, part: Dataset) -> bool:
        """The checkpoint, by its loss. On so few images, the scores of what is written are too noisy."""
        return any(part is first for first in self._splits.val[:1])

    def _is_reported(self, part: Dataset) -> bool:
        return part is self._splits.test or part is self.reporting
