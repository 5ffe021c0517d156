"""Which parts of a dual encoder are trained, and how they become one plain model again."""

import math
from typing import Any

import torch

from diptych.engine.randomness import seeded
from diptych.errors import InputError
from diptych.models.dual_encoder import STARTING_LOGITS, DualEncoder
from diptych.models.linear import linear_layers
from diptych.models.tower import Tower
from diptych.shared.contrastive.config import DualOptions, Layers


def locked_stages(tower: Tower[Any], layers: Layers | None, locked: bool) -> int:
    """How many of the tower's stages, from the bottom, stay as they are."""
    if locked:
        return tower.depth + 1
    return 0 if layers is None or layers == "all" else max(0, tower.depth - int(layers))


def locked_in_towers(options: DualOptions, model: DualEncoder) -> tuple[int, int]:
    return (
        locked_stages(model.image, options.layers, options.lock == "image"),
        locked_stages(model.text, options.text_layers, options.lock == "text"),
    )


def prepare_for_training(model: DualEncoder, options: DualOptions) -> dict[str, int]:
    """Lock, add adapters and set the loss's scale. Returns the locked stages of `image` and `text`."""
    locked = {}
    for name, tower, layers in (("image", model.image, options.layers), ("text", model.text, options.text_layers)):
        # A locked tower's new projection is random, and has to be learned all the same.
        head_only = options.lock == name and options.has_new_projections
        locked[name] = locked_stages(tower, 0 if head_only else layers, options.lock == name and not head_only)
        with seeded(torch.device("cpu"), options.seed, f"{name} adapters"):
            _unlock(tower, locked[name], options)
        tower.transformer.set_dropout(options.dropout, options.drop_path, locked[name])
        tower.transformer.recompute = options.activation_checkpointing
    trains_blocks = locked["image"] < model.image.depth or locked["text"] < model.text.depth
    options.require("no layer is trained", trains_blocks, "dropout", "drop_path", "layer_decay")
    if options.lora and not any(layer.lora_up is not None for layer in linear_layers(model)):
        raise InputError("--lora would have no effect: no layer is trained. Raise --layers.")
    _set_logits(model, options)
    return locked


@torch.no_grad()
def merge_adapters(model: DualEncoder) -> None:
    for layer in linear_layers(model):
        layer.merge_lora()


@torch.no_grad()
def blend_with_base(model: DualEncoder, base: DualEncoder, fraction: float) -> None:
    """Move every weight `fraction` of the way back to the base's (Wortsman et al., 2022). At 1, it is the base."""
    label_scale = model.label_scale ** (1 - fraction) * base.label_scale**fraction
    weights = base.state_dict()
    for name, parameter in model.named_parameters():
        parameter.lerp_(weights[name].to(parameter.device), fraction)
    model.set_label_scale(label_scale)
    if fraction == 1:
        model.config = base.config


def _unlock(tower: Tower[Any], locked: int, options: DualOptions) -> None:
    for name, parameter in tower.named_parameters():
        # Under LoRA, only the final projection is trained directly.
        direct = options.lora is None or name.startswith("projection.")
        parameter.requires_grad_(direct and tower.stage_of(name) >= locked)
    if options.lora is not None:
        adapted = set(linear_layers(tower))
        for name, layer in tower.named_modules():
            if layer in adapted and tower.stage_of(name) >= locked:
                layer.add_lora(options.lora, options.lora_alpha or 2 * options.lora)


@torch.no_grad()
def _set_logits(model: DualEncoder, options: DualOptions) -> None:
    if options.loss != model.config.loss:
        scale, bias = STARTING_LOGITS[options.loss]
        model.log_scale.fill_(math.log(scale))
        model.logit_bias.fill_(bias)
        model.config = model.config.model_copy(update={"loss": options.loss})
    if options.temperature is not None:
        model.log_scale.fill_(-math.log(options.temperature))
    model.log_scale.requires_grad_(bool(options.learn_temperature))
    model.logit_bias.requires_grad_(options.loss == "sigmoid")
