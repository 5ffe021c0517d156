"""Frozen models inside another model's folder. One from the hub is named with its revision instead."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from diptych.files import checksum, digest
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.folder import save_model
from diptych.models.folder_kinds import our_folder
from diptych.models.hub import PIPELINE_INDEX, RULE_FILES, diffusion_files, locate, model_root, weight_files
from diptych.models.privacy import content_to_share
from diptych.models.transformers_encoder import AnyEncoder

ENCODER = "encoder"


def copy_encoder(encoder: AnyEncoder | Pretrained, folder: Path) -> None:
    if isinstance(encoder, Encoder | Pretrained):
        save_model(folder / ENCODER, Pretrained(encoder.model, encoder.tokenizer), "# The model's frozen encoder\n")
    else:
        copy_files(encoder.folder, folder / ENCODER)


def copy_files(source: Path, target: Path, folders: Sequence[str] = ()) -> None:
    """Its configs, vocabulary and the weights that are loaded, and the same of those `folders` that it has."""
    target.mkdir()
    rules = {file for pattern in RULE_FILES for file in source.glob(pattern) if file.is_file()}
    for file in (*rules, *(weight_files(source) or diffusion_files(source))):
        if (content := content_to_share(file)) is None:
            shutil.copyfile(file, target / file.name)
        else:
            (target / file.name).write_bytes(content)
    for name in folders:
        if (source / name).is_dir():
            copy_files(source / name, target / name)


def files_fingerprint(folder: Path) -> str:
    """A hash of another library's weights and vocabulary, without loading them."""
    vocabularies = [
        file for pattern in ("tokenizer.json", "vocab.*", "*.model") for file in sorted(folder.glob(pattern))
    ]
    return digest(*map(checksum, [*weight_files(folder), *vocabularies[:1]]))


def weight_bytes(name: str) -> int:
    """About what a copy of a local model takes."""
    folder = model_root(locate(name))
    if (folder / PIPELINE_INDEX).is_file():
        parts = [path for path in folder.iterdir() if path.is_dir()]
    else:
        parts = [our_folder(folder) or folder]
    return sum(file.stat().st_size for part in parts for file in weight_files(part) or diffusion_files(part))
