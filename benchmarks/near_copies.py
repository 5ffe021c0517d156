"""How many altered copies are found, how large the groups get, and what that costs `check`. Prints Markdown."""

import argparse
import io
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from diptych.data.config import DataOptions
from diptych.data.media.images import open_image
from diptych.data.media.sketches import sketch_of, stacked
from diptych.data.reading import read_images
from diptych.data.splits.near_copies import group_copies

COPIES = 100


def resaved(image: Image.Image) -> Image.Image:
    image.resize((image.width // 2, image.height // 2)).save(content := io.BytesIO(), "JPEG", quality=60)
    return Image.open(content)


def cropped(image: Image.Image, fraction: float) -> Image.Image:
    left, top = round(fraction * image.width), round(fraction * image.height)
    return image.crop((left, top, image.width - left, image.height - top))


CHANGES = {
    "Halved, re-saved": resaved,
    "30% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "Mirrored, 5% off each edge": lambda image: ImageOps.mirror(cropped(image, 0.05)),
    "10% off each edge": lambda image: cropped(image, 0.1),
}


def quality(folders: list[Path]) -> None:
    print(f"|Data|Images|In groups|Largest group|{'|'.join(CHANGES)}|\n|-|-|-|-|{'-|' * len(CHANGES)}")
    for folder in folders:
        images = read_images([folder], DataOptions())[0]
        sketches = [image.sketch for image in images]
        sizes = np.bincount(group_copies(stacked(sketches)).groups)
        chosen = np.random.default_rng(0).choice(len(images), COPIES, replace=False)
        cells = [f"{len(images):,}", sizes[sizes > 1].sum(), sizes.max()]
        for change in CHANGES.values():
            copies = [sketch_of(change(open_image(images[place]))) for place in chosen]
            groups = group_copies(stacked(sketches + copies)).groups
            cells.append((groups[chosen] == groups[len(images) :]).sum())
        print(f"|{folder}|{'|'.join(map(str, cells))}|", flush=True)


def speed(folder: Path, peer: Path, rounds: int) -> None:
    print("|Diptych, s|The peer, s|Ratio|\n|-|-|-|")
    for _ in range(rounds):
        seconds = []
        for variables in ({}, {"PYTHONPATH": str(peer)}):
            began, command = time.monotonic(), [sys.executable, "-m", "diptych", "check", folder, "--json"]
            subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
            seconds.append(time.monotonic() - began)
        print(f"|{seconds[0]:.0f}|{seconds[1]:.0f}|{seconds[0] / seconds[1]:.2f}|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--peer", type=Path, help="time `check` in turns with that of this other src folder instead")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.peer is None:
        quality(arguments.folders)
    else:
        speed(arguments.folders[0], arguments.peer, arguments.rounds)


if __name__ == "__main__":
    main()
