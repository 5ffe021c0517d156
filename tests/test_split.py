"""The held-out split, the order of rows, and the demo's concepts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from diptych.commands.emoji.images import concept_of, list_emoji
from diptych.data.dataset import Dataset, Sample
from diptych.data.media.images import ImageRef
from diptych.data.sampling.order import Pace, Shuffle
from diptych.data.splits.corpus_holdout import hold_out
from diptych.data.splits.holdout import SPLIT_VERSION
from diptych.data.text.corpus import Corpus, Example
from diptych.training.splits import divide


def dataset(rows):
    return Dataset("set", [Sample(ImageRef("", None, f"key{key}"), "text", group=group) for key, group in rows])


def split_dataset(whole, share=None):
    return divide([whole], share, False, None)


def parts_of(split):
    return [part for part in (*split.sources, split.val, split.test) if part is not None]


def keys_of(split):
    return [{image.key for image in part.images} for part in parts_of(split)]


@given(st.lists(st.tuples(st.integers(0, 300), st.sampled_from(["", *map(str, range(150))])), min_size=1, max_size=200))
def test_no_image_or_group_is_on_two_sides_and_order_is_irrelevant(rows):
    split = split_dataset(dataset(rows), 0.4)
    assert sum(len(part.samples) for part in parts_of(split)) == len(rows)
    assert sum(map(len, keys_of(split))) == len({key for key, _ in rows})
    groups = [{sample.group for sample in part.samples} - {""} for part in parts_of(split)]
    assert sum(map(len, groups)) == len(set().union(*groups))
    assert keys_of(split_dataset(dataset(rows[::-1]), 0.4)) == keys_of(split)


@pytest.mark.parametrize(
    ("images", "sizes"),
    [(3, [3]), (6, [4, 2]), (50, [40, 10]), (200, [160, 20, 20]), (500, [404, 44, 52]), (20_000, [18_046, 954, 1000])],
)
def test_sizes(images, sizes):
    assert list(map(len, keys_of(split_dataset(dataset((key, "") for key in range(images)))))) == sizes


@given(first=st.integers(0, 10**6), count=st.integers(100, 1200), added=st.integers(1, 100), size=st.integers(1, 3))
def test_new_rows_move_no_image_between_validation_and_test(first, count, added, size):
    rows = [(key, str(key // size)) for key in range(first, first + count + added)]
    (train, val, test), (new_train, new_val, new_test) = (
        keys_of(split_dataset(dataset(one))) for one in (rows[:count], rows)
    )
    assert not (val & new_test or test & new_val)
    if count >= 800:
        assert train <= new_train and val <= new_val and test <= new_test


def test_new_sentences_move_none():
    def parts(count):
        corpus = Corpus("corpus", [Example(f"text {number}", {"en": "text"}) for number in range(count)])
        return [part.inputs.keys() for part in hold_out(corpus, None, False, SPLIT_VERSION)]

    assert all(80 < len(old) < 120 and old <= new for old, new in zip(parts(1000), parts(1010), strict=True))


@given(rows=st.integers(2, 300), batch_size=st.integers(2, 400), epoch=st.integers(0, 3))
def test_an_epoch_visits_each_row_once_and_no_batch_has_one_row(rows, batch_size, epoch):
    order, shuffle = Pace(rows, batch_size), Shuffle(rows, [0])
    steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    batches = [shuffle.between(order.samples_in(step), order.samples_in(step + 1)) for step in steps]
    assert sorted(np.concatenate(batches)) == list(range(rows))
    assert all(2 <= len(batch) <= max(batch_size, 3) for batch in batches)
    assert order.steps_for(3 * rows) == 3 * order.steps_per_epoch


def test_epochs_and_seeds_differ_in_order():
    orders = [Shuffle(50, [seed]).between(50 * step, 50 * step + 50).tolist() for seed in (0, 1) for step in (0, 1)]
    assert len(set(map(tuple, orders))) == 4


@pytest.mark.parametrize(
    "names",
    [
        ["man running dark skin tone", "woman running facing right", "person running medium-light skin tone"],
        ["kiss woman man light skin tone dark skin tone", "kiss", "kiss man man"],
        ["mermaid", "merman light skin tone", "merperson"],
        ["woman and man holding hands", "people holding hands", "men holding hands"],
        ["old man", "older person", "old woman"],
        ["prince", "princess", "person with crown"],
    ],
)
def test_tones_and_genders_of_an_emoji_are_one_concept(names):
    assert len(set(map(concept_of, names))) == 1


def test_the_emoji_set_has_many_concepts_on_each_side():
    emoji = list_emoji()
    concepts = [{one.concept for one in emoji if one.part == part} for part in ("train", "val", "test")]
    assert min(map(len, concepts)) > 250
    assert sum(map(len, concepts)) == len(set().union(*concepts))
