"""What an ONNX export says about itself, in every version of its format. Imports no torch."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from diptych.data.media.preprocess import Preprocess
from diptych.data.text.tokenizer import TextRules
from diptych.errors import InputError, first_line
from diptych.exporters.config import TOWERS, Tower
from diptych.exporters.onnx_encoder import CLASSES_FILE, FORMAT_VERSION, RULES_FILE, TEMPLATES_OF_VERSION_1
from diptych.files import checksum, digest, read_versioned
from diptych.metrics.ranks import Embeddings

_USUAL_IMAGE_TOKENS = 197  # of a ViT-B/16, for the versions that did not record theirs


class ExportRules(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int
    int8: bool = False
    towers: tuple[Tower, ...] = Field(default=TOWERS, min_length=1)
    fingerprint: str = ""  # of the model that it was exported from; versions 1 and 2 have none
    embed_width: int = Field(gt=0)
    label_scale: float = Field(gt=0)
    templates: tuple[str, ...] = Field(default=tuple(TEMPLATES_OF_VERSION_1), min_length=1)
    labels: tuple[str, ...] = ()
    nouns: tuple[str, ...] = ()  # that multi-label scores are relative to; their rows follow the labels'
    image: Preprocess
    image_tokens: int = Field(default=_USUAL_IMAGE_TOKENS, gt=0)
    text: TextRules
    padded_length: int | None = Field(default=None, gt=0)  # of every text, if the tower attends to padding

    @model_validator(mode="before")
    @classmethod
    def _lift_padded_length(cls, stored: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(stored.get("text"), dict):
            return stored
        text = dict(stored["text"])
        padded_length = text.pop("padded_length", None)
        return stored | {"text": text, "padded_length": padded_length}

    @classmethod
    def read(cls, folder: Path) -> "ExportRules":
        path = folder / RULES_FILE
        try:
            return cls.model_validate(read_versioned(path, FORMAT_VERSION))
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            raise InputError(f"{path} is damaged at {place}: {problem['msg']}.") from error


def read_classes(folder: Path, rules: ExportRules) -> dict[str, Embeddings]:
    """The embedding of each stored label and noun."""
    names = (*rules.labels, *rules.nouns)
    if not names:
        return {}
    path = folder / CLASSES_FILE
    try:
        rows = np.asarray(np.load(path, allow_pickle=False), np.float32)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read the classes in {path}: {first_line(error)}") from error
    if rows.shape != (len(names), rules.embed_width):
        raise InputError(f"{path} does not fit the labels in {RULES_FILE}. Export the model again.")
    return dict(zip(names, rows, strict=True))


def export_fingerprint(folder: Path, rules: ExportRules) -> str:
    """That of its source, whose space it embeds into. Without a record of that, its own files are hashed."""
    if rules.fingerprint:
        return rules.fingerprint
    patterns = ("image.onnx*", "text.onnx*", "tokenizer.json", "spiece.model")
    files = [file for pattern in patterns for file in sorted(folder.glob(pattern))]
    input_rules = rules.model_dump_json(include={"image", "text"}, exclude_defaults=True)
    return digest(input_rules, *map(checksum, files))
