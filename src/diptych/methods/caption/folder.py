"""A caption model's folder. It names an encoder from the hub with its revision, and holds a copy of any other."""

from pathlib import Path

import torch

from diptych.data.text.tokenizer import Tokenizer
from diptych.engine.checkpoints import Checkpoints
from diptych.engine.run_folder import RunFolder
from diptych.engine.stages import START
from diptych.methods.caption.decoder import CaptionDecoder
from diptych.methods.caption.model import CaptionParts
from diptych.methods.caption.shape import CAPTIONER, CaptionerConfig
from diptych.models.copies import ENCODER, copy_encoder
from diptych.models.dual_encoder import Weights, filled
from diptych.models.folder import read_config, read_model_weights, writing_model
from diptych.models.transformers_encoder import AnyEncoder


def decoder_with(config: CaptionerConfig, weights: Weights, source: object = "the model") -> CaptionDecoder:
    with torch.device("meta"):
        return filled(CaptionDecoder(config), weights, source)


def save_captioner(folder: Path, parts: CaptionParts, card: str, copied: AnyEncoder | None = None) -> None:
    weights = dict(parts.decoder.state_dict())
    weights["space.bank"] = weights["space.bank"].half()
    with writing_model(folder, CAPTIONER, parts.decoder.config, weights, parts.tokenizer, card) as draft:
        if copied is not None:
            copy_encoder(copied, draft)


def read_captioner(folder: Path) -> CaptionParts:
    config = read_config(folder, CAPTIONER, CaptionerConfig)
    weights = read_model_weights(folder)
    weights.pop("seen_texts", None)  # In format 1, its record was among the weights.
    return CaptionParts(decoder_with(config, weights, folder), Tokenizer.load(folder, config.rules))


def encoder_name(folder: Path, config: CaptionerConfig) -> str:
    return config.encoder or str(folder / ENCODER)


def captioner_at_checkpoint(run: RunFolder, step: int) -> CaptionParts:
    parts = read_captioner(run.stages / START)
    Checkpoints(run.path, keep=0).load(step).copy_into(parts.decoder)
    return parts
