"""Frozen blocks in int8, from one product to every command."""

import json
import tomllib
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import diptych
from diptych import InputError
from diptych.models import int8_products
from diptych.models.int8_layers import CalibratedLinear, PerTokenLinear, Spread
from diptych.models.int8_products import Int8Matrix, quantise_rows
from diptych.models.int8_weights import packed, round_in_place, unpacked
from tests.runs import EXACT, assert_same_weights, dying_after, scores_of, train

pytestmark = pytest.mark.skipif(not int8_products.is_offered(), reason="needs an x86 CPU")
TEXTS = ["a red disc", "a", "a green bar that is rather long", "a blue bar", "black"]
AUTO = {"device": "cpu", "precision": "auto"}


@pytest.fixture
def wide(monkeypatch):
    """By default, only wide models compute in int8."""
    monkeypatch.setattr("diptych.models.encoder.NARROWEST_FOR_INT8", 0)
    monkeypatch.setattr("diptych.models.runtime._cpu_has_bf16", lambda: False)


def images_of(shapes):
    return sorted(shapes.glob("images/test-*"))


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from(["normal", "equal", "alternating"]), st.integers(0, 99))
def test_the_sums_are_exact_even_for_the_largest_inputs(inputs, outputs, kind, seed):
    random = torch.Generator().manual_seed(seed)
    matrix = torch.randn(outputs, inputs, generator=random)
    if kind != "normal":
        matrix = matrix[:, :1].sign() * (1 if kind == "equal" else -1) ** torch.arange(inputs)
    tokens = torch.randint(250, 256, (5, inputs), generator=random, dtype=torch.uint8)
    levels, steps = quantise_rows(matrix)
    assert ((levels * steps[:, None] - matrix).abs() <= 0.501 * steps[:, None]).all()
    exact = tokens.double() @ levels.double().T
    torch.testing.assert_close(
        (Int8Matrix(matrix).product(tokens, 0, None) / steps).double(), exact, atol=0.3, rtol=1e-6
    )


@torch.no_grad()
def test_layers_follow_the_floats_past_outlying_channels_and_tokens():
    layer = torch.nn.Linear(64, 48)
    tokens = torch.randn(300, 64)
    tokens[:, 3] = 40 + 5 * tokens[:, 3]
    calibrated = CalibratedLinear(layer, Spread.of(tokens[:200]))
    assert (calibrated(tokens) - layer(tokens)).norm() < 0.02 * (layer(tokens) - layer(tokens).mean(0)).norm()
    assert calibrated(1e6 * tokens[:1]).equal(calibrated(1e9 * tokens[:1]))  # It clips, and does not wrap round.
    tokens = torch.randn(50, 64).relu() * torch.logspace(-3, 3, 50)[:, None]
    tokens[0] = 0
    errors = (PerTokenLinear(layer)(tokens.clone()) - layer(tokens)).norm(dim=1)
    assert (errors <= 0.02 * (layer(tokens) - layer.bias).norm(dim=1) + 1e-6).all()


@pytest.mark.parametrize("family", ["clip", "siglip", "paired"])
def test_an_embedding_is_near_the_floats_and_never_depends_on_its_batch(shapes, hf, tmp_path, family):
    model = hf[family] if family != "paired" else None
    if model is None:
        model = train(shapes, tmp_path, image_tower=hf["dinov2"], text_tower=hf["bert"], steps=1)["model"]
    exact = diptych.load(model, **EXACT)
    with mock.patch("diptych.models.runtime._cpu_has_bf16", return_value=False):
        rounded = diptych.load(model, device="cpu", precision="int8")
    for verb, items in (("embed_images", images_of(shapes)), ("embed_texts", TEXTS)):
        embed = getattr(rounded, verb)
        together = embed(items)
        cosines = (together * getattr(exact, verb)(items)).sum(1)
        assert cosines.min() > 0.99 and not np.allclose(together, getattr(exact, verb)(items), atol=1e-5)
        np.testing.assert_allclose(np.concatenate([embed([item]) for item in items]), together, atol=1e-6)


