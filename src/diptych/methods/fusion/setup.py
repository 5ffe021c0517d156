"""Setting a fusion run up: its regions, its untrained model, and its task."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch

from diptych.engine.feature_cache import FeatureCache
from diptych.engine.randomness import seeded
from diptych.engine.run_folder import RunFolder
from diptych.engine.stages import kept_start
from diptych.errors import InputError
from diptych.evaluation.distributed import DividedEmbedder
from diptych.methods.fusion import corruptions
from diptych.methods.fusion.batches import Batcher
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.defaults import choose_defaults, with_batches
from diptych.methods.fusion.folder import FusionParts, read_fusion, save_fusion
from diptych.methods.fusion.model import Fusion
from diptych.methods.fusion.negatives import encoder_pools
from diptych.methods.fusion.objectives import names_classes, objectives_of
from diptych.methods.fusion.region_classes import ClassWords
from diptych.methods.fusion.regions import EncodedRegions, NoRegions, RegionSource, StoredRegions
from diptych.methods.fusion.shape import RegionConfig
from diptych.methods.fusion.base_models import Start
from diptych.methods.fusion.task import FusionTask
from diptych.methods.fusion.untrained import PROMPT, untrained
from diptych.models.runtime import Runtime
from diptych.distributed import Team, current_team, working_in
from diptych.methods.fusion.data import every_sample, most_within
from diptych.training.splits import RunSets
from diptych.training.costs import minutes_of

_START_CARD = "# A fusion model before its training\n"


def first_options(asked: FusionOptions, start: Start, sets: RunSets, runtime: Runtime, started: float) -> FusionOptions:
    options = choose_defaults(asked, start, sets.sources, runtime).replace(precision=runtime.precision)
    source, minutes = region_source(options, start, sets)[1], minutes_of(asked, runtime)
    if not isinstance(source, EncodedRegions) or minutes is None or options.max_encoded or not options.feature_cache:
        return options
    return options.replace(max_encoded=most_within(source, options, sets, 60 * minutes - (time.monotonic() - started)))


def region_source(options: FusionOptions, start: Start, sets: RunSets) -> tuple[RegionConfig, RegionSource]:
    """Regions have classes only if an objective reads them."""
    config = start.regions_like(options, sets.train.samples[0])
    if not any(one.has(corruptions.mask_classes) for one in objectives_of(options)):
        config = config.model_copy(update={"classes": 0})
    if start.encoder is None:
        return config, NoRegions() if options.blind else StoredRegions(start.stores, start.soft_labels, config)
    source = EncodedRegions(start.encoder, start.detector, config, FeatureCache() if options.feature_cache else None)
    source.pretends = options.dry_run
    if config.classes and start.class_names and start.detector is None:
        names = next(iter(start.class_names.values()))
        source.class_vectors = start.encoder.texts.vectors([PROMPT.format(name) for name in names], not options.dry_run)
    return config, source


def check_class_languages(options: FusionOptions, start: Start, sets: RunSets) -> None:
    uses_names = names_classes(options)
    known = set(start.class_names or ())
    if (
        uses_names
        and "" not in known
        and (lacking := {one.details.language for one in every_sample(sets)} - known - {""})
    ):
        raise InputError(
            f"{options.region_classes} has no column '{min(lacking)}', which is the language of some rows."
        )


def untrained_parts(
    options: FusionOptions,
    run: RunFolder,
    start: Start,
    sets: RunSets,
    regions: RegionConfig,
    answers: Sequence[str],
    source: RegionSource,
) -> FusionParts:
    def build() -> FusionParts:
        with seeded(torch.device("cpu"), options.seed, "weights"), working_in(Team()):  # One process builds it.
            return untrained(start, options, sets.train, regions, answers, source)

    def write(draft: Path) -> None:
        save_fusion(draft, build(), _START_CARD)

    if options.dry_run:
        return build()
    parts = read_fusion(kept_start(run, write))
    parts.network.config = parts.network.config.model_copy(
        update={"regions": regions}
    )  # The frozen models may have moved.
    return parts


def fusion_task(
    options: FusionOptions, model: Fusion, start: Start, sets: RunSets, source: RegionSource, run: RunFolder
) -> FusionTask:
    material, shape = model.material(sets.train.samples, source), model.network.config.transformer
    options = with_batches(options, material, shape.width, len(shape.layers), model.runtime)
    options = options.replace(chunk_size=min(current_team().gather(options.chunk_size or 1)))
    pools, names = None, start.class_names
    if options.hard_negatives == "encoder" and model.encoder is not None and not options.dry_run:
        encoder, samples = DividedEmbedder(model.encoder), material.samples
        texts = encoder.embed_texts(samples[row].caption for row in material.text_rows)
        pools = encoder_pools(
            material, texts, encoder.embed_images(samples[row].picture for row in material.picture_rows), options
        )
    uses_names = names_classes(options)
    batcher = Batcher(
        material, options, ClassWords(names, model.vocabulary.tokenizer) if names and uses_names else None
    )
    sizes = [len(one.samples) for one in sets.sources]
    return FusionTask(model.network, batcher, sizes, model.runtime, pools, run.stages)
