"""Token merging, and `shrink` without pruning."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.data.general.inputs import general_inputs
from diptych.methods.shrink.general_samples import general_images, general_texts
from diptych.methods.shrink.refit import refit_pooling
from diptych.methods.shrink.schedules import tokens_computed
from diptych.methods.shrink.speed import Stopwatch
from diptych.models import int8_products
from diptych.models.encoder import Pretrained
from diptych.models.folder import save_model
from diptych.models.layout import Layout, Tokens
from diptych.models.merging import merge_tokens
from tests.runs import EXACT, assert_same_weights, scores_of, train

TEXTS = ["a red disc", "a", "a green bar that is rather long"]


def merging_copy(model, folder, towers=("image", "text")):
    encoder = diptych.load(model, **EXACT)
    config = encoder.model.config
    for tower in towers:
        if tower == "image" or config.text.can_merge:
            config = config.with_merging(tower, [0.25] * len(getattr(config, tower).transformer.layers))
    save_model(folder, Pretrained(encoder.model.reconfigured(config), encoder.tokenizer), "")
    return folder


def plain_merge(tokens, sizes, keys, count):
    last = len(tokens) - 1
    costs = {
        (even, odd): (1 - F.cosine_similarity(keys[even], keys[odd], 0)) * tokens[even].norm() * tokens[odd].norm()
        for even in range(2, last, 2)
        for odd in range(1, last, 2)
    }
    best = [min((pair for pair in costs if pair[0] == even), key=costs.get) for even in range(2, last, 2)]
    joins = dict(sorted(best, key=costs.get)[:count])
    groups = [[own, *(even for even in joins if joins[even] == own)] for own in range(last + 1) if own not in joins]
    directions = [F.normalize(sizes[group] @ tokens[group], dim=0) for group in groups]
    lengths = [sizes[group] @ tokens[group].norm(dim=1) / sizes[group].sum() for group in groups]
    return torch.stack(directions) * torch.stack(lengths)[:, None], torch.stack(
        [sizes[group].sum() for group in groups]
    )


@given(st.integers(4, 15), st.integers(0, 999), st.data())
def test_merging_equals_a_plain_loop_in_values_and_gradients(length, seed, data):
    torch.manual_seed(seed)
    count = data.draw(st.integers(1, length // 2 - 1))
    tokens = torch.randn(2, length, 6, dtype=torch.float64, requires_grad=True)
    keys = torch.randn(2, length, 3, dtype=torch.float64)
    sizes = torch.randint(1, 4, (2, length)).double()
    merged, layout = merge_tokens(tokens.flatten(0, 1), Layout(2, length, sizes=sizes), keys.flatten(0, 1), count)
    expected, expected_sizes = map(torch.stack, zip(*map(plain_merge, tokens, sizes, keys, [count] * 2), strict=True))
    torch.testing.assert_close((layout.pad(merged), layout.sizes), (expected, expected_sizes))
    torch.testing.assert_close(*(torch.autograd.grad(result.sin().sum(), tokens) for result in (merged, expected)))


@pytest.mark.parametrize("pooling", ["first", "mean", "attention"])
def test_a_token_of_size_three_counts_as_three_equal_ones(shapes, tmp_path, pooling):
    tower = diptych.load(train(shapes, tmp_path, image_pooling=pooling, steps=1)["model"], **EXACT).model.image
    tokens = torch.randn(4, tower.config.transformer.width)
    sizes = torch.tensor([[1.0, 3, 1, 2]])
    repeated = tower(Tokens(tokens.repeat_interleave(sizes[0].long(), 0), Layout(1, 7))).hidden
    torch.testing.assert_close(tower(Tokens(tokens, Layout(1, 4, sizes=sizes))).hidden, repeated)


@pytest.mark.parametrize("family", ["siglip", "clip", "mean"])
def test_every_export_takes_a_merging_model(shapes, hf, tmp_path, family):
    plain = hf[family] if family != "mean" else train(shapes, tmp_path / "run", image_pooling="mean", steps=1)["model"]
    model = merging_copy(plain, tmp_path / "merging")
    images = sorted(shapes.glob("images/test-*"))
    merged = diptych.load(model, **EXACT).embed_images(images)
    assert not np.allclose(merged, diptych.load(plain, **EXACT).embed_images(images), atol=1e-4)
    assert min(diptych.export(model, to="onnx", out=tmp_path / "onnx")["parity"].values()) > 0.9999
    if family != "mean":
        assert "cannot merge tokens" in diptych.export(model, to="transformers", out=tmp_path / "hf")["notes"][0]


@pytest.mark.parametrize("options", [{"layers": 1}, {"layers": 0, "anchor": 1}, {"mask": 0.4, "text_mask": 0.3}])
def test_a_merging_model_is_fine_tuned_as_it_is_used(shapes, hf, tmp_path, monkeypatch, options):
    options = options | {"from_": merging_copy(hf["siglip"], tmp_path / "merging"), "test": shapes / "test.csv"}
    result = train(shapes, tmp_path / "cached", **options)
    train(shapes, tmp_path / "live", feature_cache=False, **options)
    torch.testing.assert_close(
        *(diptych.load(tmp_path / name).model.state_dict() for name in ("cached", "live")), atol=1e-3, rtol=0
    )
    monkeypatch.setenv("DIPTYCH_CACHE", str(tmp_path / "empty"))
    assert scores_of(result["model"], shapes / "test.csv")["mean_recall"] == pytest.approx(
        result["after"]["mean_recall"], abs=1
    )
    assert any(diptych.load(result["model"]).model.config.image.transformer.merging)


def test_sharded_blocks_merge_as_whole_ones_do(shapes, hf, tmp_path):
    options = {"from_": merging_copy(hf["siglip"], tmp_path / "merging"), "layers": "all", "steps": 2}
    train(shapes, tmp_path / "one", **options)
    train(shapes, tmp_path / "two", processes=2, strategy="fsdp", **options)
    images = sorted(shapes.glob("images/test-*"))
    np.testing.assert_allclose(
        *(diptych.load(tmp_path / name, **EXACT).embed_images(images) for name in ("one", "two")), atol=2e-3
    )


def test_regions_are_pooled_from_tokens_that_keep_their_places(shapes, hf, tmp_path):
    from diptych.methods.fusion.pooling import grid_boxes, pool_boxes

    images = sorted(shapes.glob("images/test-*"))[:2]
    models = hf["siglip"], merging_copy(hf["siglip"], tmp_path / "merging")
    np.testing.assert_allclose(
        *(pool_boxes(diptych.load(model, **EXACT), images, [grid_boxes(2)] * 2) for model in models), atol=1e-6
    )


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_the_refit_brings_unseen_images_nearer_to_the_teacher(shapes, hf, tmp_path, family):
    teacher = diptych.load(hf[family], **EXACT)
    student = diptych.load(merging_copy(hf[family], tmp_path / "merging"), **EXACT)
    fitted, unseen = (sorted(shapes.glob(f"images/{part}-*")) for part in ("train", "test"))

    def error():
        return np.square(student.embed_images(unseen) - teacher.embed_images(unseen)).sum()

    before = error()
    assert refit_pooling(student, [fitted], teacher.embed_images(fitted)) is not None
    assert error() < before


@pytest.fixture
def speeds(monkeypatch):
    """A clock on which int8 is 1.5 times as fast, and time goes by tokens and parameters."""

    def seconds(_, encoder, tower):
        stack = getattr(encoder.model, tower).transformer
        work = sum(weight.numel() for weight in stack.parameters()) * tokens_computed(stack.config, 16)
        return work / (1.5 if any(encoder.model.config.int8_blocks) else 1)

    monkeypatch.setattr(Stopwatch, "_seconds", seconds)
    monkeypatch.setattr("diptych.methods.shrink.speed.NARROWEST_FOR_INT8", 0)
    monkeypatch.setattr("diptych.models.encoder.NARROWEST_FOR_INT8", 0)
    monkeypatch.setattr("diptych.models.runtime._cpu_has_bf16", lambda: False)


def shrink(model, shapes, out, **options):
    splits = {"data": shapes / "train.csv", "val": shapes / "val.csv", "test": shapes / "test.csv"}
    return diptych.shrink(model, out=out, device="cpu", **splits | options)


def chosen(result):
    (candidate,) = (tried for tried in result["candidates"] if tried["chosen"] and tried["tower"] == "image")
    return candidate


def test_without_a_size_nothing_is_pruned_and_the_model_works_everywhere(
    shapes, trained, tmp_path, speeds, monkeypatch
):
    result = shrink(trained["model"], shapes, tmp_path / "run")
    model = result["model"]
    size = (Path(model) / "model.safetensors").stat().st_size
    assert result["parameters_after"] == result["parameters_before"] and result["steps"] == 0
    assert size < 0.4 * (Path(trained["model"]) / "model.safetensors").stat().st_size
    assert result["footprint"]["after"]["bytes"] == pytest.approx(size, rel=0.05)
    assert chosen(result)["int8"] and chosen(result)["cosine"] >= 0.993
    assert result["after"]["mean_recall"] > result["before"]["mean_recall"] - 2
    assert "Speed against quality" in Path(result["report"]).read_text(encoding="utf-8")
    assert any(diptych.load(model, device="cpu").int8_blocks) == int8_products.is_offered()
    monkeypatch.setenv("DIPTYCH_CACHE", str(tmp_path / "empty"))
    assert scores_of(model, shapes / "test.csv", precision="auto") == result["after"]
    diptych.shrink(recipe=tmp_path / "run/recipe.toml", out=tmp_path / "again")
    assert_same_weights(tmp_path / "run", tmp_path / "again")
    diptych.index(model, shapes / "test.csv", out=tmp_path / "index")
    assert "red" in diptych.search(tmp_path / "index", "a red disc")["hits"][0]["image"]
    assert min(diptych.export(model, to="onnx", out=tmp_path / "onnx", int8=True)["parity"].values()) > 0.95
    assert "`diptych shrink` restores" in " ".join(train(shapes, tmp_path / "tuned", from_=model)["notes"])
    pruned = shrink(model, shapes, tmp_path / "pruned", keep=0.8, steps=0)["footprint"]
    assert pruned["after"]["bytes"] < 0.9 * pruned["before"]["bytes"]
    with pytest.raises(InputError, match="nothing to train"):
        shrink(trained["model"], shapes, tmp_path / "run", steps=3)
    assert shrink(trained["model"], shapes, tmp_path / "run") == result


@pytest.mark.parametrize(("free", "is_merged"), [(1.0, True), (0.0, False)])
def test_merging_goes_as_far_as_is_free(shapes, hf, tmp_path, speeds, monkeypatch, free, is_merged):
    monkeypatch.setattr("diptych.methods.shrink.compression._FREE_DISTANCE", {"image": free, "text": free})
    monkeypatch.setattr("diptych.methods.shrink.compression._FREE_PROBABILITY", 1.0)
    structure = shrink(hf["siglip"], shapes, tmp_path)["structure"]
    assert [any(tower["merging"]) for tower in structure.values()] == [is_merged] * 2


@pytest.mark.parametrize(("speedup", "merges", "prunes"), [(1.3, False, False), (1.6, True, False), (3, None, True)])
def test_a_speed_is_reached_by_int8_then_merging_then_pruning(
    shapes, trained, tmp_path, speeds, speedup, merges, prunes
):
    result = shrink(trained["model"], shapes, tmp_path, speedup=speedup, steps=2)
    assert chosen(result)["int8"] and chosen(result)["speedup"] >= speedup
    assert (result["steps"] > 0) == prunes
    assert merges in (None, any(result["structure"]["image"]["merging"]))
    assert (result["parameters_after"] < result["parameters_before"]) == prunes


def test_a_folder_of_images_is_enough_and_the_command_says_what_it_did(shapes, trained, tmp_path, capsys):
    images = shutil.copytree(shapes / "images", tmp_path / "photos")
    assert main(["shrink", trained["model"], str(images), "--out", str(tmp_path / "run"), "--no-merge"]) == 0
    assert "% of its size" in capsys.readouterr().out
    assert json.loads((tmp_path / "run/result.json").read_text())["after"]["teacher_cosine"] > 99


def test_what_cannot_be_done_is_refused(shapes, trained, tmp_path, speeds):
    with pytest.raises(InputError, match="nothing is left to do"):
        shrink(trained["model"], shapes, tmp_path, int8=False, merge=False)
    with pytest.raises(InputError, match="would leave almost nothing"):
        shrink(trained["model"], shapes, tmp_path, speedup=90)
    with pytest.raises(InputError, match="the image tower is locked"):
        shrink(trained["model"], shapes, tmp_path, speedup=3, lock="image")


def test_pruning_calibrates_on_general_inputs_too_and_within_the_memory(shapes, trained, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    assert len({image.tobytes() for image in general_images(80, random)}) == 80
    assert len(general_texts(80, diptych.load(trained["model"]).tokenizer, random)) == 80
    narrow = shrink(trained["model"], shapes, tmp_path / "narrow", keep=0.6, steps=0)
    monkeypatch.setattr("diptych.forgetting.anchoring._SMALLEST_GENERAL_MODEL", 0)
    broad = shrink(trained["model"], shapes, tmp_path / "broad", keep=0.6, steps=0)
    photos = general_inputs("anchors").images
    teacher, *students = (diptych.load(run["model"], **EXACT).embed_images(photos) for run in (trained, narrow, broad))
    assert (students[1] * teacher).sum() > (students[0] * teacher).sum()
    monkeypatch.setattr("diptych.models.runtime.Runtime.memory", lambda _: 10**7)
    shrink(trained["model"], shapes, tmp_path / "small", keep=0.6, steps=0)
    assert 32 <= json.loads((tmp_path / "small/run.json").read_text())["resolved"]["calibration"] < 512