def test_without_the_operators_it_steps_aside(trained, shapes, monkeypatch, capsys):
    for machine, operator in (("arm64", Int8Matrix.product), ("x86_64", mock.Mock(side_effect=RuntimeError))):
        with mock.patch("platform.machine", return_value=machine), mock.patch.object(Int8Matrix, "product", operator):
            assert not int8_products.is_offered.__wrapped__()
    monkeypatch.setattr(int8_products, "is_offered", lambda: False)
    embeddings = diptych.load(trained["model"], device="cpu", precision="int8").embed_texts(TEXTS)
    assert "int8 needs an x86 CPU" in capsys.readouterr().err
    assert np.array_equal(embeddings, diptych.load(trained["model"], **AUTO).embed_texts(TEXTS))


def test_fine_tuning_takes_int8_by_default_and_the_model_goes_on_in_it(shapes, trained, tmp_path, wide):
    options = AUTO | {"from_": trained["model"], "layers": 1, "test": shapes / "test.csv", "save_every": 2}
    result = train(shapes, tmp_path / "whole", **options)
    assert tomllib.loads((tmp_path / "whole/recipe.toml").read_text())["precision"] == "int8"
    assert min(diptych.load(result["model"], device="cpu").int8_blocks) > 0
    assert diptych.load(result["model"], **EXACT).int8_blocks == (0, 0)
    assert scores_of(result["model"], shapes / "test.csv", **AUTO) == pytest.approx(result["after"], abs=0.01)
    with dying_after(3):
        train(shapes, tmp_path / "broken", **options)
    train(shapes, tmp_path / "broken", **options)
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")


def test_a_run_that_began_in_floats_stays_in_them(shapes, trained, tmp_path, monkeypatch):
    options = AUTO | {"from_": trained["model"], "layers": 1}
    train(shapes, tmp_path, **options)
    monkeypatch.setattr("diptych.models.encoder.NARROWEST_FOR_INT8", 0)
    assert diptych.load(train(shapes, tmp_path, **options, steps=8)["model"]).int8_blocks == (0, 0)


def test_int8_is_refused_where_nothing_is_frozen(shapes, tmp_path):
    with pytest.raises(InputError, match="--precision would have no effect: no layer is locked"):
        train(shapes, tmp_path, precision="int8")


def test_a_new_index_takes_int8_and_every_index_keeps_its_arithmetic(shapes, trained, tmp_path, wide):
    model = trained["model"]
    for name, first, other in (("int8", "auto", "fp32"), ("floats", "fp32", "int8")):
        folder = tmp_path / name
        diptych.index(model, shapes / "val.csv", out=folder, device="cpu", precision=first)
        assert json.loads((folder / "diptych-index.json").read_text())["arithmetic"] == name
        with pytest.raises(InputError, match="must all be embedded alike"):
            diptych.index(model, shapes / "test.csv", out=folder, add=True, device="cpu", precision=other)
        diptych.index(model, shapes / "test.csv", out=folder, add=True, **AUTO)
        query = images_of(shapes)[0]
        same = {"device": "cpu", "precision": "int8" if name == "int8" else "fp32"}
        assert diptych.search(folder, query, **same)["hits"][0]["score"] == pytest.approx(1, abs=2e-6)


def test_a_model_that_int8_would_change_is_left_in_floats(shapes, trained, tmp_path, wide, monkeypatch):
    monkeypatch.setattr("diptych.models.encoder._LEAST_INT8_COSINE", 1.0)
    diptych.index(trained["model"], shapes / "val.csv", out=tmp_path / "index", **AUTO)
    assert json.loads((tmp_path / "index/diptych-index.json").read_text())["arithmetic"] == "floats"


@given(st.integers(1, 40), st.floats(1e-6, 1e3), st.integers(0, 99))
def test_only_rounded_weights_are_stored_in_a_byte_and_they_come_back_the_same(rows, scale, seed):
    plain = scale * torch.randn(rows, 1024, generator=torch.Generator().manual_seed(seed))
    rounded = plain.clone()
    round_in_place(rounded)
    assert (rounded - plain).abs().max() <= plain.abs().max() / 250
    weights = {"plain": plain, "rounded": rounded, "mixed": torch.cat([rounded, plain])}
    stored = packed(weights)
    assert [name for name, tensor in stored.items() if tensor.dtype == torch.int8] == ["rounded"]
    torch.testing.assert_close(unpacked(stored, "it"), weights, atol=0, rtol=0)
    with pytest.raises(InputError, match="lacks its scales"):
        unpacked({"rounded": stored["rounded"]}, "it")
