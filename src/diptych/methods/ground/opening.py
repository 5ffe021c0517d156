"""Opening the frozen model that `--lm` names: one that reads text alone, or a vision-language model."""

import os
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from diptych.errors import InputError, first_line
from diptych.files import digest
from diptych.methods.ground.language import LanguageModel
from diptych.models.dual_encoder import hash_weights
from diptych.models.folder_kinds import VLM, kind_of, our_folder
from diptych.models.hub import locate_rules
from diptych.models.importers.kinds import LANGUAGE, is_vlm
from diptych.models.importers.source import Source
from diptych.models.quieting import quietly
from diptych.models.runtime import Runtime
from diptych.shared.vlm.folder import VlmParts
from diptych.shared.vlm.model import VisionLanguageModel


class SightedLanguageModel(LanguageModel):
    """A vision-language model, as it reads text. After a token's last state come those of the `pooled_layers`."""

    def __init__(self, parts: VlmParts, runtime: Runtime, fills_cache: bool) -> None:
        self.vlm = VisionLanguageModel.of(parts, runtime, fills_cache=fills_cache)
        self.pooled_layers: tuple[int, ...] = ()
        self._adapter = hash_weights(parts.adapter.weights) if parts.adapter else ""
        super().__init__(self.vlm.backbone.model, self.vlm.backbone.folder, runtime)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.vlm.backbone.fingerprint, self._adapter)

    def run(self, inputs: Tensor, cache: Any = None, **more: Tensor) -> Tensor:
        outputs = self._outputs(inputs, cache, output_hidden_states=True, **more)
        # At unit length, since a few tokens have states a hundred times as long as the others'.
        pooled = (F.normalize(outputs.hidden_states[layer].detach().float(), dim=2) for layer in self.pooled_layers)
        return torch.cat([outputs.last_hidden_state.float(), *pooled], dim=2)


def is_sighted(name: str) -> bool:
    """Refuses a model of neither kind, before its weights are fetched."""
    if (ours := our_folder(locate_rules(name))) is not None and kind_of(ours) == VLM:
        return True
    source = Source.open(name)
    if is_vlm(source.config):
        return True
    source.require(LANGUAGE, "--lm")
    return False


def open_language_model(name: str, runtime: Runtime, sighted: bool, fills_cache: bool = True) -> LanguageModel:
    import transformers

    folder = None if sighted else Source.open(name).with_weights().folder
    try:
        with quietly(transformers):
            if folder is None:
                return SightedLanguageModel(VlmParts.read(name), runtime, fills_cache)
            model, loading = transformers.AutoModelForCausalLM.from_pretrained(
                os.fspath(folder), dtype=runtime.dtype, trust_remote_code=False, output_loading_info=True
            )
            if loading["missing_keys"]:
                raise ValueError(f"'{min(loading['missing_keys'])}' is missing from its weights")
            return LanguageModel(model.to(runtime.device).eval().requires_grad_(False), folder, runtime)
    except InputError:
        raise
    except Exception as error:  # Transformers raises many kinds for a folder that it cannot read.
        raise InputError(f"Cannot use {name} as a causal language model: {first_line(error).rstrip('.')}.") from error
