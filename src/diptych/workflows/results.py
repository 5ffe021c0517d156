"""The result of a training run, as `--json` prints it and `result.json` stores it."""

from dataclasses import asdict
from typing import Any

from diptych.engine.checkpoints import LoopState
from diptych.evaluation.verdict import Change
from diptych.workflows.report.examples import best_and_worst
from diptych.workflows.sets import Sets


def training_result(
    changes: list[Change], sets: Sets[Any], baseline: str, notes: list[str], state: LoopState
) -> dict[str, Any]:
    """`changes` has one entry for each of `sets.scored`."""
    by_set = {id(dataset): _describe(change) for dataset, change in zip(sets.scored, changes, strict=True)}
    best, worst = best_and_worst(changes[0].before.searches, changes[0].after.searches)
    return _describe(changes[0]) | {
        "verdict": f"{changes[0].verdict} {changes[0].numbers}",
        "baseline": baseline,
        "val": [by_set[id(dataset)] for dataset in sets.val],
        "watch": [by_set[id(dataset)] for dataset in sets.watch],
        "notes": notes,
        "searches": [
            {"text": one.text, "image": one.wanted.source, "rank_before": one.rank_before, "rank_after": one.rank_after}
            for one in (*best[:3], *worst[:1])
        ],
        "steps": state.step,
        "samples": state.samples,
        "best_step": state.best_step or state.step,
        "skipped_steps": state.skipped_steps,
        "skipped": [asdict(entry) for dataset in sets.skipped.values() for entry in dataset.skipped]
        + state.first_skipped,
        "skipped_rows": sum(len(dataset.skipped) for dataset in sets.skipped.values()) + state.skipped_rows,
    }


def _describe(change: Change) -> dict[str, Any]:
    return {
        "data": change.name,
        "before": change.before.values,
        "after": change.after.values,
        "gain": {name: asdict(comparison.gain) for name, comparison in change.comparisons.items()},
        "outcome": change.outcome,
    }
