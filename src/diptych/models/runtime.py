"""Which device computes, and in which precision. Weights stay in fp32 throughout."""

import contextlib
import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from diptych.data.workers import count_neighbours
from diptych.errors import InputError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's names for two settings of malloc


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str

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
        if self.device.type != "cuda":
            yield
            return
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)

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
        return total // count_neighbours()

    def peak_memory(self) -> int:
        """The most bytes that this process has held on the device."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        if self.device.type == "mps":
            return torch.mps.driver_allocated_memory()
        if platform.system() == "Windows":
            return int(getattr(psutil.Process().memory_info(), "peak_wset", 0))
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def choose_runtime(device: str | None = None, precision: str | None = None) -> Runtime:
    """None, or `auto`, takes the fastest that this machine has."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kinds = [kind for kind, present in available.items() if present]
    device = kinds[0] if device in (None, "auto") else device
    if device not in kinds:
        raise InputError(f"--device {device} is not available. This machine has: {', '.join(kinds)}.")
    precision = _fastest_precision(device) if precision in (None, "auto") else precision
    if precision not in _DTYPES:
        raise InputError(f"Unknown --precision '{precision}'. Choose from: auto, {', '.join(_DTYPES)}.")
    # With its number, a GPU is the same in every thread.
    return Runtime(torch.device(f"cuda:{torch.cuda.current_device()}" if device == "cuda" else device), precision)


def keep_freed_memory() -> None:
    """Let glibc reuse large blocks. By default it unmaps each, and the next tensor faults every page in again.

    This acts on the whole process, so the commands call it and `load` does not.
    """
    # oneDNN keeps a bf16 kernel of about 0.5 MB for each shape, and by default 1,024 of them.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "256")
    if platform.libc_ver()[0] == "glibc":
        malloc = ctypes.CDLL(None)
        malloc.mallopt(_M_MMAP_MAX, 0)
        malloc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """After a model is dropped."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _fastest_precision(device: str) -> str:
    if device == "cuda":
        # Ampere brought bf16, and Volta fast fp16.
        major = torch.cuda.get_device_capability()[0]
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    return "bf16" if device == "cpu" and _cpu_has_bf16() else "fp32"


def _cpu_has_bf16() -> bool:
    """Without instructions for it, bf16 is emulated, and many times slower than fp32."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
