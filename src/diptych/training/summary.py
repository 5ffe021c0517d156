"""A run in words: its plan, and the facts and notes of its result."""

from collections.abc import Sequence
from typing import Any

from diptych import console
from diptych.data.dataset import Dataset
from diptych.data.sampling.mixture import count_rows
from diptych.data.sampling.order import Pace
from diptych.distributed import current_world
from diptych.engine.checkpoints import LoopState
from diptych.engine.config import RunOptions, TrainOptions
from diptych.engine.task import Task
from diptych.evaluation.verdict import Change
from diptych.metrics.titles import TITLES, in_a_sentence
from diptych.models.runtime import Runtime
from diptych.training.splits import Splits


def announce(plan: dict[str, str], warnings: Sequence[str] = ()) -> None:
    console.note("\n".join(f"{name:<10} {console.one_line(value)}" for name, value in plan.items()))
    for warning in warnings:
        console.warn(warning)


def run_facts(plan: dict[str, str], splits: Splits[Any], state: LoopState) -> dict[str, str]:
    if not state.step:
        return plan
    if state.keeps_start:
        return plan | {"Checkpoint": "none: the starting model"}
    chosen = "the last" if state.best_step is None else f"the best on {splits.val[0].name}"
    return plan | {"Checkpoint": f"step {state.chosen_step:,} of {state.step:,}, {chosen}"}


def loop_notes(options: RunOptions, splits: Splits[Any], state: LoopState) -> list[str]:
    notes = list(splits.notes)
    if isinstance(options, TrainOptions) and state.step != options.steps:
        notes.append(f"Training stopped early, after {options.patience} validations without a better score.")
    if state.skipped_steps:
        notes.append(f"Skipped {console.counted(state.skipped_steps, 'step')} whose loss or gradient was not finite.")
    if state.collapse is not None:
        notes.append(f"By the end {state.collapse}, so the model is from an earlier step. Lower --lr.")
    for name, dataset in splits.skipped.items():
        notes.append(f"Skipped {console.counted(len(dataset.skipped), 'row')} of {name}; `diptych check` lists them.")
    if state.skipped_rows:
        notes.append(f"Skipped {console.counted(state.skipped_rows, 'streamed row')}; `diptych check` lists them.")
    return notes


def describe_kept_start(chosen_on: str) -> str:
    return f"the model has the starting weights: the trained ones were worse on {chosen_on}"


def describe_withheld(change: Change) -> str:
    withheld, shown = change.fairest
    score = shown.headline
    finding = "so the model uses them" if change.outcome == "helped" else "so it is not shown that the model uses them"
    return (
        f"With the images withheld, {in_a_sentence(TITLES[score])} is {withheld.values[score]:.1f} "
        f"in place of {shown.values[score]:.1f}, {finding}."
    )


def describe_training(task: Task[Any]) -> dict[str, str]:
    return {
        "Length": describe_length(task.options, task.order),
        "Optimiser": describe_optimiser(task.options),
        "Machine": describe_machine(task.options, task.runtime),
    }


def describe_length(options: TrainOptions, order: Pace) -> str:
    steps = options.steps or 0
    batch = f"{order.mean_batch_size:,.0f} rows"
    if (options.chunk_size or order.rows) < order.mean_batch_size / current_world().size:
        batch += f" in chunks of {options.chunk_size:,}"
    return f"{console.counted(steps, 'step')} of {batch}, {steps / order.steps_per_epoch:.3g} epochs"


def describe_optimiser(options: TrainOptions) -> str:
    name = "Muon and AdamW" if options.optimizer == "muon" else "AdamW"
    return (
        f"{name}, peak learning rate {options.lr:g}, {options.warmup_steps} warm-up steps, "
        f"{options.schedule} schedule, weight decay {options.weight_decay:g}"
    )


def describe_machine(options: RunOptions, runtime: Runtime) -> str:
    processes = current_world().size
    strategy = f" ({options.strategy})" if isinstance(options, TrainOptions) else ""
    several = f", {processes} processes{strategy}" if processes > 1 else ""
    frozen = ", frozen encoder layers in int8" if runtime.int8 else ""
    return f"{runtime.device.type}, {runtime.precision}{frozen}{several}"


def describe_splits(splits: Splits[Dataset], weights: list[float]) -> dict[str, str]:
    sizes = [
        f"{part.name} ({len(part.samples):,} rows of {len(part.images):,} images)"
        for part in (splits.test, *splits.val)
    ]
    return {"Data": describe_data(splits, weights), "Validation": ", ".join(sizes[1:]) or "none", "Test": sizes[0]}


def describe_data(splits: Splits[Dataset], weights: list[float]) -> str:
    weights_used = weights or list(map(count_rows, splits.sources))
    parts = []
    for source, weight in zip(splits.sources, weights_used, strict=True):
        images = ", streamed" if source.stream else f" of {console.counted(len(source.images), 'image')}"
        part = f"{console.counted(count_rows(source), 'row')}{images} from {source.name}"
        parts.append(part + (f" ({weight / sum(weights_used):.0%} of each batch)" if len(weights_used) > 1 else ""))
    return "; ".join(parts)
