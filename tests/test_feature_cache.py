import os
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import diptych
from diptych import console
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen import StoreNames
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.errors import InputError
from diptych.files import digest
from diptych.models.image_tower import ImageTower
from tests.runs import EXACT, assert_same_weights, dying_after, loss_and_gradients, make_task, train

NAME = digest("store")


def values(seed, rows=3):
    return np.random.default_rng(seed).normal(size=(rows, 8)).astype(np.float16)


def fill(task, steps, until):
    task.begin_phase(phase := task.phases(steps, 0)[0], 0)
    return task.prepare(until, phase)


def test_two_writers_share_a_store():
    first, second = FeatureCache().store(NAME), FeatureCache().store(NAME)
    for number in range(6):
        (first, second)[number % 2].add({digest(str(number)): values(number, number + 1)})
    reader = FeatureCache().store(NAME)
    for number in range(6):
        np.testing.assert_array_equal(reader.get(digest(str(number))), values(number, number + 1))


@pytest.mark.parametrize("damage", ["flipped byte", "cut values", "cut index"])
def test_damage_is_a_miss_and_mends_itself(damage):
    FeatureCache().store(NAME).add({digest("a"): values(0), digest("b"): values(1)})
    file = FeatureCache().stores()[0] / ("index.bin" if "index" in damage else "values.bin")
    content = file.read_bytes()
    file.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if damage == "flipped byte" else b""))
    store = FeatureCache().store(NAME)
    assert store.get(digest("b")) is None
    store.add({digest("b"): values(1)})
    for key, seed in (("a", 0), ("b", 1)):
        np.testing.assert_array_equal(FeatureCache().store(NAME).get(digest(key)), values(seed))


def test_clearing_spares_other_files_and_never_misleads_a_reader():
    store = FeatureCache().store(NAME)
    store.add({digest("a"): values(0)})
    foreign = Path(os.environ["DIPTYCH_CACHE"], "features-v1-mine")
    foreign.write_text("not ours")
    assert diptych.cache(clear=True)["freed_bytes"] > 0
    assert (diptych.cache()["bytes"], foreign.read_text()) == (0, "not ours")
    FeatureCache().store(NAME).add({digest("b"): values(1)})
    assert store.get(digest("a")) is None


@pytest.mark.parametrize("family", ["clip", "siglip"])
@pytest.mark.parametrize("options", [{"layers": 0, "text_layers": 1}, {"layers": 2, "lock": "text"}], ids=str)
def test_cached_steps_equal_live_ones_and_the_plain_tower(shapes, hf, family, options, monkeypatch):
    def task():
        return make_task(shapes / "train.csv", from_=hf[family], batch_size=16, **options)

    live, cached = loss_and_gradients(task()), task()
    fill(cached, 100, until=0)
    with monkeypatch.context() as patch:
        patch.setattr(ImageTower, "embed", None)  # No image may be computed now.
        torch.testing.assert_close(loss_and_gradients(cached), live, atol=1e-4, rtol=1e-3)
    plain = task()
    for feed in plain.feeds:
        monkeypatch.setattr(feed, "caching_runner", lambda masked: None)
    torch.testing.assert_close(loss_and_gradients(plain), live, atol=0.02, rtol=0.01)


def test_the_key_covers_weights_layer_precision_and_preprocessing(hf):
    def store_of(locked=2, precision="fp32", fit="squash", changed_block=None):
        encoder = diptych.load(hf["siglip"], device="cpu", precision=precision)
        tower = encoder.model.image
        tower.config = tower.config.model_copy(
            update={"preprocess": tower.config.preprocess.model_copy(update={"fit": fit})}
        )
        if changed_block is not None:
            tower.transformer.blocks[changed_block].mlp.up.bias.data[0] += 1e-3
        return StoreNames(encoder.image_runner).of_stages(locked)

    variants = [
        store_of(),
        store_of(locked=1),
        store_of(precision="bf16"),
        store_of(fit="pad"),
        store_of(changed_block=1),
    ]
    assert len(set(variants)) == 5
    assert store_of(changed_block=2) == store_of()


def test_a_full_cache_stops_growing_and_changes_nothing(shapes, hf, tmp_path, monkeypatch, capsys):
    options = {"from_": hf["siglip"], "layers": 1, "epochs": 2}
    train(shapes, tmp_path / "none", feature_cache=False, **options)
    assert diptych.cache()["bytes"] == 0
    monkeypatch.setenv("DIPTYCH_CACHE_GB", "0.00006")
    capped = train(shapes, tmp_path / "capped", **options)
    assert 0 < diptych.cache()["bytes"] <= 60_000
    assert "stops growing" in capsys.readouterr().err
    monkeypatch.delenv("DIPTYCH_CACHE_GB")
    assert train(shapes, tmp_path / "cold", **options)["after"] == capped["after"]
    size = diptych.cache()["bytes"]
    train(shapes, tmp_path / "warm", **options)
    assert diptych.cache()["bytes"] == size
    assert_same_weights(tmp_path / "cold", tmp_path / "warm")


