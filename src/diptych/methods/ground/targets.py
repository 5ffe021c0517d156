"""The frozen text encoder whose output the generation head learns. That goes through the feature cache."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diptych.engine.feature_cache import FeatureCache
from diptych.errors import InputError, first_line
from diptych.files import digest
from diptych.methods.ground.painter import locate_painter
from diptych.models.copies import files_fingerprint
from diptych.models.importers.source import Source
from diptych.models.quieting import quietly
from diptych.models.runtime import Runtime
from diptych.models.transfer import to_device

_USUAL_TOKENS = 77
_TEXTS_AT_ONCE = 32


class TargetEncoder:
    def __init__(self, name: str, is_painter: bool, runtime: Runtime, cache: FeatureCache | None) -> None:
        import transformers

        self.runtime = runtime
        self.name = name
        folder = locate_painter(name, whole=False) if is_painter else Source.open(name).with_weights().folder
        weights = folder / "text_encoder" if is_painter else folder
        words = folder / "tokenizer" if is_painter else folder
        try:
            with quietly(transformers):
                self._model = _text_tower(weights).to(runtime.device).eval().requires_grad_(False)
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(os.fspath(words), trust_remote_code=False)
                config = self._model.config
                limit = min(self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 1 << 20))
                self._length = limit if is_painter else min(limit, _USUAL_TOKENS)
                # Stable Diffusion's encoder and SigLIP attend to their padding.
                is_unmasked = is_painter or config.model_type.startswith(("clip", "siglip"))
                self._masks = getattr(config, "use_attention_mask", not is_unmasked)
                self.tokens, self.width = self._live([""]).shape[1:]
        except Exception as error:  # Transformers raises many kinds for a folder that it cannot read.
            raise InputError(f"Cannot use the text encoder of {name}: {first_line(error).rstrip('.')}.") from error
        self.fingerprint = digest(files_fingerprint(weights), files_fingerprint(words), str(self.tokens))
        self.store = cache.store(digest(self.fingerprint, "targets", runtime.precision)) if cache else None

    def of(self, texts: Sequence[str], stores: bool = False) -> Tensor:
        """[n,tokens,width], padding included. Live values get the same rounding as stored ones."""
        targets = {text: self.store.get(digest(text)) if self.store else None for text in texts}
        missing = [text for text, values in targets.items() if values is None]
        for start in range(0, len(missing), _TEXTS_AT_ONCE):
            batch = missing[start : start + _TEXTS_AT_ONCE]
            values = self._live(batch).half()
            if not values.isfinite().all():
                raise InputError(f"The output of the text encoder of {self.name} is not finite in 16 bits.")
            new = dict(zip(batch, values.cpu().numpy(), strict=True))
            targets |= new
            if stores and self.store is not None:
                self.store.add({digest(text): target for text, target in new.items()})
        return to_device(
            torch.from_numpy(np.stack([np.asarray(targets[text]) for text in texts])), self.runtime.device
        ).float()

    @torch.no_grad()
    def _live(self, texts: list[str]) -> Tensor:
        inputs = self._tokenizer(texts, padding="max_length", truncation=True, max_length=self._length)
        names = ["input_ids", "attention_mask"] if self._masks else ["input_ids"]
        with self.runtime.autocast():
            tensors = {name: torch.tensor(inputs[name], device=self.runtime.device) for name in names}
            return self._model(**tensors).last_hidden_state


def _text_tower(folder: Path) -> Any:
    import transformers

    model, loading = transformers.AutoModel.from_pretrained(
        os.fspath(folder), dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    if missing := [name for name in loading["missing_keys"] if not name.startswith(("pooler", "decoder"))]:
        raise ValueError(f"'{min(missing)}' is missing from its weights")
    return model.get_encoder() if model.config.is_encoder_decoder else getattr(model, "text_model", model)
