"""open_clip's checkpoints: its own ViT and text towers, and the SigLIP towers that it takes from timm."""

from typing import Any

import torch

from diptych.data.text.tokenizer import Tokenizer
from diptych.errors import InputError
from diptych.models.config import DualEncoderConfig
from diptych.models.dual_encoder import DualEncoder, Weights
from diptych.models.encoder import Pretrained
from diptych.models.hub import OPEN_CLIP_CONFIG, has_tokenizer, locate
from diptych.models.importers.blocks import detached, patch_matrix
from diptych.models.importers.open_clip_config import image_config, refuse_variants, text_config
from diptych.models.importers.open_clip_names import TIMM_POOLER, TRANSPOSED, weight_names
from diptych.models.importers.processors import import_tokenizer, normalizing_first
from diptych.models.importers.source import Source


def _replacing(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


_SINGLE_SPACES = [_replacing(r"\s+", " "), {"type": "Strip", "strip_left": True, "strip_right": True}]
# The commonest of its repairs, which it leaves to ftfy and to an HTML parser.
_REPAIRED = {"[‘’‚‛ʼ]|&#39;|&#x27;|&apos;": "'", "[“”„‟]|&quot;": '"', "&lt;": "<", "&gt;": ">", "&nbsp;": " "}
_REPAIRS = [_replacing("&amp;", "&"), *(_replacing(*pair) for pair in _REPAIRED.items())]
# How open_clip cleans a text before its tokenizer sees it. The ranges are ASCII's punctuation.
_CLEANING = {
    "whitespace": _SINGLE_SPACES,
    "whitespace_underscore": [_replacing("_", " "), *_SINGLE_SPACES],
    "lower": _SINGLE_SPACES,
    "canonicalize": [_replacing("_", " "), _replacing(r"[!-/:-@\[-`{-~]", ""), *_SINGLE_SPACES],
}


def import_open_clip(source: Source) -> Pretrained:
    with source.explaining_gaps():
        settings = source.optional_json(OPEN_CLIP_CONFIG)
        model = settings["model_cfg"]
        refuse_variants(model)
        stored = source.weights()
        image = image_config(settings, stored)
        tokenizer = import_open_clip_tokenizer(source, model["text_cfg"].get("context_length", 77))
        config = DualEncoderConfig(
            image=image,
            text=text_config(model, tokenizer),
            embed_width=model["embed_dim"],
            loss="sigmoid" if "logit_bias" in stored else "softmax",
        )
        weights = _take_weights(stored, config)
        if stored:
            raise ValueError(f"our towers have no place for its weight '{min(stored)}'.")
        weights = detached(weights, lambda: _take_weights(source.weights(), config)["text.words"])
        return Pretrained(DualEncoder.with_weights(config, weights, source.name), tokenizer)


def import_open_clip_tokenizer(source: Source, max_length: int) -> Tokenizer:
    with source.explaining_gaps():
        text = source.optional_json(OPEN_CLIP_CONFIG)["model_cfg"]["text_cfg"]
        named = text.get("hf_tokenizer_name")
        cleaning = (text.get("tokenizer_kwargs") or {}).get("clean", "whitespace" if named else "lower")
        steps = [*_REPAIRS, *_CLEANING[cleaning]]
        lower_case = cleaning in ("lower", "canonicalize")
    if not has_tokenizer(source.folder):
        if not named:
            raise InputError(
                f"{source.name} has no tokenizer files, and relies on the vocabulary inside open_clip. "
                "Copy tokenizer.json and tokenizer_config.json of openai/clip-vit-base-patch32 into its folder."
            )
        source = Source(named, locate(named, weights=False))
    tokenizer = import_tokenizer(source, max_length, lower_case)
    if tokenizer.rules.backend == "siglip":  # which cleans for itself
        return tokenizer
    rules = tokenizer.rules if named else tokenizer.rules.model_copy(update={"pad_id": 0})  # its own tokenizer's
    return Tokenizer(rules, normalizing_first(tokenizer.vocabulary, steps))


def _take_weights(stored: Weights, config: DualEncoderConfig) -> Weights:
    """Removes from `stored` what it uses."""
    names = weight_names(config, "text." if "text.positional_embedding" in stored else "")
    weights = {
        ours: stored.pop(theirs).T if theirs in TRANSPOSED else stored.pop(theirs) for ours, theirs in names.items()
    }
    weights["image.patches.weight"] = patch_matrix(weights["image.patches.weight"])
    weights["log_scale"] = stored.pop("logit_scale").reshape(1)
    weights["logit_bias"] = stored.pop("logit_bias", torch.zeros(1)).reshape(1)
    if config.image.pooling != "attention":
        positions = stored.pop("visual.positional_embedding").float()
        # The class token's position is a constant, so it is folded into the token.
        token = weights["image.class_token"] + positions[0]
        return weights | {"image.class_token": token, "image.positions": positions[1:]}
    weights["image.positions"] = stored.pop("visual.trunk.pos_embed")[0]
    weights["image.pooler.query"] = stored.pop(f"{TIMM_POOLER}.latent").flatten()
    for part in ("weight", "bias"):
        pieces = [stored.pop(f"{TIMM_POOLER}.{name}.{part}") for name in ("q", "kv")]
        weights[f"image.pooler.attention.qkv.{part}"] = torch.cat(pieces)
    return weights
