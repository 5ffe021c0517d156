"""A run in words: its plan, the facts for its report, and its model card."""

from typing import Any

from diptych import console
from diptych.data.sampling.mixture import count_rows
from diptych.data.sampling.order import Pace
from diptych.shared.contrastive.costs import Costs
from diptych.shared.contrastive.masking import kept_count, text_window
from diptych.shared.contrastive.task import UNMASKED, DualTask
from diptych.engine.checkpoints import LoopState
from diptych.engine.config import TrainOptions
from diptych.models.privacy import card_without_paths
from diptych.models.runtime import Runtime
from diptych.distributed import current_team
from diptych.training.splits import RunSets, Sets


def announce(plan: dict[str, str], task: DualTask[Any], doubts: list[str]) -> None:
    announce_plan(plan, [*doubts, *_doubtful_settings(task)])


def announce_plan(plan: dict[str, str], doubts: list[str]) -> None:
    console.note("\n".join(f"{name:<10} {console.one_line(value)}" for name, value in plan.items()))
    for doubt in doubts:
        console.warn(doubt)


def _doubtful_settings(task: DualTask[Any]) -> list[str]:
    """What is allowed, but will hardly do what the user has in mind."""
    options, text, doubts = task.options, task.model.config.text, []
    if (options.warmup_steps or 0) > options.steps > 0:
        doubts.append(f"--warmup-steps is longer than the run, so it is cut to {options.steps}.")
    if options.text_mask and options.text_mask_order == "padding-first" and not text.attends_to_padding:
        kept = kept_count(text_window(text), options.text_mask)
        if all(len(ids) <= kept for ids in task.inventory.texts):
            doubts.append(
                f"--text-mask drops nothing: it keeps {kept} positions, no text is longer, and padding is never "
                "computed anyway. Raise it, or use --text-mask-order random."
            )
    return doubts


def run_facts(plan: dict[str, str], sets: Sets[Any], state: LoopState) -> dict[str, str]:
    chosen = "the last" if state.best_step is None else f"the best on {sets.val[0].name}"
    if not state.step:
        return plan
    return plan | {"Checkpoint": f"step {state.best_step or state.step:,} of {state.step:,}, {chosen}"}


def run_notes(task: DualTask[Any], sets: RunSets, state: LoopState) -> list[str]:
    options, notes = task.options, loop_notes(task.options, sets, state)
    if state.step != options.steps and options.masks and state.phase != UNMASKED and options.unmasked_share:
        notes.append("The closing steps without masks were not reached.")
    return notes


def loop_notes(options: TrainOptions, sets: Sets[Any], state: LoopState) -> list[str]:
    notes = list(sets.notes)
    if state.step != options.steps:
        notes.append(f"Training stopped early, after {options.patience} validations without a better score.")
    if state.skipped_steps:
        notes.append(f"Skipped {console.counted(state.skipped_steps, 'step')} whose loss or gradient was not finite.")
    if state.collapse is not None:
        notes.append(f"By the end {state.collapse}, so the model is from an earlier step. Lower --lr.")
    for name, dataset in sets.skipped.items():
        notes.append(f"Skipped {console.counted(len(dataset.skipped), 'row')} of {name}; `diptych check` lists them.")
    if state.skipped_rows:
        notes.append(f"Skipped {console.counted(state.skipped_rows, 'streamed row')}; `diptych check` lists them.")
    return notes


def dry_run_result(task: DualTask[Any], costs: Costs, seconds_so_far: float) -> dict[str, Any]:
    """The steps that were timed have already set the peak, except for the pixels and vectors of a larger batch."""
    options, runtime = task.options, task.encoder.runtime
    assert options.steps is not None
    rows = task.order.mean_batch_size / current_team().size
    unmeasured = 0.0
    if rows > (options.chunk_size or rows):
        unmeasured = 2 * min(rows * 3 * task.model.config.image.preprocess.size**2, 2**29)
        unmeasured += 32 * rows * task.model.config.embed_width
    return {
        "dry_run": True,
        "steps": options.steps,
        "estimated_seconds": round(seconds_so_far + costs.seconds(options.steps), 1),
        "estimated_memory_bytes": int(runtime.peak_memory() + unmeasured),
        "estimated_disk_bytes": costs.run_bytes(options.steps),
        "estimated_cache_bytes": costs.cache_bytes(options.steps),
        **task.parameter_counts(),
    }


