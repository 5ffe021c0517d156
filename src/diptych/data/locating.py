"""Where the pictures that a table names are."""

import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from diptych.data.folders import is_wanted
from diptych.data.images import MEDIA_SUFFIXES
from diptych.data.rows import SPLITS, Row
from diptych.errors import InputError

_PROBES = 24
_MOST_FOLDERS_TRIED = 200
_USUAL_FOLDER = re.compile(r"(.*[\W_]|jpeg)?(images?|imgs?|photos?|pictures?|pics|dataset)([\W_].*)?")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


def find_locator(
    rows: Sequence[Row], table: Path | None, images: Path | None, secondary: bool
) -> tuple[Callable[[str], Path], str]:
    """A function from a cell to a path, and a remark if the place had to be inferred.

    The place is inferred once, from rows all over the table, and never row by row: a missing file
    must not be replaced by another of the same name.
    """
    if images is not None and not images.is_dir():
        raise InputError(f"There is no folder at {images} (--images).")
    roots = [root for root in (images, table.parent if table else Path()) if root is not None]
    if secondary:
        roots.reverse()  # Its 1.jpg is not the training data's 1.jpg.
    spread = rows[:: max(1, len(rows) // _PROBES)]
    probes = [row.source for row in spread if row.source and row.content is None and "://" not in row.source]
    if not probes or _count_found(probes, roots, ""):
        return partial(_locate, roots=roots, prefix=""), ""
    nearby = list(_nearby_folders(table)) if table else []
    for prefix in _foreign_prefixes(rows, probes):
        for folders in (roots, nearby):
            found = [folder for folder in folders if _count_found(probes, [folder], prefix)]
            if found:
                found = found[:1] if folders is roots else _choose(found, probes, prefix, table)
                remark = f"; pictures in {' and '.join(map(str, found))}" + (f", not in {prefix}" if prefix else "")
                return partial(_locate, roots=found, prefix=prefix), remark
    return partial(_locate, roots=roots, prefix=""), ""


def _locate(source: str, roots: Sequence[Path], prefix: str) -> Path:
    # Tables made on Windows have backslashes, and macOS stores accents apart from their letters.
    slashed = source.replace("\\", "/").removeprefix(prefix)
    spellings = [] if prefix else [source]
    spellings += [slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))]
    if not slashed.lower().endswith(MEDIA_SUFFIXES):
        spellings += [
            slashed + suffix for suffix in (".jpg", ".jpeg", ".png", ".webp", ".JPG", ".JPEG", ".tif", ".mp4", ".avi")
        ]
    candidates = [root / name for root in roots for name in dict.fromkeys(spellings)]
    return candidates[0] if len(candidates) == 1 else next(filter(os.path.isfile, candidates), candidates[0])


def _count_found(probes: Sequence[str], roots: Sequence[Path], prefix: str) -> int:
    return sum(os.path.isfile(_locate(probe, roots, prefix)) for probe in probes)


def _foreign_prefixes(rows: Sequence[Row], probes: Sequence[str]) -> list[str]:
    """What to cut from paths that were written on another machine, shortest first. All rows share it."""
    if not all(_ABSOLUTE.match(probe.replace("\\", "/")) for probe in probes):
        return [""]
    shared = os.path.commonprefix([row.source.replace("\\", "/") for row in rows if row.source])  # noqa: RUF071
    return [shared[: place + 1] for place, character in enumerate(shared) if character == "/"]


def _nearby_folders(table: Path) -> Iterator[Path]:
    """Two levels of folders below the table; and beside its folder, those whose names say that they belong."""
    home, stem = table.parent, table.name.lower()
    own_splits = _splits_in(stem)

    def children(folder: Path, must_belong: bool) -> list[Path]:
        try:
            with os.scandir(folder) as entries:
                names = (entry.name for entry in entries if entry.is_dir() and is_wanted(entry.name))
                chosen = sorted(itertools.islice(names, _MOST_FOLDERS_TRIED))
        except OSError:
            return []
        return [
            folder / name
            for name in chosen
            if not must_belong or _USUAL_FOLDER.fullmatch(name.lower()) or _is_named_in(name, stem)
            # The 1.jpg of val.csv is not the one in train/.
            if not own_splits or _splits_in(name) <= own_splits
        ]

    above = Path(os.path.normpath(home / os.pardir))
    beside = [folder for folder in children(above, True) if not folder.samefile(home)]
    for folders, must_belong in ((children(home, False), False), (beside, True)):
        yield from folders
        deeper = (child for folder in folders for child in children(folder, must_belong))
        yield from itertools.islice(deeper, _MOST_FOLDERS_TRIED)
    if home.resolve().name.lower() in ("annotations", "annotation", "captions", "labels", "meta", "metadata", "splits"):
        yield above


def _choose(found: list[Path], probes: Sequence[str], prefix: str, table: Path | None) -> list[Path]:
    found = list({folder.resolve(): folder for folder in found}.values())
    if sum(_count_found(probes, [folder], prefix) for folder in found) == _count_found(probes, found, prefix):
        return found  # No name is in two of them.
    named = [folder for folder in found if table is not None and _is_named_in(folder.name, table.name.lower())]
    if len(named) != 1:
        listed = ", ".join(map(str, found[:5]))
        raise InputError(f"The pictures of {table} could be those in any of: {listed}. Choose one with --images.")
    return named


def _is_named_in(folder: str, stem: str) -> bool:
    return re.search(rf"(?<![a-z0-9]){re.escape(folder.lower())}(?![a-z0-9])", stem.rpartition(".")[0]) is not None


def _splits_in(name: str) -> set[str]:
    return {SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLITS}
