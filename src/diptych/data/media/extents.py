"""Images that are no files of their own: stretches of a shard, or of a temporary file."""

import tempfile
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path


class Spool:
    """Keeps embedded images out of memory. Its file has no name, so even a kill leaves nothing behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - lives as long as its extents
        self._guard = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, content: bytes) -> "Extent":
        with self._guard:
            offset = self._file.seek(0, 2)
            rest = memoryview(content)
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError as error:
                advice = f"{error.strerror} for a temporary copy of the images. Set TMPDIR to a larger disk"
                raise OSError(error.errno, advice, tempfile.gettempdir()) from error
        return Extent(self, offset, len(content))

    def read(self, offset: int, size: int) -> bytes:
        with self._guard:
            self._file.seek(offset)
            return self._file.read(size)


@dataclass(frozen=True, slots=True)
class Extent:
    holder: Path | Spool
    offset: int
    size: int

    def __len__(self) -> int:
        return self.size

    def read(self) -> bytes:
        if isinstance(self.holder, Spool):
            return self.holder.read(self.offset, self.size)
        with self.holder.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


Location = Path | Extent | bytes
