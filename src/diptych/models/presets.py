"""Named architectures for training from scratch."""

import re
from dataclasses import dataclass, replace

from diptych.data.media.preprocess import Preprocess
from diptych.data.text.tokenizer import Tokenizer
from diptych.errors import InputError, suggest
from diptych.models.config import (
    DualEncoderConfig,
    ImageTowerConfig,
    TextTowerConfig,
    TransformerConfig,
    uniform_layers,
)

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preset:
    image_size: int
    patch_size: int
    image_width: int
    image_depth: int
    text_width: int
    text_depth: int
    embed_width: int
    max_tokens: int = 77
    image_head_width: int = 64
    text_head_width: int = 64
    flip: bool = False

    def config(self, tokenizer: Tokenizer) -> DualEncoderConfig:
        """CLIP's layout, or FLIP's: sin-cos positions, mean pooling and bidirectional text."""
        mean, std = (IMAGENET_MEAN, IMAGENET_STD) if self.flip else (CLIP_MEAN, CLIP_STD)
        image = ImageTowerConfig(
            transformer=self._transformer(self.image_width, self.image_depth, self.image_head_width, is_text=False),
            preprocess=Preprocess(size=self.image_size, mean=mean, std=std),
            patch_size=self.patch_size,
            patch_bias=self.flip,
            positions="sincos" if self.flip else "learned",
            pooling="mean" if self.flip else "first",
        )
        # A causal tower is read at its end token; a tokenizer without one leaves the last word.
        text = TextTowerConfig(
            transformer=self._transformer(self.text_width, self.text_depth, self.text_head_width, is_text=True),
            rules=tokenizer.rules,
            vocab_size=tokenizer.size,
            positions=tokenizer.rules.max_length,
            pooling="first" if self.flip else "last",
        )
        return DualEncoderConfig(image=image, text=text, embed_width=self.embed_width)

    def _transformer(self, width: int, depth: int, head_width: int, is_text: bool) -> TransformerConfig:
        if width % head_width:
            tower = "text" if is_text else "image"
            raise InputError(f"--{tower}-width must be a multiple of this preset's head width, {head_width}.")
        return TransformerConfig(
            width=width,
            head_width=head_width,
            layers=uniform_layers(depth, width // head_width, 4 * width),
            activation="gelu_tanh" if self.flip else "gelu",
            norm_eps=1e-6 if self.flip else 1e-5,
            input_norm=not (self.flip or is_text),
            causal=is_text and not self.flip,
        )


PRESETS = {
    "tiny": Preset(32, 8, 64, 2, 64, 2, 64, max_tokens=32, image_head_width=32, text_head_width=32),
    "small": Preset(96, 12, 192, 6, 192, 3, 192, max_tokens=48),
    "B/32": Preset(224, 32, 768, 12, 512, 12, 512),
    "B/16": Preset(224, 16, 768, 12, 512, 12, 512),
    "L/16": Preset(224, 16, 1024, 24, 768, 12, 768),
    "L/14": Preset(224, 14, 1024, 24, 768, 12, 768),
    "H/14": Preset(224, 14, 1280, 32, 1024, 24, 1024, image_head_width=80),
}
PRESETS |= {f"flip-{name}": replace(preset, flip=True, max_tokens=32) for name, preset in PRESETS.items()}


def find_preset(name: str) -> Preset:
    """Look a preset up in any usual spelling: `B/32`, `b32` and `ViT-B-32` are the same."""
    by_spelling = {_fold(known): preset for known, preset in PRESETS.items()}
    if _fold(name) not in by_spelling:
        raise InputError(f"Unknown --arch '{name}'.{suggest(name, PRESETS)} The presets are: {', '.join(PRESETS)}.")
    return by_spelling[_fold(name)]


def _fold(name: str) -> str:
    return re.sub(r"[\W_]|vit", "", name.lower())
