"""Embedding from files and strings to unit embeddings: Diptych's Python API beside Transformers'.

Run as a program, this is one contender. It embeds the same items again and again.
"""

import argparse
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from measuring import best_attention
from peak import caption_flops, image_flops
from PIL import Image
from turns import Contender, race

import diptych
from diptych.models.config import SIGLIP
from diptych.models.runtime import Runtime, choose_runtime


def race_photos(pairs: list[tuple[Path, str]], folder: Path, runtime: Runtime, rounds: int, peak: float) -> None:
    count, batch = (32, 8) if runtime.device.type == "cpu" else (2048, 256)
    photos = list(dict.fromkeys(str(path) for path, _ in pairs))[:count]
    peers = {
        "Transformers": ["--batch", batch],
        "Transformers, eager attention": ["--batch", batch, "--attention", "eager"],
        "Transformers, compiled": ["--batch", batch, "--compiled"],
        "Transformers, eager attention, compiled": ["--batch", batch, "--attention", "eager", "--compiled"],
    }
    contenders = _contenders("images", SIGLIP, photos, peers, folder, runtime)
    most = peak / image_flops(16, 196, has_class_token=False)
    race("Embedding with SigLIP; photos", contenders, len(photos), 1, rounds, most)


def race_captions(pairs: list[tuple[Path, str]], folder: Path, runtime: Runtime, rounds: int, peak: float) -> None:
    count, batch = (1024, 64) if runtime.device.type == "cpu" else (16_384, 1024)
    captions = list(dict.fromkeys(text for _, text in pairs))[:count]
    by_length = ["--batch", batch, "--attention", best_attention(runtime.device.type, runtime.precision), "--sorted"]
    tokenizer = _write_clip(folder / "clip")
    peers = {
        "Transformers, padded to the longest": ["--batch", batch],
        "Transformers, eager attention": ["--batch", batch, "--attention", "eager"],
        "Transformers, sorted by length": by_length,
        "Transformers, sorted and compiled": [*by_length, "--compiled"],
    }
    contenders = _contenders("texts", folder / "clip", captions, peers, folder, runtime)
    most = peak / caption_flops(list(map(len, tokenizer(captions).input_ids)))
    race("Embedding with CLIP B/32; captions", contenders, len(captions), 1, rounds, most)


def _contenders(
    kind: str, model: object, items: list[str], peers: dict[str, list[object]], folder: Path, runtime: Runtime
) -> list[Contender]:
    (listed := folder / f"{kind}.json").write_text(json.dumps(items))
    command = [__file__, kind, model, listed, runtime.precision]
    return [
        Contender(name, [*command, *flags], folder / f"{kind}-{number}.log", "embedded all")
        for number, (name, flags) in enumerate(({"Diptych": []} | peers).items())
    ]


def _write_clip(folder: Path) -> transformers.CLIPTokenizer:
    """CLIP's real tokenizer, and random weights, which are as fast as real ones."""
    from open_clip import SimpleTokenizer

    simple, names = SimpleTokenizer(), {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    vocabulary = {names.get(token, token): number for token, number in simple.encoder.items()}
    tokenizer = transformers.CLIPTokenizer(vocabulary, list(simple.bpe_ranks), model_max_length=77)
    for part in (tokenizer, transformers.CLIPImageProcessor(), transformers.CLIPModel(transformers.CLIPConfig())):
        part.save_pretrained(folder)
    return tokenizer


def _with_transformers(arguments: argparse.Namespace) -> Callable[[list[str]], object]:
    """Its weights are in the working precision, which is faster than autocast."""
    runtime, processor = choose_runtime(None, arguments.precision), transformers.AutoProcessor
    model = transformers.AutoModel.from_pretrained(
        arguments.model, dtype=runtime.dtype, attn_implementation=arguments.attention
    ).to(runtime.device)
    is_text, processor = arguments.kind == "texts", processor.from_pretrained(arguments.model)
    for layer in (model.text_model if is_text else model.vision_model).encoder.layers if arguments.compiled else ():
        layer.compile(dynamic=is_text)

    def prepare(part: list[str]) -> transformers.BatchFeature:
        if is_text:
            return processor(text=part, padding=True, return_tensors="pt")
        return processor(images=list(map(Image.open, part)), return_tensors="pt").to(runtime.dtype)

    # On a CPU, loading ahead would only take the cores from the model.
    each = map if runtime.device.type == "cpu" else ThreadPoolExecutor(1 if is_text else 8).map
    features = model.get_text_features if is_text else model.get_image_features

    @torch.inference_mode()
    def embed(items: list[str]) -> torch.Tensor:
        if arguments.sorted:
            lengths = dict(zip(items, map(len, processor.tokenizer(items).input_ids), strict=True))
            items = sorted(items, key=lengths.get)
        parts = [items[start : start + arguments.batch] for start in range(0, len(items), arguments.batch)]
        embeddings = [features(**inputs.to(runtime.device)).pooler_output for inputs in each(prepare, parts)]
        return torch.nn.functional.normalize(torch.cat(embeddings).float()).cpu()

    return embed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("kind", "model", "items", "precision"):
        parser.add_argument(name)
    parser.add_argument("--batch", type=int, help="Transformers' batch. Without one, Diptych runs.")
    parser.add_argument("--attention", default="sdpa")
    parser.add_argument("--sorted", action="store_true")
    parser.add_argument("--compiled", action="store_true")
    arguments = parser.parse_args()
    if arguments.batch:
        embed = _with_transformers(arguments)
    else:
        embed = getattr(diptych.load(arguments.model, precision=arguments.precision), f"embed_{arguments.kind}")
    items = json.loads(Path(arguments.items).read_text())
    while True:
        embed(items)
        print("embedded all")


if __name__ == "__main__":
    main()
