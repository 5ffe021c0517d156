"""What only a `train clip` run has to say about itself."""

from diptych.evaluation.verdict import Change
from diptych.methods.clip.base_model import describe_base
from diptych.methods.clip.config import ClipOptions
from diptych.shared.contrastive.summary import describe_temperature, plan_of
from diptych.shared.contrastive.task import DualTask
from diptych.training.splits import DatasetSplits


def clip_plan(task: DualTask[ClipOptions], splits: DatasetSplits) -> dict[str, str]:
    options = task.options
    base = describe_base(options) + (f", blended back in at {options.blend:.0%}" if options.blend else "")
    anchor = f"; anchored to the start with weight {options.anchor:g}" if options.anchor else ""
    return {"Start": base} | plan_of(task, splits, f"{options.loss} loss, {describe_temperature(task)}{anchor}")


def clip_warnings(options: ClipOptions, locked: dict[str, int]) -> list[str]:
    if options.arch is not None and (options.lora or any(locked.values())):
        return ["From scratch, what --layers, --lock or --lora leave locked stays random."]
    return []


def forgetting_notes(options: ClipOptions, splits: DatasetSplits, changes: list[Change]) -> list[str]:
    advice = "" if options.has_new_heads else " `diptych blend` mixes the starting weights back in."
    watched = changes[len(changes) - len(splits.watch) :]
    return [
        f"The model got worse on {change.name}. {change.numbers}{advice}"
        for change in watched
        if change.outcome == "hurt"
    ]
