"""The model folder: weights, config, tokenizer and a card. It needs nothing outside itself."""

import errno
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from diptych import console
from diptych.data.media.value_ranges import ValueRange
from diptych.data.text.templates import from_version_1, resolve_templates
from diptych.data.text.tokenizer import Tokenizer
from diptych.errors import InputError, first_line
from diptych.files import carry_over, read_versioned, staged, text_path, write_json
from diptych.models.class_head import HEAD_FILE, ClassHead
from diptych.models.config import DualEncoderConfig, Shape
from diptych.models.dual_encoder import DualEncoder, Weights
from diptych.models.encoder import Pretrained
from diptych.models.folder_kinds import DUAL_ENCODER, FORMAT_VERSION, WEIGHTS_FILE, kind_of
from diptych.models.hub import CONFIG_FILE
from diptych.models.hubs import HUBS_FILE, HubCorrection
from diptych.models.int8_weights import packed, unpacked

Config = TypeVar("Config", bound=Shape)
LABELS_FILE = "diptych-labels.json"
_LABELS_VERSION = 1


class _Labelling(BaseModel):
    templates: tuple[str, ...] = Field(min_length=1)
    label_scale: float = Field(gt=0)
    value_range: ValueRange | None = None


def save_model(folder: Path, parts: Pretrained, card: str) -> None:
    weights = packed(parts.model.state_dict())
    with writing_model(folder, DUAL_ENCODER, parts.model.config, weights, parts.tokenizer, card) as draft:
        parts.write_fitted(draft)


@contextmanager
def writing_model(
    folder: Path, kind: str, config: Shape, weights: Mapping[str, Tensor] | None, tokenizer: Tokenizer | None, card: str
) -> Iterator[Path]:
    """Yields the draft, for whatever else the kind has."""
    with staged(folder) as draft:
        draft.mkdir()
        described = {"format_version": FORMAT_VERSION, "kind": kind, "config": config.model_dump(mode="json")}
        write_json(draft / CONFIG_FILE, described)
        if weights is not None:
            write_weights(draft / WEIGHTS_FILE, weights)
        if tokenizer is not None:
            tokenizer.save(draft)
        (draft / "README.md").write_text(card, encoding="utf-8")
        yield draft
        carry_over(folder, draft, ours=(HEAD_FILE, HUBS_FILE))


def load_model_folder(folder: Path) -> Pretrained:
    config = with_templates(read_config(folder, DUAL_ENCODER, DualEncoderConfig), folder)
    model = DualEncoder.with_weights(config, unpacked(read_model_weights(folder), folder), folder)
    head = ClassHead.read(folder, config.embed_width)
    hubs = HubCorrection.read(folder, config.embed_width)
    return Pretrained(model, Tokenizer.load(folder, config.text.rules), head, hubs)


def with_templates(config: DualEncoderConfig, folder: Path) -> DualEncoderConfig:
    """Format 1 stored none. They are those of the recipe beside the model, or else that format's default."""
    if read_versioned(folder / CONFIG_FILE, FORMAT_VERSION)["format_version"] > 1:
        return config
    recipe = folder.resolve().parent / "recipe.toml"
    try:
        is_in_run = folder.resolve().name == "model" and recipe.is_file()
        choices = tomllib.loads(recipe.read_text(encoding="utf-8")).get("templates", []) if is_in_run else []
        templates = resolve_templates(from_version_1(choices))
    except (InputError, ValueError) as error:
        console.warn(f"The templates of {folder} are lost, so it takes the usual ones. {first_line(error)}")
        templates = from_version_1([])
    return config.model_copy(update={"templates": tuple(templates)})


def write_labelling(folder: Path, model: DualEncoder) -> None:
    """For an export, whose own config has no place for these."""
    labelling: dict[str, Any] = {"templates": model.templates, "label_scale": model.label_scale}
    labelling["value_range"] = model.config.image.preprocess.value_range
    write_json(folder / LABELS_FILE, {"format_version": _LABELS_VERSION, **labelling})


def read_labelling(folder: Path) -> dict[str, Any]:
    """What `write_labelling` wrote, if the folder is one of our exports."""
    if not (path := folder / LABELS_FILE).is_file():
        return {}
    try:
        return _Labelling.model_validate(read_versioned(path, _LABELS_VERSION)).model_dump()
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {error.errors()[0]['msg']}.") from error


def read_config(folder: Path, kind: str, shape: type[Config]) -> Config:
    path = folder / CONFIG_FILE
    if (stored_kind := kind_of(folder)) != kind:
        raise InputError(f"{folder} holds a model of the kind '{stored_kind}', and this needs '{kind}'.")
    try:
        return shape.model_validate(read_versioned(path, FORMAT_VERSION).get("config"))
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{path} is damaged at {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from error


def read_model_weights(folder: Path) -> Weights:
    return read_weights(folder / WEIGHTS_FILE)


def write_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    try:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}, text_path(path))
    except SafetensorError as error:
        is_full = any(sign in str(error) for sign in ("No space", "quota", "not enough space"))
        raise OSError(errno.ENOSPC if is_full else errno.EIO, first_line(error), str(path)) from error
    # safetensors makes the file private to its owner, which would keep a copied model from being served.
    path.chmod(path.parent.stat().st_mode & 0o666)


def read_weights(path: Path) -> Weights:
    try:
        return load_file(text_path(path))
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read the weights in {path}: {first_line(error)}") from error
