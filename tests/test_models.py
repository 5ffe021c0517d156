"""Presets, the public verbs, and the model folder."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import diptych
from diptych.data.text.tokenizer import TextRules, Tokenizer, train_tokenizer
from diptych.models import runtime
from diptych.models.dual_encoder import DualEncoder
from diptych.models.image_tower import sincos_positions
from diptych.models.presets import PRESETS, find_preset
from tests.checkpoints import edit_json
from tests.pictures import COLOURS
from tests.runs import EXACT


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer(["a red disc", "a blue bar"] * 2, 300, 8)


@pytest.mark.parametrize(("name", "millions"), [("B/32", 87.8), ("B/16", 86.2), ("L/16", 304.1), ("H/14", 632.1)])
def test_image_towers_have_the_published_sizes(tokenizer, name, millions):
    with torch.device("meta"):
        model = DualEncoder(PRESETS[name].config(tokenizer))
    assert sum(parameter.numel() for parameter in model.image.parameters()) / 1e6 == pytest.approx(millions, abs=0.06)


def test_flip_variant_and_spellings(tokenizer):
    config = find_preset("FLIP-ViT-B-16").config(tokenizer)
    assert (config.image.positions, config.image.pooling, config.text.pooling) == ("sincos", "mean", "first")
    assert not config.text.transformer.causal
    assert find_preset("b32") is find_preset("ViT-B/32") is PRESETS["B/32"]
    with pytest.raises(diptych.InputError, match="Did you mean 'tiny'"):
        find_preset("tyni")


def test_sincos_positions_follow_the_formula():
    row, column, frequency = 2, 1, 10000 ** (-4 * 1 / 8)
    values = sincos_positions(3, 8, torch.device("cpu"))[row * 3 + column]
    expected = [f(place * frequency) for place in (column, row) for f in (math.sin, math.cos)]
    assert values[1::2].tolist() == pytest.approx(expected)


def test_long_text_keeps_its_end_token_and_is_counted(tokenizer):
    encoded = tokenizer.encode(["a red disc " * 9, "a red disc", ""])
    assert [len(ids) for ids in encoded.ids] == [8, 5, 2]
    assert all(ids[0] == 1 and ids[-1] == 2 for ids in encoded.ids)
    assert encoded.truncated == 1


def test_special_tokens_in_a_caption_stay_text(tokenizer):
    roomy = Tokenizer(TextRules(max_length=50, start_ids=(1,), end_ids=(2,)), tokenizer.vocabulary)
    assert roomy.encode(["a <end> disc"]).ids[0].count(2) == 1


def test_embeddings_are_unit_rows_and_a_batch_equals_single_calls(trained, shapes):
    model = diptych.load(trained["model"], **EXACT)
    paths = sorted((shapes / "images").iterdir())[:150]
    texts = ["a red disc", "", "a photo of a bar that is blue.", "A RED DISC", "ünïcode 🙂"]
    for embed, items in ((model.embed_images, paths), (model.embed_texts, texts)):
        embeddings = embed(items)
        assert (embeddings.dtype, embeddings.shape, embed([]).shape) == (np.float32, (len(items), 64), (0, 64))
        np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-6)
        np.testing.assert_allclose(embeddings, np.concatenate([embed([item]) for item in items]), atol=1e-5)
    np.testing.assert_allclose(model.embed_images([Image.open(paths[0])]), model.embed_images([str(paths[0])]))


def test_misuse_of_the_verbs_is_explained(trained):
    model = diptych.load(trained["model"])
    for call, message in (
        (lambda: model.embed_texts("one text"), "takes a list"),
        (lambda: model.embed_texts([None]), "must be a string"),
        (lambda: model.embed_images("one.png"), "takes a list"),
        (lambda: model.embed_images([3]), "path or a PIL image"),
        (lambda: model.embed_images(["missing.png"]), "missing.png: file not found"),
        (lambda: model.classify([], ["cat"]), "at least two"),
        (lambda: model.classify([], ["cat", "cat"]), "twice"),
    ):
        with pytest.raises(diptych.InputError, match=message):
            call()


def test_pick_one_scores_compete_and_multi_label_scores_do_not(trained, shapes):
    model, image = diptych.load(trained["model"], **EXACT), [shapes / "images/test-red-disc-0.png"]
    (scores,) = model.classify(image, list(COLOURS), templates="a {} disc")
    assert next(iter(scores)) == "red"
    assert sum(scores.values()) == pytest.approx(1)
    (alone,), (together,) = (model.classify(image, labels, multi_label=True) for labels in (["red"], list(COLOURS)))
    assert alone["red"] == pytest.approx(together["red"], abs=1e-5)


@pytest.fixture
def moved(trained, tmp_path):
    return Path(shutil.copytree(trained["model"], tmp_path / "moved"))


def test_a_model_folder_is_complete(trained, moved):
    assert {file.name for file in moved.iterdir()} == {
        "README.md",
        "diptych.json",
        "model.safetensors",
        "seen.npz",
        "tokenizer.json",
    }
    original = diptych.load(Path(trained["model"]).parent)
    np.testing.assert_array_equal(diptych.load(moved).embed_texts(["a bar"]), original.embed_texts(["a bar"]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_json(folder / "diptych.json", format_version=3), "Upgrade Diptych"),
        (lambda folder: edit_json(folder / "diptych.json", config={}), "damaged"),
        (lambda folder: (folder / "diptych.json").write_text("{"), "Cannot read"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "Cannot read the weights"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "Cannot read the tokenizer"),
        (lambda folder: (folder / "diptych.json").unlink(), "is not a model"),
        (shutil.rmtree, "no model folder"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(moved, damage, message):
    damage(moved)
    with pytest.raises(diptych.InputError, match=message):
        diptych.load(moved)


@pytest.mark.parametrize(
    ("flags", "precision"), [({"avx2": True}, "fp32"), ({"avx512_bf16": True}, "bf16"), ({"amx_bf16": True}, "bf16")]
)
def test_a_cpu_gets_bf16_only_with_instructions_for_it(monkeypatch, flags, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert runtime.choose_runtime("cpu").precision == precision


@pytest.mark.parametrize(("major", "precision"), [(6, "fp32"), (7, "fp16"), (8, "bf16"), (9, "bf16")])
def test_a_gpu_gets_the_precision_of_its_generation(monkeypatch, major, precision):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    chosen = runtime.choose_runtime()
    assert (chosen.device.type, chosen.precision) == ("cuda", precision)