def model_card(task: DualTask[Any], facts: dict[str, str], result: dict[str, Any]) -> str:
    verdict = result["verdict"] + (f"\n\n{result['drift']['summary']}" if result["drift"] else "")
    image, text = task.model.config.image, task.model.config.text
    usage = f"""It takes pictures of {image.preprocess.size} pixels and texts of up to {text.rules.max_length} tokens,
and gives unit vectors of width {task.model.config.embed_width}.
The licences of the starting model and of the data apply to it.

```python
import diptych

model = diptych.load("path/to/this/folder")
scores = model.embed_texts(["a description"]) @ model.embed_images(["picture.jpg"]).T
```"""
    return card_of("A dual encoder", "zero-shot-image-classification", verdict, facts, usage, task.options.places)


def card_of(title: str, tag: str, verdict: str, facts: dict[str, str], usage: str, places: list[str]) -> str:
    """`places` are the paths that the verdict and the facts may name."""
    # An indented block keeps users' names from being read as Markdown.
    listed = "\n".join(f"    {name:<10} {console.one_line(value)}" for name, value in facts.items())
    findings = card_without_paths(f"{console.printable(verdict)}\n\n{listed}", places)
    return f"""---
library_name: diptych
pipeline_tag: {tag}
---

# {title} trained with Diptych

{findings}

{usage}
"""


def describe_temperature(task: DualTask[Any]) -> str:
    fixed = f"{1 / task.model.log_scale.exp().item():.3g}"
    return f"temperature {'learned' if task.options.learn_temperature else fixed}"


def plan_of(task: DualTask[Any], sets: RunSets, objective: str) -> dict[str, str]:
    options, counts = task.options, task.parameter_counts()
    if options.masks:
        objective += f"; masking {options.mask:.0%} of patches and {options.text_mask:.0%} of text positions"
        objective += f", except in the last {options.unmasked_share:.0%} of steps" * bool(options.unmasked_share)
    validation = ", ".join(f"{one.name} ({len(one.pictures):,} pictures)" for one in sets.val)
    return {
        "Data": describe_data(sets, options.weight),
        "Validation": validation or "none",
        "Proof": f"{sets.proof.name} ({len(sets.proof.pictures):,} pictures)",
        **_scaling(task, sets),
        "Trained": f"image: {_trained(task, 'image')}; text: {_trained(task, 'text')}"
        + (f"; LoRA of rank {options.lora}" if options.lora else ""),
        "Parameters": f"{counts['parameters']:,} in total, {counts['trainable_parameters']:,} trainable",
        "Objective": objective,
        "Length": describe_length(options, task.order),
        "Optimiser": describe_optimiser(options),
        "Machine": describe_machine(options, task.encoder.runtime) + _caching(task),
    }


def _scaling(task: DualTask[Any], sets: RunSets) -> dict[str, str]:
    if not (deep := sum(picture.levels is not None for picture in sets.train.pictures)):
        return {}
    value_range = task.model.config.image.preprocess.value_range
    how = (
        "each by its own values"
        if value_range is None
        else "from {:g} for black to {:g} for white".format(*value_range)
    )
    return {"Scaling": f"{console.counted(deep, 'picture')} of over 8 bits, {how} (--value-range)"}


def describe_length(options: TrainOptions, order: Pace) -> str:
    steps, batch = options.steps or 0, f"{order.mean_batch_size:,.0f} rows"
    if (options.chunk_size or order.rows) < order.mean_batch_size / current_team().size:
        batch += f" in chunks of {options.chunk_size:,}"
    return f"{console.counted(steps, 'step')} of {batch}, {steps / order.steps_per_epoch:.3g} epochs"


def describe_optimiser(options: TrainOptions) -> str:
    return (
        f"AdamW, peak rate {options.lr:g}, {options.warmup_steps} warm-up steps, {options.schedule} schedule, "
        f"weight decay {options.weight_decay:g}"
    )


def describe_machine(options: TrainOptions, runtime: Runtime) -> str:
    processes = current_team().size
    several = f", {processes} processes ({options.strategy})" if processes > 1 else ""
    return f"{runtime.device.type}, {runtime.precision}{several}"


def describe_sets(sets: RunSets, weights: list[float]) -> dict[str, str]:
    sizes = [
        f"{one.name} ({len(one.samples):,} rows of {len(one.pictures):,} pictures)" for one in (sets.proof, *sets.val)
    ]
    return {"Data": describe_data(sets, weights), "Validation": ", ".join(sizes[1:]) or "none", "Proof": sizes[0]}


def describe_data(sets: RunSets, weights: list[float]) -> str:
    shares, parts = weights or list(map(count_rows, sets.sources)), []
    for source, share in zip(sets.sources, shares, strict=True):
        pictures = ", streamed" if source.stream else f" of {console.counted(len(source.pictures), 'picture')}"
        part = f"{console.counted(count_rows(source), 'row')}{pictures} from {source.name}"
        parts.append(part + (f" ({share / sum(shares):.0%} of each batch)" if len(shares) > 1 else ""))
    return "; ".join(parts)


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
