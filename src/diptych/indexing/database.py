"""Opening an index's table in LanceDB, whose errors are explained."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from diptych.errors import InputError, first_line, require_extra
from diptych.files import text_path
from diptych.indexing.filters import StoredNames
from diptych.indexing.manifest import Manifest

TABLE = "pictures"
_SIGNS_OF_NO_ROOM = ("No space left", "quota exceeded", "not enough space")


def import_lancedb() -> Any:
    os.environ.setdefault("LANCEDB_LOG", "error")
    for module in ("babel", "dateutil"):
        require_extra(module, "index")
    return require_extra("lancedb", "index")


def connect(folder: Path) -> Any:
    return import_lancedb().connect(os.path.abspath(text_path(folder)))


def has_table(folder: Path) -> bool:
    """A table exists from its first version on. A full disk can leave its folder without one."""
    return any((folder / f"{TABLE}.lance" / "_versions").glob("*.manifest"))


def forms_in(table: Any, columns: list[str]) -> dict[str, tuple[str, ...]]:
    """Of those columns that any shown row has."""
    names = {column: StoredNames.of(column).form for column in columns}
    if not names:
        return {}
    stored = table.search().where("NOT hidden").select(list(names.values())).limit(None).to_arrow()
    forms = {column: stored[name].unique().drop_null().to_pylist() for column, name in names.items()}
    return {column: tuple(sorted(column_forms)) for column, column_forms in forms.items() if column_forms}


@contextmanager
def explained(folder: Path, manifest: Manifest) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, ValueError, OSError) as error:  # LanceDB has no errors of its own.
        if any(sign in str(error) for sign in _SIGNS_OF_NO_ROOM):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from error
        advice = "If it is damaged, make a new one." if manifest.is_complete else "Run `diptych index` again."
        raise InputError(f"Cannot use the index {folder}: {first_line(error)} {advice}") from error
