"""The rows of an index's table, and those of format 1 in today's form."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from diptych.data.media.raster import DECODING_VERSION, FIRST_DECODING
from diptych.indexing.cells import Typed, texts_in, type_cells
from diptych.indexing.entries import Entry
from diptych.indexing.filters import StoredNames
from diptych.indexing.manifest import Manifest
from diptych.metrics.ranks import Embeddings

UNKNOWN_SOURCE = ""
ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Embedded:
    key: str
    embedding: Embeddings
    copy: bytes | None = None


def schema_of(width: int, columns: Sequence[str] = ()) -> pa.Schema:
    """A file's name need not be text. `decoding` is the version under which the embedding is known to be right."""
    fixed = [("vector", pa.list_(pa.float32(), width)), ("image", pa.binary()), ("copy", pa.binary())]
    fixed += [(name, pa.string()) for name in ("id", "stamp", "key", "cells")]
    fixed += [("source", pa.binary()), ("run", pa.int64()), ("decoding", pa.int64()), ("hidden", pa.bool_())]
    return pa.schema([*fixed, *fields_for(columns)])


def fields_for(columns: Sequence[str]) -> list[tuple[str, pa.DataType]]:
    kinds = pa.list_(pa.string()), pa.float64(), pa.string()
    return [pair for column in columns for pair in zip(StoredNames.of(column), kinds, strict=True)]


def is_of_format_1(schema: pa.Schema) -> bool:
    return "source" not in schema.names


def table_of(rows: Sequence[tuple[Entry, Embedded]], schema: pa.Schema, manifest: Manifest) -> pa.Table:
    entries = [entry for entry, _ in rows]
    embeddings = np.stack([embedded.embedding for _, embedded in rows]).astype(np.float32, copy=False)
    values: dict[str, Any] = {
        "vector": pa.FixedSizeListArray.from_arrays(embeddings.ravel(), embeddings.shape[1]),
        "image": [os.fsencode(entry.image) for entry in entries],
        "copy": [embedded.copy for _, embedded in rows],
        "id": [entry.id for entry in entries],
        "stamp": [entry.stamp for entry in entries],
        "key": [embedded.key for _, embedded in rows],
        "cells": [json.dumps(entry.cells) for entry in entries],
        "source": [os.fsencode(entry.source) for entry in entries],
        **_alike(len(rows), run=manifest.runs, decoding=DECODING_VERSION, hidden=False),
    }
    for column in manifest.columns:
        cells = [entry.cells.get(column) for entry in entries]
        typed = [entry.typed.get(column) for entry in entries]
        values |= _stored(column, cells, typed)
    return pa.table({name: values.get(name, [None] * len(rows)) for name in schema.names}, schema)


def from_format_1(table: Any, manifest: Manifest) -> pa.RecordBatchReader:
    """Its rows did not know their source, and its cells had no types."""
    listed = table.search().select(["id", "cells"]).limit(None).to_arrow().to_pydict()
    cells = dict(zip(listed["id"], map(json.loads, listed["cells"]), strict=True))
    typed: dict[str, dict[str, Typed]] = {}
    for column in manifest.columns:
        ids = [row_id for row_id, row_cells in cells.items() if column in row_cells]
        typed[column] = dict(zip(ids, type_cells([cells[row_id][column] for row_id in ids]), strict=True))
    source = os.fsencode(manifest.sources[0] if len(manifest.sources) == 1 else UNKNOWN_SOURCE)
    schema = schema_of(manifest.width, manifest.columns)

    def batches() -> Iterator[pa.RecordBatch]:
        for batch in table.search().limit(None).to_batches(ROWS_AT_ONCE):
            ids = batch["id"].to_pylist()
            values = {name: batch[name] for name in batch.schema.names}
            values |= _alike(len(ids), source=source, run=0, decoding=FIRST_DECODING, hidden=False)
            for column, typed_by_id in typed.items():
                column_cells = [cells[row_id].get(column) for row_id in ids]
                values |= _stored(column, column_cells, list(map(typed_by_id.get, ids)))
            yield pa.record_batch({name: values[name] for name in schema.names}, schema=schema)

    return pa.RecordBatchReader.from_batches(schema, batches())


def _alike(count: int, **values: Any) -> dict[str, list[Any]]:
    return {name: [value] * count for name, value in values.items()}


def _stored(column: str, cells: Sequence[Any], typed: Sequence[Typed | None]) -> Mapping[str, list[Any]]:
    """A row that lacks the column has no form."""
    names = StoredNames.of(column)
    return {
        names.texts: [texts_in(cell) or None for cell in cells],
        names.number: [None if cell is None else cell.value for cell in typed],
        names.form: [None if cell is None else cell.form for cell in typed],
    }
