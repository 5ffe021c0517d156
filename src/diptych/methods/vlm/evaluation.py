"""Scoring a run's splits."""

from dataclasses import replace
from functools import partial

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

    @property
    def baseline(self) -> str:
        return self._baseline

    def work(self, part: Dataset) -> float:
        return len(part.samples) * (_ROWS_FOR_A_REPLY + (_ROWS_FOR_A_LOSS if self._chooses(part) else 0))

    def closing_work(self) -> float:
        test = self._splits.test
        validated = {id(part) for part in self._splits.val if part is not test}
        blind = _ROWS_FOR_A_BLIND_REPLY * len(test.samples)
        return blind + sum(self.work(part) for part in self.parts if id(part) not in validated)

    def score(self, part: Dataset) -> Scores:
        return self._scored(self._tuned, part)

    def score_baseline(self, part: Dataset) -> Scores:
        return self._scored(self._start, part)

    def validate(self, step: int) -> Validation:
        with console.silenced():
            return super().validate(step)

    def keep_start(self) -> None:
        """The starting weights are asked as they were before."""
        self._tuned = self._start

    def changes(self, is_as_validated: bool) -> list[Change]:
        return self.score_result(self.validated if is_as_validated else None)

    def without_images(self, test: Change) -> Change:
        """From the same prompts with no image, to the model as it is."""
        return self.against(partial(self._scored, self._tuned, sees=False), test)

    def _scored(self, scorer: Scorer, part: Dataset, sees: bool = True) -> Scores:
        with console.collected():  # A reply that is cut is simply wrong.
            scores = scorer.score(part, sees)
        # The untuned model writes no JSON, so that score has nothing to be compared with.
        values = {name: value for name, value in scores.values.items() if name != "valid_json"}
        tallies = {name: tally for name, tally in scores.tallies.items() if name in values}
        if sees and self._chooses(part):
            values["loss"] = scorer.loss(part)
        return replace(scores, values=values, tallies=tallies)

    def _chooses(self, part: Dataset) -> bool:
        """The checkpoint, by its loss. On so few images, the scores of what is written are too noisy."""
        return any(part is first for first in self._splits.val[:1])