@pytest.mark.parametrize(
    ("options", "steps", "stored"),
    [({}, 9, 72), ({}, 1, 1), ({"mask": 0.5}, 90, 0), ({"flip": True}, 90, 0), ({"text_mask": 0.5}, 90, 72)],
    ids=str,
)
def test_only_images_that_recur_unchanged_are_stored(shapes, hf, options, steps, stored):
    task = make_task(shapes / "train.csv", from_=hf["clip"], layers=1, batch_size=16, **EXACT, **options)
    fill(task, steps, until=task.phases(steps, 0)[0].stop - 1)
    if steps == 1:  # those drawn twice in the one batch
        stored = 16 - len(task.batch(0, task.phases(1, 0)[0]).selection.images)
    assert sum(image.key in task.feeds[0].runner.store for image in task.inventory.images) == stored


def test_the_cache_is_filled_just_ahead_of_the_steps(shapes, hf):
    task = make_task(shapes / "train.csv", from_=hf["clip"], layers=1, batch_size=16)
    assert fill(task, 90, until=1) == 2
    phase, store = task.phases(90, 0)[0], task.feeds[0].runner.store
    used = {image.key for step in range(2) for image in task.batch(step, phase).selection.images}
    assert {image.key for image in task.inventory.images if image.key in store} == used
    assert len(used) < len(task.inventory.images) and task.prepare(20, phase) == 90


def test_a_warm_cache_lets_the_steps_load_ahead_from_the_start(shapes, hf):
    options = {"from_": hf["clip"], "layers": 1, "batch_size": 16}
    assert fill(make_task(shapes / "train.csv", **options), 90, until=20) == 90
    assert fill(make_task(shapes / "train.csv", **options), 90, until=0) == 90


def test_the_fill_tells_its_progress_across_the_steps(shapes, hf, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(console, "_SECONDS_BEFORE_BAR", 0)
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0)
    train(shapes, tmp_path / "run", from_=hf["clip"], layers=1, epochs=2)
    told = capsys.readouterr().err
    assert told.index("Training: 2/") < told.index("Caching frozen features: 72/72 images")


def test_a_partly_filled_cache_is_not_said_to_be_done_early(shapes, hf, monkeypatch):
    fill(make_task(shapes / "train.csv", from_=hf["clip"], batch_size=16, layers=1), 100, 1)
    advances = []
    monkeypatch.setattr(
        console.Meter, "advance", lambda meter, count: advances.append((meter._unit, meter._total, count))
    )
    fill(make_task(shapes / "train.csv", from_=hf["clip"], batch_size=16, layers=1, seed=1), 100, 99)
    totals, counts = zip(*((total, count) for unit, total, count in advances if unit == "images"), strict=True)
    assert sum(counts) == totals[0] < 72


@pytest.mark.parametrize("is_cleared", [False, True])
def test_a_run_that_dies_while_the_cache_fills_ends_as_an_unbroken_one(shapes, hf, tmp_path, is_cleared):
    options = {"from_": hf["clip"], "layers": 1, "epochs": 2, "save_every": 1}
    train(shapes, tmp_path / "unbroken", **options)
    diptych.cache(clear=True)
    with dying_after(2):
        train(shapes, tmp_path / "broken", **options)
    diptych.cache(clear=is_cleared)
    train(shapes, tmp_path / "broken", **options)
    assert_same_weights(tmp_path / "unbroken", tmp_path / "broken")


def test_a_released_encoder_comes_back_only_for_what_the_cache_lacks(hf):
    names = ["clip", "siglip", "clip"]
    frozen = FrozenEncoder(diptych.load(hf[names.pop()]), FeatureCache(), lambda: diptych.load(hf[names.pop()]))
    known, weights = frozen.embed_texts(["a released bar"]), weakref.ref(frozen.encoder.model)
    frozen.release()
    np.testing.assert_array_equal(frozen.embed_texts(["a released bar"]), known)
    assert weights() is None and len(names) == 2
    with pytest.raises(InputError, match="have changed"):
        frozen.embed_texts(["a released disc"])
    expected = diptych.load(hf["clip"]).embed_texts(["a released disc"])
    np.testing.assert_allclose(frozen.embed_texts(["a released disc"]), expected, atol=1e-2)
