"""Fine-tuning SigLIP on RSICD, from the command's start and an empty cache: Diptych beside sentence-transformers."""

import csv
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from measuring import diptych
from turns import Contender, ending

from diptych.models.config import SIGLIP
from diptych.models.runtime import Runtime

PEER, PEER_PROGRAM = "sentence-transformers", Path(__file__).with_name("peer_tuning.py")
RECIPE = Path(__file__).parents[1] / "recipes/clip-laptop.toml"
GOAL, SECONDS_IN_A_TURN, IMAGES_SCORED = 80, 10, 300
MOST_TIMES_AS_LONG = 3  # as Diptych, after which the peer is stopped


def top_layers(data: Path, folder: Path, runtime: Runtime, images: int) -> None:
    """Five epochs with the same layers, loss and rate, on one caption for each image."""
    with (data / "train.csv").open(encoding="utf-8", newline="") as file:
        rows = list({(data / row["image"]).resolve(): row["caption"] for row in csv.DictReader(file)}.items())
    with (table := folder / "aerial.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *rows[:: max(1, len(rows) // images)][:images]])
    shared = [table, "--layers", 2, "--epochs", 5, "--batch-size", 50, "--lr", 1e-4, "--precision", runtime.precision]
    runs = folder / "top-ours", folder / "top-theirs"
    at_the_end = ["--val", f"{data / 'val.csv'}:10", "--val-every", 10**6]  # so that both keep their last step
    commands = ["-m", "diptych", "train", "clip", *shared, "--from", SIGLIP, *at_the_end], [PEER_PROGRAM, *shared]
    contenders = _contenders(commands, runs)
    _in_turns(contenders, lambda one: one.has_ended, folder / "top-cache")
    recalls = [diptych("eval", run, f"{data / 'test.csv'}:{IMAGES_SCORED}")["mean_recall"] for run in runs]
    notes = [f"mean recall {recall:.1f}" for recall in recalls]
    _print(f"Five epochs of the top two layers, {images} pairs", contenders, [one.clock for one in contenders], notes)


def time_to_score(data: Path, folder: Path, runtime: Runtime) -> None:
    """Until top-1 on the validation images first reaches the goal. Only the peer's scoring is off the clock.

    Diptych is scored after each step of 250 rows, and the peer after every 128 rows.
    """
    shared = [data / "train.csv", "--val", data / "val.labels.csv", "--precision", runtime.precision]
    runs = folder / "goal-ours", folder / "goal-theirs"
    ours = ["-m", "diptych", "train", "clip", *shared, "--recipe", RECIPE, "--val-every", 1]
    contenders = _contenders((ours, [PEER_PROGRAM, *shared]), runs)
    contenders[0].log = runs[0] / "metrics.jsonl"

    def is_done(one: Contender) -> bool:
        (own, top1), (first, first_top1) = _progress(one), _progress(contenders[0])
        return one.has_ended or top1 >= GOAL or (first_top1 >= GOAL and own > MOST_TIMES_AS_LONG * first)

    _in_turns(contenders, is_done, folder / "goal-cache")
    seconds, scores = zip(*map(_progress, contenders), strict=True)
    if scores[0] < GOAL:
        raise SystemExit(f"Top-1 did not reach {GOAL} in {contenders[0].name}'s run.")
    notes = [f"top-1 {top1:.1f}" + ("" if top1 >= GOAL else " at best, short of the goal") for top1 in scores]
    _print(f"Time to top-1 {GOAL}", contenders, seconds, notes)


def _progress(contender: Contender) -> tuple[float, float]:
    """The seconds until it reached the goal, or else until its latest score; and its best top-1 by then."""
    off_the_clock = scoring_began = seconds = best = 0.0
    for clock, row in ((clock, json.loads(line)) for clock, line in contender.heard if line.startswith('{"')):
        if row["kind"] == "scoring":
            scoring_began = clock
        elif row["kind"] == "val" and best < GOAL:
            off_the_clock += clock - (scoring_began or clock)
            seconds, best = clock - off_the_clock, max(best, row["top1"])
    return seconds, best


def _contenders(commands: Sequence[list[object]], runs: Sequence[Path]) -> list[Contender]:
    return [
        Contender(name, [*command, "--out", run], run.with_suffix(".log"))
        for name, command, run in zip(("Diptych", PEER), commands, runs, strict=True)
    ]


def _in_turns(contenders: Sequence[Contender], is_done: Callable[[Contender], bool], cache: Path) -> None:
    os.environ["DIPTYCH_CACHE"] = str(cache)
    with ending(contenders):
        while running := [one for one in contenders if not is_done(one)]:
            for one in running:
                one.take_seconds(SECONDS_IN_A_TURN)


def _print(job: str, contenders: Sequence[Contender], seconds: Sequence[float], notes: Sequence[str]) -> None:
    for one, own, note in zip(contenders, seconds, notes, strict=True):
        title, ratio = (job, "") if one is contenders[0] else ("", f"{own / seconds[0]:.2f}×")
        print(f"|{title}|{one.name}|{own:.0f} s in all; {note}|{ratio}|{one.peak_bytes / 1e9:.1f} GB||", flush=True)
