"""How much of its data a `shrink` run scores and calibrates on, and whether it trains at all."""

from dataclasses import replace

from diptych.data.dataset import Dataset
from diptych.distributed import current_world
from diptych.methods.shrink.base_models import BaseModels
from diptych.methods.shrink.budgeting import FEWEST_IMAGES, MOST_IMAGES, Times
from diptych.methods.shrink.compression import VALIDATED_IMAGES
from diptych.methods.shrink.config import TOWERS, ShrinkOptions
from diptych.methods.shrink.picking import TEXTS_PER_IMAGE
from diptych.methods.shrink.stages import plan_stages
from diptych.models.dual_encoder import count_parameters
from diptych.training.splits import DatasetSplits

USUAL_CALIBRATION = 512  # images
_IMAGES_FOR_THE_SCALE = 32
_LEAST_FRACTION_FOR_TRAINING = 0.4
# On a CPU, for a run without a length:
_SMALL_MODEL = 30_000_000  # parameters; it trains quickly, and a larger one is only pruned
_HELD_OUT_SCORED = 250
_HELD_OUT_UNPRUNED = 128
_MEMORY_FOR_CALIBRATION = 0.5  # of what the models leave


def within_limits(
    options: ShrinkOptions, requested: ShrinkOptions, base: BaseModels, splits: DatasetSplits
) -> ShrinkOptions:
    """For a run on a CPU that has no length."""
    if count_parameters(base.encoder.model) < _SMALL_MODEL:
        return options
    if _held_out(splits, options):
        options = options.with_defaults(held_out_scored=_HELD_OUT_SCORED if options.keep != 1 else _HELD_OUT_UNPRUNED)
    if options.has_one_shot and not _must_train(options, requested, base):
        return options.replace(steps=0)
    return options


def within_time(
    options: ShrinkOptions,
    requested: ShrinkOptions,
    base: BaseModels,
    splits: DatasetSplits,
    times: Times,
    seconds: float,
) -> ShrinkOptions:
    """A sample does more for least squares than for a gradient step, so training gets the time that is left over."""
    if parts := _held_out(splits, options):
        options = options.with_defaults(held_out_scored=times.images_to_score(parts, seconds))
    if not options.has_one_shot or options.calibration is not None:
        return options
    stages = plan_stages(options, base.encoder.model)
    trains = _must_train(options, requested, base)
    kept = min((budget.parameters / budget.original for budget in stages[-1].budgets), default=1)
    seconds -= times.finishing + times.compressing(options)
    left = seconds - (1 + kept) * times.scoring(scored_part(splits, options, not trains).scored)
    # A handful of steps would only unsettle the fit.
    most = sum(times.pruning(options, stage, min(MOST_IMAGES, splits.rows)) for stage in stages)
    if not trains and most <= (1 - _LEAST_FRACTION_FOR_TRAINING) * left:
        return options.replace(calibration=MOST_IMAGES)
    options = options.replace(calibration=times.images_to_prune(options, stages, left, trains))
    return options if trains else options.replace(steps=0, minutes=None)


def within_memory(options: ShrinkOptions, base: BaseModels) -> ShrinkOptions:
    """One-shot pruning holds each calibration sample's hidden states twice, and the model about four times."""
    config = base.config
    image_values = config.image.tokens * config.image.transformer.width
    text_values = TEXTS_PER_IMAGE * config.text.positions * config.text.transformer.width
    bytes_each = 2 * 4 * (image_values + text_values)
    memory = min(current_world().gather(base.encoder.runtime.memory()))
    room = _MEMORY_FOR_CALIBRATION * (memory - 4 * 4 * count_parameters(base.encoder.model))
    most = max(FEWEST_IMAGES, int(room / bytes_each) // FEWEST_IMAGES * FEWEST_IMAGES)
    return options.replace(calibration=min(options.calibration or USUAL_CALIBRATION, most))


def scored_part(splits: DatasetSplits, options: ShrinkOptions, only_prunes: bool) -> DatasetSplits:
    """Of the held-out parts, as much as there is time for. Without training, validation only fits the label scale."""
    parts = _held_out(splits, options)
    most = options.held_out_scored
    notes = list(splits.notes)
    capped = {id(part): part.capped(most) for part in parts}
    test = capped.get(id(splits.test), splits.test)
    val = [capped.get(id(dataset), dataset) for dataset in splits.val]
    if test is not splits.test:
        notes.append(f"{most:,} of the {len(splits.test.images):,} held-out images were scored (--held-out-scored).")
    if only_prunes and not options.val:
        count = VALIDATED_IMAGES if options.compresses else _IMAGES_FOR_THE_SCALE
        val = [dataset.capped(count) for dataset in val if dataset.has_texts]
    return replace(splits, val=val, test=test, notes=notes)


def _must_train(options: ShrinkOptions, requested: ShrinkOptions, base: BaseModels) -> bool:
    """Pruning keeps what the towers know. Anything else has to be learned."""
    return options.has_gates or requested.asks_for_training or len(base.from_teacher) < len(TOWERS)


def _held_out(splits: DatasetSplits, options: ShrinkOptions) -> list[Dataset]:
    """The scored splits that the user has not named."""
    if options.val:
        return []
    if options.test is not None or any(dataset is splits.test for dataset in splits.val):
        return list(splits.val)
    return [*splits.val, splits.test]
