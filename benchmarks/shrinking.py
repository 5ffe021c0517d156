"""Shrinks SigLIP-base on Flickr8k with an empty feature cache, and scores the result on test data. Prints Markdown.

Flickr8k's folder has train.csv, val.csv and test.csv. Flags that this script does not know go to `diptych shrink`.
"""

import argparse
import os
import tempfile
from pathlib import Path

from measuring import diptych

BASE = "google/siglip-base-patch16-224"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--labels", help="labelled images of other things, such as ImageNet's, to show forgetting")
    parser.add_argument("--val", default="val.csv", help="in the folder; val.csv:100 takes 100 images")
    parser.add_argument("--test", help="in the folder, such as test.csv")
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the run")
    arguments, flags = parser.parse_known_args()
    folder = arguments.folder
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DIPTYCH_CACHE"], run = scratch, arguments.out or Path(scratch) / "run"
        result = diptych("shrink", BASE, folder / "train.csv", "--val", folder / arguments.val, *flags, "--out", run)
        before, after = result["footprint"].values()
        cells = {
            "Minutes": f"{result['minutes']:.1f}",
            "Memory": f"{result['gigabytes']:.1f} GB",
            "Steps": str(result["steps"]),
            "Parameters": f"{after['parameters'] / before['parameters']:.2%}",
            "Validation R@1": f"{result['after']['text_to_image_r1']:.1f}",
        }
        if arguments.test is not None:
            cells["Test R@1"] = f"{diptych('eval', run, folder / arguments.test)['text_to_image_r1']:.1f}"
        if arguments.labels is not None:
            cells["Top-1"] = f"{diptych('eval', run, arguments.labels, '--templates', 'a photo of a {}.')['top1']:.1f}"
    print(f"|{'|'.join(cells)}|\n|{'-|' * len(cells)}\n|{'|'.join(cells.values())}|")


if __name__ == "__main__":
    main()
