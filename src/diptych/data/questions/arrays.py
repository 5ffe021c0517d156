"""NumPy archives and LMDB stores, read without running or inflating anything beyond a limit."""

import io
import zipfile
import zlib
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from diptych.errors import InputError, first_line, require_extra
from diptych.files import text_path

MOST_BYTES = 1 << 28  # of one entry, unpacked
Arrays = dict[str, NDArray[Any]]


def read_npz(content: Path | bytes, wanted: Collection[str], name: object) -> Arrays:
    try:
        with zipfile.ZipFile(io.BytesIO(content) if isinstance(content, bytes) else content) as archive:
            members = [member for member in archive.infolist() if member.filename.removesuffix(".npy") in wanted]
            if sum(member.file_size for member in members) > MOST_BYTES:
                raise ValueError(f"it is over the limit of {MOST_BYTES >> 20} MiB")
            return {member.filename.removesuffix(".npy"): _npy(archive.read(member)) for member in members}
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {name} as a NumPy archive: {first_line(error)}.") from error


def _npy(content: bytes) -> NDArray[Any]:
    """np.load would allocate whatever the header claims."""
    file = io.BytesIO(content)
    formats = np.lib.format
    read_header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    return _numbers(content[file.tell() :], dtype).reshape(shape, order="F" if is_fortran else "C")


def _numbers(content: bytes, dtype: Any) -> NDArray[Any]:
    if np.dtype(dtype).kind not in "fiub":
        raise ValueError("an array holds something other than numbers")
    return np.frombuffer(content, dtype)


def is_lmdb(path: Path) -> bool:
    return (path / "data.mdb").is_file()


class Lmdb:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lmdb = require_extra("lmdb", "lmdb")
        self._msgpack = require_extra("msgpack", "lmdb")
        self._lz4 = require_extra("lz4.frame", "lmdb")
        try:
            stat = (path / "data.mdb").stat()
            self._store = _opened(str(text_path(path.resolve())), stat.st_ino)
            if (self._store.info()["last_pgno"] + 1) * self._store.stat()["psize"] > stat.st_size:
                raise OSError("the file is cut short")  # Reading past its end would kill the process.
        except (self._lmdb.Error, OSError) as error:
            raise InputError(f"Cannot open the LMDB store {path}: {first_line(error)}.") from error

    def keys(self) -> Iterator[str]:
        with self._store.begin() as transaction:
            keys = transaction.cursor().iternext(values=False)
            yield from (key.decode(errors="replace") for key in keys if key != b"__keys__")

    def record(self, key: str) -> dict[Any, Any]:
        """A msgpack map, bare or in an LZ4 frame, or a NumPy archive of regions."""
        try:
            with self._store.begin() as transaction:
                content = transaction.get(key.encode())
            if content is None:
                raise ValueError("there is none")
            if content.startswith(b"PK"):
                return read_npz(content, ("features", "norm_bb", "conf", "soft_labels"), f"'{key}' in {self.path}")
            if content.startswith(b"\x04\x22\x4d\x18"):
                frame = self._lz4.LZ4FrameDecompressor()
                pieces = [frame.decompress(content, max_length=1 << 16)]
                while not frame.eof and pieces[-1] and sum(map(len, pieces)) <= MOST_BYTES:
                    pieces.append(frame.decompress(b"", max_length=1 << 22))
                if not frame.eof:
                    raise ValueError(f"it is cut short, or over the limit of {MOST_BYTES >> 20} MiB")
                content = b"".join(pieces)
            record = self._msgpack.unpackb(content, object_hook=_as_array, strict_map_key=False)
            return {name.decode() if isinstance(name, bytes) else name: value for name, value in record.items()}
        except InputError:
            raise
        except (self._lmdb.Error, ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
            raise InputError(f"Cannot read the entry '{key}' of {self.path}: {first_line(error)}.") from error


@cache
def _opened(path: str, inode: int) -> Any:
    """A process may open a store only once."""
    return require_extra("lmdb", "lmdb").open(path, readonly=True, lock=False, create=False, readahead=False)


def _as_array(record: dict[Any, Any]) -> Any:
    """msgpack-numpy's layout."""
    if b"nd" not in record:
        return record
    numbers = _numbers(record[b"data"], record[b"type"])
    return numbers.reshape(record[b"shape"]) if record[b"nd"] else numbers[0]
