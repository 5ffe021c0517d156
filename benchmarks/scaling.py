"""Time and memory on large made-up inputs, each measured in a fresh process. Prints Markdown."""

import argparse
import csv
import io
import json
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from measuring import diptych, python

WORDS = "a the red blue small old dog cat child boat runs sits near under field street water with and of".split()
TABLE_ROWS, EMBEDDINGS, EMBEDDING_WIDTH = 1_000_000, 100_000, 768
SHARD_SAMPLES, FEWER_SHARDS = 2000, 20


def captions(count: int) -> Iterator[str]:
    draws = random.Random(0)
    return (f"{' '.join(draws.choices(WORDS, k=11))}, number {number}" for number in range(count))


def write_shards(folder: Path) -> dict[str, Any]:
    import numpy as np
    from PIL import Image

    from diptych.data.shards import writing

    def jpeg(seed: int) -> bytes:
        blots = Image.fromarray(np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8))
        blots.resize((96, 96)).save(encoded := io.BytesIO(), "JPEG")
        return encoded.getvalue()

    # A decoder ignores what follows a JPEG's end, and it makes every image's content its own.
    pool = [jpeg(seed) for seed in range(1000)]
    texts = enumerate(captions(10 * FEWER_SHARDS * SHARD_SAMPLES))
    samples = ({"jpg": pool[number % 1000] + b"%d" % number, "txt": text.encode()} for number, text in texts)
    writing.write_manifest(folder, writing.write_shards(folder, samples, SHARD_SAMPLES), 96, [])
    return {}


def streaming(folder: Path) -> None:
    python(__file__, "write_shards", folder)
    print("|Samples|Seconds in all|Seconds of training for each 10,000|Peak memory|\n|-|-|-|-|")
    for shards in (FEWER_SHARDS, 10 * FEWER_SHARDS):
        pattern, run = folder / f"{{000000..{shards - 1:06d}}}.tar", folder / f"run-{shards}"
        options = ["--arch", "tiny", "--epochs", 1, "--batch-size", 256, "--vocab-size", 1000, "--holdout", 0]
        options += ["--optimizer", "adamw"]
        result = diptych("train", "clip", pattern, *options, "--no-compile", "--out", run)
        rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        pace = 10_000 * (rows[-1]["seconds"] - rows[0]["seconds"]) / (rows[-1]["samples"] - rows[0]["samples"])
        print(f"|{result['samples']:,}|{60 * result['minutes']:.0f}|{pace:.2f}|{1000 * result['gigabytes']:.0f} MB|")


def write_tables(folder: Path) -> dict[str, Any]:
    import pyarrow
    from pyarrow import parquet

    rows = [{"image": f"photos/{number:07d}.jpg", "caption": text} for number, text in enumerate(captions(TABLE_ROWS))]
    with (folder / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "pairs.json").write_text(json.dumps(rows))
    parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "pairs.parquet")
    return {}


def open_table(table: Path) -> dict[str, Any]:
    from diptych.data.config import DataOptions
    from diptych.data.sources.listing import list_rows

    return {"rows": len(list_rows(table, DataOptions())[0].rows)}


def tables(folder: Path) -> None:
    python(__file__, "write_tables", folder)
    print("|Format|Seconds|Peak memory|\n|-|-|-|")
    for suffix in ("csv", "jsonl", "json", "parquet"):
        result = python(__file__, "open_table", folder / f"pairs.{suffix}")
        assert result["rows"] == TABLE_ROWS
        print(f"|{suffix}|{60 * result['minutes']:.1f}|{1000 * result['gigabytes']:.0f} MB|", flush=True)


def rank_embeddings(_: Path) -> dict[str, Any]:
    import numpy as np

    from diptych.data.dataset import Dataset, Sample
    from diptych.data.media.images import ImageRef
    from diptych.evaluation.matching import score_matching

    draws = np.random.default_rng(0)
    images, texts = (draws.standard_normal((EMBEDDINGS, EMBEDDING_WIDTH), dtype=np.float32) for _ in range(2))
    for start in range(0, EMBEDDINGS, 1000):
        texts[start : start + 1000] += 0.15 * images[start : start + 1000]
    for embeddings in (images, texts):
        embeddings /= np.sqrt(np.einsum("ne,ne->n", embeddings, embeddings))[:, None]
    model = mock.Mock(embed_images=lambda _: images, embed_texts=lambda _: texts)
    rows = [Sample(ImageRef(str(number), b"", str(number)), text) for number, text in enumerate(captions(EMBEDDINGS))]
    began = time.perf_counter()
    return score_matching(model, Dataset("made up", rows), []).values | {"seconds": time.perf_counter() - began}


def recall(folder: Path) -> None:
    result = python(__file__, "rank_vectors", folder)
    print(f"{result['texts']:,} texts against {result['images']:,} images and back, at width {EMBEDDING_WIDTH}:")
    print(f"{result['seconds']:.0f} seconds, {result['gigabytes']:.2f} GB, mean recall {result['mean_recall']:.1f}")


def main() -> None:
    jobs = {job.__name__: job for job in (streaming, tables, recall)}
    parts = {part.__name__: part for part in (write_shards, write_tables, open_table, rank_embeddings)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs | parts, metavar="|".join(jobs))
    parser.add_argument("path", type=Path, nargs="?", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job in parts:
        print(json.dumps(parts[arguments.job](arguments.path)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        jobs[arguments.job](Path(scratch))


if __name__ == "__main__":
    main()
