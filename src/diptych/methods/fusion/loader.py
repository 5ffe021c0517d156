"""Opening and scoring a fusion model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from diptych.data.dataset import Dataset, Skipped
from diptych.data.sources.names import Source, split_cap
from diptych.engine.run_folder import RunFolder, RunRecord
from diptych.errors import InputError
from diptych.methods.fusion.config import FusionEvalOptions
from diptych.methods.fusion.detector import Detector
from diptych.methods.fusion.folder import DETECTOR, FusionParts, fusion_at_checkpoint, naming, read_fusion
from diptych.methods.fusion.model import Fusion
from diptych.methods.fusion.shape import FUSION
from diptych.methods.fusion.tables import score_fusion
from diptych.models.copies import ENCODER
from diptych.models.encoder import Encoder
from diptych.training.eval_rows import PartChooser
from diptych.training.frozen_models import FrozenModels
from diptych.training.lineage import Name
from diptych.training.loading import LoadedModel, Loader, LoadSettings


class FusionLoader(Loader[FusionParts]):
    KIND = FUSION

    def read(self, folder: Path) -> FusionParts:
        return read_fusion(folder)

    def at_checkpoint(self, run: RunFolder, record: RunRecord, step: int) -> FusionParts:
        return fusion_at_checkpoint(run, step)

    def load(self, frozen: FrozenModels, settings: LoadSettings) -> Fusion:
        parts = self.parts(frozen.model)
        regions = parts.network.config.regions
        encoder = detector = None
        if regions.encoder is not None:
            encoder = self.models.stored_encoder(frozen, regions.encoder, regions.encoder_fingerprint, settings)
            if encoder.width != regions.width:
                raise InputError(f"The encoder of {frozen.model} is not the one that it was trained with.")
        elif frozen.encoder is not None:
            raise InputError(f"--encoder would have no effect: {frozen.model} has no frozen encoder.")
        if regions.detector is not None:
            name = frozen.find(DETECTOR, regions.detector)
            frozen.require(DETECTOR, name)
            detector = Detector(name, settings.runtime)
        return Fusion(parts, settings.runtime, encoder, detector)

    def with_frozen_names(self, name: Name) -> FusionParts:
        """For a run that goes on from it. Its config names the frozen models where they are today."""
        parts = self.parts(name)
        frozen = FrozenModels(name)
        regions = parts.network.config.regions
        stored = {ENCODER: regions.encoder, DETECTOR: regions.detector}
        current = {
            role: frozen.find(role, stored_name) for role, stored_name in stored.items() if stored_name is not None
        }
        parts.network.config = naming(parts.network.config, current)
        return parts

    def evaluate(
        self, model: Name | LoadedModel, data: Source, options: FusionEvalOptions, rows: PartChooser
    ) -> dict[str, Any]:
        """With `options.rerank`, that is the fusion model, and `model` is the encoder whose best it reorders."""
        source, cap = split_cap(data)
        skipped: list[Skipped] = []

        def choose(whole: Dataset) -> Dataset:
            skipped.extend(whole.skipped)
            return rows.choose(whole, cap)

        encoder = None if options.rerank is None else self.models.open(Encoder, model, options, [])
        fusion = self.models.open(Fusion, options.rerank or model, options, [])
        return score_fusion(fusion, encoder, source, choose, rows.described, options) | {
            "skipped": list(map(asdict, skipped))
        }
