"""Sparing a single search the parts of LanceDB's import that a local index never uses.

This acts on the whole process, so only a process of our own calls it, and no Python function does.
"""

import importlib
import importlib.util
import sys
from importlib.abc import MetaPathFinder
from typing import Any

# Its `__init__` only gathers names, but builds validators for every route of a REST API to do so.
_REST_CLIENT = "lance_namespace_urllib3_client"


def trim_lancedb_import() -> None:
    _defer_init(_REST_CLIENT)
    _import_without("pyarrow.dataset", "pandas")  # Arrow imports pandas only to see whether it is installed.


def _defer_init(name: str) -> None:
    """The package's modules can be imported, and its `__init__` runs once a name of its own is asked for."""
    spec = None if name in sys.modules else importlib.util.find_spec(name)
    if spec is None or (loader := spec.loader) is None:
        return
    package = importlib.util.module_from_spec(spec)

    def run_init(attribute: str) -> Any:
        if attribute.startswith("__"):  # Tools that look through all modules ask for such names.
            raise AttributeError(attribute)
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        return getattr(package, attribute)

    vars(package)["__getattr__"] = run_init
    sys.modules[name] = package


class _Absent(MetaPathFinder):
    def __init__(self, name: str) -> None:
        self._name = name

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        if fullname == self._name:
            raise ModuleNotFoundError(f"No module named '{fullname}'", name=fullname)


def _import_without(name: str, optional: str) -> None:
    """The optional package can still be imported afterwards."""
    finder = _Absent(optional)
    sys.meta_path.insert(0, finder)
    try:
        importlib.import_module(name)
    finally:
        sys.meta_path.remove(finder)
