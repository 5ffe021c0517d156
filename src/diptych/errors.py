"""Errors that are the user's to fix. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class DiptychError(Exception):
    """Base of every error that Diptych raises on purpose."""


class InputError(DiptychError, ValueError):
    """A file, option or argument cannot be used. The message names the cause, the place and the fix."""


class IdleOptionError(InputError):
    """An option would have no effect."""


class NewerFormatError(InputError):
    """A stored file comes from a later release."""


class TrainingError(DiptychError, RuntimeError):
    """Training ran but cannot give a usable model, for example because it diverged."""


class LostProcessError(TrainingError):
    """Another process of the job has died or stopped answering."""


_KINDS = (NewerFormatError, InputError, LostProcessError, TrainingError, DiptychError, OSError)


def describe_error(error: DiptychError | OSError) -> dict[str, Any]:
    """As JSON, to be raised again in another process."""
    if isinstance(error, OSError):
        place = None if error.filename is None else str(error.filename)
        return {"kind": "OSError", "arguments": [error.errno, error.strerror or str(error), place]}
    kind = next(kind for kind in _KINDS if isinstance(error, kind))
    return {"kind": kind.__name__, "arguments": [str(error)]}


def rebuild_error(described: dict[str, Any]) -> Exception:
    kind = next(kind for kind in _KINDS if kind.__name__ == described["kind"])
    return kind(*described["arguments"])


def require_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"This needs the package '{module}'. {_how_to_install(extra)}") from error


def _how_to_install(extra: str) -> str:
    """By the packages' own names, which works however Diptych was installed."""
    from importlib import metadata

    try:
        requirements = [requirement.partition(";") for requirement in metadata.requires("diptych") or ()]
    except metadata.PackageNotFoundError:
        requirements = []
    packages = " ".join(
        f'"{package.strip()}"' for package, _, marker in requirements if marker.replace('"', "'").endswith(f"'{extra}'")
    )
    advice = f'In the Diptych checkout, run: pip install ".[{extra}]"'
    if packages:
        advice += f". Elsewhere: pip install {packages}"
    return advice


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or an empty string."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
