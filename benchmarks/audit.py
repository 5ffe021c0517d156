"""What `diptych audit` finds of flaws that were planted in a table. Prints Markdown.

    python benchmarks/audit.py grocery/train.labels.csv OUT

A twentieth of the labels, or else of the captions, become those of another image. A third of the copies are cropped
to between 55% and 85% of each side, a third are turned by 3 to 15 degrees, and a third are mirrored, turned, cropped
and brightened. All are saved as JPEG of quality 60.
"""

import argparse
import csv
import random
from pathlib import Path

from PIL import Image, ImageEnhance, ImageOps

import diptych
from diptych.data.config import DataOptions
from diptych.data.splits.parts import read_part


def altered(image: Image.Image, kind: int, draw: random.Random) -> Image.Image:
    if kind == 1:
        degrees = draw.choice((-1, 1)) * draw.uniform(3, 15)
        return image.rotate(degrees, Image.Resampling.BILINEAR, expand=draw.random() < 0.5)
    if kind == 2:
        image = ImageOps.mirror(image.rotate(draw.uniform(-8, 8), Image.Resampling.BILINEAR))
        image = ImageEnhance.Brightness(image).enhance(1.2)
    side = draw.uniform(0.55, 0.85)
    left, top = draw.uniform(0, 1 - side), draw.uniform(0, 1 - side)
    return image.crop(
        (left * image.width, top * image.height, (left + side) * image.width, (top + side) * image.height)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--copies", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    draw = random.Random(arguments.seed)
    dataset = read_part(arguments.table, DataOptions(), "train")
    column = "label" if dataset.classes else "caption"
    texts = {row.image.image: getattr(row, column) for row in dataset.first_rows}
    swapped = draw.sample(sorted(texts), len(texts) // 20)
    texts |= {name: draw.choice([text for text in texts.values() if text != texts[name]]) for name in swapped}
    arguments.out.mkdir()
    originals = {}
    for number, name in enumerate(draw.sample(sorted(texts.keys() - set(swapped)), arguments.copies)):
        copy = str(arguments.out.resolve() / f"copy-{number}.jpg")
        altered(Image.open(name).convert("RGB"), number % 3, draw).save(copy, quality=60)
        originals[copy] = name
        texts[copy] = texts[name]
    with (table := arguments.out / "flawed.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("image", column), *texts.items()])
    result = diptych.audit(table, out=arguments.out / "audit")
    suspects = [entry["image"] for entry in result[f"suspect_{column}s"]]
    groups = {name: group for group in result["near_duplicates"] for name in group}
    with (arguments.out / "audit/removed.csv").open(encoding="utf-8-sig") as file:
        doubted = [Path(row["image"]).name for row in csv.DictReader(file) if "duplicate" not in row["reason"]]
    figures = {
        f"Swapped {column}s": len(swapped),
        "Among twice as many suspects": len(set(suspects[: 2 * len(swapped)]) & set(swapped)),
        "Suspects in all": len(suspects),
        "Left out of the cleaned table": len(doubted),
        "Of those, swapped": len(set(doubted) & {Path(name).name for name in swapped}),
        "Copies": len(originals),
        "Found": sum(name in groups.get(copy, ()) for copy, name in originals.items()),
        "Marked as the best": sum(groups.get(copy, [None])[0] == copy for copy in originals),
        "Other groups": sum(not originals.keys() & set(group) for group in result["near_duplicates"]),
    }
    print(f"|{'|'.join(figures)}|\n|{'-|' * len(figures)}\n|{'|'.join(map(str, figures.values()))}|")


if __name__ == "__main__":
    main()
