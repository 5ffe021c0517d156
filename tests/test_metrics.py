import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, top_k_accuracy_score

from diptych.data.dataset import Dataset, Sample
from diptych.data.media.images import ImageRef
from diptych.evaluation.baseline import CommonestTexts
from diptych.evaluation.matching import score_matching
from diptych.metrics.bootstrap import Tally, compare
from diptych.metrics.calibration import best_f1_threshold, best_softmax_scale
from diptych.metrics.ranks import best_ranks


class Lookup:
    """A model whose embeddings are given."""

    def __init__(self, **embeddings):
        self.embeddings = embeddings

    def embed_texts(self, texts):
        rows = np.array([self.embeddings[text] for text in texts], dtype=np.float32)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    def embed_images(self, images):
        return self.embed_texts(image.key for image in images)


def dataset(rows, field="caption", classes=()):
    return Dataset("set", [Sample(ImageRef(key, None, key), **{field: text}) for key, text in rows], list(classes))


@given(seed=st.integers(0, 10**6), block_rows=st.sampled_from([None, 1, 4]))
def test_ranks_equal_brute_force_with_ties_counted_against(seed, block_rows):
    random = np.random.default_rng(seed)
    queries, candidates = (random.integers(-1, 2, (count, 3)).astype(np.float32) for count in (9, 7))
    true = random.random((9, 7)) < 0.25
    true[np.arange(9), random.integers(7, size=9)] = True
    scores = queries @ candidates.T
    expected = [1 + (row[~is_true] >= row[is_true].max()).sum() for row, is_true in zip(scores, true, strict=True)]
    assert best_ranks(queries, candidates, random.permutation(np.argwhere(true)), block_rows).tolist() == expected


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_a_useless_model_ranks_last(value):
    embeddings = np.full((12, 4), value, dtype=np.float32)
    assert set(best_ranks(embeddings, embeddings, np.stack([np.arange(12)] * 2, axis=1))) == {12}


def test_the_two_protocols_differ_on_shared_captions():
    model = Lookup(A=[1, 0], B=[1, 0.2], C=[0, 1], field=[1, 0], sea=[0, 1])
    rows = dataset([("A", "field"), ("B", "field"), ("C", "sea")])
    any_match, own = (score_matching(model, rows, [], protocol).values for protocol in ("any-match", "own-image"))
    assert (any_match["texts"], any_match["text_to_image_r1"], any_match["image_to_text_r1"]) == (2, 100, 100)
    assert (own["texts"], own["text_to_image_r1"], own["image_to_text_r1"]) == (3, 66.67, 33.33)
    assert (own["text_to_image_mean_rank"], own["image_to_text_median_rank"]) == (1.33, 2)


def test_zero_shot_equals_scikit_learn_and_counts_each_image_once():
    random = np.random.default_rng(0)
    classes, truth = [f"c{number}" for number in range(9)], random.integers(9, size=60)
    names = [*(f"p{number}" for number in range(60)), *classes, *(f"a {name}" for name in classes)]
    model = Lookup(**{name: random.normal(size=5) for name in names})
    rows = [(f"p{number}", classes[label]) for number, label in enumerate(truth)]
    values = score_matching(model, dataset(rows + rows[:20], "label", classes), ["{}", "a {}"]).values
    means = model.embed_texts(classes) + model.embed_texts(names[69:])
    scores = model.embed_texts(names[:60]) @ (means / np.linalg.norm(means, axis=1, keepdims=True)).T
    for depth in (1, 5):
        assert values[f"top{depth}"] == pytest.approx(100 * top_k_accuracy_score(truth, scores, k=depth), abs=0.01)


def test_the_baseline_answers_with_the_commonest_class():
    labels = ["dog"] * 30 + ["cat"] * 15 + ["bird"] * 5
    rows = dataset([(f"p{number}", label) for number, label in enumerate(labels)], "label", ["bird", "cat", "dog"])
    assert score_matching(CommonestTexts(labels), rows, ["{}"]).values["top1"] == 60


def test_the_fitted_scale_recovers_the_true_one():
    random = np.random.default_rng(0)
    queries, candidates = random.normal(size=(3000, 4)).astype(np.float32) / 10, np.eye(4, dtype=np.float32)
    answers = (16 * queries + random.gumbel(size=queries.shape)).argmax(axis=1)
    assert best_softmax_scale(queries, candidates, np.stack([np.arange(3000), answers], axis=1)) == pytest.approx(16)


def test_the_bootstrap_is_paired_and_as_wide_as_theory_says():
    before = (np.arange(400) % 2).astype(float)[None]
    after = before.copy()
    after[0, :40] = 1
    change = compare(Tally(before, np.ones((1, 400))), Tally(after, np.ones((1, 400))), np.arange(400))
    assert (change.before.value, change.after.value, change.gain.value) == (50, 55, 5)
    assert change.before.high - 50 == pytest.approx(196 * (0.25 / 400) ** 0.5, abs=0.5)
    assert change.gain.high - 5 == pytest.approx(196 * (0.05 * 0.95 / 400) ** 0.5, abs=0.4)


@given(seed=st.integers(0, 10**6))
def test_the_fitted_threshold_has_the_best_f1(seed):
    random = np.random.default_rng(seed)
    scores, is_true = random.integers(0, 6, 15) / 5, np.append(random.random(14) < 0.4, True)
    best = max(f1_score(is_true, scores >= threshold) for threshold in set(scores))
    assert f1_score(is_true, scores >= best_f1_threshold(scores, is_true)) == pytest.approx(best)
