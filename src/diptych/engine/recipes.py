"""Recipes: a config's settings as a TOML or YAML file."""

import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
import yaml

from diptych.data.sources.names import without_secrets
from diptych.data.sources.patterns import exists_here
from diptych.data.text.files import read_text
from diptych.engine.config import RunOptions
from diptych.errors import InputError
from diptych.files import check_version
from diptych.options import option_name

FORMAT_VERSION = 2
MAX_RECIPE_CHARACTERS = 100_000
TUNE_TABLE = "tune"
# TOML holds only Unicode, so the other bytes of a file's name are stored as characters for private use.
_TO_PRIVATE_USE = {0xDC00 + byte: 0xF700 + byte for byte in range(0x80, 0x100)}
_FROM_PRIVATE_USE = {stored: escape for escape, stored in _TO_PRIVATE_USE.items()}
Config = TypeVar("Config", bound=RunOptions)


def build_options(kind: type[Config], settings: Mapping[str, Any], recipe: str | os.PathLike[str] | None) -> Config:
    """`settings` laid over a recipe, and checked."""
    kind.parse(settings)  # A wrong flag is named before a wrong recipe.
    if recipe is None:
        return laid_over(kind, settings, {})
    written, version = read_recipe(Path(recipe))
    if TUNE_TABLE in written:
        raise InputError(f"{recipe} has a [{TUNE_TABLE}] table. Run it with: diptych tune {recipe} --out DIR")
    options = laid_over(kind, settings, as_written(kind, written, Path(recipe)))
    if version > 1:
        return options
    flags = {name: value for name, value in kind.parse(settings).given().items() if value is not None}
    return options.as_in_version_1().replace(**flags)


def laid_over(kind: type[Config], settings: Mapping[str, Any], base: dict[str, Any]) -> Config:
    given = kind.parse(settings).given()
    # A flag also replaces the recipe's settings that it could not stand beside.
    for rivals in kind.RIVALS:
        if any(given.get(name) is not None for name in rivals):
            base = {name: value for name, value in base.items() if name not in rivals}
    options = kind.parse(base | given)
    options.check()
    return options


def recipe_text(options: RunOptions) -> str:
    """Resolved options, with absolute paths, so that the recipe repeats the run from any folder."""
    settings: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for name, value in without_secrets(options.as_json(exclude_none=True, exclude=set(options.unused()))).items():
        settings[option_name(name)] = _map_paths(value, _absolute) if name in options.SOURCES else value
    return tomli_w.dumps(settings).translate(_TO_PRIVATE_USE)


def read_recipe(path: Path) -> tuple[dict[str, Any], int]:
    """Its settings and its format, which only a run's own recipe states."""
    if path.suffix.lower() not in (".toml", ".yaml", ".yml"):
        raise InputError(f"A recipe is a .toml or .yaml file, and {path} is neither.")
    text = read_text(path)
    if len(text) > MAX_RECIPE_CHARACTERS:
        raise InputError(f"{path} is over the limit of {MAX_RECIPE_CHARACTERS:,} characters for a recipe.")
    try:
        settings = tomllib.loads(text) if path.suffix.lower() == ".toml" else _read_yaml(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"Cannot read the recipe {path}: {' '.join(str(error).split())[:300]}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path} should hold settings such as `epochs = 2` (TOML) or `epochs: 2` (YAML).")
    version = settings.pop("format_version", FORMAT_VERSION)
    check_version(version, FORMAT_VERSION, path)
    # Format 1 had one split, so a recipe that names its split leaves nothing unsaid.
    return settings, FORMAT_VERSION if "split_version" in settings else version


def as_written(kind: type[Config], settings: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A recipe's settings, whose files are looked for beside it first."""

    def beside_recipe(source: str) -> str:
        source = source.translate(_FROM_PRIVATE_USE)
        beside = os.path.join(path.parent, source)
        return beside if exists_here(beside) else source

    given = kind.parse(settings, str(path)).given()
    return given | {name: _map_paths(given[name], beside_recipe) for name in given.keys() & kind.SOURCES - {"out"}}


def _read_yaml(text: str) -> Any:
    # Aliases can expand a few lines into gigabytes, and a repeated key would silently hide the first.
    if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text, yaml.SafeLoader)):
        raise ValueError("aliases (*name) are not allowed")
    root = yaml.compose(text, yaml.SafeLoader)
    _refuse_repeats(root)
    return yaml.safe_load(text)


def _refuse_repeats(node: yaml.Node | None) -> None:
    seen = set()
    for key, inner in node.value if isinstance(node, yaml.MappingNode) else ():
        if (name := str(key.value)) in seen:
            raise ValueError(f"'{name}' is given twice")
        seen.add(name)
        _refuse_repeats(inner)


def _map_paths(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [change(item) for item in value]
    return None if value is None else change(str(value))


def _absolute(source: str) -> str:
    """Hub names and other words stay as they are."""
    return os.path.abspath(source) if exists_here(source) else source
