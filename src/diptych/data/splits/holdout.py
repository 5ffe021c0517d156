"""The held-out split. It depends on content alone: not on the seed, the row order or the command.

A unit's hash says whether it is held out, and on which side. New rows therefore move no unit between the sides.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from diptych.data.dataset import Dataset, Sample
from diptych.data.splits.groups import Part, copies_among, rows_of, units_of, with_keys
from diptych.errors import InputError
from diptych.files import digest

SPLIT_VERSION = 2
DEFAULT_FRACTION = 0.2
MOST_HELD_OUT = 2000  # images; more would cost time without making the verdict much surer
FEWEST_PER_SIDE = 2  # one image has nothing to be ranked against
FEWEST_FOR_TWO_PARTS = 20  # held-out images; below this, there is one part
FEWEST_TO_JUDGE = 20  # images; fewer give no honest interval
FEWEST_UNITS_TO_JUDGE = 8  # among those images

Sides = tuple[set[str], set[str]]  # the keys of the validation part, and of the test part


@dataclass(frozen=True)
class Split:
    """`test` is None where the held-out part is too small to divide, and `val` too where there is none."""

    trains_on: Callable[[Sample], bool]  # also holds for samples that are streamed later
    val: Dataset | None
    test: Dataset | None


def split_dataset(dataset: Dataset, fraction: float | None, has_test: bool, version: int) -> Split:
    """Hold out about a `fraction` of the images. If the run `has_test` data of its own, the test part is trained on."""
    units = units_of(dataset.samples, copies_among(dataset.samples) if version > 1 else {})
    val, test = held_out(units, fraction, MOST_HELD_OUT) if version > 1 else _held_out_in_version_1(units, fraction)
    if len(val | test) < FEWEST_PER_SIDE:
        return Split(lambda _: True, None, None)
    if len(val | test) < FEWEST_FOR_TWO_PARTS or min(len(val), len(test)) < FEWEST_PER_SIDE:
        both = dataset.with_images(val | test, f"the held-out part of {dataset.name}")
        return Split(_outside(both), both, None)
    val_part = dataset.with_images(val, f"the validation part of {dataset.name}")
    if has_test:
        return Split(_outside(val_part), val_part, None)
    test_part = dataset.with_images(test, f"the test part of {dataset.name}")
    return Split(_outside(val_part, test_part), val_part, test_part)


def held_out(units: Mapping[str, str], fraction: float | None, most: int) -> Sides:
    """`units` names each key's unit. Without a `fraction`, about `most` keys at most are held out."""
    sizes = Counter(units.values())
    total = len(units)
    if fraction is None:
        fraction = min(DEFAULT_FRACTION, most / max(total, 1))
    else:
        most = total
    wanted = max(round(total * fraction), FEWEST_PER_SIDE)
    # Chance must not leave a side too small to judge by, so a small one is filled up in the order of the hashes.
    fewest = min(wanted / 2, FEWEST_TO_JUDGE)
    fewest_units = min(round(len(sizes) * fraction) / 2, FEWEST_UNITS_TO_JUDGE)
    sides: Sides = set(), set()
    counts = [0, 0]
    for key, name in sorted((digest("split", name), name) for name in sizes):
        side = int(key[-1], 16) % 2
        if wanted < FEWEST_FOR_TWO_PARTS:
            is_due = sum(counts) < wanted
        else:
            is_drawn = wanted > 2 * fewest and int(key[:12], 16) < fraction * 16**12 and counts[side] < most / 2
            is_due = is_drawn or counts[side] < fewest or len(sides[side]) < fewest_units
        if is_due and _leaves_enough(sum(counts) + sizes[name], wanted, total):
            sides[side].add(name)
            counts[side] += sizes[name]
    return _keys_of(units, sides[0]), _keys_of(units, sides[1])


def choosing_half(part: Part) -> Part:
    """Of a split that has to both choose and report. It stays whole if the rest would be too small to judge by."""
    units = units_of(rows_of(part), copies_among(rows_of(part)))
    sizes = Counter(units.values())
    count = 0
    for name in sorted(sizes, key=lambda name: digest("half", name)):
        if count + sizes[name] <= len(units) // 2:
            count += sizes.pop(name)
    if count < FEWEST_PER_SIDE or sizes.total() < FEWEST_TO_JUDGE or len(sizes) < FEWEST_UNITS_TO_JUDGE:
        return part
    return with_keys(part, units.keys() - _keys_of(units, set(sizes)), f"one half of {part.name}")


def named_split(dataset: Dataset, *wanted: str) -> Dataset:
    """The first of the `wanted` parts that a source has. One without a split of its own comes back whole."""
    if not dataset.splits:
        return dataset
    for split in wanted:
        if split in dataset.splits:
            name = dataset.name if split == "train" else f"the {split} split of {dataset.name}"
            return dataset.where(lambda sample: (sample.split or "train") == split, name)  # noqa: B023
    raise InputError(f"{dataset.name} has no {wanted[0]} split, only {' and '.join(sorted(dataset.splits))}.")


def refuse_held_out_sources(splits: Mapping[str, set[str]]) -> None:
    """`splits` has the values of each training source's split column. Together they can divide what none does alone."""
    if not any("train" in values for values in splits.values()):
        return
    for name, values in splits.items():
        if values in ({"val"}, {"test"}):
            raise InputError(f"Every row of {name} is in the {min(values)} split. Give it as --{min(values)}.")


def _outside(*parts: Dataset) -> Callable[[Sample], bool]:
    keys = {image.key for part in parts for image in part.images}
    groups = {sample.group for part in parts for sample in part.samples} - {""}
    return lambda sample: sample.image.key not in keys and sample.group not in groups


def _leaves_enough(held: int, wanted: int, total: int) -> bool:
    """A group that would take most of the data stays in training."""
    return held <= min(total - FEWEST_PER_SIDE, max(total // 2, wanted))


def _keys_of(units: Mapping[str, str], names: set[str]) -> set[str]:
    return {key for key, name in units.items() if name in names}


def _held_out_in_version_1(units: Mapping[str, str], fraction: float | None) -> Sides:
    """Stored runs of that version go on with it. It dealt units to the sides in turns."""
    sizes = Counter(units.values())
    total = len(units)
    wanted = min(round(total * DEFAULT_FRACTION), MOST_HELD_OUT) if fraction is None else round(total * fraction)
    wanted = max(wanted, FEWEST_PER_SIDE)
    held = list[str]()
    count = 0
    for name in sorted(sizes, key=lambda name: digest("split", name)):
        if count < wanted and _leaves_enough(count + sizes[name], wanted, total):
            held.append(name)
            count += sizes[name]
    return _keys_of(units, set(held[1::2])), _keys_of(units, set(held[::2]))
