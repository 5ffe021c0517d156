"""A classifier's splits. A small set is not divided, since cross-validation can use all of it."""

from collections import Counter
from dataclasses import replace

from diptych import console
from diptych.data.dataset import Dataset, union
from diptych.data.sources.names import group_sources
from diptych.data.splits.parts import reader_beside
from diptych.errors import InputError
from diptych.methods.classifier.config import ClassifierOptions
from diptych.training.splits import DatasetSplits, read_training_source, refuse_missing, splits_of

MOST_CROSS_VALIDATED = 2500  # images
_MULTI_LABEL_FRACTION = 0.15


def read_labelled_splits(options: ClassifierOptions) -> tuple[DatasetSplits, float | None]:
    """With the --holdout that repeats them. Without a test set, the test split is the training data itself."""
    refuse_missing(options)
    sources = group_sources(options.data)
    wholes = [_labelled(read_training_source(source, options, True, len(sources) > 1, False)) for source in sources]
    is_small = sum(len(whole.images) for whole in wholes) <= MOST_CROSS_VALIDATED
    has_test = options.test is not None or any("test" in whole.splits for whole in wholes)
    if is_small and not (has_test or options.val) and any("val" in whole.splits for whole in wholes):
        console.note("Cross-validation chooses the model, so the data's validation split is free to be its test.")
        wholes = list(map(_with_val_as_test, wholes))
        has_test = True
    has_val = bool(options.val) or any("val" in whole.splits for whole in wholes)
    if is_small and not has_val:
        options = options.with_defaults(holdout=0.0)
    read = reader_beside(options, True)
    splits = splits_of(options, wholes, lambda source: _labelled(read(source)))
    if not (has_test or splits.val):
        splits = replace(splits, test=replace(splits.train, name=f"{splits.train.name}, cross-validated"))
    elif splits.val and not has_val:
        splits = _with_every_class(splits, takes_from_test=not has_test)
    return splits, options.holdout


def trained_classes(splits: DatasetSplits) -> list[str]:
    present = {sample.label for sample in splits.train.samples}
    classes = [name for name in splits.train.classes if name in present]
    for part in (splits.test, *splits.val):
        foreign = [sample.label for sample in part.samples if sample.label not in present]
        if 2 * len(foreign) >= len(part.samples):
            raise InputError(
                f"Most labels of {part.name}, such as '{foreign[0]}', are not in the training data. "
                "Spell them alike, or give that set as --watch."
            )
    others = {name for part in (splits.train, splits.test, *splits.val) for name in part.classes} - present
    if others:
        note = (
            f"The model lacks {console.counted(len(others), 'class')} with no training image, such as '{min(others)}'."
        )
        console.warn(note)
        splits.notes.append(note)
    if len(classes) < 2:
        raise InputError(f"{splits.train.name} has one class, '{classes[0]}'. Add images of at least one other.")
    return classes


def count_multi_labelled(dataset: Dataset) -> int:
    counts = Counter(key for key, _ in {(sample.key, sample.label) for sample in dataset.samples})
    return sum(count > 1 for count in counts.values())


def is_multi_label(dataset: Dataset) -> bool:
    """A few images with two labels are more likely filed twice."""
    return count_multi_labelled(dataset) > max(1, _MULTI_LABEL_FRACTION * len(dataset.images))


def _with_val_as_test(dataset: Dataset) -> Dataset:
    return replace(
        dataset, samples=[replace(row, split="test") if row.split == "val" else row for row in dataset.samples]
    )


def _labelled(dataset: Dataset) -> Dataset:
    unlabelled = {row.key for row in dataset.samples} - {row.key for row in dataset.samples if row.label}
    if len(unlabelled) == len(dataset.images):
        raise InputError(f"{dataset.name} has no labels. Name their column with --label-column, or use class folders.")
    if unlabelled:
        console.warn(f"Left out {console.counted(len(unlabelled), 'image')} of {dataset.name} with no label.")
    return dataset.where(lambda sample: bool(sample.label))


def _with_every_class(splits: DatasetSplits, takes_from_test: bool) -> DatasetSplits:
    """A rare class may have fallen wholly into the held-out part. Its images then go back to training."""
    present = {sample.label for sample in splits.train.samples}
    held = [*splits.val, *([splits.test] if takes_from_test else [])]
    keys = {sample.key for part in held for sample in part.samples if sample.label not in present}
    if not keys:
        return splits
    rows = list(dict.fromkeys(sample for part in held for sample in part.samples if sample.key in keys))
    returned = Dataset(splits.train.name, rows, splits.train.classes)
    kept = {id(part): rest for part in held if (rest := part.where(lambda sample: sample.key not in keys)).samples}
    train = replace(union([splits.train, returned]), name=splits.train.name)
    return replace(
        splits,
        sources=[train],
        train=train,
        val=[kept[id(part)] for part in splits.val if id(part) in kept],
        test=kept.get(id(splits.test), splits.test),
    )
