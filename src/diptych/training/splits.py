"""The splits of a run: what is trained on, what chooses the checkpoint, and what the gain is reported on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic

from diptych import console
from diptych.data.config import DataOptions
from diptych.data.dataset import Dataset, Sample, union
from diptych.data.media.sketches import stacked
from diptych.data.reading import HELD_SAMPLES, describe_first_skipped, read_dataset
from diptych.data.sampling.mixture import count_rows
from diptych.data.sources.names import Source, group_sources, is_hub_dataset, split_cap
from diptych.data.sources.patterns import expand
from diptych.data.splits.groups import Part, rows_of, sketches_of
from diptych.data.splits.holdout import (
    SPLIT_VERSION,
    choosing_half,
    named_split,
    refuse_held_out_sources,
    split_dataset,
)
from diptych.data.splits.near_copies import Originals
from diptych.data.splits.parts import part_of, reader_beside
from diptych.data.splits.seen import Seen, Traces
from diptych.distributed import current_world
from diptych.engine.config import RunOptions, TrainOptions
from diptych.errors import InputError
from diptych.files import digest
from diptych.training.lineage import seen_by_all

TRAINING_ROWS_SCORED = 500  # images or sentences, where nothing is held out
FEWEST_ENCODED = 200
LANGUAGES = "the list of languages"  # among the recorded inputs of a run on texts in several


@dataclass(frozen=True)
class Splits(Generic[Part]):
    sources: list[Part]  # what each source gives to training
    train: Part  # their samples that are in memory
    val: list[Part]  # the first chooses the checkpoint
    test: Part  # the gain is reported on its unseen rows
    watch: list[Part]
    notes: list[str]  # what a reader of the scores must know
    skipped: dict[str, Part]  # the sources that had unusable rows, by name
    inherited: Seen  # by the models that the run starts from
    group: str | None  # the column

    @property
    def scored(self) -> list[Part]:
        """Each split once, the test split first."""
        return [self.test, *(part for part in self.val if part is not self.test), *self.watch]

    @cached_property
    def seen(self) -> Seen:
        """By the run's model, apart from streamed rows."""
        validated = Traces.of(rows_of(self.val[0]), self.group) if self.val else Traces()
        return self.inherited | Seen(Traces.of(rows_of(self.train), self.group), validated, column=self.group or "")

    def fingerprints(self) -> dict[str, str]:
        def of(splits: list[Part]) -> str:
            return digest(*(part.fingerprint for part in splits))

        return {
            "the training data": of(self.sources),
            "the validation data": of(self.val),
            "the test data": self.test.fingerprint,
            "the --watch data": of(self.watch),
        }


@dataclass(frozen=True)
class DatasetSplits(Splits[Dataset]):
    @property
    def rows(self) -> int:
        return sum(map(count_rows, self.sources))

    @property
    def images(self) -> int:
        """Each streamed row is taken to have its own."""
        return len(self.train.images) + self.rows - len(self.train.samples)


@dataclass(frozen=True)
class Division:
    sources: list[Dataset]  # for training
    val: Dataset | None
    test: Dataset | None


def divide(wholes: Sequence[Dataset], holdout: float | None, has_test: bool, version: int | None) -> Division:
    """By the sources' own splits and, if they have no validation split, by content."""

    def own(split: str) -> Dataset | None:
        parts = [named_split(whole, split) for whole in wholes if split in whole.splits]
        return union(parts) if parts else None

    if version != 1:
        refuse_held_out_sources({whole.name: {sample.split for sample in whole.samples} for whole in wholes})
    sources = [named_split(whole, "train") for whole in wholes]
    val = own("val")
    test = own("test")
    if val is not None and holdout:
        raise InputError(f"--holdout would have no effect: {val.name} is used.")
    if val is not None or holdout == 0:
        return Division(sources, None if holdout == 0 else val, test)
    split = split_dataset(union(sources), holdout, has_test or test is not None, version or SPLIT_VERSION)
    return Division([source.where(split.trains_on) for source in sources], split.val, test or split.test)


def refuse_missing(options: RunOptions) -> None:
    """A mistyped path should not wait for the training data to be checked."""
    for source in (*options.data, *options.val, *options.watch, *([] if options.test is None else [options.test])):
        if not is_hub_dataset(source):
            expand(split_cap(source)[0])


def read_splits(options: TrainOptions, need_text: bool | None = True) -> DatasetSplits:
    """With `need_text` None, a set may be images alone."""
    refuse_missing(options)
    return splits_of(
        options, read_training_sources(options, need_text, streams=True), reader_beside(options, need_text)
    )


