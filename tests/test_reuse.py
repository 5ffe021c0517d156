"""What the feature cache holds is not embedded again."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import diptych
from diptych.models.image_tower import ImageTower
from diptych.models.text_tower import TextTower
from tests.runs import EXACT, scores_of, train


@contextmanager
def embedding_nothing(*towers):
    failure = mock.Mock(side_effect=AssertionError("embedded again"))
    for_texts = failure if TextTower in towers else TextTower.embed
    with mock.patch.object(ImageTower, "embed", failure), mock.patch.object(TextTower, "embed", for_texts):
        yield


@pytest.mark.parametrize("layers", [1, "all", "shrink"])
def test_a_run_is_scored_on_its_test_images_from_the_cache(shapes, trained, tmp_path, layers):
    test = shapes / "test.csv"
    if layers == "shrink":
        result = diptych.shrink(trained["model"], shapes / "train.csv", test=test, out=tmp_path / "run", **EXACT)
    else:
        result = train(shapes, tmp_path / "run", from_=trained["model"], layers=layers, test=test)
    with embedding_nothing(TextTower):
        assert scores_of(result["model"], test) == result["after"]


def test_the_locked_layers_of_a_run_serve_its_model_and_its_base(shapes, trained, tmp_path, monkeypatch):
    tuned = train(shapes, tmp_path / "run", from_=trained["model"], layers=1, epochs=3, holdout=0, val=None)["model"]
    for number, model in enumerate((tuned, trained["model"])):
        with embedding_nothing():
            diptych.embed(model, shapes / "train.csv", image=True, out=tmp_path / f"cached{number}.npy", **EXACT)
    monkeypatch.setenv("DIPTYCH_CACHE", str(tmp_path / "empty"))
    diptych.embed(tuned, shapes / "train.csv", image=True, out=tmp_path / "live.npy", **EXACT)
    np.testing.assert_allclose(np.load(tmp_path / "cached0.npy"), np.load(tmp_path / "live.npy"), atol=2e-3)
    assert not diptych.cache()["bytes"]


def test_scoring_fills_the_cache_for_every_command_without_changing_a_bit(shapes, trained, tmp_path):
    model, test = trained["model"], shapes / "test.csv"
    diptych.embed(model, test, image=True, out=tmp_path / "live.npy", **EXACT)
    first = diptych.classify(model, test, labels="disc,bar", **EXACT)
    with embedding_nothing():
        assert diptych.classify(model, test, labels="disc,bar", **EXACT) == first
        scores_of(model, test)
        diptych.embed(model, test, image=True, out=tmp_path / "cached.npy", **EXACT)
        assert diptych.index(model, test, out=tmp_path / "index", **EXACT)["images"]
    assert np.array_equal(np.load(tmp_path / "live.npy"), np.load(tmp_path / "cached.npy"))


def test_other_weights_and_another_precision_miss(shapes, trained, tmp_path):
    test = shapes / "test.csv"
    scores_of(trained["model"], test)
    other = train(shapes, tmp_path / "run", from_=trained["model"], layers="all", feature_cache=False)["model"]
    for model, precision in ((other, "fp32"), (trained["model"], "bf16")):
        with embedding_nothing(), pytest.raises(AssertionError, match="embedded again"):
            scores_of(model, test, precision=precision)
