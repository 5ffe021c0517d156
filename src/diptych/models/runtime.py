"""Which device computes, and in which precision. Weights stay in fp32 throughout."""

import contextlib
import platform
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from diptych import console
from diptych.data.workers import local_world_size
from diptych.errors import InputError
from diptych.models import int8_products
from diptych.models.devices import cuda_obstacle, usable_devices, warn_of_idle_gpu

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str  # of all that is computed in floats
    int8: bool | None = False  # whether frozen blocks compute in int8; None leaves that to the model

    @property
    def offers_int8(self) -> bool:
        return self.device.type == "cpu" and int8_products.is_offered()

    @property
    def precision_option(self) -> str:
        """As --precision names it."""
        return "int8" if self.int8 else self.precision

    def with_int8(self, int8: bool | None) -> "Runtime":
        return replace(self, int8=int8)

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """A training step on a GPU may round the inputs of its fp32 products to TF32. Scoring does not."""
        matmul = torch.backends.cuda.matmul
        if self.device.type != "cuda" or (before := matmul.fp32_precision) == "tf32":
            yield
            return
        # Torch has an old and a new switch, and raises if they differ. Setting the old one sets both.
        matmul.allow_tf32 = True
        try:
            yield
        finally:
            matmul.allow_tf32 = False
            matmul.fp32_precision = before

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def memory(self) -> int:
        """The bytes that this process could use on the device."""
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        total = int(psutil.virtual_memory().total)
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))  # a container's limit
        return total // local_world_size()

    def peak_memory(self) -> int:
        """The most bytes that this process has held on the device."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        if self.device.type == "mps":
            return torch.mps.driver_allocated_memory()
        if platform.system() == "Windows":
            return int(getattr(psutil.Process().memory_info(), "peak_wset", 0))
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS, KiB elsewhere
        return peak if platform.system() == "Darwin" else peak * 1024


def choose_runtime(device: str | None = None, precision: str | None = None) -> Runtime:
    """None, or `auto`, takes the fastest that this machine has."""
    if device in (None, "auto"):
        device = usable_devices()[0]
        warn_of_idle_gpu()
    elif device == "cuda" and (obstacle := cuda_obstacle()):
        raise InputError(obstacle)
    elif device != "cpu" and device not in usable_devices():
        raise InputError(f"--device {device} is not available. This machine has: {', '.join(usable_devices())}.")
    assert device is not None
    if precision not in (None, "auto", "int8", *_DTYPES):
        raise InputError(f"Unknown --precision '{precision}'. Choose from: auto, {', '.join(_DTYPES)}, int8.")
    # With its number, a GPU is the same in every thread.
    numbered = torch.device(f"cuda:{torch.cuda.current_device()}" if device == "cuda" else device)
    if precision in _DTYPES:
        return Runtime(numbered, precision)
    runtime = Runtime(numbered, _fastest_precision(device))
    if precision != "int8":
        return runtime.with_int8(None) if device == "cpu" else runtime
    if not runtime.offers_int8:
        console.warn(f"int8 needs an x86 CPU with AVX2, and torch's oneDNN. This computes in {runtime.precision}.")
    return runtime.with_int8(runtime.offers_int8)


def _fastest_precision(device: str) -> str:
    if device == "cuda":
        # Ampere brought bf16, and Volta fast fp16.
        major = torch.cuda.get_device_capability()[0]
        if major >= 8:
            return "bf16"
        return "fp16" if major == 7 else "fp32"
    return "bf16" if device == "cpu" and _cpu_has_bf16() else "fp32"


def _cpu_has_bf16() -> bool:
    """Without instructions for it, bf16 is emulated, and many times slower than fp32."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
