"""The routes that show an index without a query."""

import threading
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from fastapi import APIRouter

from diptych.commands.search import described
from diptych.errors import InputError
from diptych.indexing.browsing import EmbeddedImages
from diptych.indexing.columns import Column, describe_column
from diptych.indexing.store import Hit
from diptych.serving import schemas
from diptych.serving.registry import ServedIndex
from diptych.serving.service import Service, as_unicode
from diptych.workbench.layout import Points, lay_out

_POINTS_SENT = 5000


class _Maps:
    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._made: dict[str, tuple[EmbeddedImages, Points]] = {}

    def of(self, served: ServedIndex) -> tuple[EmbeddedImages, Points]:
        with self._guard:
            embedded = served.browser.embedded()
            if served.name not in self._made or self._made[served.name][0] is not embedded:
                self._made[served.name] = embedded, lay_out(embedded.embeddings)
            return self._made[served.name]

    def keys_in(self, served: ServedIndex, region: Sequence[float]) -> set[str]:
        embedded, points = self.of(served)
        is_inside = ((points >= region[:2]) & (points <= region[2:])).all(1)
        return {embedded.keys[place] for place in np.flatnonzero(is_inside)}


def browsing_routes(service: Service) -> APIRouter:
    router = APIRouter()
    maps = _Maps()

    @router.post("/browse")
    async def browse(request: schemas.BrowseRequest) -> schemas.Page:
        """An index's images in the order of their paths."""
        served = service.registry.index(request.index)
        if request.ids is not None and request.region is not None:
            raise InputError("Give ids or a region, not both.")
        among = request.ids if request.region is None else await service.read(maps.keys_in, served, request.region)
        hits, total = await service.read(served.browser.page, request.offset, request.top, request.where, among)
        return schemas.Page(index=served.name, hits=unscored(hits), total=total)

    @router.get("/column")
    async def column(name: str, index: str | None = None) -> Column:
        """A column's type, with its range or its commonest values."""
        store = service.registry.index(index).store
        if name not in store.manifest.columns:
            raise InputError(f"The index has no column '{name[:80]}'.")
        return Column(**as_unicode(asdict(await service.read(describe_column, store, name))))

    @router.get("/map")
    async def collection_map(index: str | None = None) -> schemas.Map:
        """The images on a plane, where those that look alike lie together."""
        embedded, points = await service.read(maps.of, service.registry.index(index))
        sent = points[:_POINTS_SENT].astype(float).round(4).tolist()
        return schemas.Map(ids=embedded.keys[:_POINTS_SENT], points=sent, total=len(points))

    return router


def unscored(hits: Sequence[Hit]) -> Any:
    return as_unicode([described(hit) | {"score": None} for hit in hits])
