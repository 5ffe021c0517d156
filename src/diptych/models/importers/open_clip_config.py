"""open_clip's settings in our terms. What we cannot reproduce raises a ValueError that names it."""

import re
from typing import Any, Literal

from diptych.data.media.preprocess import Fit, Preprocess
from diptych.data.text.tokenizer import Tokenizer
from diptych.models.config import Activation, ImageTowerConfig, TextTowerConfig, TransformerConfig, uniform_layers
from diptych.models.dual_encoder import Weights
from diptych.models.presets import CLIP_MEAN, CLIP_STD

Settings = dict[str, Any]

FITS: dict[str, Fit] = {"shortest": "crop", "longest": "pad", "squash": "squash"}
TIMM_ACTIVATIONS: tuple[Activation, ...] = ("gelu", "gelu_tanh", "quick_gelu", "relu")
TIMM_NORM_EPS = 1e-6
WHITE = 255

_TIMM_SIGLIP = re.compile(r"vit_(base|large|so400m|giantopt)_patch\d+_siglip_\d+")
# timm gives its other SigLIP towers the exact GELU.
_TIMM_TANH = re.compile(r"vit_(base_patch32|so400m_patch16|giantopt_patch16)_.*|vit_large_patch16_siglip_512")
_TIMM_SHAPE = {"img_size", "patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio", "act_layer"}
# Settings that turn on a variant which our towers lack. Other variants show as weights that have no place.
_VARIANTS = {
    "multimodal_cfg": "a caption decoder",
    "audio_cfg": "an audio tower",
    "hf_model_name": "a text tower from Transformers",
    "attentional_pool": "CoCa's attention pooling",
    "embed_cls": "a class token after the text",
    "variable_text": "text of any length",
    "tokenizer_type": "a tiktoken tokenizer",
    "tokenizer_mode": "a special mode of its tokenizer",
    "strip_sep_token": "a tokenizer that drops its separator",
    "reduction_mask": "a tokenizer that drops words",
    "scaled_cosine_attn": "cosine attention",
}


def refuse_variants(model: Settings) -> None:
    vision = model["vision_cfg"]
    text = model.get("text_cfg") or {}
    settings = model | vision | text | (text.get("tokenizer_kwargs") or {})
    for name, meaning in _VARIANTS.items():
        if settings.get(name):
            raise _unsupported(f"it has {meaning} ({name})")
    if text.get("text_arch", "clip") != "clip":
        raise _unsupported(f"its text tower is of the kind '{text['text_arch']}'")
    if isinstance(vision.get("layers"), list):
        raise _unsupported("its image tower is a ResNet")
    is_siglip = (vision.get("timm_pool"), vision.get("timm_proj")) == ("map", "none")
    timm_name = vision.get("timm_model_name")
    if timm_name and not (is_siglip and _TIMM_SIGLIP.fullmatch(timm_name)):
        raise _unsupported(f"its image tower is timm's {timm_name}, and not laid out as SigLIP's")


def image_config(settings: Settings, stored: Weights) -> ImageTowerConfig:
    model = settings["model_cfg"]
    vision = model["vision_cfg"]
    preprocess = _preprocess(vision.get("image_size", 224), settings.get("preprocess_cfg") or {})
    if vision.get("timm_model_name"):
        return _timm_config(vision, preprocess, stored)
    pooling = vision.get("pool_type", "tok")
    if pooling != "tok" and (pooling != "avg_all" or vision.get("final_ln_after_pool")):
        raise _unsupported(f"its image tower pools by '{pooling}'")
    width = vision.get("width", 768)
    heads = width // vision.get("head_width", 64)
    return ImageTowerConfig(
        transformer=_transformer(model, vision, width, heads, input_norm=not vision.get("no_ln_pre")),
        preprocess=preprocess,
        patch_size=stored["visual.conv1.weight"].shape[2],
        patch_bias=False,
        pooling="first" if pooling == "tok" else "mean",
    )


