"""The sets of a fusion run, and what it costs to find their regions."""

from collections.abc import Sequence
from functools import partial

from diptych.methods.fusion.readers.answers import read_answer_list
from diptych.methods.fusion.readers.reading import Stores, read_cases
from diptych.data.dataset import Dataset, Sample
from diptych.evaluation.answers import answer_totals
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.regions import EncodedRegions
from diptych.methods.fusion.untrained import PROMPT
from diptych.training.splits import RunSets, mostly_usable, pictures_within, refuse_missing, sets_of

_SHARE_FOR_ENCODING = 0.6  # of the time


def read_fusion_sets(options: FusionOptions, stores: Stores) -> RunSets:
    assert options.task is not None
    refuse_missing(options)
    answers = [] if options.answers is None else read_answer_list(options.answers)
    read = partial(read_cases, options=options, task=options.task, stores=stores, answers=answers)
    wholes = [mostly_usable(read(source, secondary=len(options.data) > 1)) for source in options.data]
    return sets_of(options, wholes, partial(read, secondary=True))


def every_sample(sets: RunSets) -> list[Sample]:
    return [sample for part in (sets.train, *sets.scored) for sample in part.samples]


def encoding_seconds(source: EncodedRegions, options: FusionOptions, sets: RunSets) -> tuple[float, float]:
    """For the training rows and for the others, from a short measurement. What is cached costs nothing."""
    scored = [sample for part in sets.scored for sample in part.samples]
    compares = bool(options.evidence) and options.task != "vqa"
    answers = list(answer_totals(sets.train.samples))[: options.answer_count] * (
        bool(options.evidence) and not compares
    )
    return (
        source.seconds_for(sets.train.samples)
        + _text_seconds(source, [sets.train] * (compares or options.hard_negatives == "encoder")),
        source.seconds_for(scored)
        + _text_seconds(source, sets.scored * (compares or options.protocol == "rerank"))
        + source.encoder.texts.seconds_for(list(map(PROMPT.format, answers))),
    )


def most_within(source: EncodedRegions, options: FusionOptions, sets: RunSets, seconds: float) -> int | None:
    """Of the training pictures; None if all fit."""
    for_training, fixed = encoding_seconds(source, options, sets)
    return pictures_within(sets, _SHARE_FOR_ENCODING * seconds - fixed, for_training)


def _text_seconds(source: EncodedRegions, parts: Sequence[Dataset]) -> float:
    return source.encoder.texts.seconds_for([text for part in parts for text in part.captions])
