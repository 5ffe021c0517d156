"""A contrastive run in words."""

from typing import Any

from diptych import console
from diptych.engine.checkpoints import LoopState
from diptych.shared.contrastive.masking import kept_count, text_window
from diptych.shared.contrastive.task import UNMASKED, DualTask
from diptych.training.splits import DatasetSplits
from diptych.training.summary import describe_data, describe_length, describe_machine, describe_optimiser


def option_warnings(task: DualTask[Any]) -> list[str]:
    """What is allowed, but will hardly do what the user has in mind."""
    options = task.options
    text = task.model.config.text
    warnings = []
    if (options.warmup_steps or 0) > options.steps > 0:
        warnings.append(f"--warmup-steps is longer than the run, so it is cut to {options.steps}.")
    if options.text_mask and options.text_mask_order == "padding-first" and not text.attends_to_padding:
        kept = kept_count(text_window(text), options.text_mask)
        if all(len(ids) <= kept for ids in task.inventory.texts):
            warnings.append(
                f"--text-mask drops nothing: it keeps {kept} positions, no text is longer, and padding is never "
                "computed anyway. Raise it, or use --text-mask-order random."
            )
    return warnings


def masking_notes(task: DualTask[Any], state: LoopState) -> list[str]:
    options = task.options
    if state.step != options.steps and options.masks and state.phase != UNMASKED and options.unmasked_share:
        return ["The closing steps without masks were not reached."]
    return []


def describe_temperature(task: DualTask[Any]) -> str:
    fixed = f"{1 / task.model.log_scale.exp().item():.3g}"
    return f"temperature {'learned' if task.options.learn_temperature else fixed}"


def plan_of(task: DualTask[Any], splits: DatasetSplits, objective: str) -> dict[str, str]:
    options = task.options
    counts = task.parameter_counts()
    if options.masks:
        objective += f"; masking {options.mask:.0%} of patches and {options.text_mask:.0%} of text positions"
        if options.unmasked_share:
            objective += f", except in the last {options.unmasked_share:.0%} of steps"
    validation = ", ".join(f"{dataset.name} ({len(dataset.images):,} images)" for dataset in splits.val)
    return {
        "Data": describe_data(splits, options.weight),
        "Validation": validation or "none",
        "Test": f"{splits.test.name} ({len(splits.test.images):,} images)",
        **_scaling(task, splits),
        "Trained": f"image: {_trained(task, 'image')}; text: {_trained(task, 'text')}"
        + (f"; LoRA of rank {options.lora}" if options.lora else ""),
        "Parameters": f"{counts['parameters']:,} in total, {counts['trainable_parameters']:,} trainable",
        "Objective": objective,
        "Length": describe_length(options, task.order),
        "Optimiser": describe_optimiser(options),
        "Machine": describe_machine(options, task.encoder.runtime) + _caching(task),
    }


def _scaling(task: DualTask[Any], splits: DatasetSplits) -> dict[str, str]:
    deep = sum(image.levels is not None for image in splits.train.images)
    if not deep:
        return {}
    value_range = task.model.config.image.preprocess.value_range
    if value_range is None:
        how = "each by its own values"
    else:
        how = "from {:g} for black to {:g} for white".format(*value_range)
    return {"Scaling": f"{console.counted(deep, 'image')} of over 8 bits, {how} (--value-range)"}


def _caching(task: DualTask[Any]) -> str:
    locked = [feed for feed, stages in zip(task.feeds, task.locked.values(), strict=True) if stages]
    if bypassing := [feed.unit for feed in locked if feed.is_random(masked=True)]:
        return f"; masked or augmented {' and '.join(bypassing)} cannot be cached, which makes every epoch slow"
    return "; locked layers are cached" if locked and task.options.feature_cache else ""


def _trained(task: DualTask[Any], name: str) -> str:
    depth = (task.model.image if name == "image" else task.model.text).depth
    layers = depth - task.locked[name]
    if layers <= 0:
        return "the head" if layers == 0 else "locked"
    return "everything" if layers == depth else f"the head and the top {console.counted(layers, 'layer')}"
