"""An image-text model of a family that has no importer, frozen and run by Transformers itself."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diptych import console
from diptych.data.media.images import ImageLike, open_image
from diptych.errors import InputError, first_line
from diptych.files import digest
from diptych.metrics.ranks import Embeddings
from diptych.models.dual_encoder import hash_weights
from diptych.models.encoder import Encoder
from diptych.models.importers.kinds import is_vlm
from diptych.models.importers.source import Source
from diptych.models.quieting import quietly
from diptych.models.runtime import Runtime

_BATCH = 32
_LONGEST_TEXT = 512
_USUAL_SCALE = 1 / 0.07  # for a model that states none
_LARGEST_SIDE = 1024  # A larger JPEG may be decoded at a reduced size.


def needs_transformers(source: Source) -> bool:
    return source.optional_json("config.json").get("model_type") not in (None, "clip", "siglip")


class TransformersEncoder:
    def __init__(self, source: Source, runtime: Runtime) -> None:
        import transformers
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        has_both_towers = {"vision_config", "text_config"} <= source.config.keys()
        if not has_both_towers or is_vlm(source.config):
            raise InputError(f"{source.name} is {source.kind}, which does not embed both images and text.")
        source = source.with_weights()
        if runtime.int8:
            console.warn(f"{source.name} runs through Transformers, and so in {runtime.precision}, not int8.")
        self.runtime = runtime
        self.folder = source.folder
        self._name = source.name
        folder = os.fspath(source.folder)
        try:
            with quietly(transformers):
                self.model, loading = transformers.AutoModel.from_pretrained(
                    folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
                )
                if not hasattr(self.model, "get_image_features") or not hasattr(self.model, "get_text_features"):
                    raise ValueError(f"a '{source.config['model_type']}' model does not embed both images and text")
                if loading["missing_keys"]:
                    raise ValueError(f"'{min(loading['missing_keys'])}' is missing from its weights")
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
                self._processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Transformers raises many kinds for a folder that it cannot read.
            raise InputError(f"Cannot use {source.name} to embed images and texts: {first_line(error)}.") from error
        rules = [file.read_bytes() for file in sorted(source.folder.glob("*.json"))]
        self.fingerprint = digest(hash_weights(self.model.state_dict()), *rules)
        self.model.to(runtime.device).eval().requires_grad_(False)
        self._is_siglip = source.config["model_type"].startswith("siglip")  # It was trained on padded lower case.
        positions = getattr(getattr(self.model.config, "text_config", None), "max_position_embeddings", _LONGEST_TEXT)
        self._max_length = min(positions, self._tokenizer.model_max_length, _LONGEST_TEXT)
        self.scale = self.model.logit_scale.exp().item() if hasattr(self.model, "logit_scale") else _USUAL_SCALE
        self.width = self.embed_texts(["a"]).shape[1]

    def embed_images(self, images: Iterable[ImageLike]) -> Embeddings:
        def features(batch: Sequence[ImageLike]) -> Any:
            inputs = self._processor([open_image(image, _LARGEST_SIDE) for image in batch], return_tensors="pt")
            return self.model.get_image_features(**inputs.to(self.runtime.device))

        return self._embed(features, list(images))

    def embed_texts(self, texts: Iterable[str]) -> Embeddings:
        def features(batch: Sequence[str]) -> Any:
            inputs = self._tokenizer(
                [text.lower() for text in batch] if self._is_siglip else list(batch),
                padding="max_length" if self._is_siglip else "longest",
                truncation=True,
                max_length=self._max_length,
                return_attention_mask=not self._is_siglip,
                return_token_type_ids=False,
                return_tensors="pt",
            )
            return self.model.get_text_features(**inputs.to(self.runtime.device))

        return self._embed(features, list(texts))

    @torch.no_grad()
    def _embed(self, features: Any, items: Sequence[Any]) -> Embeddings:
        parts = []
        for start in range(0, len(items), _BATCH):
            with self.runtime.autocast():
                output = features(items[start : start + _BATCH])
            embeddings = output if isinstance(output, Tensor) else output.pooler_output
            if embeddings.ndim != 2:
                raise InputError(f"Cannot use {self._name} as an encoder: it gives no single embedding for an input.")
            parts.append(torch.nn.functional.normalize(embeddings.float(), dim=1).cpu().numpy())
        return np.concatenate(parts) if parts else np.empty((0, self.width), np.float32)


AnyEncoder = Encoder | TransformersEncoder
