"""Opening a graph in ONNX Runtime, on the CPU and within this process's thread limit. Imports no torch."""

import os
from pathlib import Path
from typing import Any

import psutil

from diptych.data.workers import count_cores, local_world_size
from diptych.errors import InputError, first_line, require_extra
from diptych.files import text_path

PROVIDERS = ["CPUExecutionProvider"]


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return require_extra("onnxruntime", "onnx")


def count_threads() -> int:
    """By itself, ONNX Runtime ignores both OMP_NUM_THREADS and the cores that the process is confined to."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    cores = min(count_cores(), psutil.cpu_count(logical=False) or count_cores())
    return max(1, cores // local_world_size())


def open_session(path: Path, may_overflow: bool) -> Any:
    """`may_overflow` is for int8 weights whose products overflow on x86 processors without VNNI."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = count_threads()
    # Between runs, the cores are needed for decoding images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if may_overflow:
        options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        return onnxruntime.InferenceSession(os.fspath(text_path(path)), options, providers=PROVIDERS)
    except MemoryError:
        raise
    except Exception as error:  # Its errors have no base class of their own.
        raise InputError(f"ONNX Runtime cannot open {path}: {first_line(error)}") from error
