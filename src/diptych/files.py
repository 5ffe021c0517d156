"""Atomic writes, versioned JSON and content hashes."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from diptych.errors import InputError, NewerFormatError, first_line

PARTIAL_MARK = ".diptych-partial-"
_WRITER_LOCK = "lock"
_IN_USE = "locked"


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder to; it becomes `target` only if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for folder in (target.parent, target):
        _remove_abandoned(folder)
    # An empty folder may be someone's current one, or a mount point, so it is filled and not replaced.
    fills_in_place = target.is_dir() and not any(target.iterdir())
    with _scratch_beside(target / "_" if fills_in_place else target) as scratch:
        draft = scratch / f"draft{target.suffix}"
        yield draft
        for written in sorted(draft.rglob("*")) if draft.is_dir() else [draft]:
            if written.is_file():
                flush(written)
        if draft.is_dir() and fills_in_place:
            for written in list(draft.iterdir()):
                written.rename(target / written.name)
        elif draft.is_dir() and target.exists():
            # A rename cannot replace a folder that has files, so the old one steps aside first.
            old = _partial_beside(target)
            target.rename(old)
            draft.rename(target)
            remove(old)
        else:
            draft.replace(target)
        with suppress(OSError):  # Not every system can flush a folder's list of names.
            flush(target.parent)


@contextmanager
def _scratch_beside(target: Path) -> Iterator[Path]:
    """A locked scratch folder. The lock is freed however the process ends, which marks the folder as abandoned."""
    scratch = _partial_beside(target)
    scratch.mkdir()
    try:
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):  # Not every file system has locks.
                stack.enter_context(FileLock(scratch / _WRITER_LOCK, timeout=0))
                (scratch / _IN_USE).touch()  # Before this, a free lock says nothing.
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)  # Another writer may be clearing it away, too.


def _remove_abandoned(folder: Path) -> None:
    for mark in folder.glob(f"{PARTIAL_MARK}*/{_IN_USE}"):
        with suppress(OSError, NotImplementedError):  # Its writer is alive, or the folder is another user's.
            with FileLock(mark.with_name(_WRITER_LOCK), timeout=0):
                mark.unlink()
            remove(mark.parent)


def carry_over(folder: Path, draft: Path, ours: Collection[str] = ()) -> None:
    """Whatever the user has put into a folder goes into the draft that is about to replace it."""
    if not folder.is_dir():
        return
    for entry in filter(is_complete, folder.iterdir()):
        if entry.name in ours or (draft / entry.name).exists():
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, draft / entry.name, symlinks=True)
        else:
            shutil.copy2(entry, draft / entry.name, follow_symlinks=False)


def is_complete(path: Path) -> bool:
    return not path.name.startswith(PARTIAL_MARK)


def is_foreign(folder: Path, lock_name: str) -> bool:
    """Whether anything is there but our own lock and what a killed process has left."""
    if not folder.is_dir():
        return os.path.lexists(folder)
    return any(is_complete(path) and path.name != lock_name for path in folder.iterdir())


def refuse_used(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(map(is_complete, folder.iterdir()))):
        raise InputError(f"--out {folder} is in use. Give a new or empty folder.")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(target: Path, content: bytes) -> None:
    with staged(target) as draft:
        draft.write_bytes(content)


def write_new(target: Path, content: bytes) -> bool:
    """Write atomically, unless something is there. Returns whether it was written."""
    return fill_new(target, lambda draft: draft.write_bytes(content))


def fill_new(target: Path, fill: Callable[[Path], object]) -> bool:
    """The same for a file that `fill` writes, however long that takes."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _partial_beside(target)
    try:
        fill(draft)
        flush(draft)
        try:
            os.link(draft, target)
        except OSError:  # It exists, or the file system has no links.
            if os.path.lexists(target):
                return False
            draft.rename(target)
        return True
    finally:
        remove(draft)


def write_json(target: Path, content: dict[str, Any]) -> None:
    # A byte of a name that is not UTF-8 becomes an escape, which JSON reads back as it was.
    text = json.dumps(content, indent=2, ensure_ascii=False)
    write_atomically(target, text.encode(errors="backslashreplace") + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return content


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read one of our JSON files, refusing a format from a later release."""
    content = read_json(path)
    check_version(content.get("format_version"), newest, path)
    return content


def check_version(version: object, newest: int, path: Path) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} has no format_version, so Diptych did not write it.")
    if version > newest:
        raise NewerFormatError(
            f"{path} has format version {version}, and this release reads up to {newest}. Upgrade Diptych."
        )


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def discard(path: Path) -> None:
    """Remove a folder so that a kill leaves it whole or gone, never half."""
    remove(path.rename(_partial_beside(path)))


def remove_partials(folder: Path) -> None:
    """Delete what a killed process left half written in a folder that we hold the lock of."""
    for path in folder.glob(f"{PARTIAL_MARK}*"):
        remove(path)


def is_text(name: str) -> bool:
    """Whether a name is valid Unicode, which a file's name need not be."""
    return name.isascii() or name.encode(errors="replace").decode() == name


def text_path(path: Path) -> Path:
    """A way to the same place for libraries that take only UTF-8 names. It lasts as long as the process."""
    absolute = Path(os.path.abspath(path))
    if is_text(str(absolute)):
        return path
    undecodable = next(ancestor for ancestor in (absolute, *absolute.parents) if not is_text(ancestor.name))
    return _link_to(undecodable) / absolute.relative_to(undecodable)


@cache
def _link_to(path: Path) -> Path:
    folder = tempfile.mkdtemp(prefix="diptych-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    link = Path(folder, os.fsencode(path.name).decode(errors="replace"))
    link.symlink_to(path)
    return link


def checksum(path: Path) -> str:
    """Against damage, not against forgery, and fast enough for gigabytes."""
    value = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 22):
            value = zlib.crc32(piece, value)
        return f"{file.tell()}:{value:08x}"


def digest(*parts: bytes | memoryview | str) -> str:
    """A 128-bit content hash in hex. Lengths are hashed too, so that parts cannot run together."""
    return digest_all(parts)


def digest_all(parts: Iterable[bytes | memoryview | str]) -> str:
    state = hashlib.sha256()
    for part in parts:
        data = part.encode("utf-8", "surrogatepass") if isinstance(part, str) else part
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()[:32]


def digest_pieces(length: int, pieces: Iterable[memoryview]) -> str:
    """`digest` of one part, which comes in pieces."""
    state = hashlib.sha256(length.to_bytes(8, "little"))
    for piece in pieces:
        state.update(piece)
    return state.hexdigest()[:32]


def _partial_beside(target: Path) -> Path:
    return target.with_name(f"{PARTIAL_MARK}{uuid.uuid4().hex[:12]}")
