"""The sets of a run: what is trained on, what chooses the checkpoint, and what proves the gain."""

from dataclasses import dataclass, replace

from diptych import console
from diptych.data.dataset import Dataset, count_shared_pictures, read_dataset
from diptych.data.split import split_dataset
from diptych.engine.config import TrainOptions
from diptych.engine.recipes import split_cap
from diptych.errors import InputError
from diptych.files import digest

_TRAINING_PICTURES_SCORED = 500


@dataclass(frozen=True)
class RunSets:
    train: Dataset
    val: list[Dataset]  # the first chooses the checkpoint
    proof: Dataset  # the gain is reported on this
    watch: list[Dataset]
    is_held_out: bool  # False if the proof is a part of the training data
    notes: list[str]  # what a reader of the scores must know
    skipped: dict[str, Dataset]  # the sources that had unusable rows, by name

    @property
    def scored(self) -> list[Dataset]:
        """Each set once, the proof first."""
        return [self.proof, *(one for one in self.val if one is not self.proof), *self.watch]

    def fingerprints(self) -> dict[str, str]:
        def of(sets: list[Dataset]) -> str:
            return digest(*(one.fingerprint for one in sets))

        return {
            "the training data": self.train.fingerprint,
            "the validation data": of(self.val),
            "the test data": self.proof.fingerprint,
            "the --watch data": of(self.watch),
        }


def read_sets(options: TrainOptions) -> RunSets:
    assert options.data is not None
    # A mistyped path should not wait for the training data to be checked.
    for source in (*options.val, *options.watch, *filter(None, [options.test])):
        if not split_cap(source)[0].exists():
            raise InputError(f"There is no file or folder at {source}.")
    whole = read_dataset(options.data, options)
    if len(whole.skipped) > len(whole.samples):
        raise InputError(
            f"{len(whole.skipped):,} rows of {options.data} are unusable, and only {len(whole.samples):,} usable. "
            "`diptych check` lists the reasons. Mend or remove those rows."
        )
    val = [_read_other(source, options) for source in options.val]
    test = None if options.test is None else _read_other(options.test, options)
    watch = [_read_other(source, options) for source in options.watch]
    given = [whole, *val, *filter(None, [test]), *watch]
    train = whole
    if not val:
        split = split_dataset(whole, options.holdout)
        train, val = split.train, [split.val] if split.val else []
        if test is not None and split.test is not None:
            # With a test set of its own, the run needs only the validation part.
            unused = {picture.key for picture in (*split.train.pictures, *split.test.pictures)}
            train = whole.with_pictures(unused, whole.name)
        test = test or split.test
    proof = test or (val[0] if val else train.capped(_TRAINING_PICTURES_SCORED))
    notes = [leak for other in (*val, *filter(None, [test])) for leak in _leaks(train, other)]
    for note in notes:
        console.warn(note)
    if test is None and val:
        notes.append(
            "One set both chose the checkpoint and measured the gain, which flatters the gain a little. "
            "Pass --test for a separate one."
        )
    skipped = {one.name: one for one in given if one.skipped}
    return RunSets(train, val, proof, watch, bool(test or val), notes, skipped)


def _read_other(source: str, options: TrainOptions) -> Dataset:
    path, cap = split_cap(source)
    return replace(read_dataset(path, options, secondary=True).capped(cap), name=source)


def _leaks(train: Dataset, other: Dataset) -> list[str]:
    notes = []
    if shared := count_shared_pictures(train, other):
        notes.append(
            f"{shared:,} of the {len(other.pictures):,} pictures in {other.name} are also in the training data, "
            "which flatters its scores."
        )
    if groups := ({row.group for row in train.samples} & {row.group for row in other.samples}) - {""}:
        notes.append(f"{other.name} shares {console.counted(len(groups), 'group')} with the training data.")
    return notes
