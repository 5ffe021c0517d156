"""Embeddings on disk: Parquet with a source for each row, or `.npy` beside a list of the sources."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from diptych.console import printable
from diptych.errors import InputError
from diptych.files import read_json, staged, write_json

FORMAT_VERSION = 1
_FORMAT = "diptych-embeddings"
Blocks = Iterable[NDArray[np.float32]]


def check_target(path: Path) -> None:
    """Earlier embeddings of ours may be replaced, and nothing else."""
    if path.suffix.lower() not in (".parquet", ".npy"):
        raise InputError(f"--out {path} must end in .parquet or .npy.")
    is_parquet = path.suffix.lower() == ".parquet"
    for file in [path] if is_parquet else [path, _sources_file(path)]:
        if file.exists() and not _is_ours(path, is_parquet):
            raise InputError(f"{file} exists, and Diptych did not write it. Move it, or give another --out.")


def write_vectors(path: Path, sources: Sequence[str], blocks: Blocks, width: int, kind: str) -> list[Path]:
    """Write block by block, and return the files."""
    # A file name that is not valid in any encoding is stored in an escaped form.
    sources = [
        source if source.encode(errors="replace").decode() == source else printable(source) for source in sources
    ]
    header = {"format": _FORMAT, "format_version": FORMAT_VERSION, "kind": kind}
    if path.suffix.lower() == ".parquet":
        _write_parquet(path, sources, blocks, width, header)
        return [path]
    with staged(path) as draft:
        with draft.open("wb") as file:
            shape = {"descr": "<f4", "fortran_order": False, "shape": (len(sources), width)}
            np.lib.format.write_array_header_1_0(file, shape)
            for block in blocks:
                file.write(block.astype("<f4").tobytes())
        write_json(_sources_file(path), header | {"width": width, "sources": sources})
    return [path, _sources_file(path)]


def _write_parquet(path: Path, sources: Sequence[str], blocks: Blocks, width: int, header: dict[str, Any]) -> None:
    columns = [("source", pa.string()), ("embedding", pa.list_(pa.float32(), width))]
    schema = pa.schema(columns, metadata={"diptych": json.dumps(header)})
    done = 0
    with staged(path) as draft, pq.ParquetWriter(draft, schema) as writer:
        for block in blocks:
            vectors = pa.FixedSizeListArray.from_arrays(block.ravel(), width)
            writer.write_table(pa.table([sources[done : done + len(block)], vectors], schema=schema))
            done += len(block)


def _sources_file(path: Path) -> Path:
    return path.with_suffix(".sources.json")


def _is_ours(path: Path, is_parquet: bool) -> bool:
    with suppress(OSError, ValueError, pa.ArrowException):
        if is_parquet:
            schema = pq.read_schema(path)
            # Arrow keeps metadata when a user adds columns and saves the table again.
            return b"diptych" in (schema.metadata or {}) and schema.names == ["source", "embedding"]
        listed = read_json(_sources_file(path))
        shape = len(listed.get("sources", [])), listed.get("width")
        return listed.get("format") == _FORMAT and (not path.exists() or np.load(path, mmap_mode="r").shape == shape)
    return False