def text_config(model: Settings, tokenizer: Tokenizer) -> TextTowerConfig:
    text = model["text_cfg"]
    rules = tokenizer.rules
    causal = not text.get("no_causal_mask")
    pooling = text.get("pool_type", "argmax")
    hides_padding = causal or bool(text.get("use_pad_mask") and model.get("custom_text"))
    # These two poolings look for a token, which has to be the one that ends every text.
    sought = {"argmax": tokenizer.size - 1, "eos": text.get("eos_id")}
    if pooling in sought:
        is_known = hides_padding and rules.end_ids == (sought[pooling],)
    else:
        is_known = pooling == "first" or (pooling == "last" and (causal or not hides_padding))
    if not is_known:
        raise _unsupported(f"with this mask and tokenizer, its text pooling '{pooling}' has no counterpart")
    return TextTowerConfig(
        transformer=_transformer(model, text, text.get("width", 512), text.get("heads", 8), causal=causal),
        rules=rules,
        vocab_size=text.get("vocab_size", 49408),
        positions=rules.max_length,
        attends_to_padding=pooling == "last" or not hides_padding,
        pooling="first" if pooling == "first" else "last",
        projection=_text_projection(text),
    )


def _text_projection(text: Settings) -> Literal["linear", "affine", "none"]:
    if text.get("proj_type") == "none":
        return "none"
    return "affine" if text.get("proj_bias") else "linear"


def _transformer(model: Settings, tower: Settings, width: int, heads: int, **layout: bool) -> TransformerConfig:
    is_tanh = (tower.get("act_kwargs") or {}).get("approximate") == "tanh"
    gelu: Activation = "gelu_tanh" if is_tanh else "gelu"
    return TransformerConfig(
        width=width,
        head_width=width // heads,
        layers=uniform_layers(tower.get("layers", 12), heads, int(width * tower.get("mlp_ratio", 4))),
        activation="quick_gelu" if model.get("quick_gelu") else gelu,
        norm_eps=(tower.get("norm_kwargs") or {}).get("eps", 1e-5),
        layer_scale=tower.get("ls_init_value") is not None,
        **layout,
    )


def _timm_config(vision: Settings, preprocess: Preprocess, stored: Weights) -> ImageTowerConfig:
    name = vision["timm_model_name"]
    changes = vision.get("timm_model_kwargs") or {}
    activation = changes.get("act_layer", "gelu_tanh" if _TIMM_TANH.fullmatch(name) else "gelu")
    if changes.keys() - _TIMM_SHAPE or activation not in TIMM_ACTIVATIONS:
        raise _unsupported("its timm_model_kwargs change more than the tower's shape")
    heads = changes.get("num_heads", 12 if name.startswith("vit_base") else 16)
    neurons, width = stored["visual.trunk.blocks.0.mlp.fc1.weight"].shape
    depth = sum(key.endswith(".attn.qkv.weight") for key in stored)
    layers = uniform_layers(depth, heads, neurons)
    return ImageTowerConfig(
        transformer=TransformerConfig(
            width=width, head_width=width // heads, layers=layers, activation=activation, norm_eps=TIMM_NORM_EPS
        ),
        preprocess=preprocess,
        patch_size=stored["visual.trunk.patch_embed.proj.weight"].shape[2],
        class_token=False,
        pooling="attention",
        pooler=layers[-1],
        projection="none",
    )


def _preprocess(size: int | list[int], stored: Settings) -> Preprocess:
    sides = set(size) if isinstance(size, list) else {size}
    if len(sides) > 1:
        raise _unsupported("its images are not square")
    fit = FITS[stored.get("resize_mode") or "shortest"]
    if fit == "pad" and stored.get("fill_color") != WHITE:
        raise ValueError("it pads images with another colour than white.")
    return Preprocess(
        size=sides.pop(),
        fit=fit,
        resample="bilinear" if stored.get("interpolation") == "bilinear" else "bicubic",
        mean=stored.get("mean") or CLIP_MEAN,
        std=stored.get("std") or CLIP_STD,
    )


def _unsupported(reason: str) -> ValueError:
    return ValueError(f"{reason}. Of open_clip's models, Diptych reads the plain ViT CLIPs and fixed-size SigLIPs.")
