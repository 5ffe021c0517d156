"""A folder for open_clip's `local-dir:` scheme. Only reading it back needs open_clip."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from diptych.data.media.preprocess import Preprocess
from diptych.exporters.standard import is_siglip_image, reachable, standardise
from diptych.exporters.target import Written, refusal
from diptych.exporters.tokenizer_files import write_tokenizer
from diptych.files import write_json
from diptych.metrics.ranks import Embeddings
from diptych.models.config import DualEncoderConfig, ImageTowerConfig, TextTowerConfig, TransformerConfig
from diptych.models.dual_encoder import DualEncoder, Weights, count_parameters
from diptych.models.encoder import Pretrained
from diptych.models.folder import write_weights
from diptych.models.hub import OPEN_CLIP_CONFIG, OPEN_CLIP_WEIGHTS
from diptych.models.importers.blocks import patch_kernel
from diptych.models.importers.open_clip_config import FITS, TIMM_NORM_EPS, WHITE
from diptych.models.importers.open_clip_names import TIMM_POOLER, TRANSPOSED, weight_names

_LIBRARY = "open_clip"
# With any name here, `local-dir:` reads the folder's own tokenizer. This one cannot be taken for a hub's.
_OWN_TOKENIZER = "./the-tokenizer-in-this-folder"
_USAGE = f"""```python
import open_clip
from PIL import Image

model, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{{FOLDER}}")
tokenizer = open_clip.get_tokenizer(f"local-dir:{{FOLDER}}")
image = model.eval().encode_image(preprocess(Image.open("photo.jpg"))[None], normalize=True)
print(image @ model.encode_text(tokenizer(["a dog"]), normalize=True).T)
```

