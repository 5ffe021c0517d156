"""Scoring a grounding run's splits, and fitting the choice between retrieval and generation."""

from dataclasses import replace
from typing import Any

import torch

from diptych import console
from diptych.data.dataset import Dataset
from diptych.engine.loop import Validation
from diptych.evaluation.distributed import DistributedEmbedder
from diptych.evaluation.matching import score_matching
from diptych.evaluation.scores import Scores
from diptych.evaluation.verdict import Change
from diptych.methods.ground.base_models import BaseModels
from diptych.methods.ground.config import GroundOptions
from diptych.methods.ground.decision_head import calibrated_threshold, fitted_head, threshold_accuracy
from diptych.methods.ground.grids import example_grid
from diptych.methods.ground.model import Grounded
from diptych.methods.ground.scores import score_blind, score_grounded, with_paintings
from diptych.models.decoding_options import DecodingOptions
from diptych.training.evaluator import Evaluator, validation_scores
from diptych.training.splits import DatasetSplits

# Scoring, in training rows.
_ROWS_FOR_A_TEXT = 0.25
_ROWS_FOR_A_SIGHTED_TEXT = 0.7  # Its training rows have no caption to learn.
_ROWS_FOR_A_LOSS = 0.35
_ROWS_FOR_A_BEAM = 0.4
_PAINTED_IN_A_VALIDATION = 4
_TRAINING_IMAGES_FITTED_ON = 200


class GroundEvaluator(Evaluator[Dataset]):
    def __init__(self, splits: DatasetSplits, model: Grounded, base: BaseModels, options: GroundOptions) -> None:
        super().__init__(splits)
        self._model = model
        self._base = base
        self._options = options
        self._is_validating = False

    @property
    def baseline(self) -> str:
        if self._base.earlier is not None:
            return "the model that the run started from"
        if self._model.network.config.is_sighted:
            return "a baseline that ignores the images (commonest texts; usual target)"
        return "a baseline that ignores the images (commonest caption, token and texts; usual target)"

    def work(self, part: Dataset) -> float:
        """The cost of scoring it, in training rows."""
        if self._model.network.config.is_sighted:
            return len(part.samples) * _ROWS_FOR_A_SIGHTED_TEXT
        texts = len(part.samples) * _ROWS_FOR_A_TEXT if self._model.script.block else 0.0
        return texts + len(part.images) * (_ROWS_FOR_A_LOSS + _ROWS_FOR_A_BEAM)

    def baseline_work(self) -> float:
        return self.closing_work() if self._base.earlier is not None else 0.0

    def closing_work(self) -> float:
        beams = 0 if self._model.network.config.is_sighted else _ROWS_FOR_A_BEAM
        return super().closing_work() + beams * self.work(self._splits.test)

    def score(self, part: Dataset) -> Scores:
        """Only the test split gets a beam search, as in `eval`."""
        is_test = part is self._splits.test and not self._is_validating
        uses_beams = is_test or (part is self.reporting and not self._is_validating)
        scores = score_grounded(self._model, part, self._base.target, DecodingOptions(beams=None if uses_beams else 1))
        count = self._options.painted if is_test else min(self._options.painted, _PAINTED_IN_A_VALIDATION)
        return with_paintings(scores, self._model, part, count, self._options)

    def score_baseline(self, part: Dataset) -> Scores:
        if self._base.earlier is not None:
            return self.score(part)
        return score_blind(self._model, part, self._base.target, self._splits.train)

    def validate(self, step: int) -> Validation:
        self._is_validating = True
        with console.silenced():
            validation = super().validate(step)
        self._is_validating = False
        return replace(validation, plots={"examples": example_grid(self.validated[id(self._splits.val[0])])})

    def changes(self, is_as_validated: bool) -> list[Change]:
        known = {
            key: scores for key, scores in self.validated.items() if is_as_validated and key != id(self._splits.test)
        }
        return self.score_result(known)

    def fit_decision(self, changes: list[Change]) -> tuple[list[str], dict[str, Any]]:
        """Returns notes, and entries for the result."""
        network = self._model.network
        decisions = self._base.decisions
        splits = self._splits
        if self._model.painter is None:
            return [], {}
        if decisions:
            states = network.states(self._model.first_states([prompt for prompt, _ in decisions]))
            head, f1, of_majority = fitted_head(states, torch.tensor([retrieves for _, retrieves in decisions]))
            network.decision.copy_(head)
            network.config = network.config.model_copy(update={"has_decision_head": True})
            note = (
                f"A head chooses between finding and generating. On a third of the prompts, its macro-F1 is {f1:.1f}, "
                f"and that of always making the commoner choice {of_majority:.1f}."
            )
            return [note], {"decision_f1": f1}
        if splits.val:
            fitted_on = validation_scores(splits, changes)[0]
        else:
            fitted_on = score_matching(
                DistributedEmbedder(self._model), splits.train.capped(_TRAINING_IMAGES_FITTED_ON), []
            )
        if (threshold := calibrated_threshold(fitted_on.searches)) is None:
            return ["There were too few images to calibrate a threshold, so a chat with an index always retrieves."], {}
        network.config = network.config.model_copy(update={"threshold": threshold})
        note = f"An image is generated if the best match is below {threshold:.2f}."
        if (judged := changes[0].judged) is not None:
            accuracy = threshold_accuracy(judged[1].searches, threshold)
            note += f" On unseen rows, that tells whether a text's own image is there {accuracy:.0f}% of the time."
        return [note], {"threshold": threshold}
