"""Parquet files, and Hugging Face `datasets` objects. Both can hold the images themselves."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from diptych.data.tables.table import Record, Table
from diptych.errors import InputError, first_line

_ROWS_AT_ONCE = 8192
_IMAGES_AT_ONCE = 64

Batches = Callable[[list[str], int], Iterator[Any]]  # given columns and a size, Arrow batches or tables


def read_parquet(path: Path) -> Table:
    def batches(columns: list[str], size: int) -> Iterator[Any]:
        with _opened(path) as file:
            parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from parquet.iter_batches(size, columns=columns, use_threads=False)

    with _opened(path) as file:
        return _table(pq.read_schema(file), batches, "Parquet")


def read_hub_dataset(dataset: Any) -> Table:
    """In Arrow's format, `datasets` hands images over as they are stored, without decoding them."""
    arrow = dataset.with_format("arrow")
    if dataset.features is not None:
        schema = dataset.features.arrow_schema
    elif (first := next(iter(arrow.iter(1)), None)) is not None:
        schema = first.schema
    else:
        raise InputError("The dataset is empty.")
    return _table(schema, lambda columns, size: arrow.select_columns(columns).iter(size), "a Hugging Face dataset")


def _table(schema: pa.Schema, batches: Batches, description: str) -> Table:
    class_names = _class_names(schema)
    images = tuple(field.name for field in schema if _holds_images(field.type))

    def select(places: Sequence[int]) -> Iterator[Record]:
        names = [schema.names[place] for place in places]
        has_bytes = any("binary" in str(schema.field(name).type) for name in names)  # at any depth
        number = 0
        for batch in batches(list(dict.fromkeys(names)), _IMAGES_AT_ONCE if has_bytes else _ROWS_AT_ONCE):
            columns = [_named(batch.column(name).to_pylist(), class_names.get(name)) for name in names]
            yield from enumerate(zip(*columns, strict=True), start=number + 1)
            number += batch.num_rows

    return Table(schema.names, select, description, "row", images)


def _holds_images(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind)) and {field.name for field in kind} == {"bytes", "path"}


def _class_names(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """`datasets` stores a class as a number, and the names in the schema."""
    names = {}
    with suppress(KeyError, ValueError, TypeError, AttributeError, RecursionError):
        for column, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if inner.get("_type") == "ClassLabel":
                names[column] = dict(enumerate(inner["names"]))
    return names


def _named(cells: list[Any], names: Mapping[int, str] | None) -> list[Any]:
    if names is None:
        return cells
    return [_named(cell, names) if isinstance(cell, list) else names.get(cell) for cell in cells]


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    """Arrow itself cannot open a file whose name is not UTF-8."""
    try:
        with path.open("rb") as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}") from error
