"""What can name a data source: a path, a pattern, a URL, or a Hugging Face `datasets` object."""

import itertools
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from diptych.errors import InputError

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
IN_MEMORY = "<dataset in memory>"  # stands for a `datasets` object wherever options are stored

Source = Any  # str, a path, or a `datasets` object
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")


def is_hub_dataset(source: object) -> bool:
    datasets = sys.modules.get("datasets")  # If it was never imported, there is no such object.
    kinds = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
    return datasets is not None and isinstance(source, tuple(getattr(datasets, kind) for kind in kinds))


def is_url(name: str) -> bool:
    return _URL.match(name) is not None


def is_shard(name: str) -> bool:
    return (name.partition("?")[0] if is_url(name) else name).lower().endswith(SHARD_SUFFIXES)


def name_of(source: Source) -> str:
    """For messages and reports, so without a URL's password or signature."""
    if is_hub_dataset(source):
        return IN_MEMORY
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Data must be a path, a pattern or a `datasets` object, not {type(source).__name__}.")
    name = os.fspath(source)
    return re.sub(r"(?<=://)[^/]*@", "", name.partition("?")[0]) if is_url(name) else name


def without_secrets(value: Any) -> Any:
    """Options as they may be stored: no URL among them keeps its password or signature."""
    if isinstance(value, dict):
        return {name: without_secrets(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(without_secrets, value))
    if not (isinstance(value, str) and is_url(value)):
        return value
    source, cap = split_cap(value)
    return name_of(source) + ("" if cap is None else f":{cap}")


def group_sources(sources: Sequence[Source]) -> list[Source]:
    """A shell turns an unquoted pattern into many names. Shards that follow one another in a folder are one list."""

    def folder(place: int) -> object:
        name = name_of(sources[place])
        return os.path.dirname(name) if is_shard(name) and not {"*", "{"} & set(name) else place

    if not sources:
        raise InputError("Give the data: a table, a folder or shards.")
    groups = [[sources[place] for place in group] for _, group in itertools.groupby(range(len(sources)), folder)]
    return [group[0] if len(group) == 1 else group for group in groups]


def split_cap(source: Source) -> tuple[Source, int | None]:
    """`val.csv:500` as a source and a cap on its images."""
    if is_hub_dataset(source):
        return source, None
    name = name_of(source) if not isinstance(source, str) else source
    capped = re.fullmatch(r"(.+):([1-9]\d{0,11})", name)
    return (capped[1], int(capped[2])) if capped and not os.path.exists(name) else (name, None)
