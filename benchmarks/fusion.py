"""Fusion models on real data, through the command line. Prints Markdown.

DAQUAR's folder has train.csv and test.csv, that of `entailment` entailment.train.csv and entailment.test.csv, and
that of `rerank` train.csv, val.csv and test.csv. The jobs share the feature cache in OUT/cache, so the first one's
time includes filling it. Flags that this script does not know go to `diptych train fusion`.
"""

import csv
import statistics
from pathlib import Path
from typing import Any

from measuring import cost_of, diptych, run_job, with_siglip

SEEDS = range(3)
SMALL = ("--bert-layers", 2)  # so that a laptop can make the twelve runs of `effects`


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
        """On DAQUAR. Pre-training reads each training question with its answer as a caption."""
        test, scores = ("--test", self.folder / "test.csv"), dict[str, list[float]]()
        with (
            (self.folder / "train.csv").open(newline="") as rows,
            (self.out / "statements.csv").open("w", newline="") as file,
        ):
            statements = [
                (self.folder.resolve() / one["image"], f"{one['question']}? {one['answer']}")
                for one in csv.DictReader(rows)
            ]
            csv.writer(file).writerows([("image", "caption"), *statements])
        for seed in SEEDS:
            # The same images are held out in every run, since the split goes by their content.
            self._train(f"pretrained-{seed}", self.out / "statements.csv", "pretrain", *SMALL, "--seed", seed)
            ways = {
                "Plain": SMALL,
                "Pre-trained": ("--from", self.out / f"pretrained-{seed}"),
                "Adversarial": (*SMALL, "--adversarial", "both"),
            }
            for title, flags in ways.items():
                run = self._train(f"{title.lower()}-vqa-{seed}", "train.csv", "vqa", *test, "--seed", seed, *flags)
                scores.setdefault(title, []).append(run["after"]["accuracy"])
                self._row(f"{title}, seed {seed}", run, "accuracy")
        for title, own in scores.items():
            print(f"|{title}, mean and deviation||{statistics.mean(own):.1f} ± {statistics.stdev(own):.1f}|||")

    def _with_and_without(self, task: str, prefix: str) -> None:
        for title, flags in (("With images", ()), ("Blind", ("--blind",))):
            name = f"{prefix}{task}{''.join(flags)}"
            run = self._train(name, f"{prefix}train.csv", task, "--test", self.folder / f"{prefix}test.csv", *flags)
            self._row(title, run, "accuracy")

    def _tf_idf(self, prefix: str) -> float:
        """Its n-grams and its regularisation are chosen by cross-validation, and it trains on all rows."""
        from sklearn import feature_extraction, linear_model, model_selection, pipeline

        def read(part: str) -> list[list[str]]:
            with (self.folder / f"{prefix}{part}.csv").open(encoding="utf-8", newline="") as file:
                rows = list(csv.DictReader(file))
            return [[row[column] for row in rows] for column in ("text", "label", "image")]

        steps = [
            ("words", feature_extraction.text.TfidfVectorizer()),
            ("model", linear_model.LogisticRegression(max_iter=2000)),
        ]
        grid = {"words__ngram_range": [(1, 1), (1, 2)], "model__C": [0.3, 1, 3, 10]}
        texts, labels, images = read("train")
        search = model_selection.GridSearchCV(pipeline.Pipeline(steps), grid, cv=model_selection.GroupKFold(5))
        return 100 * search.fit(texts, labels, groups=images).score(*read("test")[:2])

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
