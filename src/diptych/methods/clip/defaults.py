"""The choices that a user leaves open, made from the model, the data's size and the machine."""

import math

from diptych.methods.clip.config import DEFAULT_MODEL, ClipOptions, Layers
from diptych.methods.clip.masking import kept_count
from diptych.methods.clip.tuning import locked_stages
from diptych.models.config import TransformerConfig
from diptych.models.dual_encoder import DualEncoder
from diptych.models.runtime import Runtime
from diptych.team import current_team

_SMALL_MODEL = 30_000_000  # parameters; any machine can tune the whole of it
_PICTURES_FOR_WHOLE_MODEL = 10_000  # with fewer, tuning every layer mostly adds forgetting
_MOST_CPU_ACTIVATION_BYTES = 3e9


def choose_defaults(asked: ClipOptions, model: DualEncoder, rows: int, pictures: int, runtime: Runtime) -> ClipOptions:
    """Everything but the length."""
    scratch = asked.arch is not None
    layers, text_layers = _layers(asked, model, pictures, runtime)
    options = asked.with_defaults(
        from_=None if asked.has_new_heads else DEFAULT_MODEL,
        layers=layers,
        text_layers=None if asked.lock == "text" else text_layers,
        lora_alpha=asked.lora and 2.0 * asked.lora,
        head_lr_factor=10.0 if asked.image_tower is not None and not asked.lora else 1.0,
        weight_decay=0.2 if scratch else 0.05,
        learn_temperature=asked.temperature is None and (asked.has_new_heads or asked.loss == "sigmoid"),
    )
    light = _trains_only_readers(options, model)
    options = options.with_defaults(batch_size=_batch_size(rows, scratch, light, runtime))
    if asked.loss == "softmax" and not options.learn_temperature:
        # The softer loss generalised better on validation data, but moves a model further from its start.
        options = options.with_defaults(temperature=0.07 if light or asked.has_new_heads else 0.02)
    options = options.with_defaults(lr=_learning_rate(options, model))
    return options.with_defaults(chunk_size=_chunk_size(options, model, runtime))


def default_epochs(options: ClipOptions, model: DualEncoder, rows: int) -> float:
    """Small sets need more visits to add up to enough steps."""
    if options.arch is not None:
        return min(100.0, max(10.0, round(100_000 / rows)))
    is_cached = not (options.masks or options.flip or options.random_crop < 1)
    if is_cached and _trains_only_readers(options, model):
        return min(16.0, max(1.0, round(20_000 / rows)))
    return min(10.0, max(1.0, round(10_000 / rows)))


def _reading_layers(model: DualEncoder) -> tuple[int, int]:
    """The top layers of each tower that it takes to change what is read from the tokens.

    These are nearly free to train: attention pooling, or a last block that computes one token.
    """
    return int(model.config.image.pooling != "attention"), 1


def _trains_only_readers(options: ClipOptions, model: DualEncoder) -> bool:
    asked = {"image": options.layers, "text": options.text_layers}
    pairs = zip(asked.items(), _reading_layers(model), strict=True)
    return all(options.lock == tower or (isinstance(layers, int) and layers <= most) for (tower, layers), most in pairs)


def _locked(options: ClipOptions, model: DualEncoder) -> tuple[int, int]:
    return (
        locked_stages(model.image, options.layers, options.lock == "image"),
        locked_stages(model.text, options.text_layers, options.lock == "text"),
    )


def _activation_bytes(options: ClipOptions, model: DualEncoder, runtime: Runtime) -> float:
    """About how much memory one row of a chunk takes until its backward pass."""
    image, text = model.config.image, model.config.text

    def tower(config: TransformerConfig, tokens: int, locked: int) -> float:
        # A block keeps about 8 widths and twice its MLP units for each token, and its attention weights.
        sizes = [8 * config.width + 2 * layer.mlp_width + layer.heads * min(tokens, 256) for layer in config.layers]
        kept = len(sizes[locked:]) * config.width if options.activation_checkpointing else sum(sizes[locked:])
        return tokens * (kept + max(sizes)) * (4 if runtime.precision == "fp32" else 3)

    patches = kept_count(image.grid**2, options.mask) + image.class_token
    # Packed captions are mostly far shorter than the limit.
    words = text.positions if text.attends_to_padding else min(text.rules.max_length, 32)
    image_locked, text_locked = _locked(options, model)
    return tower(image.transformer, patches, image_locked) + tower(text.transformer, words, text_locked)


def _layers(asked: ClipOptions, model: DualEncoder, pictures: int, runtime: Runtime) -> tuple[Layers, Layers]:
    if asked.layers is not None:
        return asked.layers, asked.layers
    small = sum(parameter.numel() for parameter in model.parameters()) < _SMALL_MODEL
    on_gpu = runtime.device.type == "cuda"
    if asked.arch is not None or asked.lora or small or (on_gpu and pictures >= _PICTURES_FOR_WHOLE_MODEL):
        return "all", "all"
    return _reading_layers(model)


def _batch_size(rows: int, scratch: bool, light: bool, runtime: Runtime) -> int:
    on_gpu = runtime.device.type == "cuda"
    largest = 1024 if on_gpu and scratch else 256 if on_gpu or light else 64
    # At least four steps in an epoch, where that leaves a useful number of negatives.
    return int(max(2, min(rows, largest, max(32, 2 ** math.floor(math.log2(max(rows / 4, 1)))))))


def _learning_rate(options: ClipOptions, model: DualEncoder) -> float:
    assert options.batch_size is not None
    rows, width = options.batch_size * options.accumulate, model.config.image.transformer.width
    if options.arch is not None:
        # A wide model with a small batch collapses at the rates that large batches take.
        return float(f"{min(1e-3 if width <= 64 else 5e-4, 1e-2 * math.sqrt(rows) / width):.2g}")
    if options.lora or width <= 256:
        return 3e-4
    if _trains_only_readers(options, model):
        return float(f"{3e-4 * math.sqrt(min(rows, 256) / 256):.2g}")
    return 1e-5 if 0 in _locked(options, model) else 1e-4


def _chunk_size(options: ClipOptions, model: DualEncoder, runtime: Runtime) -> int:
    assert options.batch_size is not None
    # Weights, gradients and two moments, if everything is trained.
    divided = current_team().size if options.strategy == "fsdp" else 1
    spare = runtime.memory() - 16 * sum(parameter.numel() for parameter in model.parameters()) / divided
    budget = 0.6 * spare if runtime.device.type == "cuda" else min(0.4 * spare, _MOST_CPU_ACTIVATION_BYTES)
    fits = max(1, int(budget / _activation_bytes(options, model, runtime)))
    # The closing phase takes smaller chunks, so leave it room to hold its batch whole.
    wanted = options.batch_size if options.accumulate > 1 else math.ceil(options.batch_size / (1 - options.mask))
    return min(fits, wanted)
