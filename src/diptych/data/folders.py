"""A folder of pictures as rows: with captions in side files, in class folders, or plain."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from diptych import console
from diptych.data.images import MEDIA_SUFFIXES, PICTURE_SUFFIXES
from diptych.data.rows import Listing, Problem, Row, clean
from diptych.data.tables.table import MAX_CELL_CHARACTERS
from diptych.data.text_files import read_lines
from diptych.errors import InputError

MAX_DEPTH = 64
_LEFT_BY_SYSTEMS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "__pycache__", "lost+found")


def is_wanted(name: str) -> bool:
    return not name.startswith(".") and name not in _LEFT_BY_SYSTEMS


def list_folder(folder: Path, is_split: bool = False, takes_videos: bool = False) -> Listing:
    """A folder that `is_split` of a larger set may have one class only."""
    found = list(_find_pictures(folder, MEDIA_SUFFIXES if takes_videos else PICTURE_SUFFIXES))
    if not found:
        raise InputError(f"There is no picture in {folder}. Pass a folder of pictures, or a table that lists them.")
    paths = [path.relative_to(folder) for path, _ in found]
    # An archive often unpacks into one more folder, which is no class.
    shared = 0 if is_split else len(Path(os.path.commonpath([path.parent for path in paths])).parts)
    rows = []
    for relative, (path, side_file) in zip(paths, found, strict=True):
        label = clean(relative.parts[shared].strip()) if len(relative.parts) > shared + 1 else ""
        try:
            captions = _read_captions(side_file) if side_file else []
            rows += [Row(relative.as_posix(), clean(caption), label, content=path) for caption in captions or [""]]
        except InputError as error:
            rows.append(Row(relative.as_posix(), content=Problem(str(error).rstrip("."))))
    has_classes = len({row.label for row in rows} - {""}) > (0 if is_split else 1)
    captioned = len({row.source for row in rows if row.caption})
    # A few notes among class folders are no captions.
    if captioned >= (len(found) / 2 if has_classes else 1):
        roles, description = {"image", "text"}, "pictures with .txt captions"
    elif has_classes:
        roles, description = {"image", "label"}, "a folder for each class"
        if captioned:
            console.warn(f"Only {captioned:,} of the {len(found):,} pictures in {folder} have a .txt, so none is used.")
            rows = list({row.source: replace(row, caption="") for row in rows}.values())
    else:
        roles, description = {"image"}, "a folder of pictures"
    for row in rows if "label" not in roles else ():
        row.label = ""
    hint = "Put a .txt caption beside each picture, or sort the pictures into a folder for each class."
    return Listing(rows, frozenset(roles), description, hint)


def _read_captions(side_file: Path) -> list[str]:
    if side_file.stat().st_size > 4 * MAX_CELL_CHARACTERS:
        raise InputError(f"{side_file.name} is over the limit of {4 * MAX_CELL_CHARACTERS:,} bytes")
    return read_lines(side_file)


def _find_pictures(folder: Path, suffixes: tuple[str, ...]) -> Iterator[tuple[Path, Path | None]]:
    """Pictures in a stable order, each with its side file."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        if len(here.parts) - len(folder.parts) > MAX_DEPTH:
            raise InputError(f"{folder} has folders nested over the limit of {MAX_DEPTH} deep.")
        above = {ancestor.resolve() for ancestor in (here, *here.parents)}
        # A link to a folder above itself would be followed without end.
        folders[:] = sorted(name for name in folders if is_wanted(name) and (here / name).resolve() not in above)
        texts = {clean(name[:-4]): name for name in files if name.lower().endswith(".txt")}
        for name in sorted(filter(is_wanted, files)):
            if name.lower().endswith(suffixes):
                side_file = texts.get(clean(name)) or texts.get(clean(name.rpartition(".")[0]))
                yield here / name, here / side_file if side_file else None
