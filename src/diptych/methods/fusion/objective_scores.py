"""Pre-training's objectives on rows that it has not seen, always with the same corruptions."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from diptych.distributed import World, current_world
from diptych.errors import InputError
from diptych.evaluation.scores import Scores, mean_of, scores_of, tally_hits
from diptych.methods.fusion.batches import Batcher, compute_losses
from diptych.methods.fusion.network import FusionNetwork
from diptych.methods.fusion.objectives import OBJECTIVES
from diptych.methods.fusion.streams import rows_for
from diptych.metrics.ranks import Indices
from diptych.models.runtime import Runtime

MOST_ROWS = 2000  # for each objective, evenly spaced
_ROWS_AT_ONCE = 64
_FIRST_NUMBER = 1 << 31  # of a batch, beyond those of training
Pick = dict[str, Any]  # row, loss, hit and truth; or a note's name and values


def score_objectives(network: FusionNetwork, runtime: Runtime, batcher: Batcher, name: str, guesses: bool) -> Scores:
    """With `guesses`, the scores of always giving each objective's commonest truth."""
    dataset = batcher.dataset
    was_training = network.training
    tallies = {}
    others = {}
    predictions = []
    network.eval()
    for objective in dict.fromkeys(mix.name for mix in batcher.options.mixes):
        rows = rows_for(objective, dataset, np.arange(len(dataset)))
        rows = rows[:: 1 + (len(rows) - 1) // MOST_ROWS or 1]
        job = partial(_head_losses, network, runtime, batcher, objective, rows)
        records = current_world().divide(job, range(0, len(rows), _ROWS_AT_ONCE))
        picks = [record for record in records if "row" in record]
        if not picks:
            continue
        owners, losses, hits = (np.array([record[key] for record in picks]) for key in ("row", "loss", "hit"))
        if guesses:
            hits = _guessed(picks)
        metric = OBJECTIVES[objective].metric
        tallies[f"{objective}/{metric}"] = tally_hits(hits, dataset.images[owners], len(dataset.image_rows))
        if not guesses:
            others[f"{objective}/loss"] = round(float(losses.mean()), 4)
            for note in dict.fromkeys(record["note"] for record in records if record.get("values")):
                values = [value for record in records if record.get("note") == note for value in record["values"]]
                others[f"{objective}/{note}"] = round(float(np.mean(values)), 4)
        predictions += [
            {"objective": objective, "image": dataset.samples[record["row"]].image.source} | record for record in picks
        ]
    network.train(was_training)
    if not tallies:
        raise InputError(f"No row of {name} has the columns that any --objective needs.")
    counts = {"images": len(dataset.image_rows)}
    return scores_of({"mean_score": mean_of(tallies.values())} | tallies, others | counts, predictions=predictions)


@torch.no_grad()
def _head_losses(
    network: FusionNetwork, runtime: Runtime, batcher: Batcher, objective: str, rows: Indices, starts: Sequence[int]
) -> list[Pick]:
    records: list[Pick] = []
    for start in starts:
        batch = batcher.batch(objective, rows[start : start + _ROWS_AT_ONCE], _FIRST_NUMBER + start, World())
        for chunk in batch.chunks:
            with runtime.autocast():
                results = compute_losses(network, objective, chunk, batch.own_counts()[1] / batch.rows)
            for scored in results:
                columns = {
                    "row": [chunk.drafts[owner].row for owner in scored.owners],
                    "loss": scored.losses.tolist(),
                    "hit": scored.hits.float().tolist(),
                }
                if scored.kind != "regression":
                    columns["answer"] = scored.outputs.argmax(1).tolist()
                if scored.truths is not None:
                    columns["truth"] = scored.truths.tolist()
                records += (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
                records += ({"note": note, "values": values.tolist()} for note, values in scored.notes.items())
    return records


def _guessed(picks: Sequence[Pick]) -> np.ndarray:
    """A constant vector has a cosine near 0 to centred ones, and one of a thousand rivals is hardly ever right."""
    best = Counter(pick["truth"] for pick in picks if "truth" in pick).most_common(1)
    return np.array([bool(best) and pick.get("truth") == best[0][0] for pick in picks], float)
