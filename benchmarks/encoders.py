"""SigLIP beside SigLIP 2, untuned: retrieval in three languages, labels in two domains, speed and memory.

DATA has flickr8k/ (PART.csv, PART.de.csv, PART.zh.csv), rsicd/PART.labels.csv and grocery/ (train and test.labels.csv).
Prints Markdown.
"""

import argparse
import json
import statistics
import time
from dataclasses import replace
from pathlib import Path

from measuring import python

import diptych
from diptych.data.config import DataOptions
from diptych.data.dataset import Dataset
from diptych.data.reading import read_dataset
from diptych.data.text.templates import SHORT
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.evaluation.matching import score_matching
from diptych.models.config import SIGLIP, SIGLIP_2

MODELS = (SIGLIP, SIGLIP_2)
ROUNDS, IMAGES_TIMED, TEXTS_TIMED = 5, 8, 24


def first_captions(path: Path) -> Dataset:
    dataset = read_dataset(path, DataOptions())
    return replace(dataset, samples=dataset.first_rows)


def quality(data: Path, part: str) -> None:
    """Grocery has no validation split, so its training split stands in."""
    sets = {
        f"Flickr8k, {language}": (first_captions(data / f"flickr8k/{part}{suffix}.csv"), "text_to_image_r1")
        for language, suffix in (("English", ""), ("German", ".de"), ("Chinese", ".zh"))
    }
    labelled = {"RSICD": f"rsicd/{part}", "Grocery": f"grocery/{'train' if part == 'val' else part}"}
    sets |= {
        name: (read_dataset(data / f"{stem}.labels.csv", DataOptions()), "top1") for name, stem in labelled.items()
    }
    print(f"||{'|'.join(f'{name} ({len(one.images):,})' for name, (one, _) in sets.items())}|\n|-|{'-|' * len(sets)}")
    for model in MODELS:
        encoder = FrozenEncoder(diptych.load(model), FeatureCache())
        scores = (score_matching(encoder, one, SHORT, "any-match").values[metric] for one, metric in sets.values())
        print(f"|{model}|{'|'.join(f'{score:.1f}' for score in scores)}|", flush=True)


def inputs(data: Path) -> tuple[list[str], list[str]]:
    dataset = read_dataset(data / "flickr8k/val.csv", DataOptions())
    return [one.name for one in dataset.images[:IMAGES_TIMED]], dataset.captions[:TEXTS_TIMED]


def cost(data: Path) -> None:
    """The speeds are taken in turns. Each peak of memory is of a process that loads the model and embeds once."""
    encoders, (images, texts) = [diptych.load(model) for model in MODELS], inputs(data)
    speeds = [([], []) for _ in MODELS]
    for _ in range(ROUNDS + 1):
        for encoder, own in zip(encoders, speeds, strict=True):
            for embed, items, found in zip(
                (encoder.embed_images, encoder.embed_texts), (images, texts), own, strict=True
            ):
                began = time.perf_counter()
                embed(items)
                found.append(len(items) / (time.perf_counter() - began))
    print("||Images a second|Texts a second|Seconds to load|Memory, GB|\n|-|-|-|-|-|")
    for model, own in zip(MODELS, speeds, strict=True):
        alone = python(__file__, "once", data, "--model", model)
        medians = "|".join(f"{statistics.median(found[1:]):.1f}" for found in own)
        print(f"|{model}|{medians}|{alone['seconds']:.1f}|{alone['gigabytes']:.2f}|")


def once(data: Path, model: str) -> None:
    (images, texts), began = inputs(data), time.perf_counter()
    encoder = diptych.load(model)
    print(json.dumps({"seconds": time.perf_counter() - began}))
    frozen = FrozenEncoder(encoder, None)  # which hashes the weights, as an index or a run does
    frozen.embed_images(images)
    frozen.embed_texts(texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("val", "test", "cost", "once"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", help="for once, which cost runs")
    arguments = parser.parse_args()
    if arguments.job in ("val", "test"):
        quality(arguments.data, arguments.job)
    elif arguments.job == "cost":
        cost(arguments.data)
    else:
        once(arguments.data, arguments.model)


if __name__ == "__main__":
    main()
