"""JPEG files to a normalised 224-pixel batch on one core: Diptych beside open_clip. Run it in .venv-bench."""

import argparse
import csv
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import open_clip
import torch
from measuring import ratio_of
from open_clip_train.data import CsvDataset
from PIL import Image

from diptych.data.media.images import inspect_image
from diptych.data.media.preprocess import Augmentation, Preprocess

SIDE, ROUNDS = 224, 7


def write_large(photos: list[Path], folder: Path, count: int) -> list[Path]:
    """Mosaics of the photos, so that all 12 million pixels have real detail."""
    tiles, paths = itertools.cycle(photos), [folder / f"{number}.jpg" for number in range(count)]
    for path in paths:
        mosaic = Image.new("RGB", (4000, 3000))
        for place in itertools.product(range(0, 4000, SIDE), range(0, 3000, SIDE)):
            with Image.open(next(tiles)) as tile:
                mosaic.paste(tile, place)
        mosaic.save(path, quality=90)
    return paths


def ours(paths: list[Path], crops: bool) -> Callable[[], object]:
    """With the check that each file still has the content that was first read."""
    images, rules = [inspect_image(path.name, path) for path in paths], Preprocess(size=SIDE)
    cropped = partial(rules.augmented_pixels, augmentation=Augmentation(0.9), random=np.random.default_rng(0))

    def load() -> None:
        for start in range(0, len(images), 16):
            pixels = np.stack([(cropped if crops else rules.pixels)(one) for one in images[start : start + 16]])
            # The tower does this itself, on its device.
            torch.addcmul(torch.tensor(-1.0), torch.from_numpy(pixels).float(), torch.tensor(2 / 255))

    return load


def theirs(paths: list[Path], crops: bool, folder: Path) -> Callable[[], object]:
    with (folder / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *((path.resolve(), "a photo") for path in paths)])
    transform = open_clip.image_transform(SIDE, is_train=crops)
    dataset = CsvDataset(folder / "pairs.csv", transform, "image", "caption", ",", lambda _: torch.zeros(1, 1))
    return lambda: sum(1 for _ in torch.utils.data.DataLoader(dataset, batch_size=16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of 224-pixel JPEGs, such as Flickr8k's")
    photos = sorted(parser.parse_args().photos.glob("*.jpg"))[:1024]
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print("|Images|Crop|Diptych, a second|open_clip, a second|Ratio (lowest to highest round)|\n|-|-|-|-|-|")
    with tempfile.TemporaryDirectory() as scratch:
        sets = {"224 pixels": photos, "12 megapixels": write_large(photos, Path(scratch), 8)}
        for (name, paths), crops in itertools.product(sets.items(), (False, True)):
            loaders, speeds = (ours(paths, crops), theirs(paths, crops, Path(scratch))), ([], [])
            for _, (load, found) in itertools.product(range(ROUNDS), zip(loaders, speeds, strict=True)):
                began = time.perf_counter()
                load()
                found.append(len(paths) / (time.perf_counter() - began))
            medians = "|".join(f"{statistics.median(found):,.1f}" for found in speeds)
            spread = ratio_of(*speeds)
            print(f"|{name}|{'random' if crops else 'central'}|{medians}|{spread}|", flush=True)


if __name__ == "__main__":
    main()
