"""A caption model's folder. It names an encoder from the hub with its revision, and holds a copy of any other."""

from pathlib import Path

import torch

from diptych.data.text.tokenizer import Tokenizer
from diptych.engine.checkpoints import Checkpoints
from diptych.engine.run_folder import RunFolder
from diptych.engine.stages import START
from diptych.errors import InputError
from diptych.methods.caption.copying import Copier
from diptych.methods.caption.decoder import CaptionDecoder
from diptych.methods.caption.model import CaptionParts
from diptych.methods.caption.shape import CAPTIONER, CaptionerConfig
from diptych.models.copies import ENCODER, copy_encoder
from diptych.models.dual_encoder import Weights, filled
from diptych.models.folder import read_config, read_model_weights, writing_model
from diptych.models.transformers_encoder import AnyEncoder

_COPIED = "copied_embeddings"


def decoder_with(config: CaptionerConfig, weights: Weights, source: object = "the model") -> CaptionDecoder:
    with torch.device("meta"):
        return filled(CaptionDecoder(config), weights, source)


def save_captioner(folder: Path, parts: CaptionParts, card: str, copied: AnyEncoder | None = None) -> None:
    weights = dict(parts.decoder.state_dict())
    weights["space.bank"] = weights["space.bank"].half()
    config = parts.decoder.config
    if parts.copier is not None:
        weights[_COPIED] = parts.copier.embeddings
        config = config.model_copy(update={"copied_texts": parts.copier.texts})
    with writing_model(folder, CAPTIONER, config, weights, parts.tokenizer, card) as draft:
        if copied is not None:
            copy_encoder(copied, draft)


def read_captioner(folder: Path) -> CaptionParts:
    config = read_config(folder, CAPTIONER, CaptionerConfig)
    weights = read_model_weights(folder)
    weights.pop("seen_texts", None)  # In format 1, its record was among the weights.
    copier = None
    if config.copied_texts is not None:
        embeddings = weights.pop(_COPIED, torch.empty(0))
        if any(embeddings.shape != (len(texts), config.space.width) for texts in config.copied_texts.values()):
            raise InputError(f"The weights of {folder} do not fit its config: '{_COPIED}' has another shape.")
        copier = Copier(embeddings, config.copied_texts)
    decoder = decoder_with(config.model_copy(update={"copied_texts": None}), weights, folder)
    return CaptionParts(decoder, Tokenizer.load(folder, config.rules), copier)


def encoder_name(folder: Path, config: CaptionerConfig) -> str:
    return config.encoder or str(folder / ENCODER)


def captioner_at_checkpoint(run: RunFolder, step: int) -> CaptionParts:
    parts = read_captioner(run.stages / START)
    Checkpoints(run.path, keep=0).load(step).copy_into(parts.decoder)
    return parts
