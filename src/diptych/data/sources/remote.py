"""Remote files through fsspec, read from front to back. A dropped connection is taken up where it broke."""

import io
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import fsspec

from diptych.data.sources.names import name_of
from diptych.errors import DiptychError, InputError, first_line

Value = TypeVar("Value")
PAUSES = (0.1, 0.5, 1, 2, 4, 8, 15, 30)  # seconds before each new try; any progress starts them again
_PIECE = 1 << 18


class UnreachableError(DiptychError):
    """Says nothing about the file itself, so it is never a reason to skip samples."""


class RemoteFile(io.RawIOBase):
    def __init__(self, url: str) -> None:
        self._url = url
        self._position = 0
        self._file: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = _with_retries(lambda: self._read(min(len(buffer), _PIECE)), self._url, self._disconnect)
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _read(self, size: int) -> bytes:
        if self._file is None:
            self._connect()
        return bytes(self._file.read(size))

    def _connect(self) -> None:
        system, path = _file_system(self._url)
        if not self._url.startswith(("http://", "https://")):
            self._file = system.open(path, "rb", block_size=4 << 20)
            self._file.seek(self._position)
            return
        headers = {"Accept-Encoding": "identity"}
        if self._position:
            headers["Range"] = f"bytes={self._position}-"
        # One streamed request. Any `size` keeps fsspec from asking for the real one first.
        self._file = system.open(path, "rb", block_size=0, size=1, headers=headers)
        passed = self._position if self._file.r.status == 206 else 0
        while passed < self._position:  # This server knows no ranges, and starts from the front.
            if not (piece := self._file.read(min(self._position - passed, _PIECE))):
                raise ConnectionError("the answer ended early")
            passed += len(piece)

    def _disconnect(self) -> None:
        file = self._file
        self._file = None
        with suppress(Exception):
            file.close()


def glob_remote(pattern: str) -> list[str]:
    system, path = _file_system(pattern)
    urls = sorted(map(system.unstrip_protocol, _with_retries(lambda: system.glob(path), pattern, lambda: None)))
    if not urls:
        raise InputError(f"Nothing matches {name_of(pattern)}. If it cannot be listed, write it as {{000..099}}.tar.")
    return urls


def _file_system(url: str) -> tuple[Any, str]:
    storage_options = {}
    if url.startswith(("http://", "https://")):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(total=None, sock_connect=30, sock_read=60)
        storage_options["client_kwargs"] = {"timeout": timeout, "trust_env": True}  # for HTTPS_PROXY and its like
    try:
        system, path = fsspec.url_to_fs(url, **storage_options)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot read {name_of(url)}: {first_line(error)}") from error
    return system, path


def _with_retries(job: Callable[[], Value], url: str, reset: Callable[[], None]) -> Value:
    pauses = iter(PAUSES)
    while True:
        try:
            return job()
        except DiptychError:
            raise
        except Exception as error:  # Each of fsspec's back ends has errors of its own.
            reset()
            status = getattr(error, "status", None)
            if isinstance(error, FileNotFoundError):
                raise InputError(f"There is no file at {name_of(url)}.") from error
            if isinstance(error, PermissionError) or status in (400, 401, 403, 405, 410):
                raise InputError(f"Access to {name_of(url)} is refused. Check the credentials.") from error
            if (pause := next(pauses, None)) is None:
                cause = f"status {status}" if status else type(error).__name__
                raise UnreachableError(
                    f"Cannot reach {name_of(url)} in {len(PAUSES) + 1} tries ({cause}). Run the command again when it "
                    "is back."
                ) from error
            time.sleep(pause)
