"""Finding a model's files: in a folder, in the hub's cache on disk, or on the hub."""

import importlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from diptych import console
from diptych.errors import InputError, first_line
from diptych.files import read_json

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?", re.ASCII)
_SMALL_FILES = ["*.json", "*.model", "vocab.txt", "merges.txt", "*.jinja"]
_WEIGHT_FILES = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}
CONFIG_FILE = "diptych.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
RULE_FILES = [*_SMALL_FILES, "LICENSE*"]
MODEL_FILES = [*RULE_FILES, "*.safetensors", "*.bin"]  # all that a model folder of ours needs
PIPELINE_INDEX = "model_index.json"
_PART_FILES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
OPEN_CLIP_CONFIG = "open_clip_config.json"
OPEN_CLIP_WEIGHTS = "open_clip_model.safetensors"
_OPEN_CLIP_FILES = {name: name for name in (OPEN_CLIP_WEIGHTS, "open_clip_pytorch_model.bin")}
_INNER_CLIP = "0_CLIPModel"  # where sentence-transformers keeps a Transformers model


def locate(name: str, *, weights: bool = True) -> Path:
    """The local folder of a path or a hub name, which may end in `@revision`."""
    return _local(name) or _download(name, _is_whole if weights else _has_vocabulary, weights)


def locate_rules(name: str) -> Path:
    """Like `locate`, but fetches only the configs and vocabulary, which tell whether its weights are worth fetching."""
    return _local(name) or _download(name, _has_rules, weights=False)


def model_root(folder: Path) -> Path:
    """Where a checkpoint's config and weights are."""
    is_inner = (folder / _INNER_CLIP / "config.json").is_file() and not (folder / "config.json").is_file()
    return folder / _INNER_CLIP if is_inner else folder


def locate_parts(name: str, parts: Sequence[str]) -> Path:
    """Like `locate`, for a diffusers pipeline. Of its folders, only `parts` are fetched with their weights."""

    def lacking(folder: Path) -> list[str]:
        return [part for part in parts if not any((folder / part / file).is_file() for file in _PART_FILES)]

    if (folder := _local(name)) is None:
        small = [PIPELINE_INDEX, "*/*.json", "*/*.txt"]
        with suppress(OSError, ValueError):
            folder = _fetch(name, small, offline=True)
        with _explained(name):
            if folder is None or not (folder / "unet" / "config.json").is_file():
                console.note(f"Looking for {name} on the hub.")
                folder = _fetch(name, small)
            for files in (_PART_FILES[:2], _PART_FILES[2:]):
                if missing := lacking(folder):
                    folder = _fetch(name, [f"{part}/{file}" for part in missing for file in files])
    if not (folder / PIPELINE_INDEX).is_file():
        raise InputError(f"{name} is not a diffusers pipeline: it has no {PIPELINE_INDEX}.")
    return folder


def _local(name: str) -> Path | None:
    """None for a hub name."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if name and path.exists():
        raise InputError(f"{name} is a file. A model is a run folder, a model folder or a hub name.")
    if not _HUB_NAME.fullmatch(name):
        raise InputError(f"There is no model folder at '{name}'.")
    # `runs/typo` has the form of a hub name, but the folder `runs` shows what was meant.
    if "@" not in name and len(path.parts) > 1 and path.parent.is_dir():
        raise InputError(f"There is no model folder at '{name}'. If it is a hub name, write {name}@main.")
    return None


def pinned(name: str, folder: Path | None = None) -> str:
    """A folder's absolute path, or a hub name with the revision that it stands for now."""
    folder = folder or locate_rules(name)
    return os.path.abspath(folder) if is_local(name) else f"{name.partition('@')[0]}@{folder.name}"


def unpinned(name: str | None) -> str:
    if not name:
        return ""
    return name.rpartition("@")[0] or name


