"""`diptych index`."""

import copy
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from diptych.data.reading import describe_first_skipped, source_name, warn_of_skipped
from diptych.data.sources import Source, exists_here, group_sources
from diptych.data.workers import default_workers
from diptych.engine.frozen_encoder import fingerprint_of
from diptych.errors import InputError
from diptych.indexing.entries import list_entries
from diptych.indexing.manifest import Manifest, is_index
from diptych.indexing.store import Index, import_lancedb
from diptych.indexing.updating import held, refuse_foreign, update
from diptych.methods.ground.model import Grounded
from diptych.models.encoder import Encoder
from diptych.options import as_list
from diptych.workflows.config import IndexOptions
from diptych.workflows.loading import Name, open_embedder


def index(
    model: Name | Encoder | Grounded, data: Source | Sequence[Source], *, out: Name, **options: Any
) -> dict[str, Any]:
    """Make a searchable index of pictures, or bring one up to date. Returns what `diptych index --json` prints."""
    settings, folder, sources = IndexOptions.parse(options), Path(out), group_sources(as_list(data))
    settings.require("an index keeps every column", False, "text_column", "label_column", "class_names", "group")
    if not sources:
        raise InputError("Give the pictures to index: folders, tables or shards.")
    import_lancedb()
    refuse_foreign(folder)
    entries, skipped = list_entries(sources, settings)
    name = " + ".join(map(source_name, sources))
    if not entries:
        raise InputError(f"{name} has no usable row. {describe_first_skipped(skipped)}")
    earlier = Manifest.read(folder) if is_index(folder) else None
    if earlier is not None and settings.frames not in (None, earlier.frames):
        raise InputError(f"{folder} has {earlier.frames} frames of each video. For another number, make a new index.")
    files = [entry.location for entry in entries if isinstance(entry.location, Path)]
    embedder = open_embedder(model, settings, files)
    if earlier is not None and earlier.frames != embedder.frames:
        embedder = copy.copy(embedder)
        embedder.frames = earlier.frames
    new = Manifest(model="", fingerprint=weights_of(embedder), width=embedder.width, frames=embedder.frames)
    with held(folder):
        manifest = Manifest.read(folder) if is_index(folder) else new
        manifest.require(new.fingerprint, folder)
        store = Index(folder, manifest.naming(embedder.origin, folder))
        names = [os.path.expanduser(one) for one in as_list(data) if isinstance(one, str)]
        places = [os.path.abspath(one) for one in names if exists_here(one)]
        changes = update(store, entries, places, embedder.embed_images, default_workers(settings.workers))
        if not store.manifest.is_complete or settings.approximate not in (None, store.manifest.approximate):
            store.finish(settings.approximate)
    changes.skipped[:0] = skipped
    warn_of_skipped(changes.skipped, name)
    facts = {"rows": len(store), "columns": list(store.manifest.columns), "approximate": bool(store.manifest.clusters)}
    return {"out": str(folder)} | asdict(changes) | facts


def weights_of(model: Encoder | Grounded) -> str:
    return fingerprint_of(model) if isinstance(model, Encoder) else model.fingerprint
