"""An index without a query: its images in the order of their paths, and all of their embeddings."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diptych.indexing.schema import ROWS_AT_ONCE
from diptych.indexing.store import Hit, Index, hits_at
from diptych.metrics.ranks import Embeddings


@dataclass(frozen=True, eq=False)
class EmbeddedImages:
    """Each content once, in the order of the keys, which has nothing to do with folders or classes."""

    keys: list[str]
    embeddings: Embeddings

    @cached_property
    def places(self) -> dict[str, int]:
        return {key: place for place, key in enumerate(self.keys)}


class Browser:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._guard = threading.Lock()
        self._embedded: tuple[int, EmbeddedImages] | None = None  # with its table's version

    def page(
        self, offset: int, top: int, where: Sequence[str] = (), among: Collection[str] | None = None
    ) -> tuple[list[Hit], int]:
        """With the number of images that pass. `among` are keys."""
        with self._index.reading(where) as (table, query):
            rows = query.select(["image", "key"]).with_row_id(True).to_arrow()
            rows = rows if among is None else _with_keys(rows, among)
            keys = pc.unique(rows.sort_by([("image", "ascending"), ("key", "ascending")])["key"])
            return _hits(table, rows, keys[offset : offset + top].to_pylist()), len(keys)

    def hits(self, keys: Sequence[str]) -> list[Hit]:
        """Of those that the index has, in their order."""
        with self._index.reading() as (table, query):
            return _hits(table, query.select(["key"]).with_row_id(True).to_arrow(), keys)

    def embedded(self) -> EmbeddedImages:
        """Kept in memory until the index changes."""
        with self._guard, self._index.reading() as (table, query):
            if self._embedded is None or self._embedded[0] != table.version:
                self._embedded = None
                keys = pc.unique(query.select(["key"]).to_arrow()["key"]).sort().to_pylist()
                embedded = EmbeddedImages(keys, np.empty((len(keys), self._index.manifest.width), np.float32))
                for batch in query.select(["key", "vector"]).to_batches(ROWS_AT_ONCE):
                    places = [embedded.places[key] for key in batch["key"].to_pylist()]
                    embedded.embeddings[places] = batch["vector"].flatten().to_numpy().reshape(len(places), -1)
                self._embedded = table.version, embedded
            return self._embedded[1]


def _with_keys(rows: pa.Table, keys: Collection[str]) -> pa.Table:
    return rows.filter(pc.is_in(rows["key"], pa.array(list(keys), pa.string())))


def _hits(table: Any, rows: pa.Table, keys: Sequence[str]) -> list[Hit]:
    by_key = {hit.key: hit for hit in hits_at(table, _with_keys(rows, keys)["_rowid"].to_pylist())}
    return [by_key[key] for key in keys if key in by_key]
