"""Coloured shapes with captions: data that a tiny model can learn in seconds."""

import csv

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 170, 60),
    "blue": (40, 70, 220),
    "yellow": (235, 215, 40),
    "black": (15, 15, 15),
    "purple": (150, 50, 180),
}
SHAPES = ("disc", "bar")


def draw(colour, shape, random):
    image = Image.fromarray(random.integers(225, 256, (40, 48, 3), dtype=np.uint8))
    left, top = (int(value) for value in random.integers(6, 14, 2))
    if shape == "disc":
        ImageDraw.Draw(image).ellipse((left, top - 4, left + 28, top + 24), COLOURS[colour])
    else:
        ImageDraw.Draw(image).rectangle((left, top + 6, left + 28, top + 12), COLOURS[colour])
    return image


def noise(seed, size=(32, 32)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def photo(seed, size=(120, 90)):
    """Like a photo, it has detail at every scale, and most of it is coarse."""
    random = np.random.default_rng(seed)
    layers = (Image.fromarray(random.integers(0, 256, (side, side, 3), dtype=np.uint8)) for side in (3, 6, 12, 24))
    total = sum(np.asarray(layer.resize(size), np.float32) - 128 for layer in layers)
    return Image.fromarray((120 + 0.45 * total).clip(0, 255).astype(np.uint8))


def write_table(path, rows, header=("image", "caption")):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_shapes(folder):
    random = np.random.default_rng(0)
    (folder / "images").mkdir()
    for part, copies in (("train", 6), ("val", 2), ("test", 3)):
        captions, labels = [], []
        for colour in COLOURS:
            for shape in SHAPES:
                for copy in range(copies):
                    name = f"images/{part}-{colour}-{shape}-{copy}.png"
                    draw(colour, shape, random).save(folder / name)
                    captions += [(name, f"a {colour} {shape}"), (name, f"a photo of a {shape} that is {colour}.")]
                    labels.append((name, colour))
        write_table(folder / f"{part}.csv", captions)
    write_table(folder / "labels.csv", labels, ("image", "label"))
    return folder


def write_noise_pairs(folder, count):
    """A table of `count` different images, each with a caption of its own."""
    folder.mkdir(exist_ok=True)
    for number in range(count):
        noise(number).save(folder / f"{number}.png")
    return write_table(folder / "pairs.csv", [(f"{number}.png", f"image number {number}") for number in range(count)])
