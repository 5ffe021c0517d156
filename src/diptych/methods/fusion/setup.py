"""Setting a fusion run up: its regions and its task."""

from diptych.distributed import current_world
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.run_folder import RunFolder
from diptych.errors import InputError
from diptych.evaluation.distributed import DistributedEmbedder
from diptych.methods.fusion import corruptions
from diptych.methods.fusion.base_models import BaseModels
from diptych.methods.fusion.batches import Batcher
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.data import every_sample
from diptych.methods.fusion.defaults import with_batches
from diptych.methods.fusion.model import Fusion
from diptych.methods.fusion.negatives import encoder_pools
from diptych.methods.fusion.objectives import names_classes, objectives_of
from diptych.methods.fusion.region_classes import ClassWords
from diptych.methods.fusion.regions import EncodedRegions, NoRegions, RegionSource, StoredRegions
from diptych.methods.fusion.shape import RegionConfig
from diptych.methods.fusion.task import FusionTask
from diptych.methods.fusion.untrained import PROMPT
from diptych.training.splits import DatasetSplits


def region_source(
    options: FusionOptions, start: BaseModels, splits: DatasetSplits
) -> tuple[RegionConfig, RegionSource]:
    """Regions have classes only if an objective reads them."""
    config = start.regions_like(options, splits.train.samples[0])
    if not any(one.has(corruptions.mask_classes) for one in objectives_of(options)):
        config = config.model_copy(update={"classes": 0})
    if start.encoder is None:
        return config, NoRegions() if options.blind else StoredRegions(start.stores, start.soft_labels, config)
    source = EncodedRegions(start.encoder, start.detector, config, FeatureCache() if options.feature_cache else None)
    source.pretends = options.dry_run
    if config.classes and start.class_names and start.detector is None:
        names = next(iter(start.class_names.values()))
        source.class_embeddings = start.encoder.texts.embeddings(
            [PROMPT.format(name) for name in names], not options.dry_run
        )
    return config, source


def check_class_languages(options: FusionOptions, start: BaseModels, splits: DatasetSplits) -> None:
    uses_names = names_classes(options)
    known = set(start.class_names or ())
    if (
        uses_names
        and "" not in known
        and (lacking := {one.details.language for one in every_sample(splits)} - known - {""})
    ):
        raise InputError(
            f"{options.region_classes} has no column '{min(lacking)}', which is the language of some rows."
        )


def fusion_task(
    options: FusionOptions,
    model: Fusion,
    start: BaseModels,
    splits: DatasetSplits,
    source: RegionSource,
    run: RunFolder,
) -> FusionTask:
    material, shape = model.material(splits.train.samples, source), model.network.config.transformer
    options = with_batches(options, material, shape.width, len(shape.layers), model.runtime)
    options = options.replace(chunk_size=min(current_world().gather(options.chunk_size or 1)))
    pools, names = None, start.class_names
    if options.hard_negatives == "encoder" and model.encoder is not None and not options.dry_run:
        encoder, samples = DistributedEmbedder(model.encoder), material.samples
        texts = encoder.embed_texts(samples[row].caption for row in material.text_rows)
        pools = encoder_pools(
            material, texts, encoder.embed_images(samples[row].image for row in material.image_rows), options
        )
    uses_names = names_classes(options)
    batcher = Batcher(
        material, options, ClassWords(names, model.vocabulary.tokenizer) if names and uses_names else None
    )
    sizes = [len(one.samples) for one in splits.sources]
    return FusionTask(model.network, batcher, sizes, model.runtime, pools, run.stages)
