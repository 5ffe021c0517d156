"""An index's rows in LanceDB, and searching them."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from diptych import console
from diptych.data.images import ImageLike, Picture
from diptych.data.rows import clean
from diptych.errors import InputError, first_line, require_extra
from diptych.files import digest
from diptych.indexing.entries import Entry
from diptych.indexing.filters import as_sql, number_in, stored_names
from diptych.indexing.manifest import MANIFEST_FILE, Manifest
from diptych.metrics.ranks import Vectors

FEWEST_FOR_CLUSTERS = 100_000  # rows; fewer are scanned in a tenth of a second
_TABLE = "pictures"
_ROWS_IN_A_CLUSTER = 1000
_SHARE_PROBED, _FEWEST_PROBED, _REFINED = 0.05, 16, 100
_IDS_AT_ONCE, _COPIES_LOOKED_UP = 5000, 16
_OF_A_HIT = ("image", "key", "cells", "copy")
_KEPT_FOR_READERS = timedelta(minutes=10)  # Another process may still be reading an earlier version.


@dataclass(frozen=True)
class Hit:
    image: str
    score: float
    key: str  # of its content, when it was indexed
    columns: dict[str, Any]
    copy: bytes | None = field(repr=False)  # of a picture that is no file of its own

    @property
    def picture(self) -> ImageLike:
        return Path(self.image) if self.copy is None else Picture(self.image, self.copy, digest(self.copy))


@dataclass(frozen=True)
class Embedded:
    key: str
    vector: Vectors
    copy: bytes | None = None


class Index:
    def __init__(self, folder: Path, new: Manifest | None = None) -> None:
        """With `new`, the caller holds the folder's lock, and what is missing is made."""
        lancedb = import_lancedb()
        self.folder, self._stamp = folder, None if new else _stamp(folder)
        self.manifest = new or Manifest.read(folder)
        with self._explained():
            self._database = database = lancedb.connect(os.path.abspath(folder))
            if new is not None:
                new.write(folder)
            if new is None or (folder / f"{_TABLE}.lance" / "_versions").is_dir():
                self._table = database.open_table(_TABLE)
            else:
                self._table = database.create_table(_TABLE, schema=_schema(new.width), mode="overwrite")

    def refresh(self) -> None:
        """Another process may bring the index up to date while this one reads it."""
        if self._stamp is not None and (stamp := _stamp(self.folder)) != self._stamp:
            (manifest := Manifest.read(self.folder)).require(self.manifest.fingerprint, self.folder)
            with self._explained():
                self._table, self.manifest, self._stamp = self._database.open_table(_TABLE), manifest, stamp

    def __len__(self) -> int:
        self.refresh()
        with self._explained():
            return int(self._table.count_rows())

    def search(
        self,
        vector: Vectors,
        top: int,
        where: Sequence[str] = (),
        exact: bool = False,
        skips: Callable[[Hit], bool] = lambda _: False,
    ) -> list[Hit]:
        """The best pictures, each once, with the columns of one of its rows that passes."""
        self.refresh()
        sql, limit = as_sql(where, self.manifest.columns), top
        with self._explained():
            # The nearest clusters may hold few of the rows that a narrow filter leaves.
            exact = exact or not self.manifest.clusters or bool(sql and self._table.count_rows(sql) < self._narrow())
            while True:
                hits: dict[str, Hit] = {}
                for hit in (found := self._nearest(vector, limit, sql, exact)):
                    if not skips(hit):
                        hits.setdefault(hit.image, hit)
                if len(hits) >= top or len(found) < limit:
                    return list(hits.values())[:top]
                limit *= max(2, min(16, 2 * top // max(len(hits), 1)))

    def lookup(self, key: str) -> tuple[list[Hit], Vectors] | None:
        """Some of the rows that have this content, and its vector."""
        self.refresh()
        with self._explained():
            query = self._table.search().where(f"key = '{bytes.fromhex(key).hex()}'").limit(_COPIES_LOOKED_UP)
            rows = query.select([*_OF_A_HIT, "vector"]).to_list()
        return ([_hit(row, 1.0) for row in rows], np.array(rows[0]["vector"], np.float32)) if rows else None

    def listed(self) -> pa.Table:
        """The id, image, stamp, key and `_rowid` of every row."""
        with self._explained():
            return self._table.search().select(["id", "image", "stamp", "key"]).with_row_id(True).limit(None).to_arrow()

    def take(self, places: Sequence[int]) -> dict[str, Embedded]:
        """By key. `places` are the `_rowid`s of the latest listing."""
        if not places:
            return {}
        with self._explained():
            rows = self._table.take_row_ids(list(places)).select(["key", "vector", "copy"]).to_arrow()
        vectors = rows["vector"].combine_chunks().flatten().to_numpy().reshape(len(rows), -1)
        found = map(Embedded, rows["key"].to_pylist(), vectors, rows["copy"].to_pylist())
        return {one.key: one for one in found}

    def change(self, **facts: Any) -> None:
        self.manifest = self.manifest.model_copy(update=facts)
        self.manifest.write(self.folder)

    def keep_columns(self, columns: Sequence[str]) -> None:
        kinds = pa.list_(pa.string()), pa.float64()
        wanted = [pair for column in columns for pair in zip(stored_names(column), kinds, strict=True)]
        with self._explained():
            if new := [pair for pair in wanted if pair[0] not in self._table.schema.names]:
                self._table.add_columns(pa.schema(new))
        self.change(columns=tuple(columns))

    def add(self, rows: Sequence[tuple[Entry, Embedded]]) -> None:
        """All of them or, if it is interrupted, none."""
        if not rows:
            return
        vectors = np.stack([one.vector for _, one in rows]).astype(np.float32, copy=False)
        values: dict[str, Any] = {
            "vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]),
            "id": [entry.id for entry, _ in rows],
            "image": [os.fsencode(entry.image) for entry, _ in rows],
            "stamp": [entry.stamp for entry, _ in rows],
            "key": [one.key for _, one in rows],
            "cells": [json.dumps(entry.cells) for entry, _ in rows],
            "copy": [one.copy for _, one in rows],
        }
        for column in self.manifest.columns:
            texts = [_texts(entry.cells.get(column)) or None for entry, _ in rows]
            numbers = [number_in(own[0]) if own and len(own) == 1 else None for own in texts]
            values |= zip(stored_names(column), (texts, numbers), strict=True)
        with self._explained():
            schema = self._table.schema
            self._table.add(pa.table({name: values.get(name, [None] * len(rows)) for name in schema.names}, schema))

    def delete(self, ids: Sequence[str]) -> None:
        with self._explained():
            for start in range(0, len(ids), _IDS_AT_ONCE):
                listed = ", ".join(f"'{bytes.fromhex(one).hex()}'" for one in ids[start : start + _IDS_AT_ONCE])
                self._table.delete(f"id IN ({listed})")

    def finish(self, approximate: bool | None) -> None:
        """Clusters are found anew when the index has doubled or halved. Until then, new rows join the old ones."""
        from lancedb.index import BTree, IvfSq

        rows, earlier = len(self), self.manifest.clustered_at
        approximate = self.manifest.approximate if approximate is None else approximate
        wanted = rows >= FEWEST_FOR_CLUSTERS or bool(earlier) if approximate is None else approximate
        with self._explained():
            if not (wanted and earlier / 2 <= rows <= 2 * earlier):
                self.change(clustered_at=0, clusters=0)
                for index in self._table.list_indices():
                    self._table.drop_index(index.name)
            self._table.optimize(cleanup_older_than=_KEPT_FOR_READERS)
            if wanted and not self.manifest.clusters:
                console.note(f"Clustering {rows:,} vectors for approximate search.")
                clusters = max(1, min(rows // _ROWS_IN_A_CLUSTER, 2 * math.isqrt(rows)))
                config = IvfSq("dot", num_partitions=clusters, max_iterations=10, sample_rate=64)
                self._table.create_index("vector", config=config)
                self._table.create_index("key", config=BTree())
                self.change(clustered_at=rows, clusters=clusters)
        self.change(is_complete=True, approximate=approximate)

    def _narrow(self) -> float:
        return max(FEWEST_FOR_CLUSTERS, 2 * _SHARE_PROBED * len(self))

    def _nearest(self, vector: Vectors, limit: int, sql: str | None, exact: bool) -> list[Hit]:
        query = self._table.search(vector, vector_column_name="vector").distance_type("dot").limit(limit)
        query = query if sql is None else query.where(sql, prefilter=True)
        if exact:
            query = query.bypass_vector_index()
        else:
            probes = max(_FEWEST_PROBED, round(_SHARE_PROBED * self.manifest.clusters))
            query = query.nprobes(probes).refine_factor(max(2, _REFINED // limit))
        rows = query.select([*_OF_A_HIT, "_distance"]).with_row_id(True).to_list()
        rows.sort(key=lambda row: (row["_distance"], row["image"], row["_rowid"]))
        return [_hit(row, 1 - row["_distance"]) for row in rows]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (RuntimeError, ValueError) as error:  # LanceDB has no errors of its own.
            advice = "If it is damaged, make a new one." if self.manifest.is_complete else "Run `diptych index` again."
            raise InputError(f"Cannot use the index {self.folder}: {first_line(error)} {advice}") from error


def import_lancedb() -> Any:
    os.environ.setdefault("LANCEDB_LOG", "error")
    return require_extra("lancedb", "index")


def _stamp(folder: Path) -> tuple[int, ...]:
    try:
        status = (folder / MANIFEST_FILE).stat()
    except OSError:
        return ()
    return status.st_mtime_ns, status.st_ino


def _hit(row: dict[str, Any], score: float) -> Hit:
    return Hit(os.fsdecode(row["image"]), score, row["key"], json.loads(row["cells"]), row["copy"])


def _schema(width: int) -> pa.Schema:
    texts = [(name, pa.string()) for name in ("id", "stamp", "key", "cells")]
    # A file's name need not be text.
    return pa.schema([("vector", pa.list_(pa.float32(), width)), ("image", pa.binary()), ("copy", pa.binary()), *texts])


def _texts(cell: Any) -> list[str]:
    if isinstance(cell, list):
        return [text for one in cell for text in _texts(one)]
    text = "" if cell is None else cell.strip() if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return [clean(text).encode(errors="replace").decode()] if text else []
