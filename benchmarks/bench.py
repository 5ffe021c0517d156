"""The machine's peak of matrix products, then each job beside its peer. Prints Markdown. Run it with `make bench`."""

import argparse
import csv
import tempfile
from functools import cache
from pathlib import Path

import embedders
import torch
import tuning_speed
from peak import peak_flops
from train_speed import Training
from turns import HEADER

from diptych.models.runtime import choose_runtime

JOBS = ("training", "masked", "large-batch", "largest-batch", "photos", "captions")
LABELLED_JOBS = ("top-layers", "time-to-score")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV with image and caption columns")
    parser.add_argument("--rsicd", type=Path, help=f"RSICD's folder, for {' and '.join(LABELLED_JOBS)}")
    parser.add_argument("--jobs", nargs="+", choices=JOBS + LABELLED_JOBS)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pictures", type=int, default=500, help="that top-layers trains on")
    arguments = parser.parse_args()
    chosen = arguments.jobs or JOBS + LABELLED_JOBS * bool(arguments.rsicd)
    if set(chosen) & set(LABELLED_JOBS) and not arguments.rsicd:
        parser.error("that job needs --rsicd")
    with arguments.table.open(encoding="utf-8", newline="") as file:
        pairs = [((arguments.table.parent / row["image"]).resolve(), row["caption"]) for row in csv.DictReader(file)]
    runtime, rounds = choose_runtime(precision=arguments.precision), arguments.rounds
    peak = peak_flops(runtime)
    print(f"torch {torch.__version__}, {runtime.device}, {runtime.precision}, peak {peak / 1e9:,.0f} GFLOP/s\n")
    print(HEADER, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        training = cache(lambda: Training(pairs, folder, runtime))
        jobs = {
            "training": lambda: training().steps(0.0, rounds, peak),
            "masked": lambda: training().steps(0.5, rounds, peak),
            "large-batch": lambda: training().large_batch(min(rounds, 2), peak),
            "largest-batch": lambda: training().largest_batch(),
            "photos": lambda: embedders.race_photos(pairs, folder, runtime, rounds, peak),
            "captions": lambda: embedders.race_captions(pairs, folder, runtime, rounds, peak),
            "top-layers": lambda: tuning_speed.top_layers(arguments.rsicd, folder, runtime, arguments.pictures),
            "time-to-score": lambda: tuning_speed.time_to_score(arguments.rsicd, folder, runtime),
        }
        for name in chosen:
            jobs[name]()


if __name__ == "__main__":
    main()
