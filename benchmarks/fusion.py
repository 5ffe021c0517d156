"""Fusion models on real data, through the command line. Prints Markdown.

DAQUAR's folder has train.csv and test.csv, that of `entailment` entailment.train.csv and entailment.test.csv, that
of `effects` train.csv too, and that of `rerank` train.csv, val.csv and test.csv. The jobs share the feature cache in
OUT/cache, so the first one's time includes filling it. Flags that this script does not know go to
`diptych train fusion`.
"""

import csv
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from measuring import cost_of, diptych, read_pairs, run_job, with_siglip, write_table
from seeds import print_comparison

SEEDS = range(3)
SMALL = ("--bert-layers", 2)  # so that a laptop can make the runs of `effects`
PRETRAINING = ("--max-encoded", 2000, "--holdout", 0.05, "--steps", 1200, "--val-every", 400)


class Jobs:
    def __init__(self, folder: Path, out: Path, flags: list[str]) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self.folder, self.out, self.flags = folder.resolve(), out.resolve(), flags

    def daquar(self) -> None:
        self._with_and_without("vqa", "")

    def entailment(self) -> None:
        self._with_and_without("classify", "entailment.")
        print(f"|TF-IDF and logistic regression||{self._tf_idf('entailment.'):.1f}|||")

    def rerank(self) -> None:
        name, sets = (
            f"rerank-{self.folder.name}",
            ("--val", self.folder / "val.csv", "--test", self.folder / "test.csv"),
        )
        run = self._train(name, "train.csv", "match", *sets)
        for score in ("mean_r1", "text_to_image_r1", "image_to_text_r1"):
            self._row(f"{score}, weight {run['rerank_weight']:g}", run, score)

    def detector(self) -> None:
        """On DAQUAR. DETR needs timm and torchvision, which the benchmarks' environment has."""
        run = self._train("detector", "train.csv", "vqa", "--detector", "facebook/detr-resnet-50")
        self._row("DETR's boxes", run, "accuracy")

    def effects(self) -> None:
        """On entailment. Without evidence, which would stand in for what pre-training teaches."""
        labelled, test = (self._rows(f"entailment.{part}.csv") for part in ("train", "test"))
        scored = {image for image, *_ in (*labelled, *test)}
        pairs = [pair for pair in read_pairs(self.folder / "train.csv") if pair[0] not in scored]
        captions = write_table(self.out / "captions.csv", ("image", "caption"), pairs)
        self._train("pretrained", captions, "pretrain", *SMALL, *PRETRAINING)
        ways: dict[str, Sequence[object]] = {"Plain": SMALL, "Pre-trained": ("--from", self.out / "pretrained")}
        ways["VILLA"] = (*SMALL, "--adversarial", "both")
        for every, epochs in ((10, 8), (1, 2)):
            self._compare(ways, labelled[::every], "--epochs", epochs, "--holdout", 0)
        del ways["VILLA"]  # Its runs take three times as long.
        self._compare(ways, labelled, "--epochs", 5)

    def _compare(self, ways: Mapping[str, Sequence[object]], rows: Sequence[Sequence[object]], *length: object) -> None:
        table = write_table(self.out / f"labels-{len(rows)}.csv", ("image", "text", "label"), rows)
        usual = "--test", self.folder / "entailment.test.csv", "--no-evidence", *length
        scores: dict[str, list[float]] = {title: [] for title in ways}
        for (title, flags), seed in product(ways.items(), SEEDS):
            name = f"{title}, {len(rows)} labels, {' '.join(map(str, length))}, seed {seed}"
            run = self._train(name, table, "classify", *usual, *flags, "--seed", seed)
            scores[title].append(run["after"]["accuracy"])
            self._row(name, run, "accuracy")
        print_comparison(scores)

    def _rows(self, table: str) -> list[tuple[Path, str, str]]:
        with (self.folder / table).open(encoding="utf-8", newline="") as file:
            return [(self.folder / row["image"], row["text"], row["label"]) for row in csv.DictReader(file)]

    def _with_and_without(self, task: str, prefix: str) -> None:
        for title, flags in (("With images", ()), ("Blind", ("--blind",))):
            name = f"{prefix}{task}{''.join(flags)}"
            run = self._train(name, f"{prefix}train.csv", task, "--test", self.folder / f"{prefix}test.csv", *flags)
            self._row(title, run, "accuracy")

    def _tf_idf(self, prefix: str) -> float:
        """Its n-grams and its regularisation are chosen by cross-validation, and it trains on all rows."""
        from sklearn import feature_extraction, linear_model, model_selection, pipeline

        steps = [
            ("words", feature_extraction.text.TfidfVectorizer()),
            ("model", linear_model.LogisticRegression(max_iter=2000)),
        ]
        grid = {"words__ngram_range": [(1, 1), (1, 2)], "model__C": [0.3, 1, 3, 10]}
        images, texts, labels = zip(*self._rows(f"{prefix}train.csv"), strict=True)
        _, test_texts, test_labels = zip(*self._rows(f"{prefix}test.csv"), strict=True)
        search = model_selection.GridSearchCV(pipeline.Pipeline(steps), grid, cv=model_selection.GroupKFold(5))
        return 100 * search.fit(texts, labels, groups=list(map(str, images))).score(test_texts, test_labels)

    def _train(self, name: str, table: str | Path, task: str, *flags: object) -> dict[str, Any]:
        return diptych(
            "train",
            "fusion",
            self.folder / table,
            "--task",
            task,
            *with_siglip([*flags, *self.flags]),
            "--out",
            self.out / name,
        )

    def _row(self, title: str, run: dict[str, Any], score: str) -> None:
        gain, withheld = run["gain"][score], run.get("without_images", {}).get(score)
        after = f"{run['after'][score]:.1f} ({gain['low']:+.1f} to {gain['high']:+.1f})"
        cost = cost_of(run)
        print(
            f"|{title}|{run['before'][score]:.1f}|{after}|{'' if withheld is None else f'{withheld:.1f}'}|{cost}|",
            flush=True,
        )


if __name__ == "__main__":
    run_job(Jobs, __doc__, "||Before|After (gain's 95% interval)|Images withheld|Run|\n|-|-|-|-|-|")
