"""Dividing images into folds, so that near copies and groups stay whole and each class is spread evenly."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from diptych.files import digest
from diptych.methods.classifier.examples import Examples

FOLDS = 5
ALWAYS_TRAINED = -1


def deal_folds(examples: Examples, units: Sequence[str], seed: int) -> Tensor:
    """[N] each image's fold. `units` name what has to stay together.

    A unit that alone has a class is never held out, since no fit without it could know that class.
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
    # With several labels, the image's other ones are still worth scoring.
    fewest = 1 if examples.is_multi_label else 2
    dealt = [unit for unit, (count, _) in rarest.items() if count >= fewest]
    folds = [ALWAYS_TRAINED] * len(units)
    for turn, unit in enumerate(sorted(dealt, key=lambda unit: (rarest[unit], digest("fold", str(seed), unit)))):
        for row in members[unit]:
            folds[row] = turn % FOLDS
    return torch.tensor(folds)