def splits_of(options: RunOptions, wholes: Sequence[Dataset], read: Callable[[Source], Dataset]) -> DatasetSplits:
    """From the training sources. `read` gives any other."""
    val = [part_of(source, read, "val", "test") for source in options.val]
    test = None if options.test is None else part_of(options.test, read, "test", "val")
    watch = [part_of(source, read, "test", "val") for source in options.watch]
    skipped = {part.name: part for part in (*wholes, *val, *filter(None, [test]), *watch) if part.skipped}
    division = divide(wholes, 0 if val else options.holdout, test is not None, options.split_version)
    sources = division.sources
    train = union(division.sources)
    if empty := [source.name for source in sources if not source.samples]:
        raise InputError(f"All of {empty[0]} falls into the held-out part. Give --val, or a smaller --holdout.")
    inherited, notes = inherited_by(options)
    if any(source.stream for source in sources) and not val and division.val is not None:
        notes.append(f"Images were held out from the first {HELD_SAMPLES:,} samples of the shards only.")
    val = val or list(filter(None, [division.val]))
    test = test or division.test
    if any(source.stream for source in sources) and (val or test):
        # A leak further on cannot be known beforehand, so such rows are left out when they come.
        is_new = _outside_of(union([*val, *filter(None, [test])]), train, options.split_version)
        sources = [replace(source, stream=source.where(is_new).stream) for source in sources]
    reported = test or (val[0] if val else train.capped(TRAINING_ROWS_SCORED))
    return DatasetSplits(
        sources, train, choosing(val, reported, options), reported, watch, notes, skipped, inherited, options.group
    )


def inherited_by(options: RunOptions) -> tuple[Seen, list[str]]:
    """With notes, which are also warned of."""
    seen, notes = seen_by_all(options.parents)
    if seen.column and options.group is None:
        notes.append(
            f"The start was trained with --group {seen.column}. Without it, relatives of its rows pass as unseen."
        )
    for note in notes:
        console.warn(note)
    return seen, notes


def choosing(val: list[Part], test: Part, options: RunOptions) -> list[Part]:
    """If the first validation set has to report the gain as well, only half of it chooses."""
    if not val or val[0] is not test or options.split_version == 1:
        return val
    return [choosing_half(test), *val[1:]]


def _outside_of(held: Dataset, train: Dataset, split_version: int | None) -> Callable[[Sample], bool]:
    if split_version == 1:
        return lambda sample: not sample.is_among(held.keys)
    groups = {sample.group for sample in held.samples} - {""}
    originals = Originals(*(stacked(list(sketches_of(part.samples).values())) for part in (held, train)))
    return lambda sample: (
        not (sample.is_among(held.keys) or sample.group in groups or originals.has_copy(sample.sketch))
    )


def encoded_part(splits: DatasetSplits, most: int | None) -> DatasetSplits:
    """Each source gives its share of the `most` images."""
    if most is None or most >= (total := len(splits.train.images)):
        return splits
    sources = [part.capped(max(1, len(part.images) * most // total)) for part in splits.sources]
    train = union(sources)
    note = f"Training used {len(train.images):,} of the {total:,} images (--max-encoded). A longer run takes more."
    return replace(splits, sources=sources, train=train, notes=[*splits.notes, note])


def images_within(splits: DatasetSplits, seconds: float, for_all: float) -> int | None:
    """How many of the training images can be encoded in the time; None if all."""
    fraction = min(seconds / for_all, 1.0) if for_all else 1.0
    most = max(FEWEST_ENCODED, min(current_world().gather(int(fraction * len(splits.train.images)))))
    return most if most < len(splits.train.images) else None


def training_sources(options: TrainOptions) -> Sequence[Source]:
    """One for each --weight."""
    sources = options.data if len(options.weight) == len(options.data) else group_sources(options.data)
    options.check_weights(len(sources))
    return sources


def read_training_sources(options: TrainOptions, need_text: bool | None, streams: bool) -> list[Dataset]:
    sources = training_sources(options)
    return [read_training_source(source, options, need_text, len(sources) > 1, streams) for source in sources]


def read_training_source(
    source: Source, options: DataOptions, need_text: bool | None, is_one_of_many: bool, streams: bool
) -> Dataset:
    # The column flags need not fit every source.
    return mostly_usable(read_dataset(source, options, need_text=need_text, secondary=is_one_of_many, streams=streams))


def mostly_usable(whole: Dataset) -> Dataset:
    if len(whole.skipped) > len(whole.samples):
        raise InputError(
            f"{len(whole.skipped):,} rows of {whole.name} are unusable, and only {len(whole.samples):,} usable. "
            f"{describe_first_skipped(whole.skipped)} `diptych check` lists them all."
        )
    return whole
