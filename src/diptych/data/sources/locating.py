"""Where the images that a table names are.

A table's paths start from one place, which is settled for all its rows together. Row by row, a missing file would be
replaced by another of the same name.
"""

import itertools
import os
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from diptych.data.media.images import MEDIA_SUFFIXES
from diptych.data.rows import SPLITS, Row, splits_in
from diptych.data.sources.walking import is_wanted
from diptych.errors import InputError

_PROBES = 24
_MOST_FOLDERS_TRIED = 200
_FOLDERS_SHOWN = 5
_USUAL_FOLDER = re.compile(r"(jpeg)?(images?|imgs?|photos?|pictures?|pics|videos?)")
_FOLDERS_OF_TABLES = ("annotations", "annotation", "captions", "labels", "meta", "metadata", "splits")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_ESCAPED_BYTE = re.compile(r"\\udc([89a-f][0-9a-f])")


@dataclass(frozen=True)
class Locator:
    """From a cell to a path, which need not exist."""

    roots: tuple[Path, ...]  # several only if no name is in two of them
    prefix: str = ""  # to cut from paths that were written elsewhere
    remarks: tuple[str, ...] = ()
    _stems: dict[Path, dict[str, list[str]]] = field(default_factory=dict, compare=False)

    @property
    def description(self) -> str:
        return f"; images in {_listed(self.roots)}" if self.remarks else ""

    def __call__(self, source: str) -> Path:
        candidates = [root / name for root in self.roots for name in self._spellings(source)]
        has_suffix = source.lower().endswith(MEDIA_SUFFIXES)
        if has_suffix and len(candidates) == 1:
            return candidates[0]
        completed = (file for path in candidates if not has_suffix for file in self.completions(path))
        return next(itertools.chain(filter(os.path.isfile, candidates), completed), candidates[0])

    def has(self, source: str) -> bool:
        return os.path.isfile(self(source))

    def completions(self, path: Path) -> list[Path]:
        """The files that a name without its extension could stand for."""
        if path.parent not in self._stems:
            stems = defaultdict(list)
            with suppress(OSError, ValueError):
                for name in sorted(os.listdir(path.parent)):
                    if name.lower().endswith(MEDIA_SUFFIXES):
                        stems[name.rpartition(".")[0]].append(name)
            self._stems[path.parent] = stems
        return [path.with_name(name) for name in self._stems[path.parent].get(path.name, ())]

    def _spellings(self, source: str) -> list[str]:
        # Tables made on Windows have backslashes, and macOS stores accents apart from their letters.
        # Our own tables escape the bytes of a name that is not UTF-8.
        unescaped = _ESCAPED_BYTE.sub(lambda match: chr(0xDC00 + int(match[1], 16)), source)
        slashed = unescaped.replace("\\", "/").removeprefix(self.prefix)
        forms = [slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))]
        return list(dict.fromkeys(forms if self.prefix or unescaped != source else [source, *forms]))


class UncertainPlaceError(InputError):
    """Files of the right names were found, but they may be other files."""


def find_locator(rows: Sequence[Row], table: Path | None, images: Path | None, secondary: bool) -> Locator:
    """`images` was given for the main table, so a `secondary` one takes images of its own first."""
    if images is not None and not images.is_dir():
        raise InputError(f"There is no folder at {images} (--images).")
    sources = list(dict.fromkeys(row.source for row in rows if row.content is None and not row.lack))
    locator = _Search(sources, table, images, secondary).run()
    for source in sources:
        if source.lower().endswith(MEDIA_SUFFIXES):
            continue
        path = locator(source)
        is_completed = path.name.lower().endswith(MEDIA_SUFFIXES)
        if is_completed and len(rivals := locator.completions(path.with_suffix(""))) > 1:
            raise InputError(
                f"In {table or 'the dataset'}, '{source}' could be {rivals[0].name} or {rivals[1].name}. "
                "Write the names with their extensions."
            )
    return locator


