"""How often a run says that training helped where it cannot have: every label is random. Prints Markdown.

The split, the record and the verdict are the product's own. The model is a nearest neighbour, which profits from any
leak as much as a model can.
"""

import argparse
import io
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from diptych import console
from diptych.data.dataset import Dataset, Sample
from diptych.data.media.images import inspect_image, open_image
from diptych.files import write_json
from diptych.methods.clip.config import ClipOptions
from diptych.shared.contrastive.evaluator import MatchingEvaluator
from diptych.training.splits import splits_of

LABELS = ["cat", "dog"]
Random = np.random.Generator


class Memoriser:
    """Gives an image the label of the likest that it was trained on, mirrored or not."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples

    def embed_images(self, images: Iterable) -> np.ndarray:
        known, requested = _features(one.image for one in self.samples), _features(images)
        likeness = np.maximum(
            *(np.tensordot(one, known, ((1, 2, 3),) * 2) for one in (requested, requested[:, :, ::-1]))
        )
        embeddings = self.embed_texts(self.samples[place].label for place in likeness.argmax(1))
        embeddings[:, -1] = np.linspace(
            0, 1, len(embeddings)
        )  # No text has any, but one label for all is then no collapse.
        return embeddings

    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        return np.eye(len(LABELS) + 1, dtype=np.float32)[[LABELS.index(text) for text in texts]]


def _features(images: Iterable) -> np.ndarray:
    cells = np.array([np.asarray(open_image(one).resize((6, 6)), np.float32) for one in images])
    cells -= cells.mean((1, 2, 3), keepdims=True)
    return cells / np.sqrt((cells**2).sum((1, 2, 3), keepdims=True))


def scene(random: Random, base: np.ndarray | None = None) -> Image.Image:
    """Scenes on one `base` share their broad colours, as one patient's scans do, but are no copies."""
    fine = random.uniform(0, 255, (12, 12, 3))
    cells = fine if base is None else (base + fine) / 2
    return Image.fromarray(cells.astype(np.uint8)).resize((48, 48), Image.Resampling.BICUBIC)


def altered(image: Image.Image, random: Random) -> Image.Image:
    left, top, right, bottom = random.integers(0, 3, 4).tolist()
    image = ImageEnhance.Brightness(image.crop((left, top, 48 - right, 48 - bottom))).enhance(random.uniform(0.8, 1.2))
    return ImageOps.mirror(image) if random.random() < 0.5 else image


def sample(image: Image.Image, label: str, group: str = "") -> Sample:
    image.save(content := io.BytesIO(), "JPEG", quality=90)
    return Sample(inspect_image("", content.getvalue()), label=label, group=group)


def random_rows(random: Random, count: int) -> list[Sample]:
    return [sample(scene(random), random.choice(LABELS)) for _ in range(count)]


def run(random: Random, rows: list[Sample], test: list[Sample] | None = None, **settings: object) -> tuple:
    """The outcome, and the record that the run's model would have."""
    earlier = settings.pop("earlier", [])
    options = ClipOptions.parse(settings | ({"test": "test"} if test else {}))
    sets = splits_of(options, [Dataset("data", rows, LABELS)], lambda _: Dataset("test", test or [], LABELS))
    model = Memoriser(random_rows(random, 20))
    reported = MatchingEvaluator(sets, model, ["{}"])
    reported.score_before()
    model.samples = sets.train.samples + earlier
    return reported.score_result()[0].outcome, sets


def plain(random: Random) -> str:
    return run(random, random_rows(random, 300))[0]


def near_copies(random: Random) -> str:
    originals = [(scene(random), random.choice(LABELS)) for _ in range(120)]
    return run(random, [sample(altered(image, random), label) for image, label in originals for _ in range(3)])[0]


def groups(random: Random) -> str:
    def rows(names: range, size: int) -> list[Sample]:
        bases = [(random.uniform(0, 255, (3, 3, 3)).repeat(4, 0).repeat(4, 1), random.choice(LABELS)) for _ in names]
        named = zip(names, bases, strict=True)
        return [sample(scene(random, base), label, str(name)) for name, (base, label) in named for _ in range(size)]

    return run(random, rows(range(10), 4), rows(range(10, 20), 20), group="patient", holdout=0)[0]


def overlapping_test(random: Random) -> str:
    rows = random_rows(random, 120)
    copies = [sample(altered(open_image(one.image), random), one.label) for one in rows[40:80]]
    return run(random, rows, rows[:40] + copies + random_rows(random, 60))[0]


def chained_runs(random: Random) -> str:
    """The first run trains on all of a table, which then grows."""
    rows = random_rows(random, 150)
    first = run(random, rows, random_rows(random, 20), holdout=0)[1]
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "diptych.json"), {"format_version": 2, "kind": "dual_encoder"})
        first.seen.write(Path(folder))
        return run(random, rows + random_rows(random, 150), from_=folder, earlier=rows, holdout=0.5)[0]


CASES: dict[str, Callable[[Random], str]] = {
    case.__name__: case for case in (plain, near_copies, groups, overlapping_test, chained_runs)
}


def outcomes(case: str, trials: int) -> Counter[str]:
    with console.silenced():
        return Counter(CASES[case](np.random.default_rng(seed)) for seed in range(trials))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments, names = parser.parse_args(), ["helped", "unclear", "hurt", "too_few", "not_held_out"]
    print(f"|Case|{'|'.join(names)}|\n|-|{'-|' * len(names)}")
    for case in arguments.cases:
        counts = outcomes(case, arguments.trials)
        print(f"|{case}|{'|'.join(str(counts[name]) for name in names)}|", flush=True)


if __name__ == "__main__":
    main()
