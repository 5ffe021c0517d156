"""A pretrained ViT or DINOv2 beside a BERT or XLM-R, joined by new projections."""

from dataclasses import replace

import torch
from torch import nn

from diptych.data.media.preprocess import Preprocess
from diptych.data.text.tokenizer import Tokenizer
from diptych.models.config import DualEncoderConfig, ImageTowerConfig, TextTowerConfig
from diptych.models.dual_encoder import STARTING_LOGITS, DualEncoder, Weights, logit_weights
from diptych.models.encoder import Pretrained
from diptych.models.image_tower import resample_positions
from diptych.models.importers.bert import FAMILIES, WORD_HEAD, import_bert
from diptych.models.importers.blocks import (
    BlockNames,
    backbone,
    block_weights,
    layer_weights,
    patch_matrix,
    prefixed,
    transformer_config,
)
from diptych.models.importers.processors import import_preprocess
from diptych.models.importers.source import Source
from diptych.models.presets import IMAGENET_MEAN, IMAGENET_STD

_VIT = BlockNames(
    ("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    "attention.output.dense",
    "layernorm_before",
    "intermediate.dense",
    "output.dense",
    "layernorm_after",
)
_DINO = replace(_VIT, attention_norm="norm1", mlp_up="mlp.fc1", mlp_down="mlp.fc2", mlp_norm="norm2")
_DINO_SWIGLU = replace(_DINO, mlp_up="mlp.weights_in", mlp_down="mlp.weights_out")
_USUAL_TEXT_LENGTH = 77


def pair_towers(image_name: str, text_name: str, embed_width: int) -> Pretrained:
    text_source = Source.open(text_name)
    text_source.family(FAMILIES, "--text-tower")  # before the other's weights are downloaded
    image, image_weights = import_image_tower(Source.open(image_name))
    text, text_weights, tokenizer = import_text_tower(text_source)
    weights = prefixed("image", image_weights) | prefixed("text", text_weights)
    weights = {name: tensor.clone() for name, tensor in weights.items()} | logit_weights(*STARTING_LOGITS["softmax"])
    for name, tower in (("image", image), ("text", text)):
        projection = torch.empty(embed_width, tower.transformer.width)
        weights[f"{name}.projection.weight"] = nn.init.xavier_uniform_(projection)
    config = DualEncoderConfig(image=image, text=text, embed_width=embed_width)
    return Pretrained(DualEncoder.with_weights(config, weights, f"{image_name} and {text_name}"), tokenizer)


def import_image_tower(source: Source) -> tuple[ImageTowerConfig, Weights]:
    is_dino = source.family(("vit", "dinov2"), "--image-tower") == "dinov2"
    with source.explaining_gaps():
        stored = backbone(source.weights())
        settings = dict(source.config)
        names = _DINO if is_dino else _VIT
        if settings.get("use_swiglu_ffn"):
            settings["hidden_act"] = "swiglu"
            names = _DINO_SWIGLU
        settings["intermediate_size"] = stored[f"encoder.layer.0.{names.mlp_down}.weight"].shape[1]
        usual = Preprocess(size=settings.get("image_size", 224), fit="squash", resample="bilinear")
        if is_dino:
            usual = Preprocess(size=224, crop_share=0.875, mean=IMAGENET_MEAN, std=IMAGENET_STD)
        kernel = stored["embeddings.patch_embeddings.projection.weight"]
        config = ImageTowerConfig(
            transformer=transformer_config(settings, layer_scale=is_dino),
            preprocess=import_preprocess(source, usual),
            patch_size=kernel.shape[2],
        )
        depth = len(config.transformer.layers)
        weights = block_weights(stored, "encoder.layer", names, depth)
        weights |= layer_weights(stored, "layernorm", "final_norm")
        if is_dino:
            for number in range(depth):
                for ours, theirs in (("attention_scale", "layer_scale1"), ("mlp_scale", "layer_scale2")):
                    weights[f"transformer.blocks.{number}.{ours}"] = stored[f"encoder.layer.{number}.{theirs}.lambda1"]
        positions = stored["embeddings.position_embeddings"][0].float()
        weights["class_token"] = stored["embeddings.cls_token"].flatten() + positions[0]
        weights["positions"] = resample_positions(positions[1:], config.grid)
        weights["patches.weight"] = patch_matrix(kernel)
        weights["patches.bias"] = stored["embeddings.patch_embeddings.projection.bias"]
        return config, weights


def import_text_tower(source: Source) -> tuple[TextTowerConfig, Weights, Tokenizer]:
    bert = import_bert(source, "--text-tower").with_one_type()
    positions = len(bert.weights["positions"])
    tokenizer = bert.tokenizer.with_max_length(min(positions, _USUAL_TEXT_LENGTH))
    config = TextTowerConfig(
        transformer=bert.shape,
        rules=tokenizer.rules,
        vocab_size=len(bert.weights["words"]),
        positions=positions,
        pooling="mean",
    )
    weights = {name: tensor for name, tensor in bert.weights.items() if not name.startswith(WORD_HEAD)}
    return config, weights, tokenizer
