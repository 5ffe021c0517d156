"""open_clip's names for our weights. Importing and exporting read the same table."""

from diptych.models.config import DualEncoderConfig, TransformerConfig

# Stored as [inputs, outputs], the transpose of ours.
TRANSPOSED = ("visual.proj", "text_projection", "text.text_projection")
TIMM_POOLER = "visual.trunk.attn_pool"

_NATIVE_BLOCK = {
    "attention_norm.": "ln_1.",
    "attention.qkv.": "attn.in_proj_",
    "attention.out.": "attn.out_proj.",
    "mlp_norm.": "ln_2.",
    "mlp.up.": "mlp.c_fc.",
    "mlp.down.": "mlp.c_proj.",
}
_TIMM_BLOCK = {
    "attention_norm.": "norm1.",
    "attention.qkv.": "attn.qkv.",
    "attention.out.": "attn.proj.",
    "mlp_norm.": "norm2.",
    "mlp.up.": "mlp.fc1.",
    "mlp.down.": "mlp.fc2.",
}
_TIMM_LAYERS = {
    "image.patches.": "visual.trunk.patch_embed.proj.",
    "image.final_norm.": "visual.trunk.norm.",
    "image.pooler.attention.out.": f"{TIMM_POOLER}.proj.",
    "image.pooler.mlp_norm.": f"{TIMM_POOLER}.norm.",
    "image.pooler.mlp.up.": f"{TIMM_POOLER}.mlp.fc1.",
    "image.pooler.mlp.down.": f"{TIMM_POOLER}.mlp.fc2.",
}


def weight_names(config: DualEncoderConfig, text_prefix: str) -> dict[str, str]:
    """Ours to theirs, for all but the logits, the image's positions and the pooler's query, keys and values.

    `text_prefix` is "text." in open_clip's CustomTextCLIP, and empty in its CLIP.
    """
    image = config.image
    text = config.text
    names = {
        "text.words": f"{text_prefix}token_embedding.weight",
        "text.positions": f"{text_prefix}positional_embedding",
    }
    names |= _layers({"text.final_norm.": f"{text_prefix}ln_final."})
    names |= _blocks("text", f"{text_prefix}transformer.resblocks", text.transformer, _NATIVE_BLOCK)
    if text.projection == "affine":
        names |= _layers({"text.projection.": f"{text_prefix}text_projection."})
    elif text.projection == "linear":
        names["text.projection.weight"] = f"{text_prefix}text_projection"
    if image.pooling == "attention":
        return names | _layers(_TIMM_LAYERS) | _blocks("image", "visual.trunk.blocks", image.transformer, _TIMM_BLOCK)
    names |= {
        "image.patches.weight": "visual.conv1.weight",
        "image.class_token": "visual.class_embedding",
        "image.projection.weight": "visual.proj",
    }
    names |= _layers({"image.final_norm.": "visual.ln_post."})
    if image.transformer.input_norm:
        names |= _layers({"image.input_norm.": "visual.ln_pre."})
    return names | _blocks("image", "visual.transformer.resblocks", image.transformer, _NATIVE_BLOCK)


def _blocks(tower: str, stack: str, shape: TransformerConfig, block: dict[str, str]) -> dict[str, str]:
    names = _layers(block)
    if shape.layer_scale:
        names |= {"attention_scale": "ls_1.gamma", "mlp_scale": "ls_2.gamma"}
    return {
        f"{tower}.transformer.blocks.{number}.{ours}": f"{stack}.{number}.{theirs}"
        for number in range(len(shape.layers))
        for ours, theirs in names.items()
    }


def _layers(prefixes: dict[str, str]) -> dict[str, str]:
    return {ours + part: theirs + part for ours, theirs in prefixes.items() for part in ("weight", "bias")}
