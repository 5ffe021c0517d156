"""The model folder: weights, config, tokenizer and a card. It needs nothing outside itself."""

import errno
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from diptych.data.tokenizer import Tokenizer
from diptych.errors import InputError, first_line
from diptych.files import read_versioned, staged, write_json
from diptych.models.config import DualEncoderConfig
from diptych.models.dual_encoder import DualEncoder, Weights
from diptych.models.encoder import Pretrained

FORMAT_VERSION = 1
CONFIG_FILE = "diptych.json"
_WEIGHTS_FILE = "model.safetensors"
_KIND = "dual_encoder"


def save_model(folder: Path, parts: Pretrained, card: str) -> None:
    with staged(folder) as draft:
        draft.mkdir()
        config = parts.model.config.model_dump(mode="json")
        write_json(draft / CONFIG_FILE, {"format_version": FORMAT_VERSION, "kind": _KIND, "config": config})
        write_weights(draft / _WEIGHTS_FILE, parts.model.state_dict())
        parts.tokenizer.save(draft)
        (draft / "README.md").write_text(card, encoding="utf-8")
        # Whatever the user has put into an earlier version of the folder stays.
        for theirs in folder.iterdir() if folder.is_dir() else ():
            if not (draft / theirs.name).exists():
                copy = partial(shutil.copytree, symlinks=True) if theirs.is_dir() else shutil.copy2
                copy(theirs, draft / theirs.name)


def load_model_folder(folder: Path) -> Pretrained:
    path = folder / CONFIG_FILE
    stored = read_versioned(path, FORMAT_VERSION)
    if stored.get("kind") != _KIND:
        raise InputError(f"{path} describes a model of kind {stored.get('kind')!r}. Upgrade Diptych to load it.")
    try:
        config = DualEncoderConfig.model_validate(stored.get("config"))
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{path} is damaged at {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from error
    model = DualEncoder.with_weights(config, read_weights(folder / _WEIGHTS_FILE), folder)
    return Pretrained(model, Tokenizer.load(folder, config.text.rules))


def write_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    try:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}, path)
    except SafetensorError as error:
        is_full = any(sign in str(error) for sign in ("No space", "quota", "not enough space"))
        raise OSError(errno.ENOSPC if is_full else errno.EIO, first_line(error), str(path)) from error
    # safetensors makes the file private to its owner, which would keep a copied model from being served.
    path.chmod(path.parent.stat().st_mode & 0o666)


def read_weights(path: Path) -> Weights:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read the weights in {path}: {first_line(error)}") from error
