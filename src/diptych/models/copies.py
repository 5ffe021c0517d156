"""Frozen models inside another model's folder. One from the hub is named with its revision instead."""

import shutil
from pathlib import Path

from diptych.models.encoder import Encoder, Pretrained
from diptych.models.folder import save_model
from diptych.models.foreign import ForeignEncoder
from diptych.models.hub import locate, weight_files
from diptych.models.loading import our_folder

ENCODER = "encoder"


def copy_encoder(encoder: Encoder | ForeignEncoder, folder: Path) -> None:
    if isinstance(encoder, Encoder):
        save_model(folder / ENCODER, Pretrained(encoder.model, encoder.tokenizer), "# The model's frozen encoder\n")
    else:
        copy_files(encoder.folder, folder / ENCODER)


def copy_files(source: Path, target: Path) -> None:
    target.mkdir()
    for file in filter(Path.is_file, source.iterdir()):
        shutil.copyfile(file, target / file.name)


def weight_bytes(name: str) -> int:
    """About what a copy of a local model takes."""
    folder = locate(name)
    return sum(file.stat().st_size for file in weight_files(our_folder(folder) or folder))
