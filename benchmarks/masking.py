"""FLIP at equal time: the `small` preset from scratch, on masked and on whole images. Prints Markdown.

The folder has train.csv, val.csv and test.csv. Flags that this script does not know go to `diptych train clip`.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

from scratch import ours
from seeds import print_comparison

WAYS = {
    "Whole": ("--mask", 0),
    "Masked": ("--mask", 0.5, "--unmasked-share", 0),
    "Masked, then whole": ("--mask", 0.5, "--unmasked-share", 0.1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    on_val, on_test = ({way: list[float]() for way in WAYS} for _ in range(2))
    print("|Way|Seed|Minutes|Steps|Validation|Test|\n|-|-|-|-|-|-|")
    for seed, (way, own) in product(range(arguments.seeds), WAYS.items()):
        with tempfile.TemporaryDirectory() as scratch:
            run = ours(arguments.folder, Path(scratch), arguments.minutes, seed, [*own, *flags])
        on_val[way].append(run.val)
        on_test[way].append(run.test)
        print(f"|{way}|{seed}|{run.minutes:.1f}|{run.steps:,}|{run.val:.2f}|{run.test:.2f}|", flush=True)
    print_comparison(on_val)
    print_comparison(on_test)


if __name__ == "__main__":
    main()
