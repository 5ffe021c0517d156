"""A machine's versions, devices and speed."""

import platform
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from diptych.commands.checkup.made_up import write_tables
from diptych.console import counted, format_bytes
from diptych.data.workers import count_cores
from diptych.engine.timing import seconds_per_call, seconds_per_step
from diptych.methods import METHODS
from diptych.models.devices import cuda_obstacle
from diptych.models.runtime import Runtime

_PACKAGES = "diptych torch triton transformers tokenizers numpy pillow av lancedb diffusers onnxruntime".split()
_ARCH = "B/32"
_BATCHES = {"cpu": 8, "mps": 32, "cuda": 256}
_MATRIX_SIDES = {"cpu": 1024, "mps": 2048, "cuda": 8192}


def versions() -> dict[str, str]:
    installed = {"system": platform.platform(), "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            installed[name] = metadata.version(name)
    builds = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    return installed | {name: version for name, version in builds.items() if version}


def devices() -> list[str]:
    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    kernels = torch.backends.cpu.get_cpu_capability()
    memory = format_bytes(psutil.virtual_memory().total)
    lines = [f"cpu: {cpu}, {counted(count_cores(), 'core')}, {kernels}, {memory}"]
    for number in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(number)
        lines.append(f"cuda:{number}: {gpu.name}, capability {gpu.major}.{gpu.minor}, {format_bytes(gpu.total_memory)}")
    if torch.backends.mps.is_available():
        lines.append("mps: Apple's GPU")
    return lines


def gpu_check() -> list[dict[str, Any]]:
    obstacle = cuda_obstacle()
    return [{"name": "the GPU can be used", "ok": False, "detail": obstacle}] if obstacle else []


def measure_speed(folder: Path, runtime: Runtime) -> dict[str, Any]:
    """Time the device alone, on a single batch that is already decoded."""
    batch_size = _BATCHES[runtime.device.type]
    captions = write_tables(folder, batch_size, 224)
    task = next(iter(METHODS.values())).checks.timed_task(folder / "pairs.csv", captions, _ARCH, runtime)
    encoder = task.encoder
    images = task.inventory.images
    step_seconds = seconds_per_step(task, task.batch(0, task.phases(100, 0)[0]), task.options, runtime)
    encoder.model.eval().requires_grad_(False)
    pixels = encoder.image_runner.fetch([None] * batch_size, lambda _: encoder.load_images(images))
    side = _MATRIX_SIDES[runtime.device.type]
    matrix = torch.ones(side, side, device=runtime.device, dtype=runtime.dtype) / side
    with torch.no_grad():
        embed_seconds = _warm_seconds(lambda: encoder.image_runner.compute(pixels), runtime)
        matmul_seconds = _warm_seconds(lambda: matrix @ matrix, runtime)
    return {
        "arch": _ARCH,
        "batch_size": batch_size,
        "trained_pairs_per_second": round(batch_size / step_seconds, 2),
        "embedded_images_per_second": round(batch_size / embed_seconds, 2),
        "gflops": round(2 * side**3 / matmul_seconds / 1e9, 1),
    }


def _warm_seconds(call: Callable[[], object], runtime: Runtime) -> float:
    call()
    runtime.synchronize()
    return seconds_per_call(call, runtime)
