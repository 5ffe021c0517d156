"""Opening and scoring a grounded model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from diptych.data.reading import describe_first_skipped, read_dataset
from diptych.data.sources.names import Source, split_cap
from diptych.data.writers.captions import write_captions
from diptych.data.writers.tables import check_target
from diptych.distributed import current_world
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.run_folder import RunFolder, RunRecord
from diptych.errors import InputError
from diptych.methods.ground.base_models import open_target
from diptych.methods.ground.config import GroundEvalOptions
from diptych.methods.ground.folder import grounded_at_checkpoint, naming, read_grounded
from diptych.methods.ground.model import Grounded, grounded_on
from diptych.methods.ground.network import GroundNetwork
from diptych.methods.ground.opening import open_language_model
from diptych.methods.ground.painter import import_diffusers
from diptych.methods.ground.scores import captioned, score_grounded, with_paintings
from diptych.methods.ground.shape import ENCODER, GROUNDED, LM, GroundConfig
from diptych.methods.ground.stories import score_stories
from diptych.models.decoding_options import DecodingOptions
from diptych.training.eval_rows import PartChooser
from diptych.training.frozen_models import FrozenModels
from diptych.training.lineage import Name
from diptych.training.loading import LoadedModel, Loader, LoadSettings


class GroundLoader(Loader[GroundNetwork]):
    KIND = GROUNDED

    def read(self, folder: Path) -> GroundNetwork:
        return read_grounded(folder)

    def at_checkpoint(self, run: RunFolder, record: RunRecord, step: int) -> GroundNetwork:
        return grounded_at_checkpoint(run, step)

    def load(self, frozen: FrozenModels, settings: LoadSettings) -> Grounded:
        network = self.parts(frozen.model)
        stored = str(network.config.frozen[ENCODER])
        encoder = self.models.stored_encoder(frozen, stored, network.config.encoder_fingerprint, settings)
        config = _with_frozen(network.config, frozen)
        network.config = config
        frozen.require(LM, str(config.frozen[LM]))
        lm = open_language_model(str(config.frozen[LM]), settings.runtime, config.is_sighted)
        fitting = {
            LM: (lm.width, lm.is_tied) == (config.lm_width, config.is_tied),
            ENCODER: encoder.width == config.picture_width,
        }
        for role, fits in fitting.items():
            if not fits:
                raise InputError(
                    f"The model at {config.frozen[role]} is not the one that {frozen.model} was trained with."
                )
        return grounded_on(network, lm, encoder, settings.frames)

    def with_frozen_names(self, name: Name, encoder: str | None) -> GroundNetwork:
        """For a run that goes on from it. Its config names the frozen models where they are today."""
        network = self.parts(name)
        frozen = FrozenModels(name, encoder)
        self.models.stored_encoder_name(frozen, str(network.config.frozen[ENCODER]), network.config.encoder_fingerprint)
        network.config = _with_frozen(network.config, frozen)
        return network

    def evaluate(
        self, model: Name | LoadedModel, data: Source, options: GroundEvalOptions, rows: PartChooser
    ) -> dict[str, Any]:
        options.require("a grounded model has no use for it", False, "label_column", "class_names")
        options.require("stories get no captions", options.stories is None, *DecodingOptions.model_fields, "out")
        options.require("stories are scored whole", options.stories is None or options.part == "all", "part")
        options.require("stories are scored whole", options.stories is None, "by")
        if options.out is not None:
            check_target(options.out)
        source, cap = split_cap(data)
        if cap is not None and options.stories is not None:
            raise InputError("A number of images would cut the stories apart. Give a shorter table.")
        dataset = read_dataset(source, options.with_defaults(group=options.stories))
        if options.stories is not None and dataset.skipped:
            cause = describe_first_skipped(dataset.skipped)
            raise InputError(f"A story that lacks a row would be scored against the wrong image. {cause}")
        pairs = captioned(rows.choose(dataset, cap, keeps_groups=options.stories is not None))
        grounded = self.models.open(Grounded, model, options, pairs.images)
        options.require("the model has no painter", grounded.painter, "painted", "paint_steps", "guidance")
        options.require("it belongs to --painted", options.painted, "paint_steps", "guidance")
        if options.painted:
            import_diffusers()  # A missing package should not wait for the other scores.
        painted = options.painted
        skipped = {"skipped": [asdict(entry) for entry in dataset.skipped]}
        if options.stories is not None:
            return score_stories(grounded, pairs, painted, options).values | skipped
        is_frozen = grounded.network.config.is_sighted
        unscored = "its captions are the frozen model's, which `eval` scores by itself"
        options.require(unscored, not is_frozen, *DecodingOptions.model_fields, "out")
        grounded.rules(options)
        names = {role: str(name) for role, name in grounded.network.config.frozen.items()}
        scores = score_grounded(grounded, pairs, open_target(names, grounded.runtime, FeatureCache()), options)
        if (out := options.out) is not None:
            texts = [caption.text for caption in scores.captions]
            current_world().on_main_process(lambda: write_captions(out, pairs.images, texts, [source]))
        return rows.described(with_paintings(scores, grounded, pairs, painted, options), pairs) | skipped


def _with_frozen(config: GroundConfig, frozen: FrozenModels) -> GroundConfig:
    return naming(config, {role: frozen.find(role, str(stored)) for role, stored in config.frozen.items()})
