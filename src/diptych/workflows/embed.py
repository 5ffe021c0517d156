"""`diptych embed`."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from diptych import console
from diptych.data.dataset import Skipped, read_dataset, warn_of_skipped
from diptych.data.rows import list_rows
from diptych.data.text_files import read_lines
from diptych.data.vector_files import check_target, write_vectors
from diptych.errors import InputError
from diptych.metrics.ranks import Vectors
from diptych.models.encoder import Encoder
from diptych.models.loading import open_encoder
from diptych.workflows.config import EmbedOptions

_ROWS_AT_ONCE = 8192


def embed(
    model: str | os.PathLike[str] | Encoder,
    data: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    **options: Any,
) -> dict[str, Any]:
    """Write a vector for each distinct picture or text to Parquet, or to `.npy` with a list of the sources."""
    settings, source, target = EmbedOptions.parse(options), Path(data), Path(out)
    if settings.text and settings.image:
        raise InputError("Give --text or --image, not both. Run the command once for each.")
    settings.require("embedding uses no labels or groups", False, "label_column", "class_names", "group")
    check_target(target)
    is_lines = source.suffix.lower() == ".txt" and not settings.image and settings.text_column is None
    is_text = settings.text or is_lines or not (settings.image or _has_pictures(source, settings))
    items: Sequence[Any]
    if is_text:
        items, skipped = _read_texts(source, settings, is_lines)
        names = list(items)
    else:
        dataset = read_dataset(source, settings, need_text=False)
        pictures = {sample.picture.source: sample.picture for sample in dataset.samples}
        names, items, skipped = list(pictures), list(pictures.values()), dataset.skipped
    encoder = open_encoder(model, settings.device, settings.precision, settings.workers)
    kind, width = "text" if is_text else "image", encoder.model.config.embed_width
    blocks = _in_blocks(encoder.embed_texts if is_text else encoder.embed_images, items)
    files = write_vectors(target, names, blocks, width, kind)
    return {
        "out": str(target),
        "files": [str(file) for file in files],
        "kind": kind,
        "count": len(names),
        "width": width,
        "skipped": [asdict(entry) for entry in skipped],
    }


def _has_pictures(source: Path, settings: EmbedOptions) -> bool:
    """If the source has no text either, the message about pictures is the more helpful one."""
    return any(
        (role in list_rows(source, settings, wanted=[role]).roles) == present
        for role, present in (("image", True), ("text", False))
    )


def _read_texts(source: Path, settings: EmbedOptions, is_lines: bool) -> tuple[list[str], list[Skipped]]:
    skipped = []
    if is_lines:
        texts = read_lines(source)
    else:
        listing = list_rows(source, settings, wanted=("image", "text"))
        if "text" not in listing.roles:
            raise InputError(f"{source} has no captions. {listing.hint}")
        texts = [row.caption for row in listing.rows if row.caption]
        skipped = [
            Skipped(row.source or str(source), f"no caption{row.place}") for row in listing.rows if not row.caption
        ]
        warn_of_skipped(skipped, str(source))
    if not texts:
        raise InputError(f"There is no text in {source}.")
    return list(dict.fromkeys(texts)), skipped


def _in_blocks(embed_block: Callable[[Any], Vectors], items: Sequence[Any]) -> Iterator[Vectors]:
    for start in range(0, len(items), _ROWS_AT_ONCE):
        if len(items) > _ROWS_AT_ONCE:
            console.note(f"Rows {start + 1:,} to {min(start + _ROWS_AT_ONCE, len(items)):,} of {len(items):,}")
        yield embed_block(items[start : start + _ROWS_AT_ONCE])
