"""A folder's files, and those of them that a listing does not use."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diptych.console import counted
from diptych.data.media.images import IMAGE_SUFFIXES
from diptych.data.media.video import VIDEO_SUFFIXES
from diptych.data.rows import Listing, Unused, clean
from diptych.errors import InputError

MAX_DEPTH = 64
IMAGES = "image"
VIDEOS = "video"
_KINDS_SHOWN = 8
_NAMES_LISTED = 100
_LEFT_BY_SYSTEMS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "__pycache__", "lost+found"}
_LEFT_BY_SYSTEMS |= {"Thumbs.db", "desktop.ini"}

Tree = dict[Path, list[str]]  # each folder's files, in a stable order


def is_wanted(name: str) -> bool:
    return not name.startswith(".") and name not in _LEFT_BY_SYSTEMS


def walk(folder: Path) -> Tree:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error

    tree = {}
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        if len(here.parts) - len(folder.parts) > MAX_DEPTH:
            raise InputError(f"{folder} has folders nested over the limit of {MAX_DEPTH} deep.")
        above = {ancestor.resolve() for ancestor in (here, *here.parents)}
        # A link to a folder above itself would be followed without end.
        folders[:] = sorted(name for name in folders if is_wanted(name) and (here / name).resolve() not in above)
        tree[here] = sorted(filter(is_wanted, files))
    return tree


def find_unused(folder: Path, listing: Listing) -> Unused:
    used = set(map(os.path.abspath, _paths_in(listing)))
    others = []
    for parent, names in walk(folder).items():
        prefix = os.path.join(os.path.abspath(parent), "")
        others += [(parent, prefix, name) for name in names if prefix + name not in used]
        used.difference_update(prefix + name for name in names)
    spelled_otherwise = set(map(_plain, used))
    unused = defaultdict(list)
    for parent, prefix, name in others:
        if _plain(prefix + name) not in spelled_otherwise:
            unused[_kind_of(name)].append((parent / name).relative_to(folder).as_posix())
    return dict(sorted(unused.items(), key=lambda pair: (pair[0] not in (IMAGES, VIDEOS), -len(pair[1]), pair[0])))


def describe_unused(unused: Unused, source: str) -> str:
    kinds = [f"{counted(len(names), kind)} ({_first(names)})" for kind, names in unused.items()]
    if len(kinds) > _KINDS_SHOWN:
        kinds[_KINDS_SHOWN:] = [f"and {counted(len(kinds) - _KINDS_SHOWN, 'more kind')}, which `diptych check` lists"]
    causes = {
        IMAGES: " Its table or its splits leave those images out.",
        VIDEOS: " This command leaves those videos alone.",
    }
    return f"Not used in {source}: {', '.join(kinds)}.{''.join(causes.get(kind, '') for kind in unused)}"


def unused_kinds(unused: Unused) -> list[dict[str, Any]]:
    """For a result."""
    return [{"kind": kind, "count": len(names), "sources": names[:_NAMES_LISTED]} for kind, names in unused.items()]


def _paths_in(listing: Listing) -> Iterator[Path]:
    yield from listing.files
    yield from (row.content for row in listing.rows if isinstance(row.content, Path))
    yield from map(listing.locate, {row.source for row in listing.rows if row.content is None and not row.lack})


def _plain(path: str) -> str:
    """Many file systems ignore case, and the way that accents are composed."""
    return clean(path).casefold()


def _kind_of(name: str) -> str:
    suffix = os.path.splitext(name)[1].lower()
    if suffix in IMAGE_SUFFIXES:
        return IMAGES
    if suffix in VIDEO_SUFFIXES:
        return VIDEOS
    return f"{suffix} file" if suffix else "suffixless file"


def _first(names: list[str]) -> str:
    return names[0] + (", ..." if len(names) > 1 else "")
