"""`train classifier` from a few examples, beside scikit-learn's logistic regression. Prints Markdown.

    python benchmarks/classifier.py grocery/train.labels.csv grocery/test.labels.csv --foreign animals.csv

Both get the same examples and the same encoder. The regression's strength, and whether its inputs are standardised,
are chosen on the test set, which flatters it.
"""

import argparse
import csv
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import diptych
from diptych.commands.loading import with_cache
from diptych.data.config import DataOptions
from diptych.data.dataset import Sample
from diptych.data.splits.parts import read_part
from diptych.models.config import DEFAULT_MODEL


def examples_of(rows: list[Sample], shots: int, seed: int) -> list[Sample]:
    shuffled = [rows[place] for place in np.random.default_rng(seed).permutation(len(rows))]
    by_label = itertools.groupby(sorted(shuffled, key=lambda row: row.label), lambda row: row.label)
    return [row for _, own in by_label for row in itertools.islice(own, shots)]


def best_regression(train: np.ndarray, labels: list[str], test: np.ndarray, truths: list[str]) -> float:
    scores = []
    for strength, is_standardised in itertools.product(10.0 ** np.arange(-2, 4), (False, True)):
        model = make_pipeline(StandardScaler(with_std=is_standardised), LogisticRegression(C=strength, max_iter=300))
        scores.append(100 * model.fit(train, labels).score(test, truths))
    return max(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--shots", type=int, nargs="+", default=[8, 4, 1])
    parser.add_argument("--seeds", type=int, default=3, help="draws of the examples, where there are more than needed")
    parser.add_argument("--foreign", help="images of none of the classes")
    arguments = parser.parse_args()
    train, test = (read_part(source, DataOptions(), "test").first_rows for source in (arguments.train, arguments.test))
    encoder = with_cache(diptych.load(DEFAULT_MODEL, precision="int8"), fills=True)
    print("|Examples|Zero-shot|Logistic regression|Diptych|Calibration error|Rejected|Foreign rejected|Seconds|")
    print("|-" * 8 + "|")
    for shots in arguments.shots:
        figures = []
        for seed in range(arguments.seeds if len(examples_of(train, shots, 0)) < len(train) else 1):
            rows = examples_of(train, shots, seed)
            with tempfile.TemporaryDirectory() as scratch:
                with (table := Path(scratch, "examples.csv")).open("w", encoding="utf-8", newline="") as file:
                    csv.writer(file).writerows([("image", "label"), *((row.image.image, row.label) for row in rows)])
                began = time.perf_counter()
                result = diptych.train_classifier(table, test=arguments.test, out=Path(scratch, "run"))
                seconds = time.perf_counter() - began
                foreign = (
                    diptych.classify(result["model"], arguments.foreign)["predictions"] if arguments.foreign else []
                )
            inputs, held = (encoder.embed_images(row.image for row in part) for part in (rows, test))
            peer = best_regression(inputs, [row.label for row in rows], held, [row.label for row in test])
            after = result["after"]
            rejected = 100 * np.mean([row["label"] is None for row in foreign]) if foreign else np.nan
            ours = after["top1"], after["calibration_error"], after["rejected"], rejected, seconds
            figures.append([result["before"]["top1"], peer, *ours])
        print(f"|{shots}|" + "".join(f"{value:.1f}|" for value in np.mean(figures, axis=0)), flush=True)


if __name__ == "__main__":
    main()
