"""The splits of a fusion run, and what it costs to find their regions."""

from collections.abc import Sequence
from functools import partial

from diptych.data.dataset import Dataset, Sample
from diptych.data.questions.answers import read_answer_list
from diptych.data.questions.reading import Stores, read_fusion_dataset
from diptych.evaluation.answers import answer_totals
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.regions import EncodedRegions
from diptych.methods.fusion.untrained import PROMPT
from diptych.training.splits import DatasetSplits, images_within, mostly_usable, refuse_missing, splits_of

ENCODING_FRACTION = 0.6  # of --minutes


def read_fusion_splits(options: FusionOptions, stores: Stores) -> DatasetSplits:
    assert options.task is not None
    refuse_missing(options)
    answers = [] if options.answers is None else read_answer_list(options.answers)
    read = partial(read_fusion_dataset, options=options, task=options.task, stores=stores, answers=answers)
    wholes = [mostly_usable(read(source, secondary=len(options.data) > 1)) for source in options.data]
    return splits_of(options, wholes, partial(read, secondary=True))


def every_sample(splits: DatasetSplits) -> list[Sample]:
    return [sample for part in (splits.train, *splits.scored) for sample in part.samples]


def encoding_seconds(source: EncodedRegions, options: FusionOptions, splits: DatasetSplits) -> tuple[float, float]:
    """For the training rows and for the others, from a short measurement. What is cached costs nothing."""
    scored = [sample for part in splits.scored for sample in part.samples]
    compares = bool(options.evidence) and options.task != "vqa"
    answers = []
    if options.evidence and not compares:
        answers = list(answer_totals(splits.train.samples))[: options.answer_count]
    train_parts = [splits.train] if compares or options.hard_negatives == "encoder" else []
    scored_parts = splits.scored if compares or options.protocol == "rerank" else []
    for_training = source.seconds_for(splits.train.samples) + _text_seconds(source, train_parts)
    for_scoring = source.seconds_for(scored) + _text_seconds(source, scored_parts)
    for_answers = source.encoder.texts.seconds_for(list(map(PROMPT.format, answers)))
    return for_training, for_scoring + for_answers


def most_within(source: EncodedRegions, options: FusionOptions, splits: DatasetSplits, seconds: float) -> int | None:
    """The number of training images that can be encoded in time; None if all fit."""
    for_training, fixed = encoding_seconds(source, options, splits)
    return images_within(splits, ENCODING_FRACTION * seconds - fixed, for_training)


def _text_seconds(source: EncodedRegions, parts: Sequence[Dataset]) -> float:
    return source.encoder.texts.seconds_for([text for part in parts for text in part.captions])