Before uploading this folder to a hub, set `hf_tokenizer_name` in `{OPEN_CLIP_CONFIG}` to the repository's name.
"""


def write_open_clip(parts: Pretrained, folder: Path) -> Written:
    expected, changes = reachable(parts, _LIBRARY)
    _refuse_other_towers(parts.model.config)
    preprocess = _preprocess_config(parts.model.config.image.preprocess)
    plain, notes = standardise(expected, _LIBRARY)
    config = plain.model.config
    weights = _weights(plain.model)
    model = {
        "embed_dim": config.embed_width,
        "custom_text": True,
        "quick_gelu": config.text.transformer.activation == "quick_gelu",
        "vision_cfg": _vision_config(config.image),
        "text_cfg": _text_config(config.text, plain.tokenizer.size),
    }
    if "logit_bias" in weights:
        model["init_logit_bias"] = plain.model.logit_bias.item()
    write_json(folder / OPEN_CLIP_CONFIG, {"model_cfg": model, "preprocess_cfg": preprocess})
    write_weights(folder / OPEN_CLIP_WEIGHTS, weights)
    write_tokenizer(folder, plain.tokenizer, masks_padding=not config.text.attends_to_padding)
    if config.image.preprocess.fit == "crop":
        notes.append("open_clip rounds the central crop differently, so for some shapes of image it is a pixel off.")
    return Written(expected, count_parameters(plain.model), _USAGE, [*changes, *notes])


class OpenClipReader:
    def __init__(self, folder: Path) -> None:
        open_clip = importlib.import_module("open_clip")
        self.model, self.preprocess = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
        self.tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
        self.model.eval()

    @torch.no_grad()
    def embed_images(self, images: Sequence[Image.Image]) -> Embeddings:
        return self.model.encode_image(torch.stack([self.preprocess(image) for image in images])).numpy()

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Embeddings:
        return self.model.encode_text(self.tokenizer(list(texts))).numpy()


def _refuse_other_towers(config: DualEncoderConfig) -> None:
    image = config.image
    text = config.text
    rules = text.rules
    is_timm = is_siglip_image(image) and image.transformer.norm_eps == TIMM_NORM_EPS
    if not is_timm and not (image.class_token and image.pooling != "attention" and image.projection == "linear"):
        raise refusal(_LIBRARY, "its image tower is laid out as neither CLIP's nor SigLIP's")
    if text.pooling == "mean":
        raise refusal(_LIBRARY, "its text tower pools by the mean")
    if not text.attends_to_padding:
        if text.pooling == "last" and len(rules.end_ids) != 1:
            raise refusal(_LIBRARY, "its tokenizer has no single end token by which to find a text's end")
        if not text.transformer.causal and rules.pad_id in (*rules.start_ids, *rules.end_ids, rules.unknown_id):
            raise refusal(_LIBRARY, "its tokenizer pads with a token that texts have too, and that would be masked")
    # One switch turns on the quick GELU in both of open_clip's own towers.
    activations = {text.transformer.activation}
    if not is_timm:
        activations.add(image.transformer.activation)
    if activations != {"quick_gelu"} and not activations <= {"gelu", "gelu_tanh"}:
        raise refusal(_LIBRARY, f"its layers use {' and '.join(sorted(activations))}")


def _preprocess_config(rules: Preprocess) -> dict[str, Any]:
    if rules.fit == "crop" and rules.crop_share != 1:
        raise refusal(_LIBRARY, f"it keeps only {rules.crop_share:.0%} of an image's short side")
    if rules.resample not in ("bilinear", "bicubic"):
        raise refusal(_LIBRARY, f"it resizes images with the {rules.resample} filter")
    mode = next(theirs for theirs, ours in FITS.items() if ours == rules.fit)
    settings = {"mean": rules.mean, "std": rules.std, "interpolation": rules.resample, "resize_mode": mode}
    return settings | ({"fill_color": WHITE} if rules.fit == "pad" else {})


def _vision_config(image: ImageTowerConfig) -> dict[str, Any]:
    shape = image.transformer
    size = image.preprocess.size
    if image.pooling != "attention":
        return _tower_config(shape) | {
            "image_size": size,
            "patch_size": image.patch_size,
            "head_width": shape.head_width,
            "no_ln_pre": not shape.input_norm,
            "pool_type": "tok" if image.pooling == "first" else "avg_all",
        }
    return {
        "image_size": size,
        "timm_model_name": "vit_base_patch16_siglip_224",  # for the layout; its whole shape is replaced below
        "timm_model_pretrained": False,
        "timm_pool": "map",
        "timm_proj": "none",
        "timm_model_kwargs": {
            "img_size": size,
            "patch_size": image.patch_size,
            "embed_dim": shape.width,
            "depth": len(shape.layers),
            "num_heads": shape.layers[0].heads,
            "mlp_ratio": _mlp_ratio(shape),
            "act_layer": shape.activation,
        },
    }


def _text_config(text: TextTowerConfig, tokens: int) -> dict[str, Any]:
    shape = text.transformer
    rules = text.rules
    settings = _tower_config(shape) | {
        "heads": shape.layers[0].heads,
        "context_length": text.positions,
        "vocab_size": text.vocab_size,
        "hf_tokenizer_name": _OWN_TOKENIZER,
        "no_causal_mask": not shape.causal,
        "pool_type": text.pooling,
        "proj_type": "none" if text.projection == "none" else "linear",
        "proj_bias": text.projection == "affine",
    }
    if text.attends_to_padding:
        return settings
    if not shape.causal:
        settings |= {"use_pad_mask": True, "pad_id": rules.pad_id}
    if text.pooling == "last":
        (end,) = rules.end_ids
        settings |= {"pool_type": "argmax"} if end == tokens - 1 else {"pool_type": "eos", "eos_id": end}
    return settings


def _tower_config(shape: TransformerConfig) -> dict[str, Any]:
    return {
        "width": shape.width,
        "layers": len(shape.layers),
        "mlp_ratio": _mlp_ratio(shape),
        "norm_kwargs": {"eps": shape.norm_eps},
        "act_kwargs": {"approximate": "tanh"} if shape.activation == "gelu_tanh" else None,
    }


def _mlp_ratio(shape: TransformerConfig) -> float:
    """open_clip rounds width x ratio down, which can lose an MLP neuron."""
    neurons = shape.layers[0].mlp_width
    width = shape.width
    return neurons / width if int(width * (neurons / width)) == neurons else (neurons + 0.5) / width


def _weights(model: DualEncoder) -> Weights:
    config = model.config
    ours = dict(model.state_dict())
    ours["image.patches.weight"] = patch_kernel(ours["image.patches.weight"], config.image.patch_size)
    names = weight_names(config, "text.")
    theirs = {name: ours[our_name].T if name in TRANSPOSED else ours[our_name] for our_name, name in names.items()}
    theirs["logit_scale"] = ours["log_scale"].reshape(())
    if config.loss == "sigmoid":
        theirs["logit_bias"] = ours["logit_bias"].reshape(())
    positions = ours["image.positions"]
    if config.image.pooling != "attention":
        # Our class token includes its position.
        return theirs | {"visual.positional_embedding": torch.cat([torch.zeros_like(positions[:1]), positions])}
    theirs["visual.trunk.pos_embed"] = positions[None]
    theirs[f"{TIMM_POOLER}.latent"] = ours["image.pooler.query"].reshape(1, 1, -1)
    for part in ("weight", "bias"):
        query, key, value = ours[f"image.pooler.attention.qkv.{part}"].chunk(3)
        theirs |= {f"{TIMM_POOLER}.q.{part}": query.clone(), f"{TIMM_POOLER}.kv.{part}": torch.cat([key, value])}
    return theirs
