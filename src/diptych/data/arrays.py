"""Small versioned files of arrays, which need neither torch nor pickle."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from diptych.errors import InputError, first_line
from diptych.files import check_version

_LARGEST = 1 << 32  # bytes, unpacked


@contextmanager
def reading_arrays(path: Path, newest: int, largest: int = _LARGEST, advice: str = "") -> Iterator[Any]:
    """A ValueError or KeyError inside the block is reported as damage too."""
    try:
        with np.load(path, allow_pickle=False) as stored:
            if sum(entry.file_size for entry in stored.zip.infolist()) > largest:
                raise ValueError(f"it is over the limit of {largest >> 30} GiB")
            check_version(stored["format_version"].item(), newest, path)
            yield stored
    except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        ending = f" {advice}" if advice else ""
        raise InputError(f"Cannot read {path}: {first_line(error)}{ending}") from error
