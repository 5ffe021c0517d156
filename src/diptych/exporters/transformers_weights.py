"""A standardised model's weights under the names of Transformers' CLIPModel or SiglipModel."""

import torch

from diptych.models.config import DualEncoderConfig
from diptych.models.dual_encoder import Weights
from diptych.models.importers.blocks import layer_weights, patch_kernel
from diptych.models.importers.clip import CLIP_NAMES

_BLOCK_LAYERS = {
    "attention.out": CLIP_NAMES.attention_out,
    "attention_norm": CLIP_NAMES.attention_norm,
    "mlp.up": CLIP_NAMES.mlp_up,
    "mlp.down": CLIP_NAMES.mlp_down,
    "mlp_norm": CLIP_NAMES.mlp_norm,
}
_SIGLIP_LAYERS = {
    "image.pooler.attention.out": "vision_model.head.attention.out_proj",
    "image.pooler.mlp_norm": "vision_model.head.layernorm",
    "image.pooler.mlp.up": "vision_model.head.mlp.fc1",
    "image.pooler.mlp.down": "vision_model.head.mlp.fc2",
    "text.projection": "text_model.head",
}


def transformers_weights(config: DualEncoderConfig, ours: Weights) -> Weights:
    theirs = {
        "vision_model.embeddings.patch_embedding.weight": patch_kernel(
            ours["image.patches.weight"], config.image.patch_size
        ),
        "text_model.embeddings.token_embedding.weight": ours["text.words"],
        "text_model.embeddings.position_embedding.weight": ours["text.positions"],
    }
    theirs |= layer_weights(ours, "image.final_norm", "vision_model.post_layernorm")
    theirs |= layer_weights(ours, "text.final_norm", "text_model.final_layer_norm")
    for tower, model, shape in (("image", "vision_model", config.image), ("text", "text_model", config.text)):
        for number in range(len(shape.transformer.layers)):
            theirs |= _block(ours, f"{tower}.transformer.blocks.{number}", f"{model}.encoder.layers.{number}")
    return theirs | (_clip_parts(ours) if config.image.class_token else _siglip_parts(ours))


def _block(ours: Weights, block: str, layer: str) -> Weights:
    theirs = {}
    for part in ("weight", "bias"):
        pieces = ours[f"{block}.attention.qkv.{part}"].chunk(3)
        for name, piece in zip(CLIP_NAMES.query_key_value, pieces, strict=True):
            theirs[f"{layer}.{name}.{part}"] = piece.clone()  # safetensors refuses tensors that share memory
    for our_name, their_name in _BLOCK_LAYERS.items():
        theirs |= layer_weights(ours, f"{block}.{our_name}", f"{layer}.{their_name}")
    return theirs


def _clip_parts(ours: Weights) -> Weights:
    positions = ours["image.positions"]
    return layer_weights(ours, "image.input_norm", "vision_model.pre_layrnorm") | {
        "vision_model.embeddings.class_embedding": ours["image.class_token"],
        # Our class token includes its position.
        "vision_model.embeddings.position_embedding.weight": torch.cat([torch.zeros_like(positions[:1]), positions]),
        "visual_projection.weight": ours["image.projection.weight"],
        "text_projection.weight": ours["text.projection.weight"],
        "logit_scale": ours["log_scale"].reshape(()),
    }


def _siglip_parts(ours: Weights) -> Weights:
    theirs = {
        "vision_model.embeddings.patch_embedding.bias": ours["image.patches.bias"],
        "vision_model.embeddings.position_embedding.weight": ours["image.positions"],
        "vision_model.head.probe": ours["image.pooler.query"].reshape(1, 1, -1),
        "vision_model.head.attention.in_proj_weight": ours["image.pooler.attention.qkv.weight"],
        "vision_model.head.attention.in_proj_bias": ours["image.pooler.attention.qkv.bias"],
        "logit_scale": ours["log_scale"],
        "logit_bias": ours["logit_bias"],
    }
    for our_name, their_name in _SIGLIP_LAYERS.items():
        theirs |= layer_weights(ours, our_name, their_name)
    return theirs
