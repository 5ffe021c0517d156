"""Searching an index."""

import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from diptych import console
from diptych.data.media.images import ImageLike, ImageRef
from diptych.errors import InputError, suggest
from diptych.files import digest
from diptych.indexing.cells import texts_in
from diptych.indexing.database import TABLE, connect, explained, forms_in
from diptych.indexing.filters import as_sql
from diptych.indexing.manifest import MANIFEST_FILE, Manifest
from diptych.indexing.schema import ROWS_AT_ONCE, from_format_1, is_of_format_1
from diptych.metrics.ranks import Embeddings
from diptych.models.hubs import HubCorrection

FEWEST_FOR_CLUSTERS = 100_000  # rows; fewer are scanned in a tenth of a second
_FRACTION_PROBED = 0.05
_FEWEST_PROBED = 16
_REFINED = 100
_FEWEST_CORRECTED = 200
_CORRECTED_FOR_A_HIT = 4
_COPIES_LOOKED_UP = 16
_OF_A_HIT = ("image", "key", "cells", "copy")


@dataclass(frozen=True)
class Hit:
    image: str
    score: float
    key: str  # of its content, when it was indexed
    columns: dict[str, Any]
    copy: bytes | None = field(repr=False)  # of an image that is no file of its own
    copies: list[str] = field(default_factory=list)  # other files with the same content
    embedding: Embeddings | None = field(default=None, repr=False, compare=False)

    @property
    def content(self) -> ImageLike:
        return Path(self.image) if self.copy is None else ImageRef(self.image, self.copy, digest(self.copy))


@dataclass(frozen=True)
class Selection:
    """Which rows can be hits."""

    where: Sequence[str] = ()
    min_score: float | None = None
    distinct: str | None = None  # a column, each of whose values gets one hit
    copies: bool = False  # whether each copy of an image is a hit of its own
    exact: bool = False
    with_embeddings: bool = False


