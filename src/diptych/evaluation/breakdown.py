"""A dataset's scores for each value of one of its columns."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from diptych.data.dataset import Dataset
from diptych.data.splits.groups import copies_among, units_of
from diptych.errors import InputError
from diptych.evaluation.scores import Scores, tally_hits
from diptych.metrics.bootstrap import Tally, estimate
from diptych.metrics.ranks import numbered

MOST_VALUES = 200
BLANK = "(blank)"


def check_column(dataset: Dataset, column: str) -> None:
    values = {sample.by for sample in dataset.samples}
    if values == {""}:
        raise InputError(f"{dataset.name} has no column '{column}' (--by), or every cell of it is empty.")
    if len(values) > MOST_VALUES:
        raise InputError(f"--by takes at most {MOST_VALUES} values, and the column '{column}' has {len(values):,}.")


def break_down(scores: Scores, dataset: Dataset) -> dict[str, dict[str, Any]]:
    """The commonest value first. Each query is still ranked against the whole dataset.

    Where an image's rows differ in the column, only the scores that are kept for each row can be split. A model that
    has none, as a captioner, counts the image under each of its values.
    """
    samples = dataset.samples
    values = np.array([sample.by or BLANK for sample in samples], object)
    owners = np.array([dataset.places[sample.key] for sample in samples])
    units = numbered(units_of(samples, copies_among(samples)).values())
    is_by_row = bool(scores.row_hits) and len(set(zip(owners, values, strict=True))) > len(units)
    parts = {}
    for value, count in Counter(values).most_common():
        is_member = values == value
        tallies: Mapping[str, Tally] = scores.tallies
        if is_by_row:
            scored = {name: is_member & ~np.isnan(hits) for name, hits in scores.row_hits.items()}
            tallies = {
                name: tally_hits(scores.row_hits[name][rows], owners[rows], len(units)) for name, rows in scored.items()
            }
        members = np.unique(owners[is_member])
        intervals = {
            name: asdict(estimate(tally, units, members))
            for name, tally in tallies.items()
            if tally.queries[:, members].any(axis=1).all() and name != "auroc"  # A part may have one class alone.
        }
        parts[value] = {"rows": count, "images": len(members), **intervals}
    return parts
