"""Scoring a fusion run's splits."""

from dataclasses import replace
from functools import partial

import numpy as np

from diptych import console
from diptych.data.dataset import Dataset
from diptych.data.writers.tables import json_lines
from diptych.distributed import current_world
from diptych.engine.loop import Validation
from diptych.engine.run_folder import RunFolder
from diptych.evaluation.answers import commonest
from diptych.evaluation.distributed import DistributedEmbedder
from diptych.evaluation.scores import Scores
from diptych.evaluation.verdict import Change
from diptych.files import write_atomically
from diptych.methods.fusion.batches import Batcher
from diptych.methods.fusion.calibration import CALIBRATIONS, Calibration
from diptych.methods.fusion.model import Fusion
from diptych.methods.fusion.objective_scores import MOST_ROWS, score_objectives
from diptych.methods.fusion.reranking import Shortlists, shortlists
from diptych.methods.fusion.score_mixing import is_a_gain, likeliest_weight, midpoint, shortlist_loss
from diptych.methods.fusion.streams import sequences_in
from diptych.training.evaluator import Evaluator
from diptych.training.splits import DatasetSplits

_PASSES_IN_A_STEP = 3  # Backward costs twice as much as forward.
_TRAINING_IMAGES_FITTED_ON = 200


class FusionEvaluator(Evaluator[Dataset]):
    def __init__(self, splits: DatasetSplits, model: Fusion, batcher: Batcher, run: RunFolder) -> None:
        super().__init__(splits)
        self._run = run
        self._model = model
        self._batcher = batcher
        self._options = batcher.options
        # Training rows flatter a matcher, but the rows that report its gain must choose nothing.
        self.fitted_on = splits.val[0] if splits.val else splits.train.capped(_TRAINING_IMAGES_FITTED_ON)
        parts = [*self.parts, self.fitted_on] if self._options.task == "match" else self.parts
        self._datasets = {id(part): model.dataset(part.samples, batcher.dataset.source) for part in parts}
        self._first_stage = model.encoder and DistributedEmbedder(model.encoder)
        # These three are as last fitted.
        self.weight = 0.0
        self.midpoint = 0.0
        self._likeliest = 0.0
        new_weights = model.network.config.new_weights
        has_new_layers = any(name.startswith(("heads.", "regions.features")) for name in new_weights)
        # Whether the base model can do the task.
        self.starts_able = not has_new_layers and self._options.protocol != "rerank"

    @property
    def baseline(self) -> str:
        if self.starts_able:
            return "the model that the run started from"
        if self._options.task == "match":
            return "the encoder's own ranking" if self._options.protocol == "rerank" else "a random ranking"
        guess = {"vqa": "answer", "choice": "place", "classify": "label"}.get(self._model.task, "target")
        return f"a baseline that always gives the commonest {guess}"

    @property
    def calibration(self) -> Calibration | None:
        """A matcher's calibration, as last fitted."""
        weight = self.weight if self._options.protocol == "rerank" else None
        return Calibration(self.midpoint, weight) if self._options.task == "match" else None

    def work(self, part: Dataset) -> float:
        """The cost of scoring it, in training rows."""
        options = self._options
        dataset = self._datasets[id(part)]
        rows: float = min(len(dataset), MOST_ROWS) * len(options.mixes) or len(dataset)
        if options.task == "match":
            texts, images = len(dataset.text_rows), len(dataset.image_rows)
            rows = min(texts * images, (options.shortlist or texts) * (texts + images)) / sequences_in("match", options)
        return rows / _PASSES_IN_A_STEP / (1 + options.adv_steps if options.adversarial else 1)

    def baseline_work(self) -> float:
        return super().baseline_work() if self.starts_able else 0.0

    def closing_work(self) -> float:
        """The test split is scored again without its images, or the reranker's weight is fitted."""
        rescored = self.fitted_on if self._options.task == "match" else self._splits.test
        return super().closing_work() + self.work(rescored)

    def score(self, part: Dataset) -> Scores:
        model = self._model
        dataset = self._datasets[id(part)]
        options = self._options
        if options.task == "pretrain":
            return score_objectives(
                model.network, model.runtime, replace(self._batcher, dataset=dataset), part.name, False
            )
        if options.task != "match":
            return model.score_answers(part, model.predict(dataset))
        lists = model.shortlists(part, dataset, options.protocol or "full", options.shortlist or 0, self._first_stage)
        if part is self.fitted_on:
            self.midpoint = midpoint(lists)
            self._likeliest = likeliest_weight(lists) if options.protocol == "rerank" else 0.0
            self.weight = self._likeliest if is_a_gain(lists, self._likeliest) else 0.0
        return self._ranked(part, lists, self.weight, self._likeliest)

    def score_baseline(self, part: Dataset) -> Scores:
        model = self._model
        options = self._options
        if self.starts_able:
            return self.score(part)
        if options.task == "pretrain":
            batcher = replace(self._batcher, dataset=self._datasets[id(part)])
            return score_objectives(model.network, model.runtime, batcher, part.name, guesses=True)
        if options.task != "match":
            task = model.network.config.task
            guesses = commonest(task, self._splits.train.samples, part.samples, model.answers, model.vocabulary.shown)
            return model.score_answers(part, guesses)
        lists = shortlists(part, options.protocol or "full", options.shortlist or 0, self._first_stage)
        random = np.random.default_rng(0)
        lists = [replace(shortlist, logits=random.random(shortlist.is_true.shape, np.float32)) for shortlist in lists]
        return self._ranked(part, lists, 0.0, 0.0)

    def validate(self, step: int) -> Validation:
        """Its predictions and its calibration are kept in the run's folder."""
        with console.silenced():
            validation = super().validate(step)

        def write() -> None:
            if self.calibration is not None:
                self.calibration.write(self._run.path / CALIBRATIONS, step)
            for name, part in zip(validation.scores, self._splits.val, strict=True):
                lines = json_lines(self.validated[id(part)].predictions)
                write_atomically(self._run.path / "predictions" / f"{name}-{step:08d}.jsonl", lines)

        current_world().on_main_process(write)
        return validation

    def changes(self) -> list[Change]:
        """The split that the weight is fitted on goes first."""
        fitted = {id(self.fitted_on): self.score(self.fitted_on)} if self._options.task == "match" else {}
        return self.score_result(fitted)

    def without_images(self, test: Change) -> Change | None:
        """From the model with average features in every region, to the model as it is."""
        if self._options.blind or self._options.task in ("pretrain", "match"):
            return None
        return self.against(partial(self._model.score_without_images, source=self._batcher.dataset.source), test)

    def _ranked(self, part: Dataset, lists: list[Shortlists], weight: float, likeliest: float) -> Scores:
        scores = self._model.score_ranks(part, lists, weight)
        if self._options.protocol != "rerank":
            return scores
        return replace(scores, values=scores.values | {"loss": round(shortlist_loss(lists, likeliest), 4)})
