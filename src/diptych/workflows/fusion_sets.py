"""The sets of a fusion run, and what it costs to find their regions."""

import time
from collections.abc import Sequence
from functools import partial

from diptych import console
from diptych.data.cases.answers import read_answer_list
from diptych.data.cases.reading import Stores, read_cases
from diptych.data.dataset import Dataset, Sample, union
from diptych.methods.fusion.config import FusionOptions
from diptych.methods.fusion.regions import EncodedRegions
from diptych.team import current_team
from diptych.workflows.sets import RunSets, mostly_usable, refuse_missing, sets_of

_SHARE_FOR_ENCODING = 0.6  # of the time
_FEWEST_ENCODED, _TEXTS_TIMED = 200, 32


def read_fusion_sets(options: FusionOptions, stores: Stores) -> RunSets:
    assert options.task is not None
    refuse_missing(options)
    answers = [] if options.answers is None else read_answer_list(options.answers)
    read = partial(read_cases, options=options, task=options.task, stores=stores, answers=answers)
    wholes = [mostly_usable(read(source, secondary=len(options.data) > 1)) for source in options.data]
    return sets_of(options, wholes, partial(read, secondary=True))


def encoded_part(sets: RunSets, most: int | None) -> RunSets:
    """Each source gives its share of the `most` pictures."""
    if most is None or most >= (total := len(sets.train.pictures)):
        return sets
    sources = [one.capped(max(1, len(one.pictures) * most // total)) for one in sets.sources]
    train = union(sources)
    note = f"Training used {len(train.pictures):,} of the {total:,} pictures (--most-encoded). A longer run takes more."
    return RunSets(
        sources, train, sets.val, sets.proof, sets.watch, sets.is_held_out, [*sets.notes, note], sets.skipped
    )


def every_sample(sets: RunSets) -> list[Sample]:
    return [sample for part in (sets.train, *sets.scored) for sample in part.samples]


def encoding_seconds(source: EncodedRegions, options: FusionOptions, sets: RunSets) -> tuple[float, float]:
    """For the training rows and for the others, from a short measurement. What is cached costs nothing."""
    scored = [sample for part in sets.scored for sample in part.samples]
    return (
        source.seconds_for(sets.train.samples)
        + _text_seconds(source, [sets.train] * (options.hard_negatives == "encoder")),
        source.seconds_for(scored) + _text_seconds(source, sets.scored * (options.protocol == "rerank")),
    )


def most_within(source: EncodedRegions, options: FusionOptions, sets: RunSets, seconds: float) -> int | None:
    """Of the training pictures; None if all fit."""
    for_training, fixed = encoding_seconds(source, options, sets)
    share = (_SHARE_FOR_ENCODING * seconds - fixed) / for_training if for_training else 1.0
    most = max(_FEWEST_ENCODED, min(current_team().gather(int(min(share, 1.0) * len(sets.train.pictures)))))
    return most if most < len(sets.train.pictures) else None


def _text_seconds(source: EncodedRegions, parts: Sequence[Dataset]) -> float:
    side = source.encoder.texts
    missing = [text for text in dict.fromkeys(text for part in parts for text in part.captions) if not side.has(text)]
    tries = [0.0]
    for _ in range(2 if missing else 0):  # The first sets the libraries up.
        began = time.monotonic()
        with console.silenced():
            timed = len(side.live(missing[:_TEXTS_TIMED]))
        tries.append((time.monotonic() - began) / timed)
    return tries[-1] * len(missing) / current_team().size
