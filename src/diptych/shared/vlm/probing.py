"""Choosing how to run a model. The packed way is taken only if it gives what the model's own `forward` gives."""

from contextlib import suppress
from functools import cache
from importlib import metadata

import numpy as np
import torch
from PIL import Image

from diptych.data.media.images import as_image_ref
from diptych.engine.feature_cache import FeatureCache
from diptych.files import digest
from diptych.shared.vlm.backbone import Backbone
from diptych.shared.vlm.image_tokens import ImageEncoder
from diptych.shared.vlm.packed_runner import LAYER_TYPES, PackedRunner
from diptych.shared.vlm.plain_runner import PlainRunner
from diptych.shared.vlm.runner import Runner
from diptych.shared.vlm.template import Still, Turn

_PLAIN, _CAUSAL, _IMAGES_SEE_AHEAD = range(3)
_LEAST_INT8_COSINE = 0.99


@cache
def probe_still() -> Still:
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    return Still(as_image_ref(Image.fromarray(pixels).resize((128, 128))))


def runner_for(backbone: Backbone, tiles: int | None, cache: FeatureCache | None, fills_cache: bool = True) -> Runner:
    """The trial takes two passes of the vision tower, so its outcome is kept in the feature cache."""
    store = cache.store(digest(backbone.fingerprint, "runner", metadata.version("transformers"))) if cache else None
    key = digest(backbone.runtime.precision)
    if store is not None and (stored := store.get(key)) is not None:
        way = int(stored[0, 0])
    else:
        way = _fastest_way(backbone)
        if store is not None and fills_cache:
            store.add({key: np.array([[way]], np.float16)})
    if way == _PLAIN:
        return PlainRunner(backbone, tiles)
    images = ImageEncoder(backbone, tiles, cache)
    images.fills_cache = fills_cache
    return PackedRunner(backbone, images, way == _IMAGES_SEE_AHEAD)


@torch.no_grad()
def try_int8(backbone: Backbone, still: Still) -> None:
    """The vision tower stays in int8 if that hardly changes this image's tokens."""
    images = ImageEncoder(backbone, 1, None)
    exact = images.live(still).embeddings
    backbone.set_int8(True)
    if not torch.cosine_similarity(exact, images.live(still).embeddings).mean() >= _LEAST_INT8_COSINE:
        backbone.set_int8(False)


@torch.no_grad()
def _fastest_way(backbone: Backbone) -> int:
    config = backbone.text_config
    has_positions_in_space = "mrope" in str(getattr(config, "rope_parameters", ""))
    if has_positions_in_space or not set(getattr(config, "layer_types", None) or ()) <= set(LAYER_TYPES):
        return _PLAIN
    template = backbone.template
    prompts = [
        template.prompt([Turn("user", [probe_still(), question])], [*template.reply_ids(answer), template.end])
        for question, answer in (("What is this?", "a blur of colours"), ("What colour is it?", "red"))
    ]
    plain = PlainRunner(backbone, 1)
    expected = plain.reply_logits(prompts)
    expected -= expected.mean(1, keepdim=True)
    images = ImageEncoder(backbone, 1, None)
    errors = {_PLAIN: 0.01 if backbone.runtime.precision == "fp32" else 0.06}
    for way in (_CAUSAL, _IMAGES_SEE_AHEAD):
        runner = PackedRunner(backbone, images, way == _IMAGES_SEE_AHEAD)
        with suppress(Exception):  # A family that takes no such mask may fail in any way.
            ids = runner.ids(prompts[0], [images.text(probe_still())])
            if ids == plain.inputs(prompts[0], ())["input_ids"][0].tolist():
                logits = runner.reply_logits(prompts)
                errors[way] = float((logits - logits.mean(1, keepdim=True) - expected).norm() / expected.norm())
    return min(errors, key=errors.__getitem__)
