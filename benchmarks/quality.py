"""Quality on real data, through the command line and with an empty feature cache. Prints Markdown.

Flickr8k's folder has train.csv, val.csv and test.csv with image and caption columns. RSICD's has the
same, and test.labels.csv with image and label columns.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

from measuring import diptych

BASE = "google/siglip-base-patch16-224"
RECALLS = [f"{way}_r{depth}" for way in ("text_to_image", "image_to_text") for depth in (1, 5, 10)]


def print_scores(names: list[str], rows: dict[str, dict[str, Any]]) -> None:
    print(f"\n||{'|'.join(names)}|\n|-|{'-|' * len(names)}")
    for title, scores in rows.items():
        print(f"|{title}|{'|'.join(f'{scores[name]:.1f}' for name in names)}|", flush=True)


def print_cost(result: dict[str, Any]) -> None:
    print(f"\n{result['minutes']:.1f} minutes, {result['gigabytes']:.1f} GB at the peak", flush=True)


def demo(_: argparse.Namespace, out: Path) -> None:
    result = diptych("demo", "--out", out / "demo")
    print_scores(RECALLS, {"before": result["before"], "after": result["after"]})
    print(f"\nGain in text-to-image R@1: {result['gain']['text_to_image_r1']}")
    print_cost(result)


def untuned(arguments: argparse.Namespace, _: Path) -> None:
    result = diptych("eval", BASE, arguments.folder / "test.csv")
    print_scores(RECALLS, {BASE: result})
    print_cost(result)


def fine_tuning(arguments: argparse.Namespace, out: Path) -> None:
    folder, watch = arguments.folder, ["--watch", arguments.watch] if arguments.watch else []
    sets = [folder / "train.csv", "--val", folder / "val.csv", "--test", folder / "test.labels.csv", *watch]
    result = diptych("train", "clip", *sets, "--from", BASE, "--out", out / "aerial")
    for scores in (result, *result["watch"]):
        print_scores(["top1", "top5"], {f"{when}, {scores['data']}": scores[when] for when in ("before", "after")})
    print(f"\n{result['verdict']} {result['drift']['summary']}")
    print_cost(result)


def main() -> None:
    jobs = {"demo": demo, "untuned": untuned, "fine-tuning": fine_tuning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("folder", type=Path, nargs="?", help="RSICD for fine-tuning, Flickr8k for untuned")
    parser.add_argument("--watch", type=Path, help="labelled images, such as ImageNet's, for fine-tuning to forget")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the runs")
    arguments = parser.parse_args()
    if arguments.folder is None and arguments.job != "demo":
        parser.error("this job needs the data's folder")
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.keep or Path(scratch)
        os.environ["DIPTYCH_CACHE"] = str(out / "feature-cache")
        jobs[arguments.job](arguments, out)


if __name__ == "__main__":
    main()
