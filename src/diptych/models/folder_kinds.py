"""Which kind of model a folder holds. Imports no torch."""

import os
from pathlib import Path

from diptych.errors import InputError
from diptych.files import read_versioned
from diptych.models.hub import CONFIG_FILE

FORMAT_VERSION = 2  # of a model folder
WEIGHTS_FILE = "model.safetensors"
DUAL_ENCODER = "dual_encoder"  # the kind that its folder names
VLM = "vlm"
ONNX_EXPORT = "onnx_export"
EXPORT_FILE = "diptych-onnx.json"


def kind_of(folder: Path) -> str:
    kind = read_versioned(folder / CONFIG_FILE, FORMAT_VERSION).get("kind")
    if not isinstance(kind, str):
        raise InputError(f"{folder / CONFIG_FILE} is damaged: it names no kind of model.")
    return kind


def our_folder(folder: Path) -> Path | None:
    for candidate in (folder, folder / "model"):
        if (candidate / CONFIG_FILE).is_file():
            return candidate
    if (folder / "run.json").is_file():
        raise InputError(f"The run in {folder} has no model yet. Run its training command again to finish it.")
    return None


def is_onnx_export(name: str | os.PathLike[str]) -> bool:
    return bool(os.fspath(name)) and os.path.isfile(Path(name).expanduser() / EXPORT_FILE)


def export_refusal(name: str) -> InputError:
    return InputError(
        f"{name} is an ONNX export, which is only a MODEL for eval, embed, classify, index, search and serve. "
        "Here, give the model that it was exported from."
    )
