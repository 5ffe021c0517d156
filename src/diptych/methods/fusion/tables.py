"""Running a trained fusion model over a table: reading it, scoring it, and reranking for a dual encoder."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from diptych import console
from diptych.data.config import StoreOptions
from diptych.data.dataset import Dataset
from diptych.data.questions.reading import Stores, read_fusion_dataset
from diptych.data.sources.names import Source
from diptych.data.splits.holdout import FEWEST_PER_SIDE
from diptych.data.splits.parts import part_of
from diptych.data.splits.seen import Seen, Traces
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.errors import InputError
from diptych.evaluation.distributed import DistributedEmbedder
from diptych.evaluation.scores import Scores
from diptych.methods.fusion.base_models import check_text_store
from diptych.methods.fusion.config import USUAL_QUICK_LIST, USUAL_SHORTLIST, FusionEvalOptions
from diptych.methods.fusion.dataset import FusionDataset
from diptych.methods.fusion.model import Fusion
from diptych.methods.fusion.reranking import Protocol, Shortlists
from diptych.methods.fusion.score_mixing import fitted_weight
from diptych.models.encoder import Encoder

Describe = Callable[[Scores, Dataset], dict[str, Any]]


def stores_for(model: Fusion, options: StoreOptions) -> Stores:
    stores = Stores.of(options, model.network.config.regions.rule)
    model.regions(stores)  # A wrong kind of regions should not wait for the table.
    return stores


def read_for(
    model: Fusion,
    source: Source,
    options: StoreOptions,
    stores: Stores,
    needs_truth: bool = True,
    secondary: bool = False,
) -> Dataset:
    task = "match" if model.task == "pretrain" else model.network.config.task
    options.require("the model has no labels", task != "match", "label_column")
    options.require("the model is no classifier", task == "classify", "class_names")
    check_text_store(source, model.vocabulary.tokenizer)
    answers = model.answers if task == "vqa" else []
    return read_fusion_dataset(
        source, options, task, stores, needs_truth=needs_truth, secondary=secondary, answers=answers
    )


def dataset_for(model: Fusion, dataset: Dataset, stores: Stores) -> FusionDataset:
    source = model.regions(stores, FeatureCache())
    source.prepare(dataset.samples)
    fusion_dataset = model.dataset(dataset.samples, source)
    model.warn_of_rows(fusion_dataset, dataset.name)
    return fusion_dataset


def score_fusion(
    model: Fusion,
    encoder: Encoder | None,
    data: Source,
    choose: Callable[[Dataset], Dataset],
    describe: Describe,
    options: FusionEvalOptions,
) -> dict[str, Any]:
    """Alone, or as the reranker of an `encoder`. `choose` picks the part to score."""
    matches = encoder is not None or model.task in ("match", "pretrain")
    options.require("this model does not rank", matches, "protocol", "shortlist", "rerank_weight", "val")
    options.require("--rerank ranks the encoder's best", encoder is None or options.protocol == "rerank", "protocol")
    if matches:
        model.require_matching(options.rerank or "The model")
    stores = stores_for(model, options)
    if encoder is not None and stores:
        raise InputError("A dual encoder needs images, and this reranker takes precomputed regions. Score it alone.")
    if not matches:
        dataset = choose(read_for(model, data, options, stores))
        rows = dataset_for(model, dataset, stores)
        scores = model.score_answers(dataset, model.predict(rows))
        if options.by is not None and model.network.config.regions.source != "none":
            scores = _beside(scores, model.score_without_images(dataset, rows.source))
        return describe(scores, dataset)
    if options.protocol == "own-image":
        raise InputError("--protocol own-image belongs to a dual encoder. A fusion model takes rerank, quick or full.")
    if options.protocol == "rerank" and model.encoder is None:
        raise InputError("--protocol rerank needs images for an encoder, not stored regions.")
    usual: Protocol = "rerank" if encoder or options.val else model.network.config.protocol or "quick"
    protocol = usual if options.protocol == "any-match" else options.protocol
    options.require("nothing is reranked", protocol == "rerank" and model.encoder, "rerank_weight", "val")
    options.require("--rerank-weight is given", options.rerank_weight is None, "val")
    options.require("--protocol full ranks all", protocol != "full", "shortlist")
    dataset = choose(read_for(model, data, options, stores))
    scores, entries = _score_ranking(model, encoder, dataset, stores, protocol, options)
    return describe(scores, dataset) | entries


def _beside(scores: Scores, withheld: Scores) -> Scores:
    """A kind of question may be answered as well without looking."""
    name = "accuracy_without_images"
    return replace(
        scores,
        values=scores.values | {name: withheld.values["accuracy"]},
        tallies=scores.tallies | {name: withheld.tallies["accuracy"]},
        row_hits={**scores.row_hits, name: withheld.row_hits["accuracy"]},
    )


def _score_ranking(
    model: Fusion,
    encoder: Encoder | None,
    dataset: Dataset,
    stores: Stores,
    protocol: Protocol,
    options: FusionEvalOptions,
) -> tuple[Scores, dict[str, Any]]:
    config = model.network.config
    trained = config.shortlist if protocol == config.protocol else None
    count = options.shortlist or trained or (USUAL_SHORTLIST if protocol == "rerank" else USUAL_QUICK_LIST)
    first_stage = model.encoder
    if encoder is not None:
        given = FrozenEncoder(encoder, FeatureCache())
        if given.fingerprint != (first_stage and first_stage.fingerprint):
            first_stage = given

    def lists_of(part: Dataset) -> list[Shortlists]:
        return model.shortlists(
            part, dataset_for(model, part, stores), protocol, count, first_stage and DistributedEmbedder(first_stage)
        )

    if protocol != "rerank":
        return model.score_ranks(dataset, lists_of(dataset), 0.0), {"protocol": protocol}
    weight = config.rerank_weight if options.rerank_weight is None else options.rerank_weight
    if options.val is not None:
        val = part_of(
            options.val, lambda source: read_for(model, source, options, stores, secondary=True), "val", "test"
        )
        shared = Seen(Traces.of(dataset.samples, options.group)).find(val.samples, options.group).trained
        if len(shared) > len(val.images) - FEWEST_PER_SIDE:
            raise InputError(
                f"The weight cannot be fitted on the rows that score it. Give --val apart from {dataset.name}."
            )
        if shared:
            console.warn(f"Left {console.counted(len(shared), 'image')} of {dataset.name} out of --val.")
        val = val.where(lambda sample: sample.key not in shared)
        weight = fitted_weight(lists_of(val))
    elif weight is None:
        raise InputError("This model has no fitted weight for reranking. Give pairs to fit it on as --val.")
    elif first_stage is not model.encoder and options.rerank_weight is None:
        raise InputError(
            "The reranker's weight was fitted for another encoder. Fit it anew with --val, or give --rerank-weight."
        )
    lists = lists_of(dataset)
    alone = model.score_ranks(dataset, lists, 0.0).values
    return model.score_ranks(dataset, lists, weight), {
        "protocol": protocol,
        "rerank_weight": weight,
        "first_stage": alone,
    }
