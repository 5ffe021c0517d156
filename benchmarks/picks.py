"""TinyCLIP's ways to a student of half the size, in equal time on Flickr8k. Prints Markdown.

The teacher is distilled from SigLIP 2, and is small enough for a student to take thousands of steps in minutes.
Flickr8k's folder has train.csv, val.csv and test.csv.
"""

import argparse
import os
from itertools import product
from pathlib import Path
from typing import Any

from measuring import read_pairs, write_table
from seeds import print_comparison

import diptych
from diptych.metrics.ranks import Indices
from diptych.models.config import SIGLIP_2

SHAPE = {"arch": "tiny", "image_size": 48, "patch_size": 12, "embed_width": 768, "vocab_size": 2000}
SHAPE |= {"image_width": 128, "image_depth": 4, "text_width": 128, "text_depth": 4}
FROM_SCRATCH = {"match": 10, "optimizer": "muon", "captions_per_image": 5, "batch_size": 320, "lr": 3e-3}
TEACHING = FROM_SCRATCH | {"teacher": SIGLIP_2, "precision": "int8", "keep": 1, "epochs": 12}
WAYS: dict[str, dict[str, Any]] = {
    "manual": {"pick": "manual"},
    "gates": {"pick": "gates"},
    "one-shot": {"pick": "one-shot"},
    "one-shot+gates": {"pick": "one-shot+gates"},
    "scratch": {"pick": "manual"} | FROM_SCRATCH,  # It picks from random weights, for the same shape.
    "manual-muon": {"pick": "manual"} | FROM_SCRATCH,
    "affinity": {"pick": "manual", "match": 0},
    "contrastive": {"pick": "manual", "match": 0, "alpha": 0},
    "stages": {"pick": "gates", "stages": 2},
}


class Trials:
    def __init__(self, folder: Path, out: Path, minutes: float, photos: int | None) -> None:
        self._folder, self._out, self._minutes = folder, out, minutes
        self._students = out / str(photos or "")
        self._students_data = folder / "train.csv"
        if photos:
            pairs = read_pairs(self._students_data)
            kept = set(list(dict.fromkeys(image for image, _ in pairs))[:photos])
            self._students.mkdir(parents=True, exist_ok=True)
            rows = (pair for pair in pairs if pair[0] in kept)
            self._students_data = write_table(self._students / "train.csv", ("image", "caption"), rows)
        self._usual = {"holdout": 0, "test": folder / "val.csv"}
        self.teacher = diptych.shrink(
            self._untrained(0), folder / "train.csv", **self._usual, **TEACHING, out=out / "teacher"
        )
        thin = {"image_width": 32, "image_depth": 1, "text_width": 32, "text_depth": 1, "batch_size": 1000}
        # So that every student finds the teacher's embeddings in the cache.
        diptych.shrink(
            self.teacher["model"], folder / "train.csv", **self._usual, **thin, epochs=1, out=out / "caching"
        )
        self._teachers_picks = self._best_images(self.teacher["model"])

    def student(self, way: str, seed: int) -> dict[str, Any]:
        """Its last checkpoint."""
        model = self.teacher["model"]
        options = WAYS[way] | {
            "keep": 0.5,
            "minutes": self._minutes,
            "seed": seed,
            "out": self._students / f"{way}-{seed}",
        }
        if way == "scratch":
            options["teacher"] = model
            model = self._untrained(seed + 1)
        return diptych.shrink(model, self._students_data, **self._usual, **options)

    def scores(self, model: str) -> tuple[float, float]:
        """Mean recall, and the percentage of test captions that find the same photo as with the teacher."""
        recall = diptych.evaluate(model, self._folder / "test.csv")["mean_recall"]
        return recall, 100 * (self._best_images(model) == self._teachers_picks).mean()

    def _untrained(self, seed: int) -> str:
        options = self._usual | SHAPE | {"steps": 1, "lr": 1e-9, "seed": seed, "out": self._out / f"untrained-{seed}"}
        return diptych.train_clip(self._folder / "train.csv", **options)["model"]

    def _best_images(self, name: str) -> Indices:
        images, captions = zip(*read_pairs(self._folder / "test.csv"), strict=True)
        model = diptych.load(name)
        return (model.embed_texts(captions) @ model.embed_images(sorted(set(images))).T).argmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path, help="a folder for the runs and their cache")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=4)
    parser.add_argument("--photos", type=int, help="how many of the teacher's training photos the students get")
    arguments = parser.parse_args()
    os.environ["DIPTYCH_CACHE"] = str(arguments.out / "cache")
    trials = Trials(arguments.folder, arguments.out, arguments.minutes, arguments.photos)
    print("|Way|Seed|Steps|Parameters|Mean recall|Agreement|\n|-|-|-|-|-|-|")
    teacher = trials.teacher
    print(f"|teacher||{teacher['steps']:,}|{teacher['parameters']:,}|{trials.scores(teacher['model'])[0]:.2f}||")
    recalls, agreements = ({way: list[float]() for way in arguments.ways} for _ in range(2))
    for seed, way in product(range(arguments.seeds), arguments.ways):
        run = trials.student(way, seed)
        recall, agreement = trials.scores(run["model"])
        recalls[way].append(recall)
        agreements[way].append(agreement)
        print(f"|{way}|{seed}|{run['steps']:,}|{run['parameters']:,}|{recall:.2f}|{agreement:.1f}|", flush=True)
    print_comparison(recalls)
    print_comparison(agreements)


if __name__ == "__main__":
    main()
