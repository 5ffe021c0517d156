"""The machine's peak of matrix products, then each job beside its peer. Prints Markdown. Run it with `make bench`."""

import argparse
import tempfile
from functools import cache
from pathlib import Path

import embedders
import made_up
import torch
import tuning_speed
from measuring import read_pairs
from peak import peak_flops
from train_speed import HAS_OPEN_CLIP, TOKENIZER, Training
from turns import HEADER

from diptych.models.runtime import choose_runtime

JOBS = ("training", "masked", "large-batch", "largest-batch", "photos", "captions")
WITH_OPEN_CLIP, WITH_DOWNLOADS = JOBS[1:4], JOBS[4:]
LABELLED_JOBS = ("top-layers", "time-to-score")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, nargs="?", help="a CSV with image and caption columns; default: made up")
    parser.add_argument("--rsicd", type=Path, help=f"RSICD's folder, for {' and '.join(LABELLED_JOBS)}")
    parser.add_argument("--jobs", nargs="+", choices=JOBS + LABELLED_JOBS)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pictures", type=int, default=500, help="that top-layers trains on")
    arguments = parser.parse_args()
    possible = [one for one in JOBS if HAS_OPEN_CLIP or one not in WITH_OPEN_CLIP]
    usual = [one for one in possible if arguments.table or one not in WITH_DOWNLOADS]
    chosen = arguments.jobs or [*usual, *LABELLED_JOBS * bool(arguments.rsicd)]
    if lacking := set(chosen) - {*possible, *LABELLED_JOBS}:
        parser.error(f"{min(lacking)} needs open_clip, since Transformers has nothing like it")
    if set(chosen) & set(LABELLED_JOBS) and not arguments.rsicd:
        parser.error("that job needs --rsicd")
    runtime, rounds = choose_runtime(precision=arguments.precision), arguments.rounds
    peak = peak_flops(runtime)
    print(f"torch {torch.__version__}, {runtime.device}, {runtime.precision}, peak {peak / 1e9:,.0f} GFLOP/s\n")
    print(HEADER, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        pairs = read_pairs(arguments.table) if arguments.table else made_up.write_pairs(folder / "made-up")
        tokenizer = TOKENIZER if arguments.table else made_up.write_tokenizer(folder / "tokenizer")
        training = cache(lambda: Training(pairs, folder, runtime, tokenizer))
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
