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


def region_source(options: FusionOptions, base: BaseModels, splits: DatasetSplits) -> tuple[RegionConfig, RegionSource]:
    """Regions have classes only if an objective reads them."""
    config = base.regions_like(options, splits.train.samples[0])
    if not any(objective.has(corruptions.mask_classes) for objective in objectives_of(options)):
        config = config.model_copy(update={"classes": 0})
    if base.encoder is None:
        return config, NoRegions() if options.blind else StoredRegions(base.stores, base.soft_labels, config)
    source = EncodedRegions(base.encoder, base.detector, config, FeatureCache() if options.feature_cache else None)
    source.pretends = options.dry_run
    if config.classes and base.class_names and base.detector is None:
        names = next(iter(base.class_names.values()))
        source.class_embeddings = base.encoder.texts.embeddings(
            [PROMPT.format(name) for name in names], not options.dry_run
        )
    return config, source


def check_class_languages(options: FusionOptions, base: BaseModels, splits: DatasetSplits) -> None:
    known = set(base.class_names or ())
    if not names_classes(options) or "" in known:
        return
    if lacking := {sample.details.language for sample in every_sample(splits)} - known - {""}:
        raise InputError(
            f"{options.region_classes} has no column '{min(lacking)}', which is the language of some rows."
        )


def fusion_task(
    options: FusionOptions,
    model: Fusion,
    base: BaseModels,
    splits: DatasetSplits,
    source: RegionSource,
    run: RunFolder,
) -> FusionTask:
    dataset = model.dataset(splits.train.samples, source)
    shape = model.network.config.transformer
    options = with_batches(options, dataset, shape.width, len(shape.layers), model.runtime)
    options = options.replace(chunk_size=min(current_world().gather(options.chunk_size or 1)))
    pools = None
    if options.hard_negatives == "encoder" and model.encoder is not None and not options.dry_run:
        encoder = DistributedEmbedder(model.encoder)
        samples = dataset.samples
        texts = encoder.embed_texts(samples[row].caption for row in dataset.text_rows)
        images = encoder.embed_images(samples[row].image for row in dataset.image_rows)
        pools = encoder_pools(dataset, texts, images, options)
    class_words = None
    if base.class_names and names_classes(options):
        class_words = ClassWords(base.class_names, model.vocabulary.tokenizer)
    batcher = Batcher(dataset, options, class_words)
    sizes = [len(part.samples) for part in splits.sources]
    return FusionTask(model.network, batcher, sizes, model.runtime, pools, run.stages)
