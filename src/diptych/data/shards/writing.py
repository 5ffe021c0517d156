"""Writing shards that any WebDataset reader opens."""

import io
import itertools
import json
import tarfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image

from diptych.data.dataset import Sample
from diptych.data.media.images import open_image
from diptych.data.media.viewing import Range
from diptych.data.shards.counts import FORMAT_VERSION, MANIFEST, SIZES
from diptych.data.shards.fields import ORIGIN
from diptych.files import write_json

Members = dict[str, bytes]  # by suffix


def resized_jpeg(sample: Sample, short_side: int, quality: int, value_range: Range | None) -> bytes:
    """Upright, in RGB, without metadata, and never enlarged."""
    image = open_image(sample.image, 2 * short_side, value_range)
    scale = min(1.0, short_side / min(image.size), 65_000 / max(image.size))  # JPEG has a longest side.
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    image = image.resize(size, Image.Resampling.LANCZOS)
    image.info.clear()
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=quality)
    return encoded.getvalue()


def members_of(sample: Sample, jpeg: bytes, classes: dict[str, int], group_column: str | None) -> Members:
    facts = {
        ORIGIN: sample.origin or sample.image.key,
        "source": sample.image.source,
        "label": sample.label,
        group_column or "": sample.group,
    }
    members = {"jpg": jpeg, "json": json.dumps({key: value for key, value in facts.items() if value}).encode()}
    if sample.caption:
        members["txt"] = sample.caption.encode()
    if sample.label:
        members["cls"] = str(classes.setdefault(sample.label, len(classes))).encode()
    return members


def write_shards(folder: Path, samples: Iterable[Members], shard_size: int) -> dict[str, int]:
    """Returns the number of samples in each file."""
    counts: dict[str, int] = {}
    for number, group in itertools.groupby(enumerate(samples), key=lambda pair: pair[0] // shard_size):
        name = f"{number:06d}.tar"
        with tarfile.open(folder / name, "w", format=tarfile.USTAR_FORMAT) as archive:
            for key, members in group:
                for suffix, content in members.items():
                    header = tarfile.TarInfo(f"{key:010d}.{suffix}")
                    header.size = len(content)
                    archive.addfile(header, io.BytesIO(content))
                archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header.
                counts[name] = counts.get(name, 0) + 1
    return counts


def write_manifest(
    folder: Path, counts: dict[str, int], short_side: int, classes: Sequence[str], value_range: Range | None
) -> None:
    write_json(folder / SIZES, counts)
    facts = {"samples": sum(counts.values()), "short_side": short_side, "classes": list(classes)}
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **facts, "value_range": value_range})
