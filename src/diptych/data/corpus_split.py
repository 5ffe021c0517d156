"""Parts of a corpus. Like the split of pictures, they depend on content alone."""

from diptych.data.corpus import Corpus
from diptych.data.split import DEFAULT_SHARE, FEWEST_FOR_TWO_PARTS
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


def own_sentences(corpus: Corpus, split: str) -> Corpus | None:
    """A part of the source's own split. Without one, all is for training."""
    if len({example.split for example in corpus.examples} - {""}) < 2:
        return corpus if split == "train" else None
    name = corpus.name if split == "train" else f"the {split} split of {corpus.name}"
    part = corpus.where(lambda example: (example.split or "train") == split, name)
    return part if part.examples else None


def hold_out(corpus: Corpus, share: float | None, has_test: bool) -> tuple[Corpus | None, Corpus | None]:
    """The validation part and the test part. The captions of one picture stay together."""
    units: dict[str, set[str]] = {}
    for example in corpus.examples:
        units.setdefault(example.group or example.key, set()).add(example.key)
    share = min(DEFAULT_SHARE, MOST_HELD_OUT / max(len(corpus.inputs), 1)) if share is None else share
    names = sorted(units, key=lambda name: digest("split", name))[: min(len(units) - 1, round(share * len(units)))]
    held = [units[name] for name in names]

    def part(keys: set[str], name: str) -> Corpus | None:
        examples = [example for example in corpus.examples if example.key in keys]
        return Corpus(f"the {name} part of {corpus.name}", examples) if examples else None

    if len(held) < 2 or sum(map(len, held)) < FEWEST_FOR_TWO_PARTS:
        return part(set().union(*held), "held-out"), None
    val = set().union(*held[1::2])
    return part(val, "validation"), None if has_test else part(set().union(*held[::2]) - val, "test")
