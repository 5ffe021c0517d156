"""Each export's parity on real pairs, and ONNX's size, speed and recall beside ours. Prints Markdown.

Run it in the benchmarks' environment, which has open_clip and sentence-transformers.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

import diptych
from diptych.commands.export import export
from diptych.data.config import DataOptions
from diptych.data.dataset import Dataset
from diptych.data.media.images import open_image
from diptych.data.reading import read_dataset
from diptych.evaluation.retrieval import score_retrieval
from diptych.exporters.to_onnx import read_onnx
from diptych.exporters.to_open_clip import OpenClipReader
from diptych.exporters.to_transformers import TransformersReader


class SentenceTransformersReader:
    def __init__(self, folder: Path) -> None:
        self.embed_images = self.embed_texts = SentenceTransformer(str(folder), device="cpu").encode


class Batched:
    """Gives any model the same decoded images in batches of the same size, and returns unit rows."""

    def __init__(self, model: Any, batch: int) -> None:
        self.model, self.batch = model, batch

    def embed_images(self, images: Sequence[Any]) -> np.ndarray:
        return self._embed(lambda some: self.model.embed_images([open_image(image) for image in some]), images)

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        return self._embed(self.model.embed_texts, texts)

    def _embed(self, embed: Callable[[Sequence[Any]], np.ndarray], items: Sequence[Any]) -> np.ndarray:
        embeddings = np.concatenate(
            [embed(items[start : start + self.batch]) for start in range(0, len(items), self.batch)]
        )
        return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


# A row's title: the target, whether in int8, and what opens it.
EXPORTS = {
    "Transformers": ("transformers", False, TransformersReader),
    "sentence-transformers": ("transformers", False, SentenceTransformersReader),
    "open_clip": ("open_clip", False, OpenClipReader),
    "ONNX fp32": ("onnx", False, read_onnx),
    "ONNX int8": ("onnx", True, read_onnx),
}


def print_parity(
    ours: Batched, samples: dict[str, list[Any]], scratch: Path, batch: int
) -> dict[str, tuple[Batched, int]]:
    """Returns the ONNX models, each with its bytes."""
    expected = {kind: getattr(ours, f"embed_{kind}")(items) for kind, items in samples.items()}
    print(f"Cosine to Diptych in fp32, on {len(samples['images'])} images and {len(samples['texts'])} captions:\n")
    print("|Through|Images, lowest|Images, mean|Texts, lowest|Texts, mean|\n|-|-|-|-|-|")
    results, graphs = {}, {}
    for title, (to, int8, reader) in EXPORTS.items():
        folder = scratch / f"{to}-{int8}"
        try:
            results[folder] = results.get(folder) or export(ours.model, to=to, out=folder, int8=int8)
        except diptych.InputError as error:
            print(f"|{title}|{error}||||")
            continue
        theirs = Batched(reader(folder), batch)
        cosines = [(getattr(theirs, f"embed_{kind}")(samples[kind]) * expected[kind]).sum(1) for kind in samples]
        print(f"|{title}|{'|'.join(f'{values.min():.5f}|{values.mean():.5f}' for values in cosines)}|", flush=True)
        if to == "onnx":
            graphs[title] = theirs, results[folder]["bytes"]
    return graphs


def rates(models: dict[str, Batched], kind: str, items: list[Any], rounds: int) -> dict[str, float]:
    """Items a second, at each model's best. The models take turns, so that a busy moment hits them alike."""
    best = dict.fromkeys(models, 0.0)
    for _ in range(rounds):
        for title, model in models.items():
            began = time.perf_counter()
            getattr(model, f"embed_{kind}")(items)
            best[title] = max(best[title], len(items) / (time.perf_counter() - began))
    return best


def recall(model: Batched, dataset: Dataset) -> float:
    scores = score_retrieval(model, dataset, model.embed_images(dataset.images), "any-match")
    return scores.values["text_to_image_r1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("table", help="images and captions, such as Flickr8k's test set")
    parser.add_argument("--sample", type=int, default=32, help="images, and captions, for parity and speed")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    dataset = read_dataset(arguments.table, DataOptions())
    captions = list(dict.fromkeys(sample.caption for sample in dataset.samples if sample.caption))
    image_refs = [open_image(image) for image in dataset.images[: arguments.sample]]
    samples = {"images": image_refs, "texts": captions[: arguments.sample]}
    ours = Batched(diptych.load(arguments.model, device="cpu", precision="fp32"), arguments.batch)
    our_bytes = sum(parameter.nbytes for parameter in ours.model.model.parameters())
    entries = {"Diptych fp32": (ours, our_bytes)}
    if (fastest := diptych.load(arguments.model, device="cpu")).runtime.precision != "fp32":
        entries[f"Diptych {fastest.runtime.precision}"] = Batched(fastest, arguments.batch), our_bytes
    with tempfile.TemporaryDirectory() as scratch:
        entries |= print_parity(ours, samples, Path(scratch), arguments.batch)
        models = {title: model for title, (model, _) in entries.items()}
        images, texts = (rates(models, kind, items, arguments.rounds) for kind, items in samples.items())
        print(
            f"\nOn the CPU with {torch.get_num_threads()} threads, in batches of {arguments.batch}, best of "
            f"{arguments.rounds}. Recall is among {len(dataset.images):,} images.\n"
        )
        print("|Model|Bytes|Images/s|Texts/s|Text-to-image R@1|\n|-|-|-|-|-|")
        for title, (model, size) in entries.items():
            print(f"|{title}|{size:,}|{images[title]:.1f}|{texts[title]:.1f}|{recall(model, dataset):.1f}|", flush=True)


if __name__ == "__main__":
    main()
