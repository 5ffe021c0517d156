"""The shape of a captioner, as stored in its folder, and the decoder's presets."""

from typing import Literal

from pydantic import Field

from diptych.data.text.tokenizer import TextRules
from diptych.methods.caption.config import Gap
from diptych.models.config import Shape, TransformerConfig, uniform_layers
from diptych.models.decoding_options import FramesAs

CAPTIONER = "captioner"  # the kind that a model folder names
PRESETS = {"tiny": (2, 64), "small": (3, 256), "medium": (4, 384), "base": (6, 512), "large": (12, 768)}


class SpaceConfig(Shape):
    width: int = Field(gt=0)  # of the encoder's embeddings
    gap: Gap
    gap_scale: float = Field(default=100.0, gt=0)
    bank_size: int = Field(default=0, ge=0)  # sentences that images are projected onto
    concepts: tuple[str, ...] = ()
    mentions: int = Field(default=0, ge=0)  # most concepts in a sentence of the bank; with 0, the encoder picks them


class CaptionerConfig(Shape):
    encoder: str | None = None  # a hub name with its revision; None if the encoder is in the folder
    encoder_fingerprint: str = ""
    languages: tuple[str, ...] = Field(min_length=1)
    transformer: TransformerConfig  # Without cross-attention, the feature is a part of the prefix.
    rules: TextRules
    vocab_size: int = Field(gt=1)  # The last token starts and ends a text.
    max_tokens: int = Field(gt=0)
    longest_text: int = Field(gt=0)  # in training
    nearest_concepts: int = Field(default=0, ge=0)
    concepts_in: Literal["prefix", "memory", "both"] = "prefix"
    learned_prompts: int = Field(default=0, ge=0)
    frames_as: FramesAs = "mean"
    space: SpaceConfig
    bag_size: int = Field(default=0, ge=0)  # most tokens kept of a text of the bank; with 0, there is no consensus
    copied_texts: dict[str, list[str]] | None = None  # by language, if copying them beat the decoder

    @property
    def boundary(self) -> int:
        return self.vocab_size - 1


def preset_shape(name: str, depth: int | None) -> TransformerConfig:
    """BERT's layers."""
    usual_depth, width = PRESETS[name]
    head_width = min(64, width // 2)
    layers = uniform_layers(depth or usual_depth, width // head_width, 4 * width)
    return TransformerConfig(width=width, head_width=head_width, layers=layers, norm_eps=1e-12, post_norm=True)
