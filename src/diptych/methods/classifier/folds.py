"""Dividing images into folds, so that near copies and groups stay whole and each class is spread evenly."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from diptych.files import digest
from diptych.methods.classifier.examples import Examples

FOLDS = 5
ALWAYS_TRAINED = -1


def deal_folds(examples: Examples, units: Sequence[str], seed: int, keeps_classes: bool = True) -> Tensor:
    """[N] each image's fold. `units` name what has to stay together.

    With `keeps_classes`, a unit that alone has a class is never held out, since no fit without it could know it.
    """
    members: defaultdict[str, list[int]] = defaultdict(list)
    owners: defaultdict[int, set[str]] = defaultdict(set)
    classes: defaultdict[str, set[int]] = defaultdict(set)
    for row, (unit, labels) in enumerate(zip(units, examples.labels.tolist(), strict=True)):
        members[unit].append(row)
        for label in set(labels) - {examples.classes}:
            owners[label].add(unit)
            classes[unit].add(label)
    rarest = {unit: min((len(owners[label]), label) for label in labels) for unit, labels in classes.items()}
    dealt = [unit for unit, (count, _) in rarest.items() if count > 1 or not keeps_classes]
    folds = [ALWAYS_TRAINED] * len(units)
    for turn, unit in enumerate(sorted(dealt, key=lambda unit: (rarest[unit], digest("fold", str(seed), unit)))):
        for row in members[unit]:
            folds[row] = turn % FOLDS
    return torch.tensor(folds)
