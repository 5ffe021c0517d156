"""A classifier's run in words: its plan, its choice and its notes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from diptych.console import counted
from diptych.methods.classifier.config import ClassifierOptions
from diptych.methods.classifier.folds import ALWAYS_TRAINED, FOLDS
from diptych.methods.classifier.selection import FEWEST_FOR_A_RATE, Classifier
from diptych.models.class_head import NEVER_REJECTS
from diptych.models.runtime import Runtime
from diptych.training.splits import DatasetSplits
from diptych.training.summary import describe_machine, describe_splits


def classifier_plan(
    options: ClassifierOptions, splits: DatasetSplits, classes: Sequence[str], runtime: Runtime, is_nested: bool
) -> dict[str, str]:
    sizes = Counter(label for _, label in {(sample.key, sample.label) for sample in splits.train.samples}).values()
    each = f"{min(sizes):,}" if min(sizes) == max(sizes) else f"{min(sizes):,} to {max(sizes):,}"
    labels = "any number of labels" if options.multi_label else "one label"
    plan = {"Encoder": str(options.encoder), **describe_splits(splits, [])}
    plan["Data"] += ", with a mirrored and a cropped view of each" if options.views else ""
    plan["Classes"] = f"{len(classes):,}, with {each} examples each; an image gets {labels}"
    if not splits.val:
        plan["Validation"] = f"cross-validation in {FOLDS} folds"
    if is_nested:
        plan["Test"] = "a second level of folds around that; the model is then fitted on every image"
    return plan | {"Machine": describe_machine(options, runtime)}


def describe_choice(chosen: Classifier, splits: DatasetSplits) -> str:
    if not chosen.candidates:
        return chosen.mix.name
    where = f"of {splits.val[0].name}" if splits.val else "that cross-validation held out"
    return f"{chosen.mix.name}; on {counted(chosen.validated, 'image')} {where}"


def classifier_result(chosen: Classifier, classes: Sequence[str], options: ClassifierOptions) -> dict[str, Any]:
    heads = [
        {"name": mix.name, "score": round(mix.score, 2), "loss": round(mix.loss, 4), "chosen": mix is chosen.mix}
        for mix in chosen.candidates
    ]
    rate = 0.0 if chosen.least_likeness == NEVER_REJECTS else options.false_rejections
    return {"labels": list(classes), "multi_label": options.multi_label, "heads": heads, "false_rejections": rate}


def classifier_notes(chosen: Classifier, options: ClassifierOptions, folds: Tensor | None) -> list[str]:
    """`folds` are given if the verdict rests on them."""
    notes = []
    if folds is not None and (alone := int((folds == ALWAYS_TRAINED).sum())):
        unit = "a group, or a set of near copies," if options.group else "an image, with any near copies,"
        notes.append(
            f"The scores leave out {counted(alone, 'image')}: {unit} that alone has a class is always trained on."
        )
    if not chosen.candidates:
        notes.append(
            "Too few images could be held out to choose among heads or to calibrate, so take the probabilities "
            f"as rough. Add examples{' from other groups' if options.group else ''}, or give --val."
        )
    if chosen.least_likeness != NEVER_REJECTS and chosen.validated < FEWEST_FOR_A_RATE:
        notes.append(
            "With so few examples, an image gets no label only if it is further from all classes than "
            "they are from each other."
        )
    elif chosen.least_likeness != NEVER_REJECTS:
        notes.append(
            f"An image unlike every class gets no label. Nor will about {100 * options.false_rejections:g}% of those "
            "that are like the training data (--false-rejections)."
        )
    elif options.false_rejections:
        notes.append("There are too few images to tell what is unlike every class, so every image gets a label.")
    return notes
