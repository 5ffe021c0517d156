"""A fusion model's folder. It names frozen models from the hub with their revisions, and holds copies of others."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from diptych.data.text.tokenizer import Tokenizer
from diptych.engine.checkpoints import Checkpoints
from diptych.engine.run_folder import RunFolder
from diptych.engine.stages import START
from diptych.methods.fusion.calibration import CALIBRATIONS, Calibration
from diptych.methods.fusion.detector import Detector
from diptych.methods.fusion.network import FusionNetwork
from diptych.methods.fusion.shape import FUSION, FusionConfig
from diptych.models.copies import ENCODER, copy_encoder, copy_files
from diptych.models.dual_encoder import Weights, filled
from diptych.models.folder import read_config, read_model_weights, writing_model
from diptych.models.transformers_encoder import AnyEncoder

DETECTOR = "detector"


@dataclass(frozen=True)
class FusionParts:
    network: FusionNetwork
    tokenizer: Tokenizer


def network_with(config: FusionConfig, weights: Weights, source: object = "the model") -> FusionNetwork:
    with torch.device("meta"):
        return filled(FusionNetwork(config), weights, source)


def save_fusion(
    folder: Path,
    parts: FusionParts,
    card: str,
    encoder: AnyEncoder | None = None,
    detector: Detector | None = None,
) -> None:
    """The frozen models that are given are copied."""
    copied = {name: None for name, model in ((ENCODER, encoder), (DETECTOR, detector)) if model is not None}
    config = naming(parts.network.config, copied)
    with writing_model(folder, FUSION, config, parts.network.state_dict(), parts.tokenizer, card) as draft:
        if encoder is not None:
            copy_encoder(encoder, draft)
        if detector is not None:
            copy_files(detector.folder, draft / DETECTOR)


def read_fusion(folder: Path) -> FusionParts:
    """In its config, the copies are named by their paths."""
    config = read_config(folder, FUSION, FusionConfig)
    regions = config.regions
    has = {
        ENCODER: regions.source == "encoder" and not regions.encoder,
        DETECTOR: regions.has_detector and not regions.detector,
    }
    config = naming(config, {name: str(folder.resolve() / name) for name, is_copied in has.items() if is_copied})
    return FusionParts(
        network_with(config, read_model_weights(folder), folder), Tokenizer.load(folder, config.words.rules)
    )


def fusion_at_checkpoint(run: RunFolder, step: int) -> FusionParts:
    parts = read_fusion(run.stages / START)
    Checkpoints(run.path, keep=0).load(step).copy_into(parts.network)
    if (calibration := Calibration.nearest(run.path / CALIBRATIONS, step)) is not None:
        calibration.apply(parts.network)
    return parts


def naming(config: FusionConfig, frozen: Mapping[str, str | None]) -> FusionConfig:
    return config.model_copy(update={"regions": config.regions.model_copy(update=frozen)})
