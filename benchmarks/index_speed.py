"""Approximate search beside the exact scan, on real image embeddings that are mixed and jittered into a large index.

The queries are real captions. The two searches take turns. Prints Markdown.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import diptych
from diptych.data.config import DataOptions
from diptych.data.reading import read_dataset
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.files import refuse_used
from diptych.indexing.entries import Entry
from diptych.indexing.manifest import Manifest, is_index
from diptych.indexing.schema import Embedded
from diptych.indexing.store import Index, Selection
from diptych.indexing.writing import IndexWriter
from diptych.models.config import SIGLIP

BLOCK, TOP = 50_000, 10
MOST_MIXED, JITTER = 0.5, 0.2  # a second image's share, and the noise's norm


def jittered(real: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    first, second = real[random.integers(len(real), size=(2, count))]
    fraction = MOST_MIXED * random.random((count, 1), np.float32)
    noise = JITTER * random.standard_normal(first.shape, np.float32) / real.shape[1] ** 0.5
    embeddings = first + fraction * (second - first) + noise
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def fill(folder: Path, real: np.ndarray, rows: int) -> float:
    """Returns the seconds that clustering took."""
    index = IndexWriter(folder, Manifest(model=SIGLIP, fingerprint="", width=real.shape[1], frames=1))
    random = np.random.default_rng(0)
    for start in range(0, rows, BLOCK):
        count = min(BLOCK, rows - start)
        embeddings = jittered(real, count, random)
        names = map(str, range(start, start + count))
        index.add(
            [(Entry("", name, b"", "", {}), Embedded(name, one)) for name, one in zip(names, embeddings, strict=True)]
        )
    began = time.perf_counter()
    index.finish(None)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path, help="a table of images")
    parser.add_argument("queries", type=Path, help="a table of other images' captions")
    parser.add_argument("out", type=Path, help="a folder for the index, which takes 4 GB")
    parser.add_argument("--rows", type=int, default=10**6)
    parser.add_argument("--most-images", type=int)
    parser.add_argument("--searches", type=int, default=50)
    arguments = parser.parse_args()
    encoder = FrozenEncoder(diptych.load(SIGLIP), FeatureCache())
    if not is_index(arguments.out):
        real = encoder.embed_images(
            read_dataset(arguments.pictures, DataOptions()).capped(arguments.most_images).images
        )
        refuse_used(arguments.out)
        arguments.out.mkdir(parents=True, exist_ok=True)
        print(f"Clustering took {fill(arguments.out, real, arguments.rows):.0f} s.")
    if not Manifest.read(arguments.out).is_complete:
        raise SystemExit(f"{arguments.out} is unfinished. Give a new folder.")
    texts = read_dataset(arguments.queries, DataOptions()).captions
    index, shares, times = Index(arguments.out), [], {True: [], False: []}
    for query in encoder.embed_texts(texts[:: len(texts) // arguments.searches][: arguments.searches]):
        found = {}
        for exact, own in times.items():
            began = time.perf_counter()
            found[exact] = {hit.image for hit in index.search(query, TOP, Selection(exact=exact))}
            own.append(1000 * (time.perf_counter() - began))
        shares.append(len(found[True] & found[False]) / TOP)
    ratio = statistics.median(slow / fast for slow, fast in zip(*times.values(), strict=True))
    print("|Rows|Exact, ms|Approximate, ms|Ratio|Of the exact top 10|\n|-|-|-|-|-|")
    medians = "|".join(f"{statistics.median(own):.0f}" for own in times.values())
    print(f"|{len(index):,}|{medians}|{ratio:.1f}×|{np.mean(shares):.1%}|")


if __name__ == "__main__":
    main()
