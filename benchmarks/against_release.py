"""One training command under this checkout and under a released one, each from an empty cache. Prints Markdown.

    python benchmarks/against_release.py RELEASED/src train clip train.csv --from MODEL --val val.csv --test test.csv

They run at the same time with one thread each, so both see the same state of the machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from diptych.evaluation.scores import headline_of

SOURCE = Path(__file__).resolve().parents[1] / "src"


def run(source: Path, command: list[str]) -> tuple[float, dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        variables = {"PYTHONPATH": str(source), "DIPTYCH_CACHE": scratch, "OMP_NUM_THREADS": "1", "DIPTYCH_QUIET": "1"}
        whole = [sys.executable, "-m", "diptych", *command, "--out", os.path.join(scratch, "run"), "--json"]
        began = time.perf_counter()
        printed = subprocess.run(whole, env=os.environ | variables, stdout=subprocess.PIPE, check=True).stdout
        return time.perf_counter() - began, json.loads(printed)["after"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path, help="the src folder of the release")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not (arguments.peer / "diptych").is_dir():  # The installed package would run in its place.
        parser.error(f"{arguments.peer} holds no diptych package")
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(run, [arguments.peer.resolve(), SOURCE], [arguments.command] * 2))
    print("|Run by|Minutes|Faster by|Score|\n|-|-|-|-|")
    for name, (seconds, scores) in zip(("The release", "This checkout"), runs, strict=True):
        print(f"|{name}|{seconds / 60:.1f}|{runs[0][0] / seconds:.2f}×|{scores[headline_of(scores)]:.1f}|")


if __name__ == "__main__":
    main()
