"""How many samples each shard has: from a file beside it, or else by reading it."""

import io
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from diptych import console
from diptych.data.media.viewing import Range
from diptych.data.shards.archive import read_entries
from diptych.data.sources.names import Source, is_hub_dataset, is_shard, is_url
from diptych.data.workers import map_ahead
from diptych.distributed import current_world
from diptych.errors import InputError
from diptych.files import check_version

FORMAT_VERSION = 1
MANIFEST = "diptych-shards.json"
SIZES = "sizes.json"  # open_clip's name and layout
_MOST_BYTES = 1 << 27
_REQUESTS_AT_ONCE = 16


def stated_counts(shards: Sequence[str]) -> dict[str, int]:
    """From `diptych pack`'s or open_clip's sizes.json, timm's _info.json, or img2dataset's statistics."""
    places = {shard: _folder_and_name(shard) for shard in shards}
    listed = {folder: _folder_counts(folder) for folder in {folder for folder, _ in places.values()}}
    counts = {shard: listed[folder].get(name) for shard, (folder, name) in places.items()}

    def from_statistics(shard: str) -> Any:
        folder, name = places[shard]
        return _read_beside(f"{folder}{name.partition('.')[0]}_stats.json").get("successes")

    rest = [shard for shard in shards if counts[shard] is None]
    if rest and from_statistics(rest[0]) is not None:
        counts |= zip(rest, map_ahead(from_statistics, rest, _REQUESTS_AT_ONCE), strict=True)
    return {shard: count for shard, count in counts.items() if isinstance(count, int) and count >= 0}


def count_by_reading(shards: Sequence[str]) -> dict[str, int]:
    def count(part: Sequence[str]) -> list[int]:
        counts = []
        with console.progress(f"Counting samples (a {SIZES} would save this)", len(part), "shards") as meter:
            for shard in part:
                counts.append(sum(1 for _ in read_entries(shard, lambda _: False)))
                meter.advance()
        return counts

    return dict(zip(shards, current_world().divide(count, shards), strict=True))


def packed_range(sources: Iterable[Source]) -> Range | None:
    """The value range by which `diptych pack` scaled the deep images of these sources, if they are its shards."""
    names = [os.fspath(source) for source in sources if not is_hub_dataset(source)]
    folders = [
        os.path.join(name, "") if os.path.isdir(name) else _folder_and_name(name)[0]
        for name in names
        if os.path.isdir(name) or is_shard(name)
    ]
    stated = (_read_beside(folder + MANIFEST).get("value_range") for folder in folders)
    return next(((float(bounds[0]), float(bounds[1])) for bounds in stated if bounds), None)


def _folder_and_name(shard: str) -> tuple[str, str]:
    path = shard.partition("?")[0] if is_url(shard) else Path(shard).as_posix()
    folder, slash, name = path.rpartition("/")
    return folder + slash, name


def _folder_counts(folder: str) -> dict[str, Any]:
    if manifest := _read_beside(folder + MANIFEST):
        check_version(manifest.get("format_version"), FORMAT_VERSION, Path(folder + MANIFEST))
    counts = _read_beside(folder + SIZES)
    if counts:
        return counts
    with suppress(KeyError, TypeError, AttributeError, ValueError):
        for split in _read_beside(folder + "_info.json")["splits"].values():
            counts |= zip(split["filenames"], split["shard_lengths"], strict=True)
    return counts


def _read_beside(name: str) -> dict[str, Any]:
    """Nothing if there is no such file, or it is not what its name suggests: the shards can still be counted."""
    try:
        if is_url(name):
            from diptych.data.sources.remote import RemoteFile

            with io.BufferedReader(RemoteFile(name)) as remote:
                content = json.loads(remote.read(_MOST_BYTES))
        else:
            with Path(name).open("rb") as file:
                content = json.loads(file.read(min(_MOST_BYTES, Path(name).stat().st_size)))
    except (InputError, FileNotFoundError, IsADirectoryError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
