"""The held-out split. It depends on content alone: not on the seed, the row order or the command."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from diptych.data.dataset import Dataset, Sample
from diptych.errors import InputError
from diptych.files import digest

DEFAULT_SHARE = 0.2
MOST_HELD_OUT = 2000  # pictures; more would cost time without making the verdict much surer
FEWEST_PER_SIDE = 2  # one picture has nothing to be ranked against
FEWEST_FOR_TWO_PARTS = 20  # held-out pictures; below this, one part both chooses and reports


@dataclass(frozen=True)
class Split:
    """`test` is None where the held-out part is too small to divide, and `val` too where there is none."""

    trains_on: Callable[[Sample], bool]  # also holds for samples that are streamed later
    val: Dataset | None
    test: Dataset | None


def split_dataset(dataset: Dataset, share: float | None = None, has_test: bool = False) -> Split:
    """Hold out `share` of the pictures. Copies of a picture, and the rows of a group, stay together.

    If the run `has_test` data from elsewhere, the test part is trained on.
    """
    held = _held_units(dataset, share)
    if not held:
        return Split(lambda _: True, None, None)

    def part(units: list[list[str]], name: str) -> Dataset:
        return dataset.with_pictures((key for unit in units for key in unit), f"{name} of {dataset.name}")

    val, test = part(held[1::2], "the validation part"), part(held[::2], "the test part")
    if sum(map(len, held)) < FEWEST_FOR_TWO_PARTS or min(len(val.pictures), len(test.pictures)) < FEWEST_PER_SIDE:
        val = part(held, "the held-out part")
        return Split(_outside(val), val, None)
    return Split(_outside(val), val, None) if has_test else Split(_outside(val, test), val, test)


def own_part(dataset: Dataset, *wanted: str) -> Dataset:
    """The first of the `wanted` parts that a source has. One without a split of its own comes back whole."""
    if not dataset.splits:
        return dataset
    for split in wanted:
        if split in dataset.splits:
            name = dataset.name if split == "train" else f"the {split} split of {dataset.name}"
            return dataset.where(lambda sample: (sample.split or "train") == split, name)  # noqa: B023
    raise InputError(f"{dataset.name} has no {wanted[0]} split, only {' and '.join(sorted(dataset.splits))}.")


def _outside(*parts: Dataset) -> Callable[[Sample], bool]:
    keys = {picture.key for part in parts for picture in part.pictures}
    groups = {sample.group for part in parts for sample in part.samples} - {""}
    return lambda sample: sample.picture.key not in keys and sample.group not in groups


def _held_units(dataset: Dataset, share: float | None) -> list[list[str]]:
    total = len(dataset.pictures)
    wanted = min(round(total * DEFAULT_SHARE), MOST_HELD_OUT) if share is None else round(total * share)
    wanted = 0 if share == 0 else max(wanted, FEWEST_PER_SIDE)
    held: list[list[str]] = []
    count = 0
    for unit in _units_in_hash_order(dataset) if wanted else ():
        if count >= wanted:
            break
        # A group that would take most of the data stays in training.
        if count + len(unit) <= min(total - FEWEST_PER_SIDE, max(total // 2, wanted)):
            held.append(unit)
            count += len(unit)
    return held if count >= FEWEST_PER_SIDE else []


def _units_in_hash_order(dataset: Dataset) -> list[list[str]]:
    """Picture keys that must stay together. A picture in two groups joins them."""
    leader: dict[str, str] = {}

    def find(key: str) -> str:
        while leader.setdefault(key, key) != key:
            leader[key] = leader[leader[key]]
            key = leader[key]
        return key

    for sample in dataset.samples:
        if sample.group:
            # The mark sorts before every hash, so a unit is known by a group's name, not by a picture.
            first, second = sorted((find(f"#{sample.group}"), find(sample.picture.key)))
            leader[second] = first
    units = defaultdict(list)
    for picture in dataset.pictures:
        units[find(picture.key)].append(picture.key)
    return [units[name] for name in sorted(units, key=lambda name: digest("split", name))]
