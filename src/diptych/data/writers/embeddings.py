"""Embeddings on disk: Parquet with the names of each row, or `.npy` beside a file of those names."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from diptych.console import printable
from diptych.errors import InputError, first_line
from diptych.files import check_version, is_text, read_json, staged, write_json

FORMAT_VERSION = 2
_FORMAT = "diptych-embeddings"
_COLUMNS = ["source", "embedding", "image", "id"]  # the last two for images
_TEXT_COLUMNS = ("source", "text", "caption", "sentence")
Names = Mapping[str, Sequence[str]]  # by column
Blocks = Iterable[NDArray[np.float32]]


def check_target(path: Path) -> None:
    """Earlier embeddings of ours may be replaced, and nothing else."""
    if path.suffix.lower() not in (".parquet", ".npy"):
        raise InputError(f"--out {path} must end in .parquet or .npy.")
    is_parquet = path.suffix.lower() == ".parquet"
    for file in [path] if is_parquet else [path, _sources_file(path)]:
        if file.exists() and not _is_ours(path, is_parquet):
            raise InputError(f"{file} exists, and Diptych did not write it. Move it, or give another --out.")


def write_embeddings(path: Path, names: Names, blocks: Blocks, width: int, kind: str) -> list[Path]:
    """Write block by block, and return the files."""
    header = {"format": _FORMAT, "format_version": FORMAT_VERSION, "kind": kind}
    if path.suffix.lower() == ".parquet":
        _write_parquet(path, names, blocks, width, header)
        return [path]
    with staged(path) as draft, staged(_sources_file(path)) as listing:
        with draft.open("wb") as file:
            shape = {"descr": "<f4", "fortran_order": False, "shape": (len(names["source"]), width)}
            np.lib.format.write_array_header_1_0(file, shape)
            for block in blocks:
                file.write(block.astype("<f4").tobytes())
        write_json(listing, header | {"width": width} | {f"{column}s": values for column, values in names.items()})
        # Two files cannot be replaced at once, and old embeddings must never stand beside new names.
        path.unlink(missing_ok=True)
    return [path, _sources_file(path)]


def read_text_embeddings(path: Path) -> tuple[list[str], NDArray[np.floating]]:
    """The texts and their embeddings [n,E], as `write_embeddings` or a user's own code has stored them."""
    if path.suffix.lower() not in (".parquet", ".npy"):
        raise InputError(f"{path} must end in .parquet or .npy.")
    try:
        texts, embeddings = _read_parquet(path) if path.suffix.lower() == ".parquet" else _read_npy(path)
        if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
            raise ValueError("not every row has a text")
        if embeddings.ndim != 2 or embeddings.dtype.kind != "f" or len(embeddings) != len(texts):
            raise ValueError(f"it needs a row of floating-point numbers for each of its {len(texts):,} texts")
    except (OSError, ValueError, EOFError, pa.ArrowException) as error:
        raise InputError(f"Cannot read the embeddings in {path}: {first_line(error)}") from error
    return texts, embeddings


def _read_npy(path: Path) -> tuple[Any, NDArray[Any]]:
    embeddings = np.lib.format.open_memmap(path, "r")
    if not (listing := _sources_file(path)).is_file():
        raise ValueError(f"""its texts belong in {listing.name}, as {{"sources": ["first text", ...]}}""")
    header = read_json(listing)
    check_version(header.get("format_version", 1), FORMAT_VERSION, listing)
    return header.get("sources"), np.asarray(embeddings)


def _read_parquet(path: Path) -> tuple[Any, NDArray[Any]]:
    with path.open("rb") as file:
        table = pq.read_table(file)
    header = json.loads((table.schema.metadata or {}).get(b"diptych", "{}"))
    check_version(header.get("format_version", 1), FORMAT_VERSION, path)
    named = [name for name in _TEXT_COLUMNS if name in table.column_names]
    if len(named) != 1 or "embedding" not in table.column_names:
        raise ValueError(f"it needs the column embedding, and just one of {', '.join(_TEXT_COLUMNS)}")
    rows = table["embedding"].to_numpy()
    return table[named[0]].to_pylist(), np.stack(rows)


def _write_parquet(path: Path, names: Names, blocks: Blocks, width: int, header: dict[str, Any]) -> None:
    kinds = dict.fromkeys(names, pa.string()) | {"embedding": pa.list_(pa.float32(), width)}
    columns = [(column, kinds[column]) for column in _COLUMNS if column in kinds]
    schema = pa.schema(columns, metadata={"diptych": json.dumps(header)})
    done = 0
    with staged(path) as draft, draft.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for block in blocks:
            rows = slice(done, done + len(block))
            done += len(block)
            # Parquet holds only UTF-8, so the other bytes of a file's name are escaped.
            cells = {
                column: [name if is_text(name) else printable(name) for name in values[rows]]
                for column, values in names.items()
            }
            embeddings = pa.FixedSizeListArray.from_arrays(block.ravel(), width)
            writer.write_table(pa.table({**cells, "embedding": embeddings}, schema=schema))


def _sources_file(path: Path) -> Path:
    return path.with_suffix(".sources.json")


def _is_ours(path: Path, is_parquet: bool) -> bool:
    header: dict[str, Any] = {}
    is_unchanged = False
    with suppress(OSError, ValueError, pa.ArrowException):
        if is_parquet:
            with path.open("rb") as file:
                schema = pq.read_schema(file)
            header = json.loads((schema.metadata or {}).get(b"diptych", "{}"))
            # Arrow keeps metadata when a user adds columns and saves the table again.
            is_unchanged = schema.names in (_COLUMNS, _COLUMNS[:2])
        else:
            header = read_json(_sources_file(path))
            shape = len(header.get("sources", [])), header.get("width")
            is_unchanged = not path.exists() or np.load(path, mmap_mode="r").shape == shape
    if header.get("format") != _FORMAT:
        return False
    check_version(header.get("format_version"), FORMAT_VERSION, path)
    return is_unchanged
