"""SigLIP's image tower in int8, beside floats and beside other libraries' own int8. Prints Markdown.

    python benchmarks/int8.py flickr8k/val.csv

All embed the same files in batches of 8, in turns, each in a process of its own. OpenVINO takes part if `openvino` and
`nncf` are installed. Install those with `--no-deps`, since they would bring a telemetry package along.
"""

import argparse
import importlib.util
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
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
HAS_VNNI = any("vnni" in name and has for name, has in torch.cpu.get_capabilities().items())  # or else 7-bit weights
Embed = Callable[[list[Path]], np.ndarray]
_contender: list[Embed] = []  # of this process


def pixels_of(files: list[Path]) -> np.ndarray:
    """As SigLIP's processor resizes them."""
    return np.stack([Image.open(file).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC) for file in files])


def with_diptych(model: object, precision: str | None = None) -> Embed:
    return diptych.load(str(model), device="cpu", precision=precision).embed_images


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


def with_onnx_runtime(graph: Path) -> Embed:
    from onnxruntime.quantization import quantize_dynamic

    quantised = graph.with_name("dynamic.onnx")
    quantize_dynamic(graph, quantised, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=not HAS_VNNI)
    session = open_session(quantised, False)
    return lambda files: session.run(None, {"pixels": pixels_of(files)})[0]


def with_openvino(graph: Path, calibration: list[Path]) -> Embed:
    import nncf
    import openvino

    core = openvino.Core()
    model = core.read_model(graph)
    samples = nncf.Dataset([pixels_of([file]) for file in calibration])
    overflow_fix = nncf.OverflowFix.DISABLE if HAS_VNNI else nncf.OverflowFix.ENABLE
    model = nncf.quantize(
        model,
        samples,
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(calibration),
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
    )
    model.reshape([BATCH, 224, 224, 3])
    compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()})
    return lambda files: compiled(pixels_of(files))[0]


def start(make: Callable[[], Embed]) -> None:
    keep_freed_memory()
    _contender.append(make())


def timed(files: list[Path]) -> tuple[float, np.ndarray]:
    began = time.perf_counter()
    embeddings = [_contender[0](files[first : first + BATCH]) for first in range(0, len(files), BATCH)]
    return len(files) / (time.perf_counter() - began), np.concatenate(embeddings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compiled", action="store_true", help="compile Transformers' layers")
    parser.add_argument("--shrunk", action="append", default=[], help="a model that `shrink` has made from SigLIP")
    arguments = parser.parse_args()
    photos: list[Any] = [image.location for image in read_dataset(arguments.table, DataOptions()).capped(48).images]
    files = photos[:16]
    exact = diptych.load(SIGLIP, device="cpu", precision="fp32")
    precision = choose_runtime("cpu").precision
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for int8 in (False, True):
            diptych.export(exact, to="onnx", out=folder / str(int8), int8=int8, tower="image")
        graph = folder / "False/image.onnx"
        makers = {
            "Diptych, int8": partial(with_diptych, SIGLIP, "int8"),
            f"Diptych, {precision}": partial(with_diptych, SIGLIP),
            f"Transformers, {precision}": partial(with_transformers, arguments.compiled),
            "Diptych's ONNX export, int8": partial(with_diptych, folder / "True"),
            "ONNX Runtime's dynamic int8": partial(with_onnx_runtime, graph),
        }
        if importlib.util.find_spec("nncf"):
            makers["OpenVINO's int8"] = partial(with_openvino, graph, photos[16:])
        makers |= {name: partial(with_diptych, name) for name in arguments.shrunk}
        context = multiprocessing.get_context("spawn")
        processes = {name: ProcessPoolExecutor(1, context, start, (make,)) for name, make in makers.items()}
        expected = exact.embed_images(files)
        first_turns = {name: process.submit(timed, files) for name, process in processes.items()}
        cosines = {name: (turn.result()[1] * expected).sum(1).mean() for name, turn in first_turns.items()}
        speeds: dict[str, list[float]] = {name: [] for name in processes}
        for _ in range(arguments.rounds):
            for name, process in processes.items():
                time.sleep(0.3)  # The last library's threads still spin.
                speeds[name].append(process.submit(timed, files).result()[0])
    print("|Run by|Images a second|Diptych's int8 is faster by|Cosine to fp32|\n|-|-|-|-|")
    for name, own in speeds.items():
        print(f"|{name}|{statistics.median(own):.1f}|{ratio_of(speeds['Diptych, int8'], own)}|{cosines[name]:.4f}|")


if __name__ == "__main__":
    main()
