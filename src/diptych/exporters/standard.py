"""A model rewritten into the plain form that Transformers and open_clip share."""

import torch

from diptych.data.text.tokenizer import Tokenizer
from diptych.exporters.padding import pad_tower
from diptych.exporters.target import refusal
from diptych.exporters.tokenizer_files import with_last_end_token
from diptych.models.config import ImageTowerConfig, TextTowerConfig
from diptych.models.dual_encoder import DualEncoder, Weights, count_parameters
from diptych.models.encoder import Pretrained
from diptych.models.image_tower import sincos_positions
from diptych.models.importers.blocks import prefixed
from diptych.models.text_tower import TextTower
from diptych.models.transformer import fold_layer_scales


def reachable(parts: Pretrained, library: str) -> tuple[Pretrained, list[str]]:
    """The nearest model that the library can compute, with notes on the difference."""
    parts, notes = _with_reachable_length(parts, library)
    config = parts.model.config
    if (unmerged := config.without_merging()) == config:
        return parts, notes
    note = (
        f"{library} cannot merge tokens, so this copy computes them all. It is slower, its embeddings differ a little, "
        "and parity was checked without merging. --to onnx keeps the merging."
    )
    return Pretrained(parts.model.reconfigured(unmerged), parts.tokenizer), [*notes, note]


def _with_reachable_length(parts: Pretrained, library: str) -> tuple[Pretrained, list[str]]:
    """Both libraries cut and pad text to one length. A tower that reads its padding needs all of its positions."""
    text = parts.model.config.text
    if not text.attends_to_padding or text.rules.max_length == text.positions:
        return parts, []
    note = (
        f"{library} cuts texts at {text.positions} tokens, and this model at {text.rules.max_length}. "
        "Only longer texts get other embeddings, and parity was checked at the longer limit."
    )
    return Pretrained(parts.model, parts.tokenizer.with_max_length(text.positions)), [note]


def standardise(parts: Pretrained, library: str) -> tuple[Pretrained, list[str]]:
    """The same embeddings from equal layers, learned positions and no layer scale; with notes for the user."""
    model = parts.model
    config = model.config
    for shape in (config.image.transformer, config.text.transformer):
        if shape.post_norm:
            raise refusal(library, "it has a tower in BERT's layout")
        if shape.activation == "swiglu":
            raise refusal(library, "it has SwiGLU layers")
    if config.text.transformer.input_norm:
        raise refusal(library, "its text tower has a norm before the first block")
    image, image_weights = _plain_image(config.image, dict(model.image.state_dict()))
    text, text_weights, tokenizer = _plain_text(model.text, parts.tokenizer)
    even_image, image_weights = pad_tower(image, image_weights, library)
    even_text, text_weights = pad_tower(text, text_weights, library)
    weights = prefixed("image", image_weights) | prefixed("text", text_weights)
    weights |= {"log_scale": model.log_scale.detach(), "logit_bias": model.logit_bias.detach()}
    even = DualEncoder.with_weights(config.model_copy(update={"image": even_image, "text": even_text}), weights)
    notes = []
    if config.text.compact_words or _sizes(image, text) != _sizes(even_image, even_text):
        notes.append(
            f"{library} cannot hold this pruned shape, so it was padded with zeros, from {count_parameters(model):,} "
            f"to {count_parameters(even):,} parameters. This copy is not smaller or faster than an unpruned model "
            "of its shape. --to onnx keeps the pruned shape."
        )
    return Pretrained(even, tokenizer), notes


def is_siglip_image(image: ImageTowerConfig) -> bool:
    layout = (image.pooling, image.projection, image.class_token, image.transformer.input_norm)
    return layout == ("attention", "none", False, False)


def _sizes(image: ImageTowerConfig, text: TextTowerConfig) -> list[object]:
    pooler = (image.pooler or image.transformer.layers[-1],) if image.pooling == "attention" else ()
    layers = (*image.transformer.layers, *pooler, *text.transformer.layers)
    widths = [(tower.transformer.width, tower.transformer.head_width) for tower in (image, text)]
    return [*widths, *((layer.heads, layer.mlp_width) for layer in layers)]


def _plain_image(config: ImageTowerConfig, weights: Weights) -> tuple[ImageTowerConfig, Weights]:
    """In both libraries, a tower has either a class token or a patch bias."""
    width = config.transformer.width
    if config.positions == "sincos":
        weights["positions"] = sincos_positions(config.grid, width, torch.device("cpu"))
    bias = weights.pop("patches.bias", torch.zeros(width))
    if config.class_token:
        weights["positions"] = weights["positions"] + bias
    else:
        weights["patches.bias"] = bias
    shape = fold_layer_scales(config.transformer, weights)
    changes = {"transformer": shape, "positions": "learned", "patch_bias": not config.class_token}
    return config.model_copy(update=changes), weights


def _plain_text(tower: TextTower, tokenizer: Tokenizer) -> tuple[TextTowerConfig, Weights, Tokenizer]:
    config = tower.config
    weights = {name: tensor for name, tensor in tower.state_dict().items() if name not in ("word_codes", "word_basis")}
    weights["words"] = tower.look_up(torch.arange(config.vocab_size)).detach()
    weights["positions"] = weights["positions"][: tokenizer.rules.max_length]
    if config.pooling == "last" and not config.attends_to_padding:
        tokenizer, weights["words"] = with_last_end_token(tokenizer, weights["words"])
    changes = {
        "transformer": fold_layer_scales(config.transformer, weights),
        "rules": tokenizer.rules,
        "positions": len(weights["positions"]),
        "vocab_size": len(weights["words"]),
        "compact_words": None,
    }
    return config.model_copy(update=changes), weights, tokenizer
