"""SigLIP's image tower in int8, beside floats and beside other libraries' own int8. Prints Markdown.

    python benchmarks/int8.py flickr8k/val.csv

All embed the same files in batches of 8, in turns. OpenVINO takes part if `openvino` and `nncf` are installed. Install
those with `--no-deps`, since they would bring a telemetry package along.
"""

import argparse
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from measuring import ratio_of
from PIL import Image

import diptych
from diptych.allocator import keep_freed_memory
from diptych.data.config import DataOptions
from diptych.data.reading import read_dataset
from diptych.exporters.onnx_sessions import open_session
from diptych.models.config import SIGLIP
from diptych.models.runtime import choose_runtime

BATCH = 8
Embed = Callable[[list[Path]], np.ndarray]


def with_transformers(compiled: bool) -> Embed:
    dtype = choose_runtime("cpu").dtype
    attention = "sdpa" if dtype == torch.float32 else "eager"
    model = transformers.SiglipVisionModel.from_pretrained(SIGLIP, dtype=dtype, attn_implementation=attention)
    processor = transformers.AutoProcessor.from_pretrained(SIGLIP)
    for module in model.modules() if compiled else ():
        if type(module).__name__ == "SiglipEncoderLayer":
            module.compile()

    @torch.inference_mode()
    def embed(files: list[Path]) -> np.ndarray:
        pixels = processor(images=list(map(Image.open, files)), return_tensors="pt").to(dtype)
        return torch.nn.functional.normalize(model(**pixels).pooler_output.float()).numpy()

    return embed


def with_onnx_runtime(graph: Path, pixels_of: Embed) -> Embed:
    from onnxruntime.quantization import quantize_dynamic

    quantised = graph.with_name("dynamic.onnx")
    has_vnni = any("vnni" in name and has for name, has in torch.cpu.get_capabilities().items())
    quantize_dynamic(graph, quantised, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=not has_vnni)
    session = open_session(quantised, False)
    return lambda files: session.run(None, {"pixels": pixels_of(files)})[0]


def with_openvino(graph: Path, pixels_of: Embed, calibration: list[Path]) -> Embed:
    import nncf
    import openvino

    core = openvino.Core()
    model = core.read_model(graph)
    samples = nncf.Dataset([pixels_of([file]) for file in calibration])
    model = nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(calibration))
    model.reshape([BATCH, 224, 224, 3])
    compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()})
    return lambda files: compiled(pixels_of(files))[0]


def in_batches(embed: Embed, files: list[Path]) -> np.ndarray:
    return np.concatenate([embed(files[start : start + BATCH]) for start in range(0, len(files), BATCH)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compiled", action="store_true", help="compile Transformers' layers")
    parser.add_argument("--shrunk", action="append", default=[], help="a model that `shrink` has made from SigLIP")
    arguments = parser.parse_args()
    keep_freed_memory()
    photos: list[Any] = [image.location for image in read_dataset(arguments.table, DataOptions()).capped(48).images]
    files = photos[:16]
    exact = diptych.load(SIGLIP, device="cpu", precision="fp32")
    precision = choose_runtime("cpu").precision

    def pixels_of(some: list[Path]) -> np.ndarray:
        return exact.load_images(some).pixels.numpy()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for int8 in (False, True):
            diptych.export(exact, to="onnx", out=folder / str(int8), int8=int8, tower="image")
        graph = folder / "False/image.onnx"
        contenders: dict[str, Embed] = {
            "Diptych, int8": diptych.load(SIGLIP, device="cpu", precision="int8").embed_images,
            f"Diptych, {precision}": diptych.load(SIGLIP, device="cpu").embed_images,
            f"Transformers, {precision}": partial(in_batches, with_transformers(arguments.compiled)),
            "Diptych's ONNX export, int8": diptych.load(folder / "True").embed_images,
            "ONNX Runtime's dynamic int8": partial(in_batches, with_onnx_runtime(graph, pixels_of)),
        }
        if importlib.util.find_spec("nncf"):
            contenders["OpenVINO's int8"] = partial(in_batches, with_openvino(graph, pixels_of, photos[16:]))
        contenders |= {name: diptych.load(name, device="cpu").embed_images for name in arguments.shrunk}
        expected = exact.embed_images(files)
        cosines = {name: (embed(files) * expected).sum(1).mean() for name, embed in contenders.items()}
        speeds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(arguments.rounds):
            for name, embed in contenders.items():
                time.sleep(0.2)  # The last library's threads still spin.
                began = time.perf_counter()
                embed(files)
                speeds[name].append(len(files) / (time.perf_counter() - began))
    print("|Run by|Images a second|Diptych's int8 is faster by|Cosine to fp32|\n|-|-|-|-|")
    for name, own in speeds.items():
        print(f"|{name}|{statistics.median(own):.1f}|{ratio_of(speeds['Diptych, int8'], own)}|{cosines[name]:.4f}|")


if __name__ == "__main__":
    main()
