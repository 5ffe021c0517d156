"""The on-disk cache of frozen features, which all runs share. Imports no torch.

A store holds what one frozen function gives: its name hashes the weights, the layer, the precision
and the preprocessing. Within it an entry is found by the hash of the input's content. Both of a
store's files only grow, values before index, so a reader never sees half an entry.
"""

import mmap
import os
import re
import shutil
import struct
import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock
from numpy.typing import NDArray

from diptych import console
from diptych.errors import InputError
from diptych.files import remove

FORMAT_VERSION = 1  # part of a store's name, so that releases never read each other's stores
DEFAULT_LIMIT_GB = 20.0
_DISK_LEFT_FREE = 2 << 30
_STORE_NAME = re.compile(r"features-v\d+-[0-9a-f]{32}")
_INDEX_NAME = re.compile(r"index-[0-9a-f]{32}")
_ENTRY = struct.Struct("<16sQIII")  # key, offset, rows, columns, checksum

Features = NDArray[np.float16]  # [rows,columns]


class FeatureCache:
    def __init__(self) -> None:
        self.folder = Path(os.environ.get("DIPTYCH_CACHE") or platformdirs.user_cache_dir("diptych"))
        limit = os.environ.get("DIPTYCH_CACHE_GB") or DEFAULT_LIMIT_GB
        try:
            self.limit = int(float(limit) * 1e9)
        except (ValueError, OverflowError) as error:
            raise InputError(f"DIPTYCH_CACHE_GB is '{limit}'. Set it to a number of gigabytes.") from error

    def store(self, name: str) -> "FeatureStore":
        return FeatureStore(self, self.folder / f"features-v{FORMAT_VERSION}-{name}")

    def stores(self) -> list[Path]:
        """Only what we wrote: the folder may hold other things."""
        return sorted(path for path in self.folder.glob("features-v*") if _STORE_NAME.fullmatch(path.name))

    def index_folder(self, name: str) -> Path:
        """For the index of data that is served without one. It does not count against the limit."""
        return self.folder / f"index-{name}"

    def indexes(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("index-*") if _INDEX_NAME.fullmatch(path.name))

    def size(self) -> int:
        total = 0
        for file in (file for store in self.stores() for file in store.glob("*.bin")):
            with suppress(FileNotFoundError):
                total += file.stat().st_size
        return total

    def room(self) -> int:
        existing = next(folder for folder in (self.folder, *self.folder.absolute().parents) if folder.exists())
        return max(0, min(self.limit - self.size(), shutil.disk_usage(existing).free - _DISK_LEFT_FREE))

    def describe(self) -> dict[str, Any]:
        return {"folder": str(self.folder), "stores": len(self.stores()), "bytes": self.size(), "limit": self.limit}

    def clear(self) -> None:
        for store in self.stores():
            with self.lock():
                remove(store)

    def lock(self) -> FileLock:
        return FileLock(self.folder / "features.lock")


class FeatureStore:
    def __init__(self, cache: FeatureCache, folder: Path) -> None:
        self._cache = cache
        self._values = folder / "values.bin"
        self._index = folder / "index.bin"
        self._entries: dict[str, tuple[int, int, int, int]] = {}
        self._verified: set[str] = set()
        self._mapped: mmap.mmap | None = None
        self._guard = threading.Lock()  # The loading thread reads while the main thread adds.
        self.is_full = False
        self.refresh()

    def refresh(self) -> None:
        """Learn of what other processes have added."""
        with self._guard, suppress(OSError):
            index = self._index.read_bytes()
            for key, *entry in _ENTRY.iter_unpack(index[: len(index) - len(index) % _ENTRY.size]):
                self._entries[key.hex()] = tuple(entry)
            self._verified.clear()

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def room(self) -> int:
        return self._cache.room()

    def get(self, key: str | None) -> Features | None:
        """A read-only view. A damaged or vanished entry is a miss."""
        with self._guard:
            if key is None or key not in self._entries:
                return None
            offset, rows, columns, checksum = self._entries[key]
            try:
                values = np.frombuffer(self._map(offset + 2 * rows * columns), np.float16, rows * columns, offset)
            except (OSError, ValueError, OverflowError):
                values = None
            if values is None or (key not in self._verified and _checksum(key, values) != checksum):
                del self._entries[key]
                return None
            self._verified.add(key)
            return values.reshape(rows, columns)

    def add(self, features: Mapping[str, Features]) -> None:
        """Store what there is room for. A full or unwritable cache only stops growing."""
        if self.is_full or not features:
            return
        try:
            self._cache.folder.mkdir(parents=True, exist_ok=True)
            with self._cache.lock():
                if sum(values.nbytes + _ENTRY.size for values in features.values()) > self._cache.room():
                    raise OSError(0, "it is full (see `diptych cache`)")
                entries = self._append(features)
        except OSError as error:
            self.is_full = True
            console.note(f"The feature cache stops growing: {error.strerror}. The rest is computed when needed.")
            return
        with self._guard:
            self._entries |= entries

    def _append(self, features: Mapping[str, Features]) -> dict[str, tuple[int, int, int, int]]:
        self._values.parent.mkdir(exist_ok=True)
        entries = {}
        with self._values.open("ab") as file:
            if file.tell() == 0:
                self._forget()  # Someone cleared the cache, so our offsets mean nothing now.
            file.write(bytes(-file.tell() % 64))
            for key, values in features.items():
                entries[key] = (file.tell(), values.shape[0], values.shape[1], _checksum(key, values))
                file.write(np.ascontiguousarray(values).data)
        with self._index.open("ab") as file:
            file.truncate(file.tell() - file.tell() % _ENTRY.size)  # A kill may have left half a record.
            file.write(b"".join(_ENTRY.pack(bytes.fromhex(key), *entry) for key, entry in entries.items()))
        return entries

    def _map(self, needed: int) -> mmap.mmap:
        if self._mapped is None or len(self._mapped) < needed:
            with self._values.open("rb") as file:
                self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._verified.clear()  # The file may have been replaced since it was last mapped.
        return self._mapped

    def _forget(self) -> None:
        with self._guard:
            self._entries = {}
            self._mapped = None


def _checksum(key: str, values: Features) -> int:
    return zlib.crc32(np.ascontiguousarray(values).data, zlib.crc32(key.encode()))
