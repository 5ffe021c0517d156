"""Grounded models on real data, through the command line. Prints Markdown.

Flickr8k's folder has train.csv, val.csv and test.csv. `shapes` draws its own data into a new folder.
The jobs share the feature cache in OUT/cache.
Flags that this script does not know go to `diptych train ground`.
"""

from pathlib import Path
from typing import Any

from measuring import cost_of, diptych, run_job, with_siglip
from shape_painter import COLOURS, SHAPES, colour_of, train_painter, write_shapes

SCORES = (
    "text_to_image_r1",
    "text_to_image_r10",
    "image_to_text_r10",
    "cider",
    "bleu4",
    "target_r1",
    "targets",
    "generation_loss",
)
TARGET = "sentence-transformers/all-MiniLM-L6-v2"
SEEDS = range(5)


class Jobs:
    def __init__(self, folder: Path, out: Path, flags: list[str]) -> None:
        self.folder, self.out, self.flags = folder, out, flags

    def flickr(self) -> None:
        self._train("flickr", "--test", self.folder / "test.csv", most_validated=":100")

    def mapper(self) -> None:
        """Towards a real text encoder. Each output must find its own target among those of the 1,000 test photos."""
        from diptych import load
        from diptych.data.config import DataOptions
        from diptych.data.reading import read_dataset
        from diptych.methods.ground.scores import score_targets
        from diptych.methods.ground.targets import TargetEncoder

        self._train("mapper", "--target-encoder", TARGET, most_validated=":30")
        model, rows = load(self.out / "mapper"), read_dataset(self.folder / "test.csv", DataOptions()).first_rows
        scores = score_targets(model, rows, TargetEncoder(TARGET, False, model.runtime, None)).values
        print(f"|On the test captions, {scores['target_r1']:.1f}% find their own among {scores['targets']:,} targets|")

    def shapes(self) -> None:
        from diptych import load

        if not self.folder.exists():
            write_shapes(self.folder)
        if not (painter := self.out / "painter").exists():
            print(f"|The painter alone: {train_painter(painter):.0%} in the right colour|")
        self._train("shapes", "--painter", painter, "--painted", 12, "--paint-steps", 10, "--guidance", 2)
        model, requested = load(self.out / "shapes"), [(colour, shape) for colour in COLOURS for shape in SHAPES]
        options = {"picture": "force", "max_length": 0, "candidates": 1, "paint_steps": 10, "guidance": 2}
        right = [
            colour_of(reply.pictures[0].open()) == colour
            for seed in SEEDS
            for (colour, _), reply in zip(
                requested, model.chat_batch([f"a {c} {s}" for c, s in requested], seed=seed, **options), strict=True
            )
        ]
        print(f"|Through the language model: {sum(right)} of {len(right)} in the right colour|")

    def _train(self, name: str, *flags: object, most_validated: str = "") -> dict[str, Any]:
        sets = self.folder / "train.csv", "--val", f"{self.folder / 'val.csv'}{most_validated}"
        run = diptych("train", "ground", *sets, *with_siglip([*flags, *self.flags]), "--out", self.out / name)
        cost = cost_of(run)
        for title, own in (("before", ""), ("after", cost)):
            cells = "|".join(f"{run[title][score]:.1f}" if score in run[title] else "" for score in SCORES)
            print(f"|{name}, {title}|{cells}|{own}|", flush=True)
        return run


if __name__ == "__main__":
    run_job(Jobs, __doc__, f"||{'|'.join(SCORES)}|Run|\n{'|-' * (len(SCORES) + 2)}|")
