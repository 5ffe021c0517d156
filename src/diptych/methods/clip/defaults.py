"""The choices that a user leaves open, made from the model, the data's size and the machine."""

import math

from diptych.forgetting.anchoring import is_general
from diptych.methods.clip.config import IMAGES_FOR_MUON, ClipOptions
from diptych.models.dual_encoder import DualEncoder
from diptych.models.runtime import Runtime
from diptych.shared.contrastive.chunk_size import fitting_chunk_size
from diptych.shared.contrastive.config import USUAL_UNMASKED_SHARE, Layers
from diptych.shared.contrastive.trainable import locked_in_towers

_SMALL_MODEL = 30_000_000  # parameters; any machine can tune the whole of it
_ANCHOR = 6.0
_IMAGES_FOR_WHOLE_MODEL = 10_000  # with fewer, tuning every layer mostly adds forgetting
# From scratch. They were chosen on the `small` preset.
_SMALL_WIDTH = 192
_IMAGES_IN_A_BATCH = 128
_MUON_LR = 3e-3
_FEWEST_MUON_STEPS = 400
_MOST_CAPTIONS = 5
_PATCHES_FOR_MASKING = 49


def choose_defaults(
    requested: ClipOptions, model: DualEncoder, rows: int, images: int, runtime: Runtime
) -> ClipOptions:
    """Everything but the length."""
    scratch = requested.arch is not None
    layers, text_layers = _layers(requested, model, images, runtime)
    is_anchored = not requested.has_new_heads and is_general(model)
    options = requested.with_defaults(
        anchor=_ANCHOR if is_anchored else 0.0,
        layers=layers,
        text_layers=None if requested.lock == "text" else text_layers,
        lora_alpha=requested.lora and 2.0 * requested.lora,
        head_lr_factor=10.0 if requested.image_tower is not None and not requested.lora else 1.0,
        weight_decay=0.2 if scratch else 0.05,
        learn_temperature=requested.temperature is None and (requested.has_new_heads or requested.loss == "sigmoid"),
    )
    if scratch and images >= IMAGES_FOR_MUON and not (options.lora or any(locked_in_towers(options, model))):
        options = _from_scratch(options, model, rows, images, runtime)
    options = options.with_defaults(optimizer="adamw", schedule="cosine", mask=0.0, captions_per_image=1)
    options = options.with_defaults(unmasked_share=USUAL_UNMASKED_SHARE)
    only_top = _trains_only_top(options, model)
    options = options.with_defaults(batch_size=_batch_size(rows, scratch, only_top, runtime))
    if requested.loss == "softmax" and not options.learn_temperature:
        # The softer loss generalised better on validation data, but moves a model further from its base.
        options = options.with_defaults(temperature=0.07 if only_top or requested.has_new_heads else 0.02)
    options = options.with_defaults(lr=_learning_rate(options, model))
    return options.with_defaults(chunk_size=fitting_chunk_size(options, model, runtime))


def default_epochs(options: ClipOptions, model: DualEncoder, rows: int) -> float:
    """Small datasets need more visits to add up to enough steps."""
    if options.arch is not None:
        for_muon = _FEWEST_MUON_STEPS * (options.batch_size or 0) * options.accumulate * (options.optimizer == "muon")
        return min(100.0, max(10.0, round(max(100_000, for_muon) / rows)))
    is_cached = not (options.masks or options.flip or options.random_crop < 1)
    if is_cached and _trains_only_top(options, model):
        return min(16.0, max(1.0, round(20_000 / rows)))
    return min(10.0, max(1.0, round(10_000 / rows)))


def _from_scratch(options: ClipOptions, model: DualEncoder, rows: int, images: int, runtime: Runtime) -> ClipOptions:
    """What reaches a score soonest. Muon's cost for a step grows with the width, so the batch does too."""
    image = model.config.image
    widths = max(1.0, image.transformer.width / _SMALL_WIDTH)
    captions = options.captions_per_image or max(1, min(_MOST_CAPTIONS, round(rows / images)))
    usual = captions * min(round(_IMAGES_IN_A_BATCH * widths), images // 4)
    batch_size = options.batch_size or max(usual, _batch_size(rows, True, False, runtime))
    fullness = batch_size * options.accumulate / captions / min(_IMAGES_IN_A_BATCH * widths, images // 4)
    options = options.with_defaults(optimizer="muon" if fullness >= 0.5 else "adamw")
    if options.optimizer == "adamw":
        return options
    if options.mask is None and image.grid**2 >= _PATCHES_FOR_MASKING:
        options = options.replace(mask=0.5)
        if "unmasked_lr_factor" not in options.given():
            options = options.with_defaults(unmasked_share=0.0)
    return options.with_defaults(
        captions_per_image=captions,
        batch_size=batch_size,
        lr=float(f"{_MUON_LR * math.sqrt(min(1.0, fullness)) / widths:.2g}"),
        schedule="linear",
    )


def _top_layers(model: DualEncoder) -> tuple[int, int]:
    """How many blocks of each tower have to be trained, beside its head, to change how tokens are pooled.

    These are nearly free to train: an attention pooling head, or a last block that computes one token.
    """
    return int(model.config.image.pooling != "attention"), 1


def _trains_only_top(options: ClipOptions, model: DualEncoder) -> bool:
    """Whether nothing below the pooling head and last block is trained."""
    requested = {"image": options.layers, "text": options.text_layers}
    pairs = zip(requested.items(), _top_layers(model), strict=True)
    return all(options.lock == tower or (isinstance(layers, int) and layers <= most) for (tower, layers), most in pairs)


def _layers(requested: ClipOptions, model: DualEncoder, images: int, runtime: Runtime) -> tuple[Layers, Layers]:
    if requested.layers is not None:
        return requested.layers, requested.layers
    small = sum(parameter.numel() for parameter in model.parameters()) < _SMALL_MODEL
    on_gpu = runtime.device.type == "cuda"
    if requested.arch is not None or requested.lora or small or (on_gpu and images >= _IMAGES_FOR_WHOLE_MODEL):
        return "all", "all"
    return _top_layers(model)


def _batch_size(rows: int, scratch: bool, only_top: bool, runtime: Runtime) -> int:
    on_gpu = runtime.device.type == "cuda"
    if on_gpu and scratch:
        largest = 1024
    elif on_gpu or only_top:
        largest = 256
    else:
        largest = 64
    # At least four steps in an epoch, where that leaves a useful number of negatives.
    quarter = 2 ** math.floor(math.log2(max(rows / 4, 1)))
    return int(max(2, min(rows, largest, max(32, quarter))))


def _learning_rate(options: ClipOptions, model: DualEncoder) -> float:
    assert options.batch_size is not None
    rows = options.batch_size * options.accumulate
    width = model.config.image.transformer.width
    if options.arch is not None:
        # A wide model with a small batch collapses at the learning rates that large batches take.
        return float(f"{min(1e-3 if width <= 64 else 5e-4, 1e-2 * math.sqrt(rows) / width):.2g}")
    if options.lora or width <= 256:
        return 3e-4
    if _trains_only_top(options, model):
        return float(f"{3e-4 * math.sqrt(min(rows, 256) / 256):.2g}")
    return 1e-5 if 0 in locked_in_towers(options, model) else 1e-4
