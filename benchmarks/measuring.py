"""Running a command in a process of its own, with its wall time and peak memory as the system saw them."""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from diptych.models.config import SIGLIP


def read_pairs(table: Path) -> list[tuple[Path, str]]:
    with table.open(encoding="utf-8", newline="") as file:
        return [((table.parent / row["image"]).resolve(), row["caption"]) for row in csv.DictReader(file)]


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([columns, *rows])
    return path


def python(*arguments: object) -> dict[str, Any]:
    """The JSON object that the program prints, with `minutes` and `gigabytes`."""
    began = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(command)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return json.loads(printed) | {"minutes": (time.perf_counter() - began) / 60, "gigabytes": peak / 1e9}


def with_siglip(flags: Sequence[object]) -> list[object]:
    """The figures are for the first SigLIP, wherever a run has a frozen encoder and names none."""
    names_none = not {"--encoder", "--from", "--blind", "--regions"}.intersection(map(str, flags))
    return [*flags, *["--encoder", SIGLIP] * names_none]


def diptych(*arguments: object) -> dict[str, Any]:
    return python("-m", "diptych", *arguments, "--json")


def ratio_of(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median and the range, over turns in which both had their speed measured."""
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def best_attention(device: str, precision: str) -> str:
    """Transformers' fastest kind for short texts. The fused kernel is slow in 16 bits on a CPU."""
    return "eager" if device == "cpu" and precision != "fp32" else "sdpa"


def cost_of(run: dict[str, Any]) -> str:
    return f"{run['steps']:,} steps, {run['minutes']:.1f} min, {run['gigabytes']:.1f} GB"


def run_job(jobs: type, description: str | None, header: str) -> None:
    """The command line of a script whose jobs are the public methods of a class. They print the rows under `header`."""
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("job", choices=[name for name in vars(jobs) if not name.startswith("_")])
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path, help="a folder for the runs and their cache")
    arguments, flags = parser.parse_known_args()
    os.environ["DIPTYCH_CACHE"] = str(arguments.out / "cache")
    print(header)
    getattr(jobs(arguments.folder, arguments.out, flags), arguments.job)()
