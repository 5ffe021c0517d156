"""A pretrained vision-language model tuned on real data, through the command line. Prints Markdown.

DAQUAR's folder has train.csv and test.csv, and Flickr8k's also val.csv. The jobs share the feature cache in OUT/cache,
so the first one's time includes filling it. Flags that this script does not know go to `diptych train vlm`.
"""

from pathlib import Path
from typing import Any

from measuring import cost_of, diptych, run_job, with_siglip

SCORED_IN_A_RUN = 200  # of the test images


class Jobs:
    def __init__(self, folder: Path, out: Path, flags: list[str]) -> None:
        self.folder = folder
        self.out = out
        self.flags = flags
        self.test = "--test", f"{folder / 'test.csv'}:{SCORED_IN_A_RUN}"

    def daquar(self) -> None:
        self._train("daquar", "accuracy")

    def few(self) -> None:
        """Both methods on 100 of DAQUAR's images."""
        self._train("few", "accuracy", "--max-encoded", 100)
        table = self.folder / "train.csv"
        flags = with_siglip(["--task", "vqa", "--max-encoded", 100, *self.test])
        run = diptych("train", "fusion", table, *flags, "--out", self.out / "few-fusion")
        self._row("few, fusion", run, "accuracy")

    def flickr(self) -> None:
        self._train("flickr", "cider", "--val", f"{self.folder / 'val.csv'}:40")

    def whole(self) -> None:
        """The folder's model on all of its test set."""
        name = "flickr" if (self.folder / "val.csv").exists() else "daquar"
        scores = diptych("eval", self.out / name, self.folder / "test.csv", *self.flags)
        score = "cider" if name == "flickr" else "accuracy"
        cells = f"{scores[score]:.1f}|{scores[f'{score}_without_images']:.1f}"
        print(f"|{name}, {scores['images']:,} images||{cells}|{scores['minutes']:.1f} min|")

    def _train(self, name: str, score: str, *flags: object) -> None:
        table = self.folder / "train.csv"
        self._row(
            name, diptych("train", "vlm", table, *self.test, *flags, *self.flags, "--out", self.out / name), score
        )

    def _row(self, title: str, run: dict[str, Any], score: str) -> None:
        gain = run["gain"][score]
        after = f"{run['after'][score]:.1f} ({gain['low']:+.1f} to {gain['high']:+.1f})"
        blind = run["without_images"][score]
        print(f"|{title}|{run['before'][score]:.1f}|{after}|{blind:.1f}|{cost_of(run)}|", flush=True)


if __name__ == "__main__":
    run_job(Jobs, __doc__, "||Before|After (gain's 95% interval)|Images withheld|Run|\n|-|-|-|-|-|")
