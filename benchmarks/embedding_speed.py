"""Two dual encoders embed the same image files and captions, in turns. Prints Markdown."""

import argparse
import csv
import statistics
import time
from pathlib import Path

from measuring import ratio_of

import diptych
from diptych.allocator import keep_freed_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before")
    parser.add_argument("after")
    parser.add_argument("table", type=Path, help="a CSV with image and caption columns")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    keep_freed_memory()
    with arguments.table.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    models = diptych.load(arguments.before), diptych.load(arguments.after)
    images = list(dict.fromkeys(arguments.table.parent / row["image"] for row in rows))[:16]
    print("||Before, a second|After|Ratio|\n|-|-|-|-|")
    for verb, items in (("embed_images", images), ("embed_texts", [row["caption"] for row in rows[:25]])):
        speeds: list[list[float]] = [[], []]
        for turn in range(arguments.rounds + 1):
            for model, own in zip(models, speeds, strict=True):
                began = time.perf_counter()
                getattr(model, verb)(items)
                own += [len(items) / (time.perf_counter() - began)] * (turn > 0)
        cells = "|".join(f"{statistics.median(own):.1f}" for own in speeds)
        print(f"|{verb}|{cells}|{ratio_of(*speeds[::-1])}|")


if __name__ == "__main__":
    main()