class _Search:
    def __init__(self, sources: list[str], table: Path | None, images: Path | None, secondary: bool) -> None:
        self.sources = sources
        self.table = table
        self.images = images
        self.secondary = secondary
        self.home = table.parent if table else Path()
        self.name = str(table or "the dataset")
        self.stem = table.name.lower().rpartition(".")[0] if table else ""
        self.relative = [source for source in sources if not _ABSOLUTE.match(source.replace("\\", "/"))]
        self.probes = (self.relative or sources)[:: 1 + len(self.relative or sources) // _PROBES]

    def run(self) -> Locator:
        beside_table = Locator((self.home,))
        given = None if self.images is None else Locator((self.images,))
        usual = beside_table if given is None or self.secondary else given
        if not self.sources or any(map(usual.has, self.relative or self.sources)):
            if given and self.secondary and self.relative and self._differ(beside_table, given):
                return self._with_remark(beside_table, f", not those of the same names in {self.images}")
            return usual
        candidates = self._candidates([self.home, *self._nearby()])
        if given is None:
            return self._certain(candidates) or self._unless_found(candidates, beside_table)
        chosen = self._candidates(given.roots)
        if not self.secondary:
            return chosen[0] if chosen else self._unless_found(candidates, given)
        if certain := self._certain([locator for locator in candidates if self._is_named(locator.roots[0].name)]):
            return certain
        if chosen and self._is_shared(chosen[0], candidates):
            is_odd = splits_in(given.roots[0].name) - splits_in(self.stem) and splits_in(self.stem)
            return self._with_remark(chosen[0]) if is_odd else chosen[0]
        if not chosen and (certain := self._certain(candidates)):
            return certain
        return self._unless_found(candidates, given)

    def _is_shared(self, given: Locator, candidates: list[Locator]) -> bool:
        """Whether the main table's --images can be meant for this one, too."""
        root = given.roots[0]
        if given.prefix:  # /drive/val/1.jpg is not train/1.jpg.
            return given(self.probes[0]).parent != root or given.prefix.endswith(f"/{root.resolve().name}/")
        others = (locator.roots[0] for locator in candidates if not locator.roots[0].samefile(root))
        return not any(splits_in(folder.name) - {"train"} or self._is_in_name(folder.name) for folder in others)

    def _differ(self, beside_table: Locator, given: Locator) -> bool:
        return any(map(given.has, self.probes)) and not beside_table.roots[0].samefile(given.roots[0])

    def _candidates(self, folders: Sequence[Path]) -> list[Locator]:
        """The folders that have any of the names, each with as much of an absolute path as it has."""
        by_first_file: dict[str, Locator] = {}
        for prefix in [""] if self.relative else self._prefixes():
            for folder in folders:
                locator = Locator((folder,), prefix)
                if files := [locator(probe) for probe in self.probes if locator.has(probe)]:
                    by_first_file.setdefault(os.path.realpath(files[0]), locator)
        return list(by_first_file.values())

    def _prefixes(self) -> list[str]:
        shared = os.path.commonprefix([source.replace("\\", "/") for source in self.sources])  # noqa: RUF071
        return [shared[: place + 1] for place, character in enumerate(shared) if character == "/"]

    def _certain(self, candidates: list[Locator]) -> Locator | None:
        """Only where the folder's name vouches for it, and no other folder could be meant."""
        if not self.relative:
            # On this kind of system, the path may be that of a drive that is unplugged.
            is_foreign = not any(map(os.path.isabs, self.probes))
            if not is_foreign or [locator.roots for locator in candidates] != [(self.home,)]:
                return None
            has_folders = all(candidates[0](probe).parent != self.home for probe in self.probes)
            return self._with_remark(candidates[0]) if has_folders else None
        if any(entry.is_symlink() and not entry.exists() for entry in self.home.iterdir()):
            return None  # That link may lead to them, on a drive that is unplugged.
        if self._overlap(candidates):
            candidates = [locator for locator in candidates if self._is_named(locator.roots[0].name)]
        if not candidates or self._overlap(candidates):
            return None
        if not all(self._is_vouched_for(locator.roots[0]) for locator in candidates):
            return None
        if not splits_in(self.stem) and all(splits_in(locator.roots[0].name) - {"train"} for locator in candidates):
            return None  # A table that names no split is not about test/ alone.
        return self._with_remark(Locator(tuple(locator.roots[0] for locator in candidates)))

    def _overlap(self, candidates: list[Locator]) -> bool:
        return len(candidates) > 1 and any(
            sum(locator.has(source) for locator in candidates) > 1 for source in self.sources
        )

    def _is_vouched_for(self, folder: Path) -> bool:
        names = [name.lower() for name in Path(os.path.relpath(folder, self.home)).parts if name != os.pardir]
        table_splits = splits_in(self.stem)
        if table_splits and any(splits_in(name) - table_splits for name in names):
            return False  # The 1.jpg of val.csv is not the one in train/.
        return all(_USUAL_FOLDER.fullmatch(name) or name in SPLITS or self._is_named(name) for name in names)

    def _is_named(self, folder: str) -> bool:
        """As train2017 is by captions_train2017.json. A table called masks.csv says nothing for masks/."""
        return bool(self._is_in_name(folder) and splits_in(folder))

    def _is_in_name(self, folder: str) -> bool:
        return bool(folder and re.search(rf"(?<![a-z0-9]){re.escape(folder.lower())}(?![a-z0-9])", self.stem))

    def _with_remark(self, locator: Locator, more: str = "") -> Locator:
        remark = f"The images of {self.name} are taken from {_listed(locator.roots)}{more}."
        return replace(locator, remarks=(remark,))

    def _unless_found(self, candidates: list[Locator], usual: Locator) -> Locator:
        if not candidates:
            return usual  # Each row is then named as missing.
        folders = [locator.roots[0] for locator in candidates]
        where = f"in {self.images}" if self.images else "where it says"
        if len(candidates) == 1:
            fix = f"If those are the images, pass --images {shlex.quote(str(folders[0]))}"
        elif self._overlap(candidates):
            fix = "If one of them holds the images, pass it as --images"
        else:
            fix = "If those are the images, write each one's folder into the table"
        if self.secondary and self.images:
            fix = "If those are the images, move the table there, or write their folder into it"
        raise UncertainPlaceError(
            f"The images of {self.name}, such as {self.probes[0]}, were not found {where}. Files of those names "
            f"are in {_listed(folders)}, but they may be other files. {fix}."
        )

    def _nearby(self) -> Iterator[Path]:
        """Two levels of folders below the table's and below --images. For a folder of tables, also those above it."""
        tops = [self.home] if self.table else []
        tops += [self.images] if self.images else []
        if self.home.resolve().name.lower() in _FOLDERS_OF_TABLES:
            tops.append(Path(os.path.normpath(self.home / os.pardir)))
            yield tops[-1]
        elif self.table:
            beside = _children(Path(os.path.normpath(self.home / os.pardir)))
            for folder in beside:
                if _USUAL_FOLDER.fullmatch(folder.name.lower()) or self._is_named(folder.name):
                    yield from (folder, *_children(folder))
        for top in tops:
            folders = _children(top)
            yield from folders
            subfolders = (child for folder in folders for child in _children(folder))
            yield from itertools.islice(subfolders, _MOST_FOLDERS_TRIED)


def _children(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            names = (entry.name for entry in entries if entry.is_dir() and is_wanted(entry.name))
            return [folder / name for name in sorted(itertools.islice(names, _MOST_FOLDERS_TRIED))]
    except OSError:
        return []


def _listed(folders: Sequence[Path]) -> str:
    more = f" and {len(folders) - _FOLDERS_SHOWN:,} more" if len(folders) > _FOLDERS_SHOWN else ""
    return ", ".join(map(str, folders[:_FOLDERS_SHOWN])) + more
