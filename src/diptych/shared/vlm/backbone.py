"""A pretrained model with its processor, and the parts of it that are treated apart."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from diptych.errors import InputError, first_line
from diptych.files import digest
from diptych.models.copies import files_fingerprint
from diptych.models.hub import unpinned
from diptych.models.importers.kinds import VISION_LANGUAGE
from diptych.models.importers.source import Source
from diptych.models.int8_blocks import NARROWEST_FOR_INT8
from diptych.models.int8_layers import PerTokenLinear
from diptych.models.quieting import quietly
from diptych.models.runtime import Runtime
from diptych.shared.vlm.template import Template
from diptych.shared.vlm.tiling import tile_settings

_CONNECTOR = re.compile(r"(.*\.)?(connector|\w*projector|merger|aligner|embed_vision)")
_USUAL_POSITIONS = 8192


class Backbone:
    def __init__(self, name: str, runtime: Runtime, dtype: torch.dtype | None = None) -> None:
        """Its weights are held in `dtype`, by default the runtime's."""
        import transformers

        source = Source.open(name)
        source.require(VISION_LANGUAGE, "This")
        self.name = name
        self.runtime = runtime
        self.changes = ""  # a digest of the weights before the language model that differ from the files'
        self._floats: dict[str, nn.Module] = {}  # the layers that int8 ones stand in for
        with _explained(name), quietly(transformers):
            self.processor = transformers.AutoProcessor.from_pretrained(
                os.fspath(source.folder), trust_remote_code=False
            )
            if not getattr(self.processor, "chat_template", None):
                raise ValueError("it has no chat template. Take its instruction-tuned variant")
        self.folder = source.with_weights().folder
        with _explained(name), quietly(transformers):
            self.model, loading = transformers.AutoModelForImageTextToText.from_pretrained(
                os.fspath(self.folder), dtype=dtype or runtime.dtype, trust_remote_code=False, output_loading_info=True
            )
            if loading["missing_keys"]:
                raise ValueError(f"'{min(loading['missing_keys'])}' is missing from its weights")
            if self.model.config.is_encoder_decoder:
                raise ValueError("its language model has an encoder and a decoder")
            ends = self.model.generation_config.eos_token_id
            image_id = getattr(self.model.config, "image_token_id", None)
            self.template = Template(self.processor, ends if isinstance(ends, list) else [ends], image_id)
        self.model.to(runtime.device).eval().requires_grad_(False)
        self.text_config = self.model.config.get_text_config()
        self.positions: int = getattr(self.text_config, "max_position_embeddings", None) or _USUAL_POSITIONS

    @cached_property
    def fingerprint(self) -> str:
        """Of the files that it was loaded from."""
        files = (file for name in ("*config.json", "chat_template.*") for file in sorted(self.folder.glob(name)))
        rules = [file.read_bytes() for file in files if file.is_file()]
        return digest(files_fingerprint(self.folder), *rules)

    @property
    def decoder(self) -> Any:
        """The language model, without its head."""
        return self.model.get_decoder()

    @cached_property
    def connector_name(self) -> str | None:
        """Of the module that maps the vision tower's output to the language model's input."""
        return next((name for name, _ in self.model.named_modules() if _CONNECTOR.fullmatch(name)), None)

    def name_of(self, module: nn.Module) -> str:
        return next(name for name, own in self.model.named_modules() if own is module)

    def tile_settings(self, tiles: int | None) -> dict[str, Any]:
        return tile_settings(self.processor.image_processor, tiles)

    def check_tiles(self, tiles: int) -> None:
        if not self.tile_settings(tiles):
            raise InputError(
                f"--tiles would have no effect: the processor of {unpinned(self.name)} has no such setting."
            )

    def inputs(self, text: str, images: Sequence[Image], tiles: int | None, adds_start: bool) -> dict[str, Tensor]:
        """For the model's own `forward`, as a batch of one."""
        given = {"images": [list(images)], **self.tile_settings(tiles)} if images else {}
        try:
            inputs = self.processor(text=[text], **given, add_special_tokens=adds_start, return_tensors="pt")
        except (ValueError, TypeError) as error:
            raise InputError(f"The model's processor refuses this input: {first_line(error)}") from error
        return dict(inputs.to(self.runtime.device))

    @property
    def is_int8(self) -> bool:
        return bool(self._floats)

    def set_int8(self, int8: bool) -> None:
        """For the vision tower, which must then stay frozen."""
        for name, layer in self._floats.items():
            self.model.set_submodule(name, layer)
        self._floats = {}
        tower = self.model.get_encoder(modality="image")
        if not int8 or tower is self.model or tower is self.model.base_model:  # Transformers has found none.
            return
        for name, layer in list(tower.named_modules(prefix=self.name_of(tower))):
            is_wide = type(layer) is nn.Linear and min(layer.weight.shape) >= NARROWEST_FOR_INT8
            if is_wide and not name.startswith(f"{self.connector_name}."):
                self._floats[name] = layer
                self.model.set_submodule(name, _Int8Linear(layer))


class _Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight  # Some families ask it for their dtype.
        floats = nn.Linear(layer.in_features, layer.out_features, device="meta")
        floats.weight = nn.Parameter(layer.weight.float(), requires_grad=False)
        bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias.float()
        floats.bias = nn.Parameter(bias, requires_grad=False)
        self._product = PerTokenLinear(floats)

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            products = self._product(tokens.flatten(0, -2).to(torch.float32, copy=True))
        return products.unflatten(0, tokens.shape[:-1]).to(tokens.dtype)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, InputError):
        raise
    except Exception as error:  # Transformers raises many kinds for a folder that it cannot read.
        if "torchvision" in str(error).lower():
            raise InputError(f"The processor of {name} needs torchvision. Run: pip install torchvision") from error
        raise InputError(f"Cannot use {name} as a vision-language model: {first_line(error).rstrip('.')}.") from error
