"""`diptych train ground`: GILL (Koh et al., 2023)."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.data.media.images import ImageRef
from diptych.data.reading import read_dataset
from diptych.engine.checkpoints import LoopState
from diptych.methods.ground import summary
from diptych.methods.ground.base_models import BaseModels, choose_defaults, default_epochs
from diptych.methods.ground.config import TEXT_LM, GroundOptions
from diptych.methods.ground.evaluation import GroundEvaluator
from diptych.methods.ground.folder import naming, read_grounded, save_grounded
from diptych.methods.ground.loader import GroundLoader
from diptych.methods.ground.model import grounded_on
from diptych.methods.ground.scores import captioned
from diptych.methods.ground.task import GroundTask
from diptych.methods.ground.untrained import untrained
from diptych.models.dual_encoder import count_parameters
from diptych.shared.frozen_embeddings import embeddings_of
from diptych.training.card import ModelCard
from diptych.training.method import Method, Outcome, Precompute
from diptych.training.run import Run
from diptych.training.splits import (
    DatasetSplits,
    encoded_part,
    images_within,
    read_training_sources,
    refuse_missing,
    splits_of,
)
from diptych.training.workload import Remaining, Workload

_ENCODING_FRACTION = 0.45  # of --minutes
# On a CPU, for a run without a length. They keep it near half an hour on a recent laptop.
_MOST_IMAGES = 4000
_MOST_ROWS = 10_000


class GroundMethod(Method[GroundOptions]):
    splits: DatasetSplits
    task: GroundTask
    evaluator: GroundEvaluator

    def __init__(self, requested: GroundOptions, run: Run) -> None:
        earlier = None
        if requested.from_ is not None:
            earlier = GroundLoader(run.models).with_frozen_names(requested.from_, requested.encoder)
        super().__init__(requested, run)
        self.splits = _read_splits(requested)
        # A stored run keeps its own, which was the text-only one if it has not noted any.
        usual_lm = requested.usual_lm if run.record is None else run.record.resolved["lm"] or TEXT_LM
        self._lm_name = None if requested.from_ else requested.lm or usual_lm
        self._base = BaseModels.load(requested.replace(lm=self._lm_name), earlier, run.runtime, run.frozen_encoder)
        self._config, self._cut_fraction = self._base.shape(requested, self.splits.train)

    def fingerprints(self) -> dict[str, str]:
        return self._base.fingerprints()

    def resolve_defaults(self) -> GroundOptions:
        splits = self.splits
        side = self._base.encoder.images
        options = choose_defaults(self.requested, self._config, self._base.lm, len(splits.train.samples))
        options = options.replace(lm=self._lm_name)
        if options.max_encoded is not None:
            return options
        if (seconds := self.run.seconds_left) is not None:
            scoring = side.seconds_for([image for part in splits.scored for image in part.images])
            left = _ENCODING_FRACTION * seconds - scoring
            return options.replace(max_encoded=images_within(splits, left, side.seconds_for(splits.train.images)))
        is_limited = self.run.limits_data and len(splits.train.images) > _MOST_IMAGES
        return options.replace(max_encoded=_MOST_IMAGES) if is_limited else options

    def precompute(self, options: GroundOptions) -> Precompute:
        self.splits = encoded_part(self.splits, options.max_encoded)
        if self._cut_fraction:
            self.note(
                f"{self._cut_fraction:.1%} of the captions are cut to {options.max_tokens} tokens (--max-tokens)."
            )
        encoder = self._base.encoder
        images = self._every_image()

        def cache_bytes() -> int:
            missing = sum(not encoder.images.has(image) for image in images)
            return 2 * missing * encoder.width if options.feature_cache else 0

        plan = summary.data_plan(options, self._config, self.splits)
        return Precompute(plan, lambda: encoder.images.seconds_for(images), cache_bytes, _ENCODING_FRACTION)

    def build(self, options: GroundOptions) -> tuple[GroundTask, GroundEvaluator]:
        base = self._base
        splits = self.splits
        embeddings = self._training_embeddings(options)
        network = self.run.initial_model(
            options,
            lambda: untrained(base, self._config, options, splits.train, embeddings),
            save_grounded,
            read_grounded,
        )
        network.config = naming(network.config, base.names)  # The frozen models may have moved.
        model = grounded_on(network, base.lm, base.encoder)
        if options.feature_cache and not options.dry_run:
            base.encoder.release()
        task = GroundTask(model.network, model.script, base.target, splits.sources, embeddings, options)
        return task, GroundEvaluator(splits, model, base, options)

    def workload(self) -> Workload:
        targets = len(set(self.splits.train.captions)) if self._base.target else 0
        return _GroundWorkload(self.task, self.evaluator, list(self._base.names.values()), targets)

    def default_steps(self) -> int:
        return self.steps_for(default_epochs(self.task.order.steps_per_epoch), _MOST_ROWS)

    def describe(self) -> dict[str, str]:
        return summary.training_plan(self.task)

    def starts_as_baseline(self) -> bool:
        return self._base.earlier is not None

    def finalize(self, state: LoopState, notes: list[str]) -> Outcome:
        changes = self.evaluator.changes(is_as_validated=state.best_step == state.step)
        decision_notes, entries = self.evaluator.fit_decision(changes)
        entries["parameters"] = count_parameters(self.task.network)
        return Outcome(changes, self.evaluator.baseline, decision_notes + notes, entries)

    def card(self) -> ModelCard:
        return summary.ground_card(self.task.network.config)

    def save(self, folder: Path, card: str) -> None:
        save_grounded(folder, self.task.network, card, lambda: self._base.encoder.encoder)

    def _every_image(self) -> list[ImageRef]:
        return [image for part in (self.splits.train, *self.splits.scored) for image in part.images]

    def _training_embeddings(self, options: GroundOptions) -> Tensor:
        """[images,E]. Those of the scored images go into the cache in the same pass."""
        count = len(self.splits.train.images)
        if options.dry_run:
            return F.normalize(torch.randn(count, self._base.encoder.width), dim=1)
        return embeddings_of(self._every_image(), self._base.encoder, 1)[:count, 0].clone()


class _GroundWorkload(Workload):
    _task: GroundTask

    def __init__(self, task: GroundTask, evaluator: GroundEvaluator, frozen_models: list[str], targets: int) -> None:
        """The text encoder of the image generator has so many `targets` to compute."""
        super().__init__(task, evaluator, frozen_models)
        self._targets = targets

    def cache_bytes(self, rest: Remaining) -> int:
        """Targets are cached only if they are needed again."""
        task = self._task
        if not (self._targets and task.options.feature_cache and rest.steps > task.order.steps_per_epoch):
            return 0
        return 2 * self._targets * task.network.usual_target.numel()


def _read_splits(options: GroundOptions) -> DatasetSplits:
    refuse_missing(options)
    datasets = list(map(captioned, read_training_sources(options, need_text=True, streams=False)))
    return splits_of(options, datasets, lambda source: captioned(read_dataset(source, options, secondary=True)))
