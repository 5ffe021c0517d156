"""The page of a run, and that of `eval --report`."""

from pathlib import Path
from typing import Any

from PIL.Image import Image

from diptych.engine.run_folder import RunFolder
from diptych.errors import InputError
from diptych.evaluation.mistakes import confident_errors, confusion, per_class
from diptych.evaluation.scores import Scores, headline_of
from diptych.evaluation.verdict import Change
from diptych.files import write_atomically, write_new
from diptych.metrics.titles import TITLES, footprint_rows, is_lower_better, scored_items, titled
from diptych.training.report import charts
from diptych.training.report.confusion import lay_out
from diptych.training.report.examples import answered_examples, best_and_worst, captioned_examples, data_url
from diptych.training.report.rendering import render
from diptych.training.splits import Splits

_MOST_PAINTED = 12
_TRAINING_CURVES = {
    "loss": "Loss",
    "loss_img_token": "IMG-token loss",
    "loss_retrieval": "Retrieval loss",
    "loss_generation": "Generation loss",
    "batch_accuracy": "Batch accuracy (%)",
    "expected_sparsity": "Expected sparsity",
    "target_sparsity": "Target sparsity",
    "multiplier_1": "First multiplier",
    "lr": "Learning rate",
    "gradient_norm": "Gradient norm",
    "samples_per_second": "Rows per second",
}


def write_report(
    run: RunFolder,
    result: dict[str, Any],
    changes: list[Change],
    facts: dict[str, str],
    splits: Splits[Any],
    metrics: list[dict[str, Any]],
    structure: Image | None = None,
) -> None:
    """`structure` is a plot of a model whose shape has changed."""
    roles = ["Validation"] * (len(changes) - 1 - len(splits.watch)) + ["Watched for forgetting"] * len(splits.watch)
    best, worst = best_and_worst(*(scores.searches for scores in changes[0].fairest))
    candidates = [candidate for candidate in result.get("candidates", []) if candidate["score"] is not None]
    page = render(
        Path(__file__).with_name("report.html.jinja"),
        name=run.path.resolve().name,
        result=result,
        test=changes[0],
        others=list(zip(roles, changes[1:], strict=True)),
        facts=facts,
        titles=TITLES,
        titled=titled,
        is_lower_better=is_lower_better,
        curves=_curves(metrics, splits),
        frame=charts,
        structure=None if structure is None else data_url(structure, "PNG"),
        costs=footprint_rows(result.get("footprint", {})),
        candidates=candidates,
        trade_offs=_trade_offs(candidates),
        searches={"Most improved": best, "Worst afterwards": worst} if best else {},
        captioned=captioned_examples(changes),
        answered=answered_examples(changes[0].after.answers),
        painted=[
            (painting, data_url(painting.generated, "JPEG")) for painting in changes[0].after.paintings[:_MOST_PAINTED]
        ],
        scored_items=scored_items,
        mistakes=_mistakes(changes[0].fairest[1]),
    )
    write_atomically(run.report, page)


def write_scores_page(path: Path, name: str, scores: Scores, notes: list[str]) -> None:
    template = Path(__file__).with_name("scores.html.jinja")
    page = render(template, name=name, values=scores.values, notes=notes, titled=titled, mistakes=_mistakes(scores))
    if not write_new(path, page):
        raise InputError(f"{path} has appeared meanwhile, and was left as it is. Give another --report.")


def _mistakes(scores: Scores) -> dict[str, Any] | None:
    if (labelled := scores.labelled) is None:
        return None
    cells = confusion(labelled)
    return {
        "per_class": per_class(labelled),
        "confusion": cells,
        "matrix": lay_out(cells),
        "errors": confident_errors(labelled),
    }


def _trade_offs(candidates: list[dict[str, Any]]) -> list[charts.Chart]:
    if not candidates:
        return []
    speedups = [candidate["speedup"] for candidate in candidates]
    titles = {"score": "Validation score", "cosine": "Cosine to the teacher", "drift": "Drift"}
    return [
        charts.scatter_chart(f"{title}, by speed", speedups, [candidate[key] for candidate in candidates])
        for key, title in titles.items()
    ]


def _curves(metrics: list[dict[str, Any]], splits: Splits[Any]) -> list[charts.Chart]:
    wanted = []
    validations = [row for row in metrics if row["kind"] == "val"]
    for dataset, name in zip(splits.val, dict.fromkeys(row["set"] for row in validations), strict=False):
        rows = [row for row in validations if row["set"] == name]
        metric = headline_of(rows[0])
        wanted.append(
            (f"{TITLES[metric]} on {Path(dataset.name).name if len(splits.val) > 1 else 'validation'}", metric, rows)
        )
    steps = [row for row in metrics if row["kind"] == "train"]
    wanted += [(title, metric, steps) for metric, title in _TRAINING_CURVES.items()]
    curves = []
    for title, metric, rows in wanted:
        if points := [(row["step"], row[metric]) for row in rows if row.get(metric) is not None]:
            curves.append(charts.line_chart(title, *zip(*points, strict=True)))
    return curves