def is_local(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's one file or all of its shards; nothing if any is missing."""
    for name in _weight_patterns(folder):
        index = folder / f"{name}.index.json"
        shards = read_json(index).get("weight_map", {}).values() if index.is_file() else []
        for files in ([folder / name], sorted({folder / Path(shard).name for shard in shards})):
            if files and all(file.is_file() for file in files):
                return files
    return []


def diffusion_files(folder: Path) -> list[Path]:
    """The weights of a pipeline's part, without their variants."""
    forms = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model-*.safetensors", _PART_FILES[-1])
    return next(filter(None, (sorted(folder.glob(form)) for form in forms)), [])


def is_open_clip(folder: Path) -> bool:
    """Of a repository that holds the model in two forms, only the weights tell."""
    if not (folder / OPEN_CLIP_CONFIG).is_file():
        return False
    files = weight_files(folder)
    return not is_in_transformers_form(folder) or (bool(files) and files[0].name in _OPEN_CLIP_FILES)


def is_in_transformers_form(folder: Path) -> bool:
    """Some configs say `siglip`, and name code of their own that wraps open_clip."""
    config = _transformers_config(folder)
    return config.get("model_type") in ("clip", "siglip") and "open_clip_model_name" not in config


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model"))


def _weight_patterns(folder: Path) -> dict[str, str]:
    """Many repositories hold a model in several libraries' forms. Transformers' comes first."""
    if (folder / ADAPTER_CONFIG).is_file() and (folder / CONFIG_FILE).is_file():
        return {ADAPTER_WEIGHTS: ADAPTER_WEIGHTS}
    if not (folder / OPEN_CLIP_CONFIG).is_file():
        return _WEIGHT_FILES
    return _WEIGHT_FILES | _OPEN_CLIP_FILES if is_in_transformers_form(folder) else _OPEN_CLIP_FILES


def _transformers_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json") if (folder / "config.json").is_file() else {}


def _download(name: str, is_enough: Callable[[Path], bool], weights: bool) -> Path:
    # A copy on disk comes first, so that a run works offline and its base never changes under it.
    with suppress(OSError, ValueError):
        folder = _fetch(name, _SMALL_FILES, offline=True)
        if is_enough(model_root(folder)):
            return folder
    console.note(f"Downloading {name}." if weights else f"Looking for {name} on the hub.")
    with _explained(name):
        folder = _fetch(name, _SMALL_FILES)
        if (folder / "modules.json").is_file() and _INNER_CLIP.encode() in (folder / "modules.json").read_bytes():
            folder = _fetch(name, [f"{_INNER_CLIP}/{pattern}" for pattern in _SMALL_FILES])
        if weights and (folder / CONFIG_FILE).is_file():
            # The frozen models come before the model's own weights, which so mark a whole download.
            folder = _fetch(name, ["*.npz", *(f"*/{pattern}" for pattern in MODEL_FILES)], depth=4)
        inner = "" if model_root(folder) == folder else f"{_INNER_CLIP}/"
        for pattern in _weight_patterns(model_root(folder)).values():
            if weights and not weight_files(model_root(folder)):
                folder = _fetch(name, [inner + pattern])
    return folder


def hub_client() -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    return importlib.import_module("huggingface_hub")


def _fetch(name: str, patterns: list[str], offline: bool = False, depth: int | None = None) -> Path:
    repository, _, revision = name.partition("@")
    if not depth:
        depth = 2 if "/" in patterns[-1] else 1
    snapshot = hub_client().snapshot_download(
        repository,
        revision=revision or None,
        allow_patterns=patterns,
        ignore_patterns=["*/" * depth + "*"],
        local_files_only=offline,
    )
    return Path(str(snapshot))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except hub_client().errors.GatedRepoError as error:
        raise InputError(
            f"{unpinned(name)} is gated. Accept its terms on its page on the hub, and then log in: run "
            "`hf auth login`, or set HF_TOKEN."
        ) from error
    except hub_client().errors.RepositoryNotFoundError as error:
        raise InputError(
            f"There is no folder at {name}, and the hub has no model of that name. If it is private, log in: run "
            "`hf auth login`, or set HF_TOKEN."
        ) from error
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise InputError(
            f"There is no folder at {name}, and the hub did not give a model of that name: {first_line(error)}"
        ) from error


def _is_whole(folder: Path) -> bool:
    return bool(weight_files(folder)) and _has_rules(folder)


def _has_vocabulary(folder: Path) -> bool:
    return has_tokenizer(folder) or _has_rules(folder)


def _has_rules(folder: Path) -> bool:
    """Another program may have fetched the weights alone, and left the rules for images and text behind."""
    if (folder / CONFIG_FILE).is_file():
        return True
    if is_open_clip(folder):
        return has_tokenizer(folder)
    config = _transformers_config(folder)
    takes_images = "vision_config" in config or "patch_size" in config
    takes_text = "patch_size" not in config
    has_image_rules = any(folder.glob("*processor_config.json"))
    return bool(config) and (has_image_rules or not takes_images) and (has_tokenizer(folder) or not takes_text)
