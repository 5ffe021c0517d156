"""How much freed memory the process keeps."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# glibc's names for two parameters of malloc
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_MADV_PAGEOUT = 21


def keep_freed_memory() -> None:
    """Let glibc reuse large blocks. By default it unmaps each, and the next tensor faults every page in again.

    This acts on the whole process, so only a process of our own calls it, and no Python function does.
    """
    # oneDNN keeps a bf16 kernel of about 0.5 MB for each shape, and by default 1,024 of them.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "256")
    if _is_glibc():
        malloc = ctypes.CDLL(None)
        malloc.mallopt(_M_MMAP_MAX, 0)
        malloc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """Give freed memory back to the system, as after a model is dropped."""
    gc.collect()
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def without_collecting() -> Iterator[None]:
    """For a short command that is mostly imports, whose objects the collector would scan again and again, and at exit.

    This too acts on the whole process.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def page_out(address: int, size: int) -> None:
    """Tell Linux that this part of a mapped file has been read. Its content stays as it is."""
    if _is_glibc():
        start = address - address % os.sysconf("SC_PAGE_SIZE")
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), _MADV_PAGEOUT)


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
