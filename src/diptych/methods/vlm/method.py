"""`diptych train vlm`."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from diptych.data.dataset import Dataset, Sample
from diptych.data.media.video import USUAL_FRAMES
from diptych.distributed import current_world
from diptych.engine.checkpoints import LoopState
from diptych.engine.frozen_encoder import share_store
from diptych.engine.stages import kept_start
from diptych.engine.task import trainable_parameters
from diptych.errors import InputError
from diptych.methods.vlm import summary
from diptych.methods.vlm.config import VlmOptions
from diptych.methods.vlm.data import read_exchanges, reply_of
from diptych.methods.vlm.evaluation import VlmEvaluator
from diptych.methods.vlm.folder import save_start, save_vlm
from diptych.methods.vlm.loader import VlmLoader
from diptych.methods.vlm.prompts import fitting_prompts, prompts_to_train, turns_of, with_instruction
from diptych.methods.vlm.scores import Scorer
from diptych.methods.vlm.start import choose_defaults, rank_of, training_runner, unlocked_backbone
from diptych.methods.vlm.task import VlmTask
from diptych.methods.vlm.workload import VlmWorkload
from diptych.models.decoding_options import DecodingOptions
from diptych.models.dual_encoder import hash_weights
from diptych.shared.vlm.adapter import Adapter
from diptych.shared.vlm.config import DEFAULT_VLM, Prompts, VlmConfig
from diptych.shared.vlm.image_tokens import ImageEncoder
from diptych.shared.vlm.inference import VlmInference
from diptych.shared.vlm.model import usual_tiles
from diptych.shared.vlm.packed_runner import PackedRunner
from diptych.shared.vlm.probing import try_int8
from diptych.shared.vlm.template import Still, stills_of
from diptych.training.card import ModelCard
from diptych.training.method import Method, Outcome, Precompute
from diptych.training.opening import check_video_options
from diptych.training.run import Run
from diptych.training.splits import (
    DatasetSplits,
    encoded_part,
    images_within,
    mostly_usable,
    refuse_missing,
    splits_of,
    training_sources,
)
from diptych.training.summary import describe_withheld
from diptych.training.workload import Workload

_ENCODING_FRACTION = 0.55  # of --minutes
# On a CPU, where an image takes a second. The first two are for a run without a length.
_MOST_IMAGES = 800
_MOST_ROWS = 14_000
_HELD_OUT_IMAGES = 240
_VALIDATION_IMAGES = 60  # if there is a test set
_USUAL_HOLDOUT = 0.2
_FEWEST_STEPS = 100  # of a run without a length, as far as `_MOST_EPOCHS` allows
_MOST_EPOCHS = 5


class VlmMethod(Method[VlmOptions]):
    splits: DatasetSplits
    task: VlmTask
    evaluator: VlmEvaluator

    def __init__(self, requested: VlmOptions, run: Run) -> None:
        super().__init__(requested, run)
        self._start = VlmLoader(run.models).parts(requested.from_ or DEFAULT_VLM)
        self.splits = self._read_splits()
        check_video_options(requested, self.splits.train.images)
        self._backbone = unlocked_backbone(self._start, requested, run.runtime)
        if requested.tiles is not None:
            self._backbone.check_tiles(requested.tiles)
        self._fitting = fitting_prompts(self.splits.train.samples, requested.fields)
        is_instructed = self._fitting.caption is not None or self._fitting.question is not None
        requested.require("conversations have their own prompts", is_instructed, "instruction")
        self._model: VlmInference | None = None

    def fingerprints(self) -> dict[str, str]:
        start = self._start
        changes = start.weights or (start.adapter.weights if start.adapter else {})
        return {"the base model": self._backbone.fingerprint, "the starting model": hash_weights(changes)}

    def resolve_defaults(self) -> VlmOptions:
        start = self._start
        splits = self.splits
        tiles = usual_tiles(self.run.runtime) if start.config is None else start.config.tiles
        options = self.requested.with_defaults(
            from_=DEFAULT_VLM,
            tiles=tiles if self._backbone.tile_settings(tiles) else None,
            lora_rank=None if self.requested.train == "all" else rank_of(start, self.requested),
            holdout=self._holdout,
        )
        if self._takes_int8():
            options = options.replace(precision="int8")
        model = self._model_for(options)
        longest = max(splits.train.samples, key=_characters)
        tokens = self._length_of(model, longest)
        options = choose_defaults(options, self._backbone, len(splits.train.samples), tokens)
        if options.max_encoded is not None:
            return options
        if (seconds := self.run.seconds_left) is not None:
            left = _ENCODING_FRACTION * seconds - self._encoding_costs(splits.scored)[0]
            return options.replace(max_encoded=images_within(splits, left, self._encoding_costs([splits.train])[0]))
        is_limited = self.run.limits_data and len(splits.train.images) > _MOST_IMAGES
        return options.replace(max_encoded=_MOST_IMAGES) if is_limited else options

    def precompute(self, options: VlmOptions) -> Precompute:
        self.splits = encoded_part(self.splits, options.max_encoded)
        self._model_for(options)
        parts = [self.splits.train, *self.splits.scored]
        return Precompute(
            summary.data_plan(options, self.splits),
            lambda: self._encoding_costs(parts)[0],
            lambda: self._encoding_costs(parts)[1],
            _ENCODING_FRACTION,
        )

    def build(self, options: VlmOptions) -> tuple[VlmTask, VlmEvaluator]:
        model = self._model_for(options)
        splits = self.splits
        if not options.dry_run:
            kept_start(self.run.folder, lambda draft: save_start(draft, self._backbone, model.config, self._adapter()))
            if (images := self._images) is not None:
                stills = self._stills([splits.train, *splits.scored])
                current_world().on_all_ranks(lambda: images.fill(stills[current_world().part(len(stills))]))
                share_store(images.store)
        earlier = self._start.config
        start = model.asked_with(None, options.instruction if earlier else None)
        fair = with_instruction(self._fitting, options.instruction)
        start.config = model.config.model_copy(update={"prompts": earlier.prompts if earlier else Prompts()})
        decoding = DecodingOptions()
        scorers = Scorer(model, self._fitting, decoding), Scorer(start, fair, decoding)
        evaluator = VlmEvaluator(splits, *scorers, summary.describe_baseline(earlier, fair, splits.test))
        return VlmTask(model, splits.sources, options), evaluator

    def workload(self) -> Workload:
        return VlmWorkload(self.task, self.evaluator)

    def default_steps(self) -> int:
        return self.steps_for(min(_MOST_EPOCHS, max(2, _FEWEST_STEPS / self.task.order.steps_per_epoch)), _MOST_ROWS)

    def describe(self) -> dict[str, str]:
        return summary.training_plan(self.task)

    def starts_as_baseline(self) -> bool:
        return True

    def finalize(self, state: LoopState, notes: list[str]) -> Outcome:
        if state.keeps_start:
            self.evaluator.keep_start()
        changes = self.evaluator.changes(is_as_validated=state.best_step == state.step)
        trained = sum(weight.numel() for weight in trainable_parameters(self.task.module).values())
        withheld = self.evaluator.without_images(changes[0])
        if state.keeps_start:
            earlier = self._start.config or VlmConfig()
            as_it_was = {"prompts": earlier.prompts, "longest_reply": earlier.longest_reply}
            self.task.model.config = self.task.model.config.model_copy(update=as_it_was)
        entries = {"parameters": trained, "without_images": withheld.before.values}
        return Outcome(changes, self.evaluator.baseline, [describe_withheld(withheld), *notes], entries)

    def card(self) -> ModelCard:
        return summary.vlm_card(self.task.model.config)

    def save(self, folder: Path, card: str) -> None:
        save_vlm(folder, self._backbone, self.task.model.config, self._adapter(), card)

    def _read_splits(self) -> DatasetSplits:
        options = self.requested
        refuse_missing(options)
        sources = training_sources(options)
        wholes = [
            mostly_usable(read_exchanges(source, options, options.fields, len(sources) > 1)) for source in sources
        ]
        record = self.run.record
        self._holdout = self._usual_holdout(wholes) if record is None else record.resolved["holdout"]
        options = options.with_defaults(holdout=self._holdout)
        return splits_of(options, wholes, lambda source: read_exchanges(source, options, options.fields, True))

    def _usual_holdout(self, wholes: Sequence[Dataset]) -> float | None:
        """A CPU holds fewer images out, since it has to encode them."""
        own_splits = {split for whole in wholes for split in whole.splits}
        if self.run.runtime.device.type != "cpu" or self.requested.val or "val" in own_splits:
            return None
        wanted = _VALIDATION_IMAGES if self.requested.test or "test" in own_splits else _HELD_OUT_IMAGES
        fraction = wanted / len(
            {row.key for whole in wholes for row in whole.samples if "test" not in whole.splits & {row.split}}
        )
        return float(f"{fraction:.2g}") if fraction < _USUAL_HOLDOUT else None

    def _takes_int8(self) -> bool:
        """Unasked, where it is faster and loses nothing. A CPU with bf16 gains no time by it."""
        runtime = self.run.runtime
        if runtime.int8 is not None or self.requested.train == "all" or not runtime.offers_int8:
            return False
        if self._start.config is not None:
            return self._start.config.int8
        if runtime.precision == "fp32":
            try_int8(self._backbone, stills_of(self.splits.train.images[0], 1)[0])
        return all(current_world().gather(self._backbone.is_int8))

    def _model_for(self, options: VlmOptions) -> VlmInference:
        if self._model is None:
            backbone = self._backbone
            backbone.set_int8(options.precision == "int8" and self.run.runtime.offers_int8)
            earlier = self._start.config or VlmConfig()
            longest = max(map(reply_of, self.splits.train.samples), key=len)
            config = VlmConfig(
                base=self._start.base,
                has_adapter=options.train != "all",
                tiles=options.tiles,
                int8=backbone.is_int8,
                prompts=prompts_to_train(self._fitting, earlier.prompts, options.instruction),
                longest_reply=max(earlier.longest_reply, 3 * len(backbone.template.reply_ids(longest)) // 2),
            )
            runner = training_runner(backbone, options)
            self._model = VlmInference(backbone, config, runner, options.frames or USUAL_FRAMES)
        return self._model

    def _length_of(self, model: VlmInference, row: Sample) -> int:
        length = model.runner.length(model.with_reply(model.template.prompt(turns_of(model, row)), reply_of(row)))
        if length > self._backbone.positions:
            raise InputError(
                f"The row of {row.image.source} takes {length:,} tokens, and the model has "
                f"{self._backbone.positions:,} positions. Shorten it, or give fewer --frames or --tiles."
            )
        return length

    def _adapter(self) -> Adapter | None:
        if self.requested.train == "all":
            return None
        had_connector = self._start.adapter is not None and bool(self._start.adapter.connector)
        return Adapter.of(self._backbone, had_connector or self.requested.train == "connector")

    @property
    def _images(self) -> ImageEncoder | None:
        runner = self._model and self._model.runner
        return runner.images if isinstance(runner, PackedRunner) else None

    def _stills(self, parts: Sequence[Dataset]) -> list[Still]:
        frames = self.requested.frames or USUAL_FRAMES
        return [still for part in parts for image in part.images for still in stills_of(image, frames)]

    def _encoding_costs(self, parts: Sequence[Dataset]) -> tuple[float, int]:
        """The seconds and the bytes for all ranks together to fill the cache."""
        if self._images is None or not (missing := len(self._images.missing(self._stills(parts)))):
            return 0.0, 0
        seconds, size = self._costs_of_an_image
        return missing * seconds / current_world().size, missing * size

    @cached_property
    def _costs_of_an_image(self) -> tuple[float, int]:
        assert self._images is not None
        return min(map(self._images.cost_of, self._stills([self.splits.train])[:2]))


def _characters(row: Sample) -> int:
    earlier = getattr(row.details, "earlier", ())
    return len(row.caption) + len(reply_of(row)) + sum(len(text) for _, text in earlier)