class Index:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stamp = _stamp(folder)
        self.manifest = Manifest.read(folder)
        self._guard = threading.Lock()
        with explained(folder, self.manifest):
            self._table = connect(folder).open_table(TABLE)

    def refresh(self) -> None:
        """Another process may bring the index up to date while this one reads it."""
        with self._guard:
            # Rows that are being added do not show in the manifest.
            is_filling = not self.manifest.is_complete and not is_of_format_1(self._table.schema)
            if (stamp := _stamp(self.folder)) != self._stamp or is_filling:
                manifest = Manifest.read(self.folder)
                manifest.require(self.manifest.fingerprint, self.folder)
                with explained(self.folder, manifest):
                    self._table = connect(self.folder).open_table(TABLE)
                    self.manifest = manifest
                    self._stamp = stamp

    def __len__(self) -> int:
        self.refresh()
        with explained(self.folder, self.manifest):
            return int(self._table.count_rows(self._shown(None)))

    def sql_for(self, selection: Selection) -> str | None:
        """Refuses what makes no sense for this index."""
        columns = self.manifest.columns
        if selection.distinct is not None and selection.distinct not in columns:
            known = f"Its columns are: {', '.join(columns[:30])}." if columns else "It has none."
            hint = known + suggest(selection.distinct, columns)
            raise InputError(f"The index has no column '{selection.distinct[:80]}' (--distinct). {hint}")
        if selection.where:
            self._type_cells()
        forms = {column: self.manifest.forms.get(column, ()) for column in columns}
        return self._shown(as_sql(selection.where, forms))

    @contextmanager
    def reading(self, where: Sequence[str] = ()) -> Iterator[tuple[Any, Any]]:
        """The table as it is now, and a query of all its rows that pass."""
        self.refresh()
        sql = self.sql_for(Selection(where))
        table = self._table
        with explained(self.folder, self.manifest):
            query = table.search().limit(None)
            yield table, query if sql is None else query.where(sql)

    def typed_manifest(self) -> Manifest:
        """With the forms of the columns, which an index in format 1 does not store."""
        self.refresh()
        self._type_cells()
        return self.manifest

    def search(
        self, embedding: Embeddings, top: int, selection: Selection, skips: Callable[[Hit], bool] = lambda _: False
    ) -> list[Hit]:
        """The best images, each once, with the columns of its newest row that passes."""
        self.refresh()
        sql = self.sql_for(selection)
        limit = top + 1
        with explained(self.folder, self.manifest):
            # The nearest clusters may hold few of the rows that a narrow filter leaves.
            is_narrow = bool(selection.where and self.manifest.clusters) and self._is_narrow(sql)
            exact = selection.exact or not self.manifest.clusters or is_narrow
            while True:
                nearest = self._nearest(embedding, limit, sql, exact, selection.with_embeddings)
                least = -np.inf if selection.min_score is None else selection.min_score
                hits = _merged([hit for hit in nearest if hit.score >= least and not skips(hit)], selection)
                # The last hit's other rows and copies have the same score, so one lower shows that all are there.
                if len(nearest) < limit or nearest[-1].score < (hits[top - 1].score if len(hits) >= top else least):
                    return hits[:top]
                limit *= max(2, min(16, 2 * top // max(len(hits), 1)))

    def search_past_hubs(
        self, embedding: Embeddings, top: int, selection: Selection, hubs: HubCorrection | None, offset: int = 0
    ) -> list[Hit]:
        """For a text. The best by their cosines are ranked again with the correction, and keep those as scores.

        The first `offset` hits are passed over. Pages of one size fit together.
        """
        if hubs is None:
            return self.search(embedding, offset + top, selection)[offset:]
        corrected = max(_FEWEST_CORRECTED, _CORRECTED_FOR_A_HIT * top)
        hits = self.search(embedding, max(corrected, offset + top), replace(selection, with_embeddings=True))
        if best := hits[:corrected]:
            penalties = hubs.penalties(np.array([hit.embedding for hit in best], np.float32))
            order = np.argsort(penalties - np.array([hit.score for hit in best]), kind="stable")
            hits[:corrected] = [best[place] for place in order]
        return hits[offset : offset + top]

    def shown_rows(self) -> Iterator[Hit]:
        """All of them, with their embeddings."""
        with self.reading() as (_, query):
            for batch in query.select([*_OF_A_HIT, "vector"]).to_batches(ROWS_AT_ONCE):
                embeddings = batch["vector"].flatten().to_numpy().reshape(len(batch), self.manifest.width)
                for row, embedding in zip(batch.select(list(_OF_A_HIT)).to_pylist(), embeddings, strict=True):
                    yield _hit(row | {"vector": embedding}, 1.0)

    def lookup(self, key: str) -> tuple[list[Hit], Embeddings] | None:
        """Some of the rows that have this content, and its embedding."""
        self.refresh()
        with explained(self.folder, self.manifest):
            query = self._table.search().where(self._shown(f"key = '{bytes.fromhex(key).hex()}'"))
            rows = query.limit(_COPIES_LOOKED_UP).select([*_OF_A_HIT, "vector"]).to_list()
        return ([_hit(row, 1.0) for row in rows], np.array(rows[0]["vector"], np.float32)) if rows else None

    def _shown(self, sql: str | None) -> str | None:
        if not self.manifest.has_hidden:
            return sql
        return f"({sql}) AND NOT hidden" if sql else "NOT hidden"

    def _type_cells(self) -> None:
        """A search changes no file, so an index in format 1 is filtered through a temporary copy."""
        with self._guard, explained(self.folder, self.manifest):
            if not is_of_format_1(self._table.schema):
                return
            console.note(f"Reading the types of the columns of {self.folder}. `diptych index` would store them.")
            self._scratch = tempfile.TemporaryDirectory(prefix="diptych-", ignore_cleanup_errors=True)
            table = connect(Path(self._scratch.name)).create_table(TABLE, from_format_1(self._table, self.manifest))
            facts = {"forms": forms_in(table, list(self.manifest.columns)), "clusters": 0}
            self._table = table
            self.manifest = self.manifest.model_copy(update=facts)

    def _is_narrow(self, sql: str | None) -> bool:
        return bool(self._table.count_rows(sql) < max(FEWEST_FOR_CLUSTERS, 2 * _FRACTION_PROBED * len(self)))

    def _nearest(
        self, embedding: Embeddings, limit: int, sql: str | None, exact: bool, with_embeddings: bool
    ) -> list[Hit]:
        table = self._table
        query = table.search(embedding, vector_column_name="vector").distance_type("dot").limit(limit)
        query = query if sql is None else query.where(sql, prefilter=True)
        if exact:
            query = query.bypass_vector_index()
        else:
            probes = max(_FEWEST_PROBED, round(_FRACTION_PROBED * self.manifest.clusters))
            query = query.nprobes(probes).refine_factor(max(2, _REFINED // limit))
        run = [] if is_of_format_1(table.schema) else ["run"]
        vector = ["vector"] if with_embeddings else []
        rows = query.select([*_OF_A_HIT, *run, *vector, "_distance"]).with_row_id(True).to_list()
        rows.sort(key=lambda row: (row["_distance"], -row.get("run", 0), row["image"], row["_rowid"]))
        return [_hit(row, 1 - row["_distance"]) for row in rows]


def hits_at(table: Any, row_ids: Sequence[int]) -> list[Hit]:
    """One for each content among these rows, under the first of its paths."""
    rows = table.take_row_ids(sorted(row_ids)).select(list(_OF_A_HIT)).to_list() if row_ids else []
    rows.reverse()  # An image's newest row gives its columns.
    return _merged([_hit(row, 1.0) for row in sorted(rows, key=lambda row: row["image"])], Selection())


def _merged(rows: list[Hit], selection: Selection) -> list[Hit]:
    hits = []
    by_key: dict[str, Hit] = {}
    images: set[tuple[str, str]] = set()
    values: set[tuple[str, ...]] = set()
    for row in rows:
        image = row.image, "" if row.copy is None else row.key  # Names inside tables recur.
        value = () if selection.distinct is None else tuple(texts_in(row.columns.get(selection.distinct)))
        is_new_value = bool(value) and value not in values  # Two products may share a photo.
        if image in images and not is_new_value:
            continue
        if row.key in by_key and not selection.copies and not is_new_value:
            by_key[row.key].copies.append(row.image)
        elif value in values:
            continue
        else:
            hits.append(row)
            by_key.setdefault(row.key, row)
            if value:
                values.add(value)
        images.add(image)
    return hits


def _stamp(folder: Path) -> tuple[int, ...]:
    try:
        status = (folder / MANIFEST_FILE).stat()
    except OSError:
        return ()
    return status.st_mtime_ns, status.st_ino


def _hit(row: dict[str, Any], score: float) -> Hit:
    return Hit(
        os.fsdecode(row["image"]), score, row["key"], json.loads(row["cells"]), row["copy"], embedding=row.get("vector")
    )
