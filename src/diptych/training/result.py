"""The result of a training run, as `--json` prints it and `result.json` stores it."""

import time
from dataclasses import asdict
from typing import Any

from PIL.Image import Image

from diptych.engine.checkpoints import LoopState
from diptych.engine.logs import read_metrics
from diptych.engine.run_folder import RunFolder
from diptych.evaluation.mistakes import describe_mistakes
from diptych.evaluation.verdict import Change
from diptych.training.report.examples import best_and_worst
from diptych.training.report.page import write_report
from diptych.training.splits import Splits


def training_result(
    changes: list[Change], splits: Splits[Any], baseline: str, notes: list[str], state: LoopState
) -> dict[str, Any]:
    """`changes` has one entry for each of `splits.scored`."""
    by_set = {id(dataset): _describe(change) for dataset, change in zip(splits.scored, changes, strict=True)}
    best, worst = best_and_worst(*(scores.searches for scores in changes[0].fairest))
    return (
        _describe(changes[0])
        | describe_mistakes(changes[0].fairest[1].labelled)
        | {
            "verdict": changes[0].summary,
            "kept_baseline": bool(changes[0].fallback),
            "drift": None,
            "baseline": baseline,
            "val": [by_set[id(dataset)] for dataset in splits.val],
            "watch": [by_set[id(dataset)] for dataset in splits.watch],
            "notes": notes,
            "searches": [
                {
                    "text": search.text,
                    "image": search.wanted.source,
                    "rank_before": search.rank_before,
                    "rank_after": search.rank_after,
                }
                for search in (*best[:3], *worst[:1])
            ],
            "steps": state.step,
            "samples": state.samples,
            "best_step": state.chosen_step,
            "skipped_steps": state.skipped_steps,
            "skipped": [asdict(entry) for dataset in splits.skipped.values() for entry in dataset.skipped]
            + state.first_skipped,
            "skipped_rows": sum(len(dataset.skipped) for dataset in splits.skipped.values()) + state.skipped_rows,
        }
    )


def write_outcome(
    run: RunFolder,
    result: dict[str, Any],
    changes: list[Change],
    facts: dict[str, str],
    splits: Splits[Any],
    began: float,
    structure: Image | None = None,
) -> dict[str, Any]:
    """The report, and then the result, which marks the run as finished.

    `began` is by `time.monotonic`.
    """
    write_report(run, result, changes, facts, splits, read_metrics(run.path), structure)
    places = {"model": str(run.model), "report": str(run.report)}
    return run.write_result(result | {"seconds": round(time.monotonic() - began, 1)} | places)


def _describe(change: Change) -> dict[str, Any]:
    unseen = change.unseen
    return {
        "data": change.name,
        "before": change.before.values,
        "after": change.after.values,
        "gain": {name: asdict(comparison.gain) for name, comparison in change.comparisons.items()},
        "outcome": change.outcome,
        "unseen": {
            "count": unseen.count,
            "groups": unseen.groups,
            "trained": unseen.trained,
            "validated": unseen.validated,
            "before": change.judged and change.judged[0].values,
            "after": change.judged and change.judged[1].values,
        },
    }
