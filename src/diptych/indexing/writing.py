"""Changing an index's rows. Each change is whole or not made at all, and the manifest tells what is left to do."""

import json
import math
import os
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from filelock import FileLock, Timeout

from diptych import console
from diptych.errors import InputError
from diptych.files import is_foreign, remove, remove_partials
from diptych.indexing import store
from diptych.indexing.database import TABLE, connect, explained, forms_in, has_table
from diptych.indexing.entries import MOST_COLUMNS, Entry
from diptych.indexing.manifest import Manifest, is_index
from diptych.indexing.schema import (
    ROWS_AT_ONCE,
    Embedded,
    fields_for,
    from_format_1,
    is_of_format_1,
    schema_of,
    table_of,
)

_LOCK_FILE = "diptych-index.lock"
_ROWS_IN_A_CLUSTER = 1000
_IDS_AT_ONCE = 5000
_KEPT_FOR_READERS = timedelta(minutes=10)  # Another process may still be reading an earlier version.


class Stored(NamedTuple):
    """A row without its embedding and its cells."""

    id: str
    source: str
    image: str
    stamp: str
    key: str
    decoding: int
    hidden: bool
    place: int  # valid until rows are deleted or hidden


def refuse_foreign(folder: Path) -> None:
    if not is_index(folder) and is_foreign(folder, _LOCK_FILE):
        raise InputError(f"--out {folder} is in use, and is no index. Give a new or empty folder.")


@contextmanager
def held(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / _LOCK_FILE, timeout=0):
            remove_partials(folder)
            yield
    except Timeout as error:
        raise InputError(f"Another process is writing {folder}. Wait for it to end.") from error


