"""What a network starts from: a BERT, a UNITER or UC2 checkpoint, one of our models, or nothing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from diptych.data.text.tokenizer import Tokenizer
from diptych.errors import InputError
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.shape import PRESETS, FusionConfig
from diptych.models.config import TransformerConfig, uniform_layers
from diptych.models.dual_encoder import Weights
from diptych.models.hub import locate
from diptych.models.importers.bert import bert_weights, import_bert
from diptych.models.importers.blocks import backbone, layer_weights
from diptych.models.importers.source import Source, read_tensors
from diptych.models.loading import load_tokenizer

_BERT_EPS = 1e-12
_XLM_R_EPS = 1e-5
_HEAD_WIDTH = 64
_UNITER_TOKENS = 28_996
_UC2_TOKENS = 250_002
_EMBEDDINGS = ("words", "positions", "types", "input_norm.", "regions.", "graphs.")
_OURS = {"head.linear": "heads.words.hidden.linear", "head.norm": "heads.words.hidden.norm"}
_LAYERS = {
    "img_embeddings.img_linear": "regions.features.linear",
    "img_embeddings.img_layer_norm": "regions.features.norm",
    "img_embeddings.pos_linear": "regions.geometry.linear",
    "img_embeddings.pos_layer_norm": "regions.geometry.norm",
    "img_embeddings.LayerNorm": "regions.norm",
    "feat_regress.net.0": "heads.features.hidden.linear",
    "feat_regress.net.2": "heads.features.hidden.norm",
    "itm_output": "heads.match.out",
    "rank_output": "heads.rank.out",
    **{
        f"{theirs}.{number}": f"heads.{ours}.{part}"
        for theirs, ours in (("region_classifier.net", "classes"), ("vqa_output", "answer"), ("vcr_output", "choice"))
        for number, part in ((0, "hidden.linear"), (2, "hidden.norm"), (3, "out"))
    },
}
# BERT's own, which are read or tied, and UC2's unused head.
_ACCOUNTED_FOR = re.compile(
    r"(embeddings|encoder\.layer|pooler|cls|lm_head|vis_cls|feat_regress)\.|img_embeddings.mask_"
)


@dataclass(frozen=True)
class Backbone:
    shape: TransformerConfig
    weights: Weights  # under the network's names
    tokenizer: Tokenizer | None  # unless one is to be trained
    norm_eps: float  # of the embeddings
    earlier: FusionConfig | None = None  # if it is one of our models
    warnings: list[str] = field(default_factory=list)


def from_scratch(options: FusionOptions) -> Backbone:
    depth, width = PRESETS[options.arch or ""]
    tokenizer = None if options.tokenizer is None else load_tokenizer(options.tokenizer, 3)
    width = options.width or width
    head_width = max(size for size in range(4, min(_HEAD_WIDTH, width // 2) + 1, 4) if width % size == 0)
    return Backbone(_shape(options.depth or depth, width, width // head_width, 4 * width), {}, tokenizer, _BERT_EPS)


def from_bert(name: str, options: FusionOptions) -> Backbone:
    bert = import_bert(Source.open(name), "--bert")
    layers = bert.shape.layers
    taken = options.bert_layers
    if taken is None:
        taken = min(options.depth or len(layers), len(layers))
    if taken > min(len(layers), options.depth or taken):
        raise InputError(f"--bert-layers is at most --depth, and at most the {len(layers)} that {name} has.")
    shape = bert.shape.model_copy(update={"layers": layers[:1] * (options.depth or taken or len(layers))})
    return Backbone(shape, _renamed(bert.first_layers(taken).weights), bert.tokenizer, shape.norm_eps)


def from_checkpoint(path: Path, bert: str | None, renamings: Sequence[str] = ()) -> Backbone:
    """Such a file has no config, so its shape is read off its weights. `bert` has its tokenizer."""
    source = Source(str(path), path.parent)
    read = read_tensors(path)
    with source.explaining_gaps():
        inner = read.get("model_state", read)
        renamed = _with_keys_renamed(inner, renamings, path)  # type: ignore[arg-type]
        stored = backbone({name.removeprefix("module."): tensor for name, tensor in renamed.items()})
        uc2_types = stored.get("embeddings.new_token_type_embeddings.weight")
        is_uc2 = uc2_types is not None
        if uc2_types is not None:
            stored["embeddings.token_type_embeddings.weight"] = uc2_types
        depth = len({name.split(".")[2] for name in stored if name.startswith("encoder.layer.")})
        weights = _renamed(bert_weights(stored, depth, first_position=2 if is_uc2 else 0))
        for theirs, ours in _LAYERS.items():
            if theirs.startswith("img_embeddings") or f"{theirs}.weight" in stored:
                weights |= layer_weights(stored, theirs, ours)
        if (mask := stored.get("img_embeddings.mask_embedding.weight")) is not None:
            weights["regions.mask"] = mask[1]
        if "feat_regress.bias" in stored:
            weights["heads.features.bias"] = stored["feat_regress.bias"]
        inputs = weights["regions.features.linear.weight"].shape[1]
        weights |= {"regions.mean": torch.zeros(inputs), "regions.deviation": torch.ones(inputs)}
        words, width = weights["words"].shape
        hidden = len(weights["transformer.blocks.0.mlp.up.bias"])
    usual = "FacebookAI/xlm-roberta-base" if words >= _UC2_TOKENS else "google-bert/bert-base-cased"
    if bert is None and not any(0 <= words - size < 100 for size in (_UNITER_TOKENS, _UC2_TOKENS)):
        raise InputError(
            f"{path} has {words:,} tokens, unlike UNITER and UC2. Name the model of its tokenizer as --bert."
        )
    tokenizer = load_tokenizer(bert or usual, 3)
    if tokenizer.size > words:
        raise InputError(
            f"{bert} has {tokenizer.size:,} tokens and {path} only {words:,}. Give the --bert that it started from."
        )
    bert_config = Source(bert or usual, locate(bert or usual, weights=False)).optional_json("config.json")
    heads = bert_config.get("num_attention_heads") if bert_config.get("hidden_size") == width else None
    unknown = sorted(
        name for name in stored if not _ACCOUNTED_FOR.match(name) and name.rpartition(".")[0] not in _LAYERS
    )
    warnings = [f"{len(unknown)} weights of {path} are unknown and left out, such as {unknown[0]}."] if unknown else []
    shape = _shape(depth, width, heads or max(1, width // _HEAD_WIDTH), hidden)
    weights = {name: tensor.float() for name, tensor in weights.items()}
    return Backbone(shape, weights, tokenizer, _XLM_R_EPS if is_uc2 else _BERT_EPS, warnings=warnings)


def first_layers(whole: Backbone, taken: int, depth: int | None) -> Backbone:
    """Its embeddings and so many layers. The pooler and the heads have learned to read the last one."""
    layers = whole.shape.layers
    if taken > min(len(layers), depth or taken):
        raise InputError(f"--from-layers is at most --depth, and at most the {len(layers)} that --from has.")
    kept = (*_EMBEDDINGS, *(f"transformer.blocks.{number}." for number in range(taken)))
    is_whole = taken == len(layers) and depth in (None, taken)
    weights = {name: tensor for name, tensor in whole.weights.items() if is_whole or name.startswith(kept)}
    shape = whole.shape.model_copy(update={"layers": layers[:1] * (depth or taken or len(layers))})
    return replace(whole, shape=shape, weights=weights)


def _with_keys_renamed(weights: Weights, renamings: Sequence[str], path: Path) -> Weights:
    for renaming in renamings:
        old, _, new = renaming.partition("=")
        names = {name: new + name[len(old) :] for name in weights if name.startswith(old)}
        if not names:
            raise InputError(f"No key of {path} begins with '{old}' (--rename-key). The first is '{min(weights)}'.")
        if taken := (weights.keys() - names.keys()) & set(names.values()):
            raise InputError(f"--rename-key {renaming} would give {path} two keys '{min(taken)}'.")
        weights = {names.get(name, name): tensor for name, tensor in weights.items()}
    return weights


def _shape(depth: int, width: int, heads: int, hidden: int) -> TransformerConfig:
    layers = uniform_layers(depth, heads, hidden)
    return TransformerConfig(width=width, head_width=width // heads, layers=layers, norm_eps=_BERT_EPS, post_norm=True)


def _renamed(weights: Weights) -> Weights:
    renamed = {}
    for name, tensor in weights.items():
        layer, _, part = name.rpartition(".")
        if name == "word_bias":
            renamed["heads.words.bias"] = tensor
        elif layer in _OURS:
            renamed[f"{_OURS[layer]}.{part}"] = tensor
        else:
            renamed[name] = tensor
    return renamed
