"""Several captions of an image in one batch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from diptych import InputError
from diptych.data.sampling.order import BundledShuffle
from tests.pictures import write_noise_pairs
from tests.runs import make_task, train


@given(st.lists(st.integers(0, 9), min_size=1, max_size=60), st.integers(1, 7), st.integers(0, 3))
def test_an_epoch_has_each_row_once_and_an_owners_rows_in_bundles(owners, most, epoch):
    owners = np.array(owners)
    rows = BundledShuffle(owners, most, [0]).between(epoch * len(owners), (epoch + 1) * len(owners))
    assert sorted(rows) == list(range(len(owners)))
    stretches = 1 + np.count_nonzero(np.diff(owners[rows]))
    assert stretches <= sum(-(-np.bincount(owners) // most))


def test_bundles_are_drawn_anew_in_each_epoch():
    order = BundledShuffle(np.arange(400) // 4, 2, [0])
    first, second = ({frozenset(pair) for pair in epoch} for epoch in order.between(0, 800).reshape(2, 200, 2).tolist())
    assert 30 < len(first & second) < 100  # a third, by chance


def test_an_image_is_embedded_once_for_its_captions(shapes):
    def images_in_a_batch(**options):
        task = make_task(shapes / "train.csv", arch="tiny", batch_size=24, **options)
        selection = task.batch(0, task.phases(9, 0)[0]).selection
        assert len(selection.pairs) == 24
        return len(selection.images)

    assert images_in_a_batch(captions_per_image=2) == 12 < images_in_a_batch(captions_per_image=1)


def test_it_is_refused_where_each_image_has_one_row(shapes, tmp_path):
    with pytest.raises(InputError, match="has several rows"):
        train(shapes, tmp_path / "run", data=write_noise_pairs(tmp_path / "single", 8), captions_per_image=2)
