"""`diptych embed`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diptych import console
from diptych.commands.config import EmbedOptions
from diptych.commands.loading import open_embedder, with_cache
from diptych.data.dataset import Skipped
from diptych.data.reading import read_dataset, warn_of_reading, warn_of_skipped
from diptych.data.sources.listing import list_rows
from diptych.data.sources.names import Source, name_of
from diptych.data.text.files import read_lines
from diptych.data.writers.embeddings import check_target, write_embeddings
from diptych.errors import InputError
from diptych.metrics.ranks import Embeddings

if TYPE_CHECKING:
    from diptych.commands.torch_models import Model

_ROWS_AT_ONCE = 8192


def embed(
    model: str | os.PathLike[str] | Model,
    data: Source,
    *,
    out: str | os.PathLike[str],
    **options: Any,
) -> dict[str, Any]:
    """Write an embedding for each distinct image or text to Parquet, or to `.npy` with a list of the sources."""
    requested = EmbedOptions.parse(options)
    target = Path(out)
    if requested.text and requested.image:
        raise InputError("Give --text or --image, not both. Run the command once for each.")
    requested.require(
        "embedding uses no labels or groups", False, "label_column", "class_names", "group", "label_level"
    )
    check_target(target)
    is_lines = _is_lines(data) and not requested.image and requested.text_column is None
    is_text = requested.text or is_lines or not (requested.image or _has_images(data, requested))
    items: Sequence[Any]
    if is_text:
        items, skipped = _read_texts(data, requested, is_lines)
        names = {"source": items}
    else:
        dataset = read_dataset(data, requested, need_text=False)
        # Images stored inside a table may share a name.
        items = list({(row.image.source, row.image.key): row.image for row in dataset.samples}.values())
        names = {
            "source": [image.source for image in items],
            "image": [image.image for image in items],
            "id": [image.key for image in items],
        }
        skipped = dataset.skipped
    encoder = with_cache(open_embedder(model, requested, [] if is_text else items), fills=False)
    kind = "text" if is_text else "image"
    width = encoder.width
    blocks = _in_blocks(encoder.embed_texts if is_text else encoder.embed_images, items)
    files = write_embeddings(target, names, blocks, width, kind)
    return {
        "out": str(target),
        "files": [str(file) for file in files],
        "kind": kind,
        "count": len(items),
        "width": width,
        "skipped": [asdict(entry) for entry in skipped],
    }


def _is_lines(source: Source) -> bool:
    name = name_of(source).lower()
    return name.endswith(".txt") and not name.endswith("token.txt")


def _has_images(source: Source, options: EmbedOptions) -> bool:
    """If the source has no text either, the message about images is the more helpful one."""

    def has(role: str) -> bool:
        return role in list_rows(source, options, wanted=[role], most=100)[0].roles

    return has("image") or not has("text")


def _read_texts(source: Source, options: EmbedOptions, is_lines: bool) -> tuple[list[str], list[Skipped]]:
    skipped = []
    name = name_of(source)
    if is_lines:
        texts = read_lines(Path(source), options.decoding(secondary=False))
    else:
        listing = list_rows(source, options, wanted=("image", "text"))[0]
        warn_of_reading(listing, name)
        if "text" not in listing.roles:
            raise InputError(f"{name} has no captions. {listing.hint}")
        texts = [row.caption for row in listing.rows if row.caption]
        empty = (row for row in listing.rows if not row.caption)
        skipped = [Skipped(row.source or name, f"no caption{listing.place_of(row)}") for row in empty]
        warn_of_skipped(skipped, name)
    if not texts:
        raise InputError(f"There is no text in {name}.")
    return list(dict.fromkeys(texts)), skipped


def _in_blocks(embed_block: Callable[[Any], Embeddings], items: Sequence[Any]) -> Iterator[Embeddings]:
    for start in range(0, len(items), _ROWS_AT_ONCE):
        if len(items) > _ROWS_AT_ONCE:
            console.note(f"Rows {start + 1:,} to {min(start + _ROWS_AT_ONCE, len(items)):,} of {len(items):,}")
        yield embed_block(items[start : start + _ROWS_AT_ONCE])
