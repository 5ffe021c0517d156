"""Parts of a corpus. Like the split of images, they depend on content alone."""

from diptych.data.rows import splits_among
from diptych.data.splits.groups import with_keys
from diptych.data.splits.holdout import DEFAULT_FRACTION, FEWEST_FOR_TWO_PARTS, Sides, held_out
from diptych.data.text.corpus import Corpus
from diptych.files import digest

MOST_HELD_OUT = 600  # sentences


def in_hash_order(corpus: Corpus, purpose: str = "cap") -> list[str]:
    return sorted(corpus.inputs, key=lambda key: digest(purpose, key))


def most_inputs(corpus: Corpus, most: int | None, purpose: str = "cap") -> Corpus:
    """A fixed pseudo-random part."""
    if most is None or most >= len(corpus.inputs):
        return corpus
    kept = set(in_hash_order(corpus, purpose)[:most])
    return corpus.where(lambda example: example.key in kept)


def named_corpus_split(corpus: Corpus, split: str) -> Corpus | None:
    """A part of the source's own split. Without one, all is for training."""
    if not splits_among(((example.split, example.sentence) for example in corpus.examples), corpus.name):
        return corpus if split == "train" else None
    name = corpus.name if split == "train" else f"the {split} split of {corpus.name}"
    part = corpus.where(lambda example: (example.split or "train") == split, name)
    return part if part.examples else None


def hold_out(
    corpus: Corpus, fraction: float | None, has_test: bool, version: int
) -> tuple[Corpus | None, Corpus | None]:
    """The validation part and the test part. The captions of one image stay together."""
    val, test = _held_out(corpus, fraction) if version > 1 else _held_out_in_version_1(corpus, fraction)

    def part(keys: set[str], name: str) -> Corpus | None:
        return with_keys(corpus, keys, f"the {name} part of {corpus.name}") if keys else None

    if not (val and test):
        return part(val | test, "held-out"), None
    return part(val, "validation"), None if has_test else part(test - val, "test")


def _held_out(corpus: Corpus, fraction: float | None) -> Sides:
    # A common sentence would chain the images that share it, so it goes with one of them.
    groups: dict[str, str] = {}
    for example in corpus.examples:
        group = example.group or example.key
        groups[example.key] = min(group, groups.get(example.key, group))
    val, test = held_out(groups, fraction, MOST_HELD_OUT)
    return (val, test) if len(val | test) >= FEWEST_FOR_TWO_PARTS else (val | test, set())


def _held_out_in_version_1(corpus: Corpus, fraction: float | None) -> Sides:
    """Stored runs of that version go on with it."""
    units: dict[str, set[str]] = {}
    for example in corpus.examples:
        units.setdefault(example.group or example.key, set()).add(example.key)
    if fraction is None:
        fraction = min(DEFAULT_FRACTION, MOST_HELD_OUT / max(len(corpus.inputs), 1))
    count = min(len(units) - 1, round(fraction * len(units)))
    names = sorted(units, key=lambda name: digest("split", name))[:count]
    held = [units[name] for name in names]
    if len(held) < 2 or sum(map(len, held)) < FEWEST_FOR_TWO_PARTS:
        return set().union(*held), set()
    return set().union(*held[1::2]), set().union(*held[::2])
