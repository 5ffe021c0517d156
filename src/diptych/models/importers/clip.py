"""CLIP, SigLIP and fixed-resolution SigLIP 2, which Transformers stores as SigLIP."""

from typing import Any

import torch

from diptych.data.media.preprocess import Preprocess
from diptych.errors import InputError
from diptych.models.config import DualEncoderConfig, ImageTowerConfig, TextTowerConfig
from diptych.models.dual_encoder import DualEncoder, Weights
from diptych.models.encoder import Pretrained
from diptych.models.hub import OPEN_CLIP_CONFIG
from diptych.models.image_tower import resample_positions
from diptych.models.importers.blocks import (
    BlockNames,
    block_weights,
    detached,
    layer_weights,
    patch_matrix,
    prefixed,
    transformer_config,
)
from diptych.models.importers.kinds import DUAL, LANGUAGE, VISION_LANGUAGE, can_do
from diptych.models.importers.processors import import_preprocess, import_tokenizer
from diptych.models.importers.source import Source
from diptych.models.presets import CLIP_MEAN, CLIP_STD

CLIP_NAMES = BlockNames(
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.out_proj",
    "layer_norm1",
    "mlp.fc1",
    "mlp.fc2",
    "layer_norm2",
)
# A stored config leaves out the settings that equal these.
_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_CLIP = _BASE | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_SIGLIP = _BASE | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_CLIP_TEXT = _CLIP | {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
_TOKEN_EMBEDDINGS = "text_model.embeddings.token_embedding.weight"
_PAIRING = " To pair a ViT or DINOv2 with a BERT or XLM-R, train with --image-tower and --text-tower."
_USES = {
    DUAL: " It can be a frozen --encoder, or the --teacher of `shrink`.",
    VISION_LANGUAGE: " `caption`, `ask`, `chat` and `train vlm --from` take it.",
    "IMAGE_CLASSIFICATION": _PAIRING,
    "MASKED_LM": _PAIRING,
    LANGUAGE: " `train ground --lm` teaches it to read images.",
}


def refuse_other_families(source: Source) -> None:
    family = source.config.get("model_type")
    if family == "siglip2":
        raise InputError(f"{source.name} takes images of any shape (NaFlex). Use a fixed-resolution SigLIP 2.")
    if "open_clip_model_name" in source.config:
        raise InputError(f"{source.name} wraps an open_clip model, and lacks its {OPEN_CLIP_CONFIG}.")
    if family not in ("clip", "siglip"):
        uses = (use for task, use in _USES.items() if can_do(source.config, task))
        raise InputError(f"{source.name} is {source.kind}, not CLIP or SigLIP.{next(uses, '')}")


def import_dual_encoder(source: Source) -> Pretrained:
    refuse_other_families(source)
    family = source.config["model_type"]
    with source.explaining_gaps():
        stored = source.weights()
        is_clip = family == "clip"
        image, image_weights = _image_tower(source, stored, is_clip)
        positions = stored["text_model.embeddings.position_embedding.weight"]
        # SigLIP 2 was trained on lower case, which its stored tokenizer does not apply.
        tokenizer = import_tokenizer(source, len(positions), lower_case=not is_clip)
        text_settings = _settings(source, "text", _CLIP_TEXT if is_clip else _SIGLIP)
        text = TextTowerConfig(
            transformer=transformer_config(text_settings, causal=is_clip),
            rules=tokenizer.rules,
            vocab_size=len(stored[_TOKEN_EMBEDDINGS]),
            positions=len(positions),
            attends_to_padding=not is_clip,
            projection="linear" if is_clip else "affine",
        )
        text_weights = _text_weights(stored, len(text.transformer.layers), is_clip)
        config = DualEncoderConfig(
            image=image,
            text=text,
            embed_width=len(text_weights["projection.weight"]),
            loss="softmax" if is_clip else "sigmoid",
        )
        weights = prefixed("image", image_weights) | prefixed("text", text_weights)
        weights["log_scale"] = stored["logit_scale"].reshape(1)
        weights["logit_bias"] = torch.zeros(1) if is_clip else stored["logit_bias"].reshape(1)
        weights = detached(weights, lambda: source.weights()[_TOKEN_EMBEDDINGS])
        return Pretrained(DualEncoder.with_weights(config, weights, source.name), tokenizer)


def _settings(source: Source, tower: str, defaults: dict[str, Any]) -> dict[str, Any]:
    # Older checkpoints have both keys, and the second overrides the first.
    return defaults | (source.config.get(f"{tower}_config") or {}) | (source.config.get(f"{tower}_config_dict") or {})


def _image_tower(source: Source, stored: Weights, is_clip: bool) -> tuple[ImageTowerConfig, Weights]:
    settings = _settings(source, "vision", _CLIP if is_clip else _SIGLIP)
    size = settings.get("image_size", 224)
    usual = Preprocess(size=size, mean=CLIP_MEAN, std=CLIP_STD) if is_clip else Preprocess(size=size, fit="squash")
    kernel = stored["vision_model.embeddings.patch_embedding.weight"]
    transformer = transformer_config(settings, input_norm=is_clip)
    config = ImageTowerConfig(
        transformer=transformer,
        preprocess=import_preprocess(source, usual),
        patch_size=kernel.shape[2],
        patch_bias=not is_clip,
        class_token=is_clip,
        pooling="first" if is_clip else "attention",
        pooler=None if is_clip else transformer.layers[-1],
        projection="linear" if is_clip else "none",
    )
    weights = block_weights(stored, "vision_model.encoder.layers", CLIP_NAMES, len(transformer.layers))
    weights |= layer_weights(stored, "vision_model.post_layernorm", "final_norm")
    weights["patches.weight"] = patch_matrix(kernel)
    positions = stored["vision_model.embeddings.position_embedding.weight"].float()
    if is_clip:
        # The class token's position is a constant, so it is folded into the token.
        weights["class_token"] = stored["vision_model.embeddings.class_embedding"] + positions[0]
        weights["projection.weight"] = stored["visual_projection.weight"]
        weights |= layer_weights(stored, "vision_model.pre_layrnorm", "input_norm")  # Transformers' spelling
    else:
        weights["patches.bias"] = stored["vision_model.embeddings.patch_embedding.bias"]
        weights |= prefixed("pooler", _pooler_weights(stored))
    patch_positions = positions[1:] if is_clip else positions
    weights["positions"] = resample_positions(patch_positions, config.grid)
    return config, weights


def _pooler_weights(stored: Weights) -> Weights:
    head = "vision_model.head"
    return {
        "query": stored[f"{head}.probe"].flatten(),
        "attention.qkv.weight": stored[f"{head}.attention.in_proj_weight"],
        "attention.qkv.bias": stored[f"{head}.attention.in_proj_bias"],
        **layer_weights(stored, f"{head}.attention.out_proj", "attention.out"),
        **layer_weights(stored, f"{head}.layernorm", "mlp_norm"),
        **layer_weights(stored, f"{head}.mlp.fc1", "mlp.up"),
        **layer_weights(stored, f"{head}.mlp.fc2", "mlp.down"),
    }


def _text_weights(stored: Weights, depth: int, is_clip: bool) -> Weights:
    weights = block_weights(stored, "text_model.encoder.layers", CLIP_NAMES, depth)
    weights |= layer_weights(stored, "text_model.final_layer_norm", "final_norm")
    weights["words"] = stored[_TOKEN_EMBEDDINGS]
    weights["positions"] = stored["text_model.embeddings.position_embedding.weight"]
    if is_clip:
        return weights | {"projection.weight": stored["text_projection.weight"]}
    return weights | layer_weights(stored, "text_model.head", "projection")