class IndexWriter:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        """The caller holds the folder. What is missing is made."""
        self.folder = folder
        self.manifest = manifest
        manifest.write(folder)
        with self._explained():
            self._database = connect(folder)
            if has_table(folder) or manifest.is_complete or manifest.runs:
                self._table = self._database.open_table(TABLE)
            else:
                remove(folder / f"{TABLE}.lance")
                self._table = self._database.create_table(TABLE, schema=schema_of(manifest.width, manifest.columns))
            if is_of_format_1(self._table.schema):
                self._rewrite(from_format_1(self._table, manifest))
                self.change(forms=forms_in(self._table, list(manifest.columns)))

    def listed(self) -> list[Stored]:
        with self._explained():
            query = self._table.search().select(list(Stored._fields[:-1])).with_row_id(True)
            columns = query.limit(None).to_arrow().to_pydict()
        columns |= {name: list(map(os.fsdecode, columns[name])) for name in ("source", "image")}
        return list(map(Stored, *(columns[name] for name in (*Stored._fields[:-1], "_rowid"))))

    def embedded_at(self, places: Collection[int]) -> dict[str, Embedded]:
        """By key."""
        with self._explained():
            return _embedded_in(self._table.take_row_ids(sorted(places))) if places else {}

    def embedded_now(self, keys: Collection[str]) -> dict[str, Embedded]:
        """By key, of rows that this run has added."""
        embedded: dict[str, Embedded] = {}
        with self._explained():
            for sql in _among("key", keys):
                query = self._table.search().where(f"{sql} AND run = {self.manifest.runs}").limit(None)
                embedded |= _embedded_in(query)
        return embedded

    def cells_at(self, places: Collection[int]) -> dict[str, dict[str, Any]]:
        """By id."""
        with self._explained():
            rows = self._table.take_row_ids(sorted(places)).select(["id", "cells"]).to_list() if places else []
        return {row["id"]: json.loads(row["cells"]) for row in rows}

    def change(self, **facts: Any) -> None:
        self.manifest = self.manifest.model_copy(update=facts)
        self.manifest.write(self.folder)

    def expect(self, entries: Sequence[Entry]) -> None:
        """Before these are added, or shown again."""
        forms = {column: set(self.manifest.forms.get(column, ())) for column in self.manifest.columns}
        for entry in entries:
            for column, typed in entry.typed.items():
                forms.setdefault(column, set()).add(typed.form)
        if len(forms) > MOST_COLUMNS:
            raise InputError(f"That makes {len(forms):,} columns, and an index keeps at most {MOST_COLUMNS:,}.")
        with self._explained():
            present = set(self._table.schema.names)
            if new := [field for field in fields_for(list(forms)) if field[0] not in present]:
                self._table.add_columns(pa.schema(new))
        facts = {column: tuple(sorted(column_forms)) for column, column_forms in forms.items()}
        self.change(is_complete=False, columns=tuple(forms), forms=facts, runs=self.manifest.runs + 1)

    def add(self, rows: Sequence[tuple[Entry, Embedded]]) -> None:
        if rows:
            with self._explained():
                self._table.add(table_of(rows, self._table.schema, self.manifest))

    def set_hidden(self, ids: Collection[str], hidden: bool) -> None:
        if ids:
            self.change(is_complete=False, has_hidden=True)
        with self._explained():
            for sql in _among("id", ids):
                self._table.update(sql, {"hidden": hidden})

    def delete(self, ids: Collection[str], erases: bool = False) -> None:
        """Deleted rows stay in the files for a while, unless `finish` is to erase them."""
        if ids or (erases and self.manifest.has_remains):
            self.change(is_complete=False, has_remains=True, is_erasing=erases or self.manifest.is_erasing)
        with self._explained():
            for sql in _among("id", ids):
                self._table.delete(sql)

    def finish(self, approximate: bool | None) -> None:
        """Clusters are found anew when the index has doubled or halved. Until then, new rows join the old ones."""
        approximate = self.manifest.approximate if approximate is None else approximate
        with self._explained():
            rows = self._table.count_rows()
            was_clustered = bool(self.manifest.clustered_at)
            wanted = approximate
            if wanted is None:
                wanted = rows >= store.FEWEST_FOR_CLUSTERS or was_clustered
            if self.manifest.is_erasing:
                self._rewrite(self._table.search().limit(None).to_batches(ROWS_AT_ONCE))
                self.change(is_erasing=False, has_remains=False)
            if not (wanted and self.manifest.clustered_at / 2 <= rows <= 2 * self.manifest.clustered_at):
                self.change(clustered_at=0, clusters=0)
                for index in self._table.list_indices():
                    self._table.drop_index(index.name)
            self._table.optimize(cleanup_older_than=_KEPT_FOR_READERS, delete_unverified=True)
            if wanted and rows and not self.manifest.clusters:
                self._cluster(rows)
            forms = forms_in(self._table, list(self.manifest.columns))
            has_hidden = bool(self._table.count_rows("hidden"))
        self.change(is_complete=True, approximate=approximate, columns=tuple(forms), forms=forms, has_hidden=has_hidden)

    def _cluster(self, rows: int) -> None:
        from lancedb.index import BTree, IvfSq

        console.note(f"Clustering {rows:,} embeddings for approximate search.")
        clusters = max(1, min(rows // _ROWS_IN_A_CLUSTER, 2 * math.isqrt(rows)))
        config = IvfSq("dot", num_partitions=clusters, max_iterations=10, sample_rate=64)
        self._table.create_index("vector", config=config)
        self._table.create_index("key", config=BTree())
        self.change(clustered_at=rows, clusters=clusters)

    def _rewrite(self, rows: pa.RecordBatchReader) -> None:
        """Into new files, and none of the old ones stays. LanceDB's own compaction keeps a few deleted rows."""
        self.change(is_complete=False, clustered_at=0, clusters=0)
        self._table = self._database.create_table(TABLE, rows, mode="overwrite")
        self.change()  # Readers move on to the new files.
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the earlier versions go
            self._table.optimize(cleanup_older_than=timedelta(milliseconds=1), delete_unverified=True)

    def _explained(self) -> AbstractContextManager[None]:
        return explained(self.folder, self.manifest)


def _among(column: str, hashes: Collection[str]) -> Iterator[str]:
    literals = [f"'{bytes.fromhex(hex_digest).hex()}'" for hex_digest in sorted(hashes)]
    for start in range(0, len(literals), _IDS_AT_ONCE):
        yield f"{column} IN ({', '.join(literals[start : start + _IDS_AT_ONCE])})"


def _embedded_in(query: Any) -> dict[str, Embedded]:
    rows = query.select(["key", "vector", "copy"]).to_arrow()
    embeddings = rows["vector"].combine_chunks().flatten().to_numpy().reshape(len(rows), -1)
    images = map(Embedded, rows["key"].to_pylist(), embeddings, rows["copy"].to_pylist())
    return {embedded.key: embedded for embedded in images}
