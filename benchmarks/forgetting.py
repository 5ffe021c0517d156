"""The drift of tuned and pruned models, beside what they lost on a labelled set such as ImageNet. Prints Markdown."""

import argparse

import diptych
from diptych.data.config import DataOptions
from diptych.data.dataset import Dataset
from diptych.data.general.inputs import general_inputs
from diptych.data.reading import read_dataset
from diptych.data.text.templates import SHORT, fill
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen import CachingRunner
from diptych.evaluation.matching import score_matching
from diptych.forgetting.drift import Probed, drift, probe
from diptych.models.config import SIGLIP
from diptych.models.encoder import text_key


def measure(name: str, labelled: Dataset) -> tuple[float, Probed]:
    """Models that differ only in what `train clip` tunes by default share the rest, through the feature cache."""
    encoder, general = diptych.load(name), general_inputs("probe")
    image, text = encoder.model.image, encoder.model.text
    encoder.image_runner = CachingRunner(encoder.image_runner, image.depth, FeatureCache())
    encoder.text_runner = CachingRunner(encoder.text_runner, text.depth - 1, FeatureCache())
    texts = [*general.texts, *(fill(SHORT[0], label) for label in labelled.classes)]
    encoder.image_runner.will_recur = {image_ref.key for image_ref in (*general.images, *labelled.images)}
    encoder.text_runner.will_recur = set(map(text_key, encoder.tokenize(texts)))
    return score_matching(encoder, labelled, SHORT).values["top1"], probe(encoder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", help="a table of images and class names")
    parser.add_argument("models", nargs="+", help="made from --base")
    parser.add_argument("--base", default=SIGLIP)
    parser.add_argument(
        "--every", type=int, default=1, help="score the last of every so many images, among all classes"
    )
    arguments = parser.parse_args()
    whole = read_dataset(arguments.labels, DataOptions())
    kept = whole.images[arguments.every - 1 :: arguments.every]
    labelled = whole.with_images((image.key for image in kept), whole.name)
    base, before = measure(arguments.base, labelled)
    print(f"|Model|Top-1|Lost|Drift|Flagged|\n|-|-|-|-|-|\n|{arguments.base}|{base:.1f}||||")
    for name in arguments.models:
        top1, after = measure(name, labelled)
        found = drift(before, after, "")
        print(f"|{name}|{top1:.1f}|{base - top1:.1f}|{found['value']:.1f}|{'yes' * found['forgot']}|", flush=True)


if __name__ == "__main__":
    main()
