"""Which of the folders above an image names its class."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from diptych.data.config import DataOptions
from diptych.data.rows import clean
from diptych.data.text.files import Decoding, find_encoding, remarks_on
from diptych.errors import InputError
from diptych.files import is_text

Chain = tuple[str, ...]  # the folders from the top down to an image
_OWN_FRACTION = 0.1  # of the images below it that a folder holds itself, if its subfolders are no classes


@dataclass(frozen=True)
class Classes:
    labels: dict[Chain, str]
    remarks: list[str]  # on the encoding of the names
    advice: list[str]  # on the level


def find_classes(parts: Collection[Sequence[Chain]], options: DataOptions, source: object) -> Classes:
    """By default the deepest level on which no name recurs, as `2020` would under both `cat` and `dog`.

    Each of the `parts`, such as train and test, has a chain for each of its images.
    """
    counts = Counter(chain for part in parts for chain in part)
    depth = max(map(len, counts))
    if (level := options.label_level) is not None and level > max(depth, 1):
        raise InputError(f"--label-level is at most {max(depth, 1)}, since the folders of {source} go no deeper.")
    ends = {chain: chain for chain in counts} if level else _without_subfolders(counts)
    advice = []
    if level is None:
        level = _deepest_distinct_level([{ends[chain] for chain in part} for part in parts], depth)
        if depth > 1:
            sizes = [len({chain[:number][-1] for chain in counts if chain}) for number in range(1, depth + 1)]
            chosen = len({end[:level][-1] for end in ends.values() if end})
            others = ", ".join(f"{number} gives {size:,}" for number, size in enumerate(sizes, start=1))
            advice.append(f"{source} has nested folders, read as {chosen:,} classes. --label-level {others}.")
    folders = {chain: end[:level][-1] if end else "" for chain, end in ends.items()}
    names, remarks = _as_text(set(folders.values()), options, source)
    return Classes({chain: names[folder] for chain, folder in folders.items()}, remarks, advice)


def _without_subfolders(counts: Counter[Chain]) -> dict[Chain, Chain]:
    below = Counter[Chain]()
    for chain, count in counts.items():
        below.update({chain[:length]: count for length in range(1, len(chain) + 1)})

    def end_of(chain: Chain) -> Chain:
        prefixes = (chain[:length] for length in range(1, len(chain)))
        return next((prefix for prefix in prefixes if counts[prefix] >= _OWN_FRACTION * below[prefix]), chain)

    return {chain: end_of(chain) for chain in counts}


def _deepest_distinct_level(parts: Sequence[set[Chain]], depth: int) -> int:
    for level in range(depth, 1, -1):
        if all(_are_distinct(chains, level) for chains in parts):
            return level
    return 1


def _are_distinct(chains: Iterable[Chain], level: int) -> bool:
    folders = {chain[:level] for chain in chains if chain}
    return len({folder[-1] for folder in folders}) == len(folders)


def _as_text(folders: set[str], options: DataOptions, source: object) -> tuple[dict[str, str], list[str]]:
    """A name that is not UTF-8 comes from an archive in some code page."""
    names = {name: name for name in folders}
    remarks = []
    if odd := sorted(name for name in folders if not is_text(name)):
        raw = b"\n".join(map(os.fsencode, odd))
        decoding = Decoding(options.encoding)
        about = f"names in {source}"
        encoding = find_encoding(raw, about, decoding)
        remarks = remarks_on(raw, encoding, about, decoding)
        names |= {name: os.fsencode(name).decode(encoding, "backslashreplace") for name in odd}
    return {folder: clean(name.strip()) for folder, name in names.items()}, remarks
