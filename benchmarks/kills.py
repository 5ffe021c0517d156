"""Kills training runs at random moments, resumes each, and compares its weights with an unbroken run's.

The run has LoRA, masking with an unmasked phase, random crops, dropout, chunks and a weight average.
It writes a checkpoint every other step, so that many kills land inside a write.
"""

import argparse
import csv
import filecmp
import itertools
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import diptych

from diptych.files import PARTIAL_MARK

WEIGHTS = "model/model.safetensors"


def kill_and_resume(command: list[object], run: Path, seconds: float, seed: int) -> str:
    """Returns where the kill landed. A run that ends before its moment is started afresh with another."""
    draws = random.Random(seed)
    arguments = [sys.executable, "-m", "diptych", *map(str, command), "--out", str(run), "--workers"]
    for attempt in itertools.count():
        with subprocess.Popen([*arguments, draws.choice("012")], stdout=subprocess.DEVNULL) as process:
            try:
                process.wait(draws.uniform(0, seconds))
            except subprocess.TimeoutExpired:
                process.kill()
                break
        run.rename(run.with_name(f"{run.name}-unkilled-{attempt}"))
    if any(run.rglob(f"{PARTIAL_MARK}*")):
        place = "inside a write"
    else:
        place = "after the first checkpoint" if any(run.glob("checkpoints/*")) else "before the first checkpoint"
    diptych(*command, "--out", run, "--workers", draws.choice("012"))
    return place


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV with image and caption columns; its first 400 rows are used")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--at-once", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.at_once) as pool:
        folder = Path(scratch)
        os.environ |= {"OMP_NUM_THREADS": "1", "DIPTYCH_QUIET": "1", "DIPTYCH_CACHE": str(folder / "cache")}
        with arguments.table.open(encoding="utf-8") as source, (folder / "pairs.csv").open("w", newline="") as target:
            csv.writer(target).writerows(itertools.islice(csv.reader(source), 401))
        train = ["train", "clip", folder / "pairs.csv", "--images", arguments.table.parent, "--device", "cpu"]
        diptych(*train, "--arch", "tiny", "--steps", 20, "--max-tokens", 64, "--out", folder / "base")
        command = [*train, "--from", folder / "base", "--lora", 4, "--mask", 0.5, "--random-crop", 0.6, "--flip"]
        command += ["--dropout", 0.1, "--ema", 0.9, "--batch-size", 16, "--chunk-size", 8]
        command += ["--steps", 60, "--save-every", 2, "--val-every", 20]
        seconds = 60 * diptych(*command, "--out", folder / "unbroken")["minutes"]
        runs = [folder / f"killed-{number}" for number in range(arguments.kills)]
        places = Counter(pool.map(lambda run: kill_and_resume(command, run, seconds, runs.index(run)), runs))
        same = sum(filecmp.cmp(run / WEIGHTS, folder / "unbroken" / WEIGHTS, shallow=False) for run in runs)
    print(f"{same} of {len(runs)} killed runs ended with the unbroken run's weights. The kills landed: {dict(places)}")
    sys.exit(same != len(runs))


if __name__ == "__main__":
    main()
