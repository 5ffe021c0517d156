"""How much faster than the original a model embeds, and how much pruning a wanted speed-up takes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from diptych import console
from diptych.data.general.inputs import general_inputs
from diptych.data.media.images import open_image
from diptych.engine.timing import fastest_of
from diptych.errors import InputError
from diptych.methods.shrink.schedules import schedules_for
from diptych.models.config import DualEncoderConfig
from diptych.models.dual_encoder import count_parameters
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.int8_blocks import NARROWEST_FOR_INT8

TIMED = {"cpu": 8, "mps": 32, "cuda": 128}  # images in a timed batch, and a third of its texts
MARGIN = 1.04  # on a wanted speed-up, since two measurements differ
_PRUNING_PAYS = 0.85  # Norms and the residual stream get no cheaper.
_LEAST_BLOCK_FRACTION = 0.1


class Stopwatch:
    def __init__(self, original: Encoder) -> None:
        general = general_inputs("anchors")
        count = TIMED[original.runtime.device.type]
        self._original = original
        self._items: dict[str, Sequence[Any]] = {
            "image": [open_image(general.images[place % len(general.images)]) for place in range(count)],
            "text": general.texts[: 3 * count],
        }
        self._original_seconds: dict[str, float] = {}

    def speedup(self, encoder: Encoder, tower: str) -> float:
        if tower not in self._original_seconds:
            self._original_seconds[tower] = self._seconds(self._original, tower)
        return self._original_seconds[tower] / self._seconds(encoder, tower)

    def _seconds(self, encoder: Encoder, tower: str) -> float:
        embed: Any = encoder.embed_images if tower == "image" else encoder.embed_texts
        with console.silenced():
            return fastest_of(3, partial(embed, self._items[tower]))


def int8_blocks_for(config: DualEncoderConfig) -> tuple[int, int]:
    """All blocks of a tower that is wide enough to gain."""
    image, text = (
        len(shape.layers) if shape.width >= NARROWEST_FOR_INT8 else 0
        for shape in (config.image.transformer, config.text.transformer)
    )
    return image, text


def as_used(parts: Pretrained, config: DualEncoderConfig, original: Encoder) -> Encoder:
    """The same tensors under another config, as `load` would run them here."""
    parts = Pretrained(parts.model.reconfigured(config).requires_grad_(False), parts.tokenizer)
    return Encoder(parts, original.runtime.with_int8(None), original.workers)


def image_keep_for(speedup: float, original: Encoder, int8: bool, merges: bool) -> float | None:
    """The fraction of the image tower to keep. None if int8 and merging reach the speed-up alone."""
    model = original.model
    config = model.config
    if int8 and (not original.runtime.offers_int8 or original.suits_int8(texts_too=False)):
        config = config.model_copy(update={"int8_blocks": int8_blocks_for(config)})
    if merges and (schedules := schedules_for("image", config.image.transformer, config.image.tokens)):
        config = config.with_merging("image", schedules[-1])
    fastest = Stopwatch(original).speedup(as_used(Pretrained(model, original.tokenizer), config, original), "image")
    if fastest >= MARGIN * speedup:
        return None
    block_fraction = _PRUNING_PAYS * fastest / speedup
    if block_fraction < _LEAST_BLOCK_FRACTION:
        raise InputError(
            f"--speedup {speedup:g} would leave almost nothing of the model. On this machine, "
            f"{_PRUNING_PAYS * fastest / _LEAST_BLOCK_FRACTION:.0f} is the most. Or give a narrower --image-width."
        )
    in_blocks = count_parameters(model.image.transformer) / count_parameters(model.image)
    return round(1 - in_blocks * (1 - block_fraction), 3)
