"""A shard's members, sample by sample. Nothing is ever unpacked to a path that the archive names."""

import gzip
import io
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from diptych.data.media.extents import Extent
from diptych.data.media.images import IMAGE_SUFFIXES, MAX_FILE_BYTES
from diptych.data.sources.names import is_url, name_of
from diptych.data.sources.walking import is_wanted
from diptych.errors import InputError, first_line

MAX_MEMBERS = 10_000_000
MAX_MEMBERS_OF_SAMPLE = 100
MAX_TEXT_BYTES = 4 << 20  # of a text member, or of an extended header
_TEXT_SUFFIXES = (".txt", ".text", ".caption", ".cls", ".label", ".json")
_EXTENDED = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, b"X")


@dataclass
class Entry:
    """One sample. Members are known by what follows the first dot of their name, as in WebDataset."""

    key: str
    images: dict[str, Extent | bytes] = field(default_factory=dict)
    texts: dict[str, bytes] = field(default_factory=dict)
    problem: str = ""


class NoTarError(InputError):
    """Not even the first sample can be read."""


class _DamagedError(Exception):
    """tarfile takes its own errors for the archive's end, which would hide that samples are lost."""


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if str(error) == "end of file header":
                raise
            raise _DamagedError("it is cut short" if "empty" in str(error) else str(error)) from error

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size < 0 or (self.type in _EXTENDED and self.size > MAX_TEXT_BYTES):
            raise _DamagedError(f"a header is over the limit of {MAX_TEXT_BYTES >> 20} MiB")
        return super()._proc_member(archive)  # type: ignore[misc]


class _Forward:
    """The forward seeks that tarfile makes, on a stream."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self._position = 0

    def read(self, size: int) -> bytes:
        piece = self._stream.read(size)
        self._position += len(piece)
        return piece

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while self._position < position and self.read(min(position - self._position, 1 << 20)):
            pass


def read_entries(shard: str, reads: Callable[[int], bool] = lambda _: True) -> Iterator[Entry]:
    """Every sample; those whose number `reads` declines come empty. If the shard is damaged, the last says so."""
    entry: Entry | None = None
    suffixes: set[str] = set()
    number = -1
    with ExitStack() as stack:
        file, seekable_path = _open(shard, stack)
        try:
            for member in _members(file, shard):
                folder, slash, name = member.name.removeprefix("./").rpartition("/")
                stem, dot, suffix = name.partition(".")
                if member.isdir() or not dot or not all(map(is_wanted, [name, *_real_folders(folder)])):
                    continue
                key = folder + slash + stem
                suffix = suffix.lower()
                if entry is None or key != entry.key or suffix in suffixes:
                    if entry is not None:
                        yield entry
                    entry = Entry(key)
                    suffixes = set()
                    number += 1
                suffixes.add(suffix)
                if len(suffixes) > MAX_MEMBERS_OF_SAMPLE:
                    raise InputError(f"In {name_of(shard)}, '{key}' has over {MAX_MEMBERS_OF_SAMPLE} members.")
                if reads(number):
                    _add(entry, suffix, member, file, seekable_path)
        except (_DamagedError, tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, RecursionError) as error:
            if entry is None:
                raise NoTarError(f"{name_of(shard)} is not a tar file, or is damaged: {first_line(error)}.") from error
            entry.problem = f"the shard is damaged from here on: {first_line(error)}"
    if entry is not None:
        yield entry


def _real_folders(folder: str) -> list[str]:
    return [part for part in folder.split("/") if part not in ("", ".", "..")]


def _open(shard: str, stack: ExitStack) -> tuple[Any, Path | None]:
    """The tar stream, and its path if a member can be read there later."""
    stream: io.BufferedReader
    if is_url(shard):
        from diptych.data.sources.remote import RemoteFile

        stream = stack.enter_context(io.BufferedReader(RemoteFile(shard), 1 << 18))
    elif Path(shard).is_file():
        stream = stack.enter_context(Path(shard).open("rb"))  # noqa: SIM115
    else:
        raise InputError(f"There is no file at {shard}.")
    if stream.peek(2).startswith(b"\x1f\x8b"):
        return _Forward(gzip.GzipFile(fileobj=stream)), None
    return (_Forward(stream), None) if is_url(shard) else (stream, Path(shard))


def _members(file: Any, shard: str) -> Iterator[tarfile.TarInfo]:
    archive = tarfile.TarFile(fileobj=file, tarinfo=_Header, encoding="utf-8")
    for _ in range(MAX_MEMBERS):
        if (member := archive.next()) is None:
            # Zeros also stand where a download has left a hole, and `cat` leaves them between two archives.
            if any(piece.strip(b"\0") for piece in iter(lambda: file.read(1 << 20), b"")):
                raise _DamagedError("there is more after its end mark")
            return
        archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header.
        if member.size > MAX_FILE_BYTES and member.sparse is None:
            raise InputError(f"In {name_of(shard)}, '{member.name}' is over the limit of {MAX_FILE_BYTES >> 30} GiB.")
        yield member
    raise InputError(f"{name_of(shard)} has more than the limit of {MAX_MEMBERS:,} members. Split it.")


def _add(entry: Entry, suffix: str, member: tarfile.TarInfo, file: Any, path: Path | None) -> None:
    is_image = f".{suffix}".endswith((*IMAGE_SUFFIXES, ".image", ".img"))
    if not is_image and not f".{suffix}".endswith(_TEXT_SUFFIXES):
        return
    if not member.isreg() or member.sparse is not None:
        entry.problem = f"its .{suffix} is a link or a special file"
    elif is_image:
        entry.images[suffix] = Extent(path, member.offset_data, member.size) if path else file.read(member.size)
    elif member.size > MAX_TEXT_BYTES:
        entry.problem = f"its .{suffix} is over the limit of {MAX_TEXT_BYTES >> 20} MiB"
    else:
        entry.texts[suffix] = file.read(member.size)
