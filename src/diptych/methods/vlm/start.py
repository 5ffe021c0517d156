"""The model that a run starts from, with what it trains unlocked, and the defaults that follow from it."""

import torch

from diptych.engine.feature_cache import FeatureCache
from diptych.engine.randomness import seeded
from diptych.errors import InputError
from diptych.methods.vlm.config import VlmOptions
from diptych.models.hub import unpinned
from diptych.models.runtime import Runtime
from diptych.shared.vlm.adapter import add_lora
from diptych.shared.vlm.backbone import Backbone
from diptych.shared.vlm.folder import VlmParts
from diptych.shared.vlm.model import merged_backbone
from diptych.shared.vlm.packed_runner import PackedRunner
from diptych.shared.vlm.plain_runner import PlainRunner
from diptych.shared.vlm.probing import probe_still, runner_for
from diptych.shared.vlm.runner import Runner

_USUAL_RANK = 16
_LORA_LR_TIMES_WIDTH = 0.4  # Wider models take lower rates.
_LEAST_LORA_LR = 1e-4
_FULL_LR_FACTOR = 0.03
_ACTIVATION_FRACTION = 0.4  # of the memory
_BYTES_FOR_A_NEURON = 120  # of a token in a block, in the backward pass


def unlocked_backbone(start: VlmParts, options: VlmOptions, runtime: Runtime) -> Backbone:
    if options.train == "all":
        backbone = merged_backbone(start, runtime, torch.float32)
        backbone.model.requires_grad_(True)
        return backbone
    if start.weights is not None:
        raise InputError("An adapter needs a model that is stored whole. Give --from the run, not its checkpoint.")
    backbone = Backbone(start.base, runtime)
    rank = rank_of(start, options)
    with seeded(torch.device("cpu"), options.seed, "weights"):
        add_lora(backbone, rank, options.dropout)
    if options.train == "connector":
        if backbone.connector_name is None:
            raise InputError(f"No connector was found in {unpinned(start.base)}. Take --train lora, or all.")
        backbone.model.get_submodule(backbone.connector_name).float().requires_grad_(True)
    if start.adapter is not None:
        start.adapter.load_into(backbone)
    return backbone


def rank_of(start: VlmParts, options: VlmOptions) -> int:
    if start.adapter is None:
        return options.lora_rank or _USUAL_RANK
    if options.lora_rank not in (None, start.adapter.rank):
        raise InputError(
            f"The adapter of --from has rank {start.adapter.rank}, and goes on at it. Leave --lora-rank out."
        )
    return start.adapter.rank


def training_runner(backbone: Backbone, options: VlmOptions) -> Runner:
    cache = FeatureCache() if options.feature_cache else None
    runner = runner_for(backbone, options.tiles, cache, fills_cache=not options.dry_run)
    if isinstance(runner, PackedRunner):
        runner.images.workers = options.workers
        runner.images.expect_training(probe_still())
    elif isinstance(runner, PlainRunner):
        runner.is_vision_frozen = options.train == "lora"
    return runner


def choose_defaults(options: VlmOptions, backbone: Backbone, rows: int, tokens: int) -> VlmOptions:
    """The batch and the optimiser. A row has about so many `tokens`, its image's included."""
    config = backbone.text_config
    lr = max(_LEAST_LORA_LR, min(1e-3, _LORA_LR_TIMES_WIDTH / config.hidden_size))
    row_bytes = tokens * _BYTES_FOR_A_NEURON * config.hidden_size * config.num_hidden_layers
    if options.train == "all":
        lr *= _FULL_LR_FACTOR
        row_bytes *= 4  # The vision tower has many more tokens.
    is_large = backbone.runtime.device.type == "cuda" and rows > 20_000
    return options.with_defaults(
        batch_size=max(1, min(rows // 8, 64 if is_large else 16)),
        lr=float(f"{lr:.1g}"),
        weight_decay=0.01,
        chunk_size=max(1, min(1024, int(_ACTIVATION_FRACTION * backbone.runtime.memory() / row_bytes))),
    )
