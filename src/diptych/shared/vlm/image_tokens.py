"""What the language model reads of an image, computed once. Shapes: K tokens of an image, width D.

The model's own `forward` is run up to its language model, so no family's vision tower is named here.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from diptych import console
from diptych.data.workers import default_workers, map_ahead
from diptych.engine.feature_cache import FeatureCache, Features, FeatureStore
from diptych.errors import InputError
from diptych.files import digest
from diptych.models.transfer import to_device
from diptych.shared.recent import Recent
from diptych.shared.vlm.backbone import Backbone
from diptych.shared.vlm.template import Still

_BYTES_IN_MEMORY = 256 << 20
_BASE = 1024  # The cache holds float16, so a token's id is stored as two digits.


@dataclass(frozen=True)
class ImageTokens:
    text: str  # what the processor writes in place of the image's marker
    embeddings: Tensor  # [K,D] for the image tokens in that text


class _Entry(NamedTuple):
    digits: Features  # [tokens,2] of the text's ids
    values: Features  # the embeddings, or the inputs of a connector that is trained


class _StopError(Exception):
    """Carries a module's arguments out of a forward pass."""


class ImageEncoder:
    def __init__(self, backbone: Backbone, tiles: int | None, cache: FeatureCache | None) -> None:
        self._backbone = backbone
        self._tiles = tiles
        self._cache = cache
        self._memory = Recent[_Entry](_BYTES_IN_MEMORY, lambda entry: entry.values.nbytes)
        self._connector_shape: torch.Size | None = None  # of its input after the first axis, if that is cached
        self._is_live = False
        self.fills_cache = True
        self.workers: int | None = None  # that prepare images. A CPU has no core to spare by default.

    @cached_property
    def store(self) -> FeatureStore | None:
        if self._cache is None or self._is_live:
            return None
        backbone = self._backbone
        arithmetic = f"{backbone.runtime.precision}{' int8' if backbone.is_int8 else ''}"
        part = "connector inputs" if self._connector_shape is not None else f"image tokens {backbone.changes}"
        return self._cache.store(digest(backbone.fingerprint, part, arithmetic, str(self._tiles)))

    def expect_training(self, probe: Still) -> None:
        """Caches no more than stays frozen. Called before any image is encoded."""
        model = self._backbone.model
        trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
        connector = f"{self._backbone.connector_name}."
        tower = model.get_encoder(modality="image")
        in_tower = {name for name, _ in tower.named_parameters(self._backbone.name_of(tower))}
        if any(name in in_tower and not name.startswith(connector) for name in trained):
            self._is_live = True
        elif any(name.startswith(connector) for name in trained):
            self._connector_shape = self._shape_before_connector(probe)
            self._is_live = self._connector_shape is None

    def tokens(self, stills: Sequence[Still]) -> dict[str, ImageTokens]:
        """By their keys."""
        distinct = {still.key: still for still in stills}
        if self._is_live:
            return {key: self.live(still) for key, still in distinct.items()}
        return {key: self._unpacked(self._entry(still)) for key, still in distinct.items()}

    def text(self, still: Still) -> str:
        """That of its tokens, without running what is trained."""
        if self._is_live:
            return self._backbone.template.text(self._inputs(still)["input_ids"][0].tolist(), keeps_special=True)
        return self._text_of(self._entry(still))

    def live(self, still: Still) -> ImageTokens:
        inputs = self._inputs(still)
        text = self._backbone.template.text(inputs["input_ids"][0].tolist(), keeps_special=True)
        return ImageTokens(text, self._embeddings(inputs))

    def missing(self, stills: Sequence[Still]) -> list[Still]:
        """Those that `fill` would encode."""
        store = self.store
        distinct = {still.key: still for still in stills}
        return [] if store is None else [still for key, still in distinct.items() if key not in store]

    def fill(self, stills: Sequence[Still]) -> None:
        missing = self.missing(stills)
        is_cpu = self._backbone.runtime.device.type == "cpu"
        workers = (self.workers or 0) if is_cpu else default_workers(self.workers)
        with console.progress("Encoding", len(missing), "images") as meter:
            for still, inputs in zip(missing, map_ahead(self._inputs, missing, workers), strict=False):
                if self.store is None or self.store.is_full:
                    break
                self._memory.get(still.key, partial(self._computed, still, inputs))
                meter.advance()

    def cost_of(self, still: Still) -> tuple[float, int]:
        """The seconds and the bytes of encoding one like it."""
        began = time.monotonic()
        entry = self._computed(still, self._inputs(still))
        return time.monotonic() - began, entry.values.nbytes

    def _entry(self, still: Still) -> _Entry:
        def stored_or_computed() -> _Entry:
            if (store := self.store) is not None:
                digits = store.get(digest(still.key, "ids"))
                values = store.get(still.key)
                if digits is not None and values is not None:
                    return _Entry(digits, values)
            return self._computed(still, self._inputs(still))

        return self._memory.get(still.key, stored_or_computed)

    @torch.no_grad()
    def _computed(self, still: Still, inputs: dict[str, Tensor]) -> _Entry:
        """Rounded as in the cache, so that a result never depends on what that holds."""
        if self._connector_shape is None:
            values = self._embeddings(inputs)
        else:
            values = self._arguments_of(self._connector(), inputs)[0][0].flatten(0, -2)
        digits = np.stack(np.divmod(inputs["input_ids"][0].cpu().numpy(), _BASE), axis=1)
        entry = _Entry(digits.astype(np.float16), values.half().cpu().numpy())
        if not np.isfinite(entry.values).all():
            raise InputError(f"The model's tokens for {still.image.source} are not numbers. Use --precision fp32.")
        if self.store is not None and self.fills_cache:
            self.store.add({digest(still.key, "ids"): entry.digits, still.key: entry.values})
        return entry

    def _unpacked(self, entry: _Entry) -> ImageTokens:
        backbone = self._backbone
        values = to_device(torch.tensor(entry.values), backbone.runtime.device).float()
        if self._connector_shape is not None:
            with backbone.runtime.autocast():
                values = self._connector()(values.view(-1, *self._connector_shape)).flatten(0, -2)
        return ImageTokens(self._text_of(entry), values)

    def _text_of(self, entry: _Entry) -> str:
        ids = entry.digits.astype(np.int64) @ [_BASE, 1]
        return self._backbone.template.text(ids.tolist(), keeps_special=True)

    def _inputs(self, still: Still) -> dict[str, Tensor]:
        marker = str(self._backbone.processor.image_token)
        return self._backbone.inputs(marker, [still.open()], self._tiles, adds_start=False)

    def _embeddings(self, inputs: dict[str, Tensor]) -> Tensor:
        embeddings = self._arguments_of(self._backbone.decoder, inputs)[1]["inputs_embeds"]
        return embeddings[inputs["input_ids"] == self._backbone.template.image_id]

    def _connector(self) -> nn.Module:
        return self._backbone.model.get_submodule(self._backbone.connector_name)

    @torch.no_grad()
    def _shape_before_connector(self, probe: Still) -> torch.Size | None:
        """None unless the image's tokens are simply the connector's outputs, in order."""
        inputs = self._inputs(probe)
        arguments, named = self._arguments_of(self._connector(), inputs)
        if named or len(arguments) != 1:
            return None
        with self._backbone.runtime.autocast():
            outputs = self._connector()(arguments[0]).flatten(0, -2)
        expected = self._embeddings(inputs)
        return arguments[0].shape[1:] if torch.equal(outputs.to(expected.dtype), expected) else None

    def _arguments_of(self, module: nn.Module, inputs: dict[str, Tensor]) -> tuple[Any, ...]:
        """The positional and the named ones. The pass ends there."""

        def stop(_: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
            raise _StopError(arguments, named)

        with module.register_forward_pre_hook(stop, prepend=True, with_kwargs=True), self._backbone.runtime.autocast():
            try:
                self._backbone.model(**inputs, use_cache=False)
            except _StopError as stopped:
                return stopped.args
        raise InputError(f"{self._backbone.name} reads an image without its {type(module).__name__}.")
