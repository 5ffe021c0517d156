"""Tiny caption decoders with random weights, and a decoder's steps without any cache."""

import torch
from torch.nn import functional as F

from diptych.data.text.tokenizer import TextRules
from diptych.methods.caption.decoder import random_weights
from diptych.methods.caption.folder import decoder_with
from diptych.methods.caption.shape import CaptionerConfig, SpaceConfig, preset_shape

WIDTH, VOCABULARY = 12, 9
LAYOUTS = {
    "lone": {},
    "memory": {"nearest_concepts": 3, "concepts_in": "memory"},
    "both": {"nearest_concepts": 3, "concepts_in": "both", "learned_prompts": 2},
    "prefix": {"nearest_concepts": 3, "concepts_in": "prefix", "cross": False},
}


def make_decoder(cross=True, spread=0.15, **changes):
    shape = preset_shape("tiny", None).model_copy(update={"causal": True, "cross_attention": cross})
    config = CaptionerConfig(
        languages=("en", "de"),
        transformer=shape,
        rules=TextRules(max_length=12),
        vocab_size=VOCABULARY,
        max_tokens=10,
        longest_text=10,
        space=SpaceConfig(width=WIDTH, gap="none", concepts=tuple("abcdefg")),
        **changes,
    )
    weights = {name: one + spread * torch.randn_like(one) for name, one in random_weights(config).items()}
    fixed = {"used_tokens": torch.ones(2, VOCABULARY), "space.concepts": unit(7)[:, 0]}
    return decoder_with(config, weights | fixed)


def unit(count, frames=1):
    return F.normalize(torch.randn(count, frames, WIDTH), dim=2)


def logits_after(decoder, features, texts, language=0):
    """For each text alone, [L+1,V]."""
    return [
        decoder(own[None], torch.tensor([text], dtype=torch.long), torch.tensor([len(text)]), torch.tensor([language]))[
            1
        ]
        for own, text in zip(features, texts, strict=True)
    ]


class PlainSteps:
    def __init__(self, decoder, features, prompt=()):
        self.decoder, self.features, self.beams = decoder, list(features), [[list(prompt)] for _ in features]

    def first(self):
        return torch.stack(
            [
                torch.stack([one[-1] for one in logits_after(self.decoder, [feature] * len(own), own)])
                for feature, own in zip(self.features, self.beams, strict=True)
            ]
        )

    def step(self, tokens, parents):
        rows = zip(self.beams, tokens.tolist(), parents.tolist(), strict=True)
        self.beams = [[[*own[parent], token] for token, parent in zip(*pair, strict=True)] for own, *pair in rows]
        return self.first()

    def keep(self, sequences):
        self.features, self.beams = ([one[place] for place in sequences] for one in (self.features, self.beams))
