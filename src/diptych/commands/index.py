"""`diptych index`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from diptych import console
from diptych.commands.config import IndexOptions
from diptych.commands.loading import model_fingerprint, open_embedder, with_cache
from diptych.data.reading import describe_first_skipped, source_name, warn_of_skipped
from diptych.data.sources.names import Source
from diptych.data.workers import default_workers
from diptych.errors import InputError
from diptych.exporters.exported_encoder import ExportedEncoder
from diptych.indexing.database import import_lancedb
from diptych.indexing.embedding import Embed
from diptych.indexing.entries import Listed, list_entries, place_of
from diptych.indexing.manifest import Arithmetic, Manifest, is_index
from diptych.indexing.updating import Update, apply_update
from diptych.indexing.writing import IndexWriter, held, refuse_foreign
from diptych.models.base_encoder import BaseEncoder
from diptych.models.folder_kinds import DUAL_ENCODER
from diptych.options import as_list
from diptych.training.lineage import Name

if TYPE_CHECKING:
    from diptych.commands.torch_models import Model
    from diptych.methods.ground.model import Grounded
    from diptych.models.encoder import Encoder


def index(model: Name | Model, data: Source | Sequence[Source] = None, *, out: Name, **options: Any) -> dict[str, Any]:
    """Make a searchable index of images, or add to one. Returns what `diptych index --json` prints."""
    requested = IndexOptions.parse(options)
    folder = Path(out)
    sources = as_list(data)
    requested.require("no data is given", sources, "add")
    if not sources and not (is_index(folder) and (requested.remove or requested.prune)):
        raise InputError("Give the images to index: folders, tables or shards.")
    refuse_foreign(folder)
    listed = list_images(sources, requested)
    name = source_name(sources) if sources else str(folder)
    if is_index(folder):
        frames = Manifest.read(folder).frames
        if requested.frames not in (None, frames):
            raise InputError(f"{folder} has {frames} frames of each video. For another number, make a new index.")
    files = [entry.location for entry in listed.entries if isinstance(entry.location, Path)]
    update = Update(listed, requested.add, list(map(place_of, requested.remove)), requested.prune)
    return update_index(folder, open_embedder(model, requested, files), update, requested, name)


def list_images(sources: Sequence[Source], options: IndexOptions) -> Listed:
    options.require("an index keeps every column", False, "text_column", "label_column", "class_names", "group")
    import_lancedb()
    listed = list_entries(sources, options)
    if sources and not listed.entries:
        raise InputError(f"{source_name(sources)} has no usable row. {describe_first_skipped(listed.skipped)}")
    return listed


def update_index(
    folder: Path,
    embedder: BaseEncoder | Grounded,
    update: Update,
    options: IndexOptions,
    name: str,
    through: Callable[[Embed], Embed] = lambda embed: embed,
) -> dict[str, Any]:
    """Apply an update to the index in `folder`, or create it. `name` is the data's name in warnings.

    `through` wraps the function that embeds, for a caller whose model has other work too.
    """
    adds_images = bool(update.listed.entries)
    if adds_images and isinstance(embedder, ExportedEncoder):
        embedder.require_tower("image")
    fingerprint = model_fingerprint(embedder)
    width = embedder.width  # A model without embeddings is refused before the folder is made.
    with held(folder):
        if is_index(folder):
            manifest = Manifest.read(folder)
            manifest.require(fingerprint, folder)
            if adds_images:
                embedder, arithmetic = _in_arithmetic(embedder, manifest.arithmetic)
                manifest.require_arithmetic(arithmetic, folder)
        else:
            embedder, arithmetic = _in_arithmetic(embedder, None)
            manifest = Manifest(
                model="",
                fingerprint=fingerprint,
                arithmetic=arithmetic,
                width=width,
                frames=embedder.frames,
                has_camera_dates=True,
            )
        # An export that only removes rows may be unable to stand in for the index's model.
        if adds_images or not isinstance(embedder, ExportedEncoder):
            manifest = manifest.naming(embedder.origin, folder)
        if manifest.frames != embedder.frames:
            embedder = copy.copy(embedder)
            embedder.frames = manifest.frames
        writer = IndexWriter(folder, manifest)
        embed = through(with_cache(embedder, fills=False).embed_images)
        changes = apply_update(writer, update, embed, default_workers(options.workers))
        if not writer.manifest.is_complete or options.approximate not in (None, writer.manifest.approximate):
            writer.finish(options.approximate)
    warn_of_skipped(changes.skipped, name)
    facts = {"columns": list(writer.manifest.columns), "approximate": bool(writer.manifest.clusters)}
    return {"out": str(folder)} | asdict(changes) | facts | {"unused": update.listed.unused}


def _in_arithmetic(
    embedder: BaseEncoder | Grounded, wanted: Arithmetic | None
) -> tuple[BaseEncoder | Grounded, Arithmetic]:
    """In an index's own, or for a new one (None) in int8 where that costs nothing. A given precision stands."""
    if isinstance(embedder, ExportedEncoder):
        return embedder, "ONNX int8" if embedder.rules.int8 else "floats"
    if embedder.KIND != DUAL_ENCODER:
        return embedder, "int8" if "int8" in cast("Grounded", embedder).encoder.arithmetic["images"] else "floats"
    encoder = cast("Encoder", embedder)
    if wanted == "int8" and not encoder.runtime.offers_int8:
        console.warn("The index is in int8, which this device lacks. New images get slightly different embeddings.")
        return encoder, wanted
    is_int8 = encoder.runtime.int8
    if is_int8 is None:
        is_int8 = encoder.suits_int8(texts_too=False) if wanted is None else wanted == "int8"
    return encoder.with_int8(is_int8), "int8" if is_int8 else "floats"
