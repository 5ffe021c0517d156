"""The files that a name stands for: braces and wildcards, here or behind a URL."""

import glob
import math
import os
import re
from pathlib import Path

from braceexpand import braceexpand

from diptych.data.sources.names import IN_MEMORY, is_shard, is_url, name_of, split_cap
from diptych.errors import InputError, suggest

MAX_FILES_IN_PATTERN = 1_000_000


def exists_here(name: str) -> bool:
    try:
        return not is_url(name) and bool(expand(split_cap(name)[0]))
    except InputError:
        return False


def expand(name: str) -> list[str]:
    """The files or folders that a name stands for, in order. Local ones are known to exist."""
    if name == IN_MEMORY:
        raise InputError("This run's data was a dataset in memory. Pass it again from Python.")
    if os.path.exists(name):
        return [name]
    if name.startswith("pipe:"):
        raise InputError("Diptych runs no commands for data. Give the shards' URL, such as s3://bucket/{00..99}.tar.")
    matches = []
    for pattern in _expand_braces(name):
        matches += _remote(pattern) if is_url(pattern) else _local(pattern)
    return list(dict.fromkeys(matches))


def _expand_braces(name: str) -> list[str]:
    ranges = [abs(int(last) - int(first)) + 1 for first, last in re.findall(r"{(-?\d{1,99})\.\.(-?\d{1,99})", name)]
    choices = [group.count(",") + 1 for group in name.split("{")[1:]]
    if len(choices) > 16 or math.prod(ranges + choices) > MAX_FILES_IN_PATTERN:
        raise InputError(f"{name_of(name)} stands for more than the limit of {MAX_FILES_IN_PATTERN:,} files.")
    try:
        return list(braceexpand(name, escape=False))
    except ValueError:  # unbalanced braces
        return [name]


def _local(name: str) -> list[str]:
    name = os.path.expanduser(name)
    if os.path.exists(name):
        return [name]
    if matches := sorted(glob.glob(name, recursive=True)):
        return matches
    path = Path(name)
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    raise InputError(f"There is no file or folder at {name}.{suggest(path.name, siblings)}")


def _remote(url: str) -> list[str]:
    if not is_shard(url):
        raise InputError(f"Only .tar shards are read from a URL. Download {name_of(url)} first.")
    if "*" not in url.partition("?")[0]:
        return [url]
    from diptych.data.sources.remote import glob_remote

    return glob_remote(url)
