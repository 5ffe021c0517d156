"""`diptych train fusion`: UNITER (Chen et al., 2020) and its descendants."""

from pathlib import Path
from typing import Any

from diptych.data.questions.reading import Stores
from diptych.distributed import World, using_world
from diptych.engine.checkpoints import LoopState
from diptych.methods.fusion import summary
from diptych.methods.fusion.base_models import BaseModels, rule_of
from diptych.methods.fusion.calibration import CALIBRATIONS
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.data import (
    ENCODING_FRACTION,
    encoding_seconds,
    every_sample,
    most_within,
    read_fusion_splits,
)
from diptych.methods.fusion.defaults import choose_defaults, default_epochs
from diptych.methods.fusion.evaluation import FusionEvaluator
from diptych.methods.fusion.folder import DETECTOR, FusionParts, read_fusion, save_fusion
from diptych.methods.fusion.loader import FusionLoader
from diptych.methods.fusion.model import Fusion
from diptych.methods.fusion.regions import EncodedRegions
from diptych.methods.fusion.setup import check_class_languages, fusion_task, region_source
from diptych.methods.fusion.streams import sequences_in
from diptych.methods.fusion.task import FusionTask
from diptych.methods.fusion.untrained import answers_of, untrained
from diptych.models.copies import ENCODER
from diptych.models.dual_encoder import count_parameters
from diptych.models.hub import is_local
from diptych.training.card import ModelCard
from diptych.training.method import Method, Outcome, Precompute
from diptych.training.run import Run
from diptych.training.splits import DatasetSplits, encoded_part
from diptych.training.summary import describe_withheld
from diptych.training.workload import Workload

# On a CPU, for a run without a length. They keep it near half an hour on a recent laptop.
_MOST_IMAGES = 4000
_MOST_DETECTED_IMAGES = 300
_MOST_SEQUENCES = 60_000


class FusionMethod(Method[FusionOptions]):
    splits: DatasetSplits
    task: FusionTask
    evaluator: FusionEvaluator
    _parts: FusionParts
    _step: int  # of the chosen checkpoint

    def __init__(self, requested: FusionOptions, run: Run) -> None:
        earlier = None
        if requested.from_ is not None and not requested.is_imported:
            earlier = FusionLoader(run.models).with_frozen_names(requested.from_)
        regions = earlier.network.config.regions if earlier else None
        super().__init__(requested, run)
        stores = Stores.of(requested, rule_of(requested, regions))
        self.splits = read_fusion_splits(requested, stores)
        self._base = BaseModels.load(requested, earlier, stores, run.runtime, run.frozen_encoder)

    def fingerprints(self) -> dict[str, str]:
        return self._base.fingerprints()

    def resolve_defaults(self) -> FusionOptions:
        if self.requested.precision == "int8":
            self.requested.require("there is no frozen encoder", self._base.encoder, "precision")
        options = choose_defaults(self.requested, self._base, self.splits.sources, self.run.runtime)
        source = region_source(options, self._base, self.splits)[1]
        if not isinstance(source, EncodedRegions) or options.max_encoded or not options.feature_cache:
            return options
        if (seconds := self.run.seconds_left) is not None:
            return options.replace(max_encoded=most_within(source, options, self.splits, seconds))
        most = _MOST_IMAGES if self._base.detector is None else _MOST_DETECTED_IMAGES
        is_limited = self.run.limits_data and most < len(self.splits.train.images)
        return options.replace(max_encoded=most) if is_limited else options

    def precompute(self, options: FusionOptions) -> Precompute:
        self.splits = encoded_part(self.splits, options.max_encoded)
        splits = self.splits
        check_class_languages(options, self._base, splits)
        regions, source = region_source(options, self._base, splits)
        for warning in summary.base_warnings(options, self._base, splits, regions):
            self.note(warning)
        plan = summary.data_plan(options, self._base, splits, regions)
        if not isinstance(source, EncodedRegions):
            return Precompute(plan)
        return Precompute(
            plan,
            seconds=lambda: sum(encoding_seconds(source, options, splits)),
            cache_bytes=lambda: source.cache_bytes(every_sample(splits)),
            fraction=ENCODING_FRACTION,
        )

    def build(self, options: FusionOptions) -> tuple[FusionTask, FusionEvaluator]:
        base = self._base
        splits = self.splits
        answers = answers_of(base, options, splits.train)
        regions, source = region_source(options, base, splits)
        source.prepare(every_sample(splits))

        def build() -> FusionParts:
            with using_world(World()):  # One process builds it.
                return untrained(base, options, splits.train, regions, answers, source)

        self._parts = self.run.initial_model(options, build, save_fusion, read_fusion)
        network = self._parts.network
        network.config = network.config.model_copy(update={"regions": regions})  # The frozen models may have moved.
        has_two_kinds = network.config.new_weights or options.head_lr_for == "all"
        own_schedule = "pretrained_schedule", "pretrained_warmup_steps"
        options.require(
            "every weight is pretrained, so take --schedule and --warmup-steps", has_two_kinds, *own_schedule
        )
        if self.requested.head_lr_factor is not None and not has_two_kinds:
            self.note("No weight is new, so --head-lr-factor has no effect without --head-lr-for all.")
        model = Fusion(self._parts, self.run.runtime, base.encoder, base.detector)
        task = fusion_task(options, model, base, splits, source, self.run.folder)
        evaluator = FusionEvaluator(splits, model, task.batcher, self.run.folder)
        for note in summary.row_notes(splits, task.batcher.dataset, answers):
            self.note(note)
        return task, evaluator

    def workload(self) -> Workload:
        return Workload(self.task, self.evaluator, list(self._base.frozen_names.values()))

    def default_steps(self) -> int:
        options = self.task.options
        most_rows = _MOST_SEQUENCES // sequences_in(options.task or "", options)
        return self.steps_for(default_epochs(options, self.task.order.steps_per_epoch), most_rows)

    def describe(self) -> dict[str, str]:
        return summary.training_plan(self.task)

    def starts_as_baseline(self) -> bool:
        return self.evaluator.starts_able

    def finalize(self, state: LoopState, notes: list[str]) -> Outcome:
        evaluator = self.evaluator
        options = self.task.options
        network = self._parts.network
        changes = evaluator.changes()
        entries: dict[str, Any] = {"task": options.task, "parameters": count_parameters(network)}
        if (withheld := evaluator.without_images(changes[0])) is not None:
            notes.insert(0, describe_withheld(withheld))
            entries["without_images"] = withheld.before.values
        if options.protocol == "rerank":
            fitted_on = self.splits.val[0].name if self.splits.val else "training rows"
            notes.insert(0, summary.describe_weight(evaluator.weight, options, fitted_on))
            entries["rerank_weight"] = evaluator.weight
        if evaluator.calibration is not None:
            evaluator.calibration.apply(network)
        self._step = state.chosen_step
        return Outcome(changes, evaluator.baseline, notes, entries)

    def card(self) -> ModelCard:
        return summary.fusion_card(self._parts.network.config)

    def save(self, folder: Path, card: str) -> None:
        base = self._base
        if self.evaluator.calibration is not None:
            self.evaluator.calibration.write(self.run.folder.path / CALIBRATIONS, self._step)
        copied = {role for role, name in base.frozen_names.items() if is_local(name)}
        encoder = base.encoder.encoder if base.encoder and ENCODER in copied else None
        save_fusion(folder, self._parts, card, encoder, base.detector if DETECTOR in copied else None)
