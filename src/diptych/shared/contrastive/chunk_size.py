"""How many rows of a batch fit into memory at once."""

import math

from diptych.distributed import current_world
from diptych.models.config import TransformerConfig
from diptych.models.dual_encoder import DualEncoder
from diptych.models.runtime import Runtime
from diptych.shared.contrastive.config import DualOptions
from diptych.shared.contrastive.masking import kept_count
from diptych.shared.contrastive.trainable import locked_in_towers

_MOST_CPU_ACTIVATION_BYTES = 3e9


def fitting_chunk_size(options: DualOptions, model: DualEncoder, runtime: Runtime) -> int:
    assert options.batch_size is not None
    # Weights, gradients and two moments, if everything is trained.
    divided = current_world().size if options.strategy == "fsdp" else 1
    spare = runtime.memory() - 16 * sum(parameter.numel() for parameter in model.parameters()) / divided
    budget = 0.6 * spare if runtime.device.type == "cuda" else min(0.4 * spare, _MOST_CPU_ACTIVATION_BYTES)
    fits = max(1, int(budget / _activation_bytes(options, model, runtime)))
    # The closing phase takes smaller chunks, so leave it room to hold its batch whole.
    wanted = options.batch_size if options.accumulate > 1 else math.ceil(options.batch_size / (1 - options.mask))
    return min(fits, wanted)


def _activation_bytes(options: DualOptions, model: DualEncoder, runtime: Runtime) -> float:
    """About how much memory one row of a chunk takes until its backward pass."""
    image = model.config.image
    text = model.config.text

    def tower(config: TransformerConfig, tokens: int, locked: int) -> float:
        # A block keeps about 8 widths and twice its MLP neurons for each token, and its attention weights.
        sizes = [8 * config.width + 2 * layer.mlp_width + layer.heads * min(tokens, 256) for layer in config.layers]
        kept = len(sizes[locked:]) * config.width if options.activation_checkpointing else sum(sizes[locked:])
        return tokens * (kept + max(sizes)) * (4 if runtime.precision == "fp32" else 3)

    patches = kept_count(image.grid**2, options.mask) + image.class_token
    # Packed captions are mostly far shorter than the limit.
    tokens_per_text = text.positions if text.attends_to_padding else min(text.rules.max_length, 32)
    image_locked, text_locked = locked_in_towers(options, model)
    return tower(image.transformer, patches, image_locked) + tower(text.transformer, tokens_per_text, text_locked)
