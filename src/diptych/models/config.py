"""The shape of a model, as stored in its folder. Imports no torch."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from diptych.data.media.preprocess import Preprocess
from diptych.data.text.tokenizer import TextRules

SIGLIP = "google/siglip-base-patch16-224"
SIGLIP_2 = "google/siglip2-base-patch16-224"
DEFAULT_MODEL = SIGLIP_2
Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "swiglu"]
Loss = Literal["softmax", "sigmoid"]


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class LayerConfig(Shape):
    """Zero heads, or zero MLP neurons, means that the layer lacks that branch."""

    heads: int = Field(ge=0)
    mlp_width: int = Field(ge=0)
    keeps_biases: bool = False  # a branch that pruning has emptied still adds its output bias
    # The fraction of the tokens that is merged away before the layer. Left out when 0, so that no hash changes.
    merged: float = Field(default=0.0, ge=0, le=0.5, exclude_if=lambda fraction: not fraction)

    def tokens_merged(self, tokens: int) -> int:
        """Only every other token can be merged into another, and never the first or the last."""
        return max(0, min(int(self.merged * tokens), tokens // 2 - 1))


class TransformerConfig(Shape):
    width: int = Field(gt=0)
    head_width: int = Field(gt=0)  # heads x head_width need not equal width
    layers: tuple[LayerConfig, ...] = Field(min_length=1, max_length=1000)
    activation: Activation = "gelu"
    norm_eps: float = Field(default=1e-5, gt=0)
    post_norm: bool = False  # BERT's order; pre-norm stacks end in a final norm instead
    input_norm: bool = False
    layer_scale: bool = False
    causal: bool = False
    cross_attention: bool = False  # between each layer's self-attention and its MLP, with as many heads

    @property
    def merging(self) -> list[float]:
        return [layer.merged for layer in self.layers]

    def with_merging(self, fractions: Sequence[float]) -> "TransformerConfig":
        layers = (
            layer.model_copy(update={"merged": fraction})
            for layer, fraction in zip(self.layers, fractions, strict=True)
        )
        return self.model_copy(update={"layers": tuple(layers)})

    def tokens_by_layer(self, tokens: int) -> list[int]:
        counts = []
        for layer in self.layers:
            tokens -= layer.tokens_merged(tokens)
            counts.append(tokens)
        return counts


class ImageTowerConfig(Shape):
    transformer: TransformerConfig
    preprocess: Preprocess
    patch_size: int = Field(gt=0)
    patch_bias: bool = True
    class_token: bool = True
    positions: Literal["learned", "sincos"] = "learned"
    pooling: Literal["first", "mean", "attention"] = "first"
    pooler: LayerConfig | None = None  # the shape of SigLIP's attention pooling
    pooler_width: int | None = Field(default=None, gt=0)  # of its output, if the blocks have become narrower
    projection: Literal["linear", "affine", "none"] = "linear"

    @property
    def grid(self) -> int:
        return self.preprocess.size // self.patch_size

    @property
    def tokens(self) -> int:
        return self.grid**2 + self.class_token


class CompactWords(Shape):
    """Low-rank token embeddings. The `exact` tokens have full rows; others have `rank` weights over a shared basis."""

    rank: int = Field(gt=0)
    exact: tuple[int, ...] = Field(min_length=1)


class TextTowerConfig(Shape):
    transformer: TransformerConfig
    rules: TextRules
    vocab_size: int = Field(gt=0)
    positions: int = Field(gt=0)
    attends_to_padding: bool = False  # SigLIP: every text is padded to `positions`, and the padding counts
    pooling: Literal["first", "last", "mean"] = "last"
    projection: Literal["linear", "affine", "none"] = "linear"
    compact_words: CompactWords | None = None

    @property
    def can_merge(self) -> bool:
        """Merging needs sequences of one length, in which every token sees all others."""
        return self.attends_to_padding and not self.transformer.causal

    @model_validator(mode="after")
    def _merging_is_possible(self) -> "TextTowerConfig":
        if any(self.transformer.merging) and not self.can_merge:
            raise ValueError("only a text tower that attends to its padding can merge tokens")
        return self

    @model_validator(mode="after")
    def _exact_words_exist(self) -> "TextTowerConfig":
        exact = self.compact_words.exact if self.compact_words else ()
        valid = {token for token in exact if 0 <= token < self.vocab_size}
        if len(valid) != len(exact) or len(exact) == self.vocab_size:
            raise ValueError("the exact words must be distinct tokens, and not all of them")
        return self


class DualEncoderConfig(Shape):
    image: ImageTowerConfig
    text: TextTowerConfig
    embed_width: int = Field(gt=0)
    loss: Loss = "softmax"  # the loss that the logit scale and bias were trained under
    label_scale: float | None = Field(default=None, gt=0)  # for `classify`, fitted on validation data
    templates: tuple[str, ...] | None = Field(default=None, min_length=1)  # that turn its class names into texts
    labels: tuple[str, ...] = Field(default=(), exclude_if=lambda labels: not labels)  # that it was trained on
    # The leading blocks of the image and the text tower that were scored in int8, and so run in it by default.
    int8_blocks: tuple[NonNegativeInt, NonNegativeInt] = Field(
        default=(0, 0), exclude_if=lambda counts: not any(counts)
    )

    def with_merging(self, tower: str, fractions: Sequence[float]) -> "DualEncoderConfig":
        config = getattr(self, tower)
        merging = config.model_copy(update={"transformer": config.transformer.with_merging(fractions)})
        return self.model_copy(update={tower: merging})

    def without_merging(self) -> "DualEncoderConfig":
        config = self.with_merging("image", [0.0] * len(self.image.transformer.layers))
        return config.with_merging("text", [0.0] * len(self.text.transformer.layers))


def uniform_layers(depth: int, heads: int, mlp_width: int) -> tuple[LayerConfig, ...]:
    return (LayerConfig(heads=heads, mlp_width=mlp_width),) * depth
