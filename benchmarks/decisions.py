"""Retrieve or generate: a grounded model's decision head on the tables of GILL's authors. Prints Markdown.

As in their notebook, the head is fitted on a table's first 600 decided prompts, and scored on the rest.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import diptych
from diptych.data.config import DataOptions
from diptych.data.reading import read_dataset
from diptych.evaluation.matching import score_matching
from diptych.methods.ground.decision_files import read_decisions
from diptych.methods.ground.decision_head import calibrated_threshold, head_for, macro_f1, retrieves_by

FITTED = 600
RESAMPLES = 1000


def with_interval(predicted: torch.Tensor, true: torch.Tensor) -> str:
    draws = torch.randint(len(true), (RESAMPLES, len(true)), generator=torch.Generator().manual_seed(0))
    low, high = np.percentile([macro_f1(predicted[rows], true[rows]) for rows in draws], [2.5, 97.5])
    return f"{macro_f1(predicted, true):.1f} ({low:.1f} to {high:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a grounded model")
    parser.add_argument(
        "gallery", help="captioned images, on which the threshold is calibrated and among which it searches"
    )
    parser.add_argument("tables", type=Path, nargs="+")
    arguments = parser.parse_args()
    model = diptych.load(arguments.model)
    searches = score_matching(model, read_dataset(arguments.gallery, DataOptions()), []).searches
    threshold = calibrated_threshold(searches)
    tables = {table.name: read_decisions(table) for table in arguments.tables}
    prompts = list(dict.fromkeys(prompt for rows in tables.values() for prompt, _ in rows))
    all_states = model.first_states(prompts)
    print("|Table|Scored|Majority|Threshold|Head|\n|-|-|-|-|-|")
    for name, rows in tables.items():
        states = all_states[[prompts.index(prompt) for prompt, _ in rows]]
        retrieves = torch.tensor([retrieves for _, retrieves in rows])
        best_matches = (model.queries(states[FITTED:, None]).numpy() @ searches.image_embeddings.T).max(1)
        states = model.network.states(states).cpu()
        ways = (
            (retrieves[:FITTED].float().mean() > 0.5).expand(len(rows) - FITTED),
            torch.from_numpy(best_matches >= threshold),
            retrieves_by(head_for(states[:FITTED], retrieves[:FITTED]), states[FITTED:]),
        )
        print(f"|{name}|{len(rows) - FITTED}|{'|'.join(with_interval(way, retrieves[FITTED:]) for way in ways)}|")


if __name__ == "__main__":
    main()
