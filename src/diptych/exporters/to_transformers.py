"""A CLIPModel or SiglipModel for Transformers, with the files that sentence-transformers adds."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from diptych.data.media.preprocess import Preprocess
from diptych.exporters.standard import is_siglip_image, reachable, standardise
from diptych.exporters.target import Written, refusal
from diptych.exporters.tokenizer_files import write_tokenizer
from diptych.exporters.transformers_weights import transformers_weights
from diptych.files import write_json
from diptych.metrics.ranks import Embeddings
from diptych.models.config import DualEncoderConfig, TransformerConfig
from diptych.models.dual_encoder import count_parameters
from diptych.models.encoder import Pretrained
from diptych.models.folder import write_weights
from diptych.models.importers.blocks import ACTIVATIONS
from diptych.models.importers.processors import PADDING_PROCESSOR, PILLOW_FILTERS
from diptych.models.quieting import quietly

_LIBRARY = "Transformers"
_USAGE = """```python
from PIL import Image
from transformers import AutoModel, AutoProcessor

model, processor = AutoModel.from_pretrained(FOLDER), AutoProcessor.from_pretrained(FOLDER)
inputs = processor(
    images=[Image.open("photo.jpg")], text=["a dog"], padding="max_length", truncation=True, return_tensors="pt"
)
outputs = model(**inputs)
print(outputs.image_embeds @ outputs.text_embeds.T)
```

Or `SentenceTransformer(FOLDER).encode(...)`, with a list of texts or of PIL images.
"""


def write_transformers(parts: Pretrained, folder: Path) -> Written:
    expected, changes = reachable(parts, _LIBRARY)
    _refuse_other_layouts(parts.model.config)
    plain, notes = standardise(expected, _LIBRARY)
    config = plain.model.config
    is_clip = config.image.class_token
    weights = dict(plain.model.state_dict())
    preprocess = config.image.preprocess
    if preprocess.fit == "pad":
        # The only processor that pads as we do fills with its mean. The mean becomes white, and the positions
        # take up the difference, which is the same for every patch.
        shift = ((1 - torch.tensor(preprocess.mean)) / torch.tensor(preprocess.std)).repeat(config.image.patch_size**2)
        weights["image.positions"] = weights["image.positions"] + weights["image.patches.weight"] @ shift
        preprocess = preprocess.model_copy(update={"mean": (1.0, 1.0, 1.0)})
    if is_clip and plain.model.logit_bias.item():
        notes.append(f"CLIPModel has no logit bias. For probabilities, add {plain.model.logit_bias.item():.4f}.")
    write_json(folder / "config.json", _model_config(config, is_clip))
    write_weights(folder / "model.safetensors", transformers_weights(config, weights))
    write_json(folder / "preprocessor_config.json", _processor_config(preprocess, is_clip))
    write_tokenizer(folder, plain.tokenizer, masks_padding=is_clip)
    _write_sentence_transformers_files(folder, config)
    return Written(expected, count_parameters(plain.model), _USAGE, [*changes, *notes])


class TransformersReader:
    def __init__(self, folder: Path) -> None:
        import transformers

        with quietly(transformers):
            self.model = transformers.AutoModel.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
            self.processor = transformers.AutoProcessor.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )

    @torch.no_grad()
    def embed_images(self, images: Sequence[Image.Image]) -> Embeddings:
        inputs = self.processor(images=list(images), return_tensors="pt")
        return self.model.get_image_features(**inputs).pooler_output.numpy()

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Embeddings:
        inputs = self.processor(text=list(texts), padding="max_length", truncation=True, return_tensors="pt")
        return self.model.get_text_features(**inputs).pooler_output.numpy()


def _refuse_other_layouts(config: DualEncoderConfig) -> None:
    image = config.image
    text = config.text
    text_layout = (text.pooling, text.projection, text.transformer.causal, text.attends_to_padding)
    image_layout = (image.pooling, image.projection, image.class_token, image.transformer.input_norm)
    is_clip = image_layout == ("first", "linear", True, True) and text_layout == ("last", "linear", True, False)
    if not is_clip and not (is_siglip_image(image) and text_layout == ("last", "affine", False, True)):
        raise refusal(
            _LIBRARY,
            f"its towers, which pool by '{image.pooling}' and '{text.pooling}', are laid out as neither CLIP's nor "
            "SigLIP's",
        )
    if is_clip and len(text.rules.end_ids) != 1:
        raise refusal(_LIBRARY, "its tokenizer has no single end token by which to find a text's end")


def _model_config(config: DualEncoderConfig, is_clip: bool) -> dict[str, Any]:
    image = config.image
    text = config.text
    rules = text.rules
    projection = {"projection_dim": config.embed_width} if is_clip else {}
    return projection | {
        "architectures": ["CLIPModel" if is_clip else "SiglipModel"],
        "model_type": "clip" if is_clip else "siglip",
        "dtype": "float32",
        "vision_config": {
            **_tower_config(image.transformer),
            **projection,
            "image_size": image.preprocess.size,
            "patch_size": image.patch_size,
        },
        "text_config": {
            **_tower_config(text.transformer),
            **(projection or {"projection_size": config.embed_width}),
            "vocab_size": text.vocab_size,
            "max_position_embeddings": text.positions,
            "bos_token_id": next(iter(rules.start_ids), None),
            "eos_token_id": next(reversed(rules.end_ids), None),
            "pad_token_id": rules.pad_id,
        },
    }


def _tower_config(shape: TransformerConfig) -> dict[str, Any]:
    return {
        "hidden_size": shape.width,
        "intermediate_size": shape.layers[0].mlp_width,
        "num_hidden_layers": len(shape.layers),
        "num_attention_heads": shape.layers[0].heads,
        "hidden_act": next(theirs for theirs, ours in ACTIVATIONS.items() if ours == shape.activation),
        "layer_norm_eps": shape.norm_eps,
    }


def _processor_config(rules: Preprocess, is_clip: bool) -> dict[str, Any]:
    square = {"height": rules.size, "width": rules.size}
    fitting: dict[str, dict[str, Any]] = {
        "crop": {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": round(rules.size / rules.crop_share)},
            "do_center_crop": True,
            "crop_size": square,
        },
        "squash": {"image_processor_type": "SiglipImageProcessor", "size": square, "do_center_crop": False},
        "pad": {"image_processor_type": PADDING_PROCESSOR, "size": square, "min_size": 1, "do_pad": True},
    }
    return fitting[rules.fit] | {
        "processor_class": "CLIPProcessor" if is_clip else "SiglipProcessor",
        "resample": next(number for number, name in PILLOW_FILTERS.items() if name == rules.resample),
        "image_mean": rules.mean,
        "image_std": rules.std,
        "rescale_factor": 1 / 255,
        **dict.fromkeys(("do_convert_rgb", "do_resize", "do_rescale", "do_normalize"), True),
    }


def _write_sentence_transformers_files(folder: Path, config: DualEncoderConfig) -> None:
    """Left to itself, it pads to the batch's longest text, which gives SigLIP other embeddings."""
    module = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.base.modules.transformer.Transformer"}
    (folder / "modules.json").write_text(json.dumps([module], indent=2) + "\n", encoding="utf-8")
    settings = {
        "transformer_task": "feature-extraction",
        "modality_config": {
            kind: {"method": f"get_{kind}_features", "method_output_name": "pooler_output"}
            for kind in ("text", "image")
        },
        "module_output_name": "sentence_embedding",
        "processing_kwargs": {"text": {"padding": "max_length"}} if config.text.attends_to_padding else {},
    }
    write_json(folder / "sentence_bert_config.json", settings)
