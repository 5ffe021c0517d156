"""A BERT or XLM-R checkpoint under the decoder's names."""

from dataclasses import dataclass

import torch

from diptych.data.tokenizer import Tokenizer
from diptych.errors import InputError
from diptych.models.config import TransformerConfig
from diptych.models.dual_encoder import Weights
from diptych.models.importers.paired import backbone, import_text_tower
from diptych.models.importers.source import Source

_HEAD = {  # if the checkpoint has its masked language model's
    "head.linear": ("cls.predictions.transform.dense", "lm_head.dense"),
    "head.norm": ("cls.predictions.transform.LayerNorm", "lm_head.layer_norm"),
}


@dataclass(frozen=True)
class Bert:
    shape: TransformerConfig
    weights: Weights
    tokenizer: Tokenizer


def import_bert(name: str, depth: int | None) -> Bert:
    source = Source.open(name)
    config, weights, tokenizer = import_text_tower(source, "--bert")
    layers, stored = config.transformer.layers, backbone(source)
    if (depth or 0) > len(layers):
        raise InputError(f"--decoder-depth is at most {len(layers)}, which {name} has.")
    dropped = tuple(f"transformer.blocks.{number}." for number in range(depth or len(layers), len(layers)))
    weights = {key: tensor for key, tensor in weights.items() if not key.startswith(dropped)}
    for ours, names in _HEAD.items():
        for theirs in (one for one in names if f"{one}.weight" in stored):
            weights |= {f"{ours}.{part}": stored[f"{theirs}.{part}"] for part in ("weight", "bias")}
    if (bias := stored.get("cls.predictions.bias", stored.get("lm_head.bias"))) is not None:
        weights["word_bias"] = bias
    end = (tokenizer.rules.end_ids or (0,))[-1]  # Its row becomes the boundary token's.
    weights["words"] = torch.cat([weights["words"], weights["words"][end : end + 1]])
    shape = config.transformer.model_copy(update={"layers": layers[:depth]})
    return Bert(shape, {key: tensor.float() for key, tensor in weights.items()}, tokenizer)
