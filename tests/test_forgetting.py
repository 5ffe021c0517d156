"""The drift probe, anchoring, blending, and what a model folder keeps for labelling."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import diptych
from diptych.cli import show
from diptych.data.general.inputs import general_inputs
from diptych.data.media.sketches import stacked
from diptych.data.splits.near_copies import group_copies
from diptych.errors import InputError
from diptych.exporters.onnx_encoder import OnnxEncoder
from diptych.forgetting.anchoring import anchor_loss
from diptych.forgetting.drift import Probed, drift
from diptych.models.tagging import NOUNS, tag_scores
from tests.pictures import noise
from tests.runs import EXACT, assert_same_weights, dying_after, metrics_of, train, weights_of
from tests.serving import encoded, serving
from tests.test_importers import SIGLIP, from_hub


def embeddings(count, seed, width=32):
    rows = np.random.default_rng(seed).standard_normal((count, width), np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_what_anchors_never_measures_and_every_photo_has_its_credit():
    anchors, probe = general_inputs("anchors"), general_inputs("probe")
    images = anchors.images + probe.images
    assert len(set(group_copies(stacked([one.sketch for one in images])).groups)) == len(images) == 64
    assert not set(anchors.texts) & set(probe.texts)
    credits = (images[0].location.parents[1] / "CREDITS.md").read_text("utf-8")
    assert all(f"`{one.location.parent.name}/{one.source}`" in credits for one in images)


def test_drift_is_one_minus_the_correlation_among_the_best_texts_in_any_space():
    before = Probed(embeddings(32, 0), embeddings(64, 1))
    turn = np.linalg.qr(embeddings(32, 2))[0]
    assert drift(before, Probed(before.images @ turn, before.texts @ turn), "")["value"] == 0
    after = Probed(before.images + 0.3 * embeddings(32, 3), before.texts)
    old, new = (one.images @ one.texts.T for one in (before, after))
    plain = [np.corrcoef(a[np.argsort(a)[-8:]], b[np.argsort(a)[-8:]])[0, 1] for a, b in zip(old, new, strict=True)]
    found = drift(before, after, "Advice.")
    assert found["value"] == pytest.approx(100 * (1 - np.mean(plain)), abs=0.06)
    assert found["forgot"] and found["summary"].endswith("Advice.")


def test_the_anchor_loss_leaves_a_common_shift_and_spread_of_the_texts_free():
    images, texts = (torch.from_numpy(embeddings(count, count)) for count in (8, 16))
    assert anchor_loss((images, 3 * texts + texts[0]), (images, texts)).item() == pytest.approx(0, abs=1e-6)
    assert anchor_loss((images, texts.roll(1, 0)), (images, texts)).item() > 0.4
    assert anchor_loss((images.roll(1, 0), texts), (images, texts)).item() > 1


@pytest.mark.parametrize("tuned", [{"layers": 0, "text_layers": 1}, {"layers": "all"}, {"lora": 4}], ids=str)
def test_anchoring_limits_the_drift_which_every_output_shows(tuned, shapes, hf, tmp_path):
    options = {"from_": hf["siglip"], "steps": 30, "val_every": 30, "lr": 3e-3, **tuned}
    free, held = (train(shapes, tmp_path / str(anchor), anchor=anchor, **options) for anchor in (0, 30))
    assert free["drift"]["forgot"] and held["drift"]["value"] < 0.7 * free["drift"]["value"]
    for text in (show.training(free), Path(free["report"]).read_text(), Path(free["model"], "README.md").read_text()):
        assert f"has drifted far on general photos and texts: {free['drift']['value']}" in text
    # The first step still has the starting weights, so each variant of an anchor meets its target.
    assert metrics_of(tmp_path / "30")[0]["loss_anchor"] == pytest.approx(0, abs=1e-3)


def test_a_general_model_is_anchored_by_default_and_resumes_exactly(shapes, hf, tmp_path, monkeypatch):
    monkeypatch.setattr("diptych.forgetting.anchoring._SMALLEST_GENERAL_MODEL", 0)
    options = {"from_": hf["siglip"], "layers": 0, "text_layers": 1, "save_every": 2, "mask": 0.5}
    train(shapes, tmp_path / "whole", **options)
    with dying_after(3):
        train(shapes, tmp_path / "broken", **options)
    train(shapes, tmp_path / "broken", **options)
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")
    assert metrics_of(tmp_path / "whole")[-1]["loss_anchor"] > 0


@pytest.mark.parametrize("way", [{"chunk_size": 5}, {"processes": 2, "strategy": "fsdp"}], ids=str)
def test_chunks_and_processes_change_no_anchored_gradient(way, shapes, hf, tmp_path):
    options = {"from_": hf["clip"], "layers": 1, "anchor": 50, "steps": 3, "log_every": 1, "lr": 1e-2}
    train(shapes, tmp_path / "plain", **options)
    train(shapes, tmp_path / "other", **options, **way)
    plain, other = (metrics_of(tmp_path / name)[-1] for name in ("plain", "other"))
    assert plain["loss_anchor"] > 0.01
    for name in ("loss_anchor", "gradient_norm"):
        assert other[name] == pytest.approx(plain[name], rel=0.02)


def test_only_a_changed_pretrained_encoder_has_a_drift(trained, shapes, hf, tmp_path):
    assert trained["drift"] is None
    with pytest.raises(InputError, match="partly random"):
        train(shapes, tmp_path / "scratch", anchor=1)
    assert train(shapes, tmp_path / "still", from_=hf["clip"], lr=1e-12, steps=1)["drift"]["value"] == 0
    pruned = diptych.shrink(hf["clip"], shapes / "train.csv", keep=0.6, steps=0, out=tmp_path / "small", **EXACT)
    assert pruned["drift"]["forgot"] and pruned["drift"]["summary"] in Path(pruned["model"], "README.md").read_text()


def test_a_whole_blend_is_the_base_again(trained, shapes, tmp_path):
    train(shapes, tmp_path / "run", from_=trained["model"], temperature=0.5, loss="sigmoid", templates="the {}")
    diptych.blend(tmp_path / "run", trained["model"], out=tmp_path / "back/model", share=1)
    assert_same_weights(tmp_path / "back", Path(trained["model"]).parent)
    assert diptych.load(tmp_path / "back").model.config == diptych.load(trained["model"]).model.config
    diptych.blend(tmp_path / "run", trained["model"], out=tmp_path / "half/model", share=0.5)
    scales = [weights_of(run)["log_scale"] for run in (tmp_path / "run", tmp_path / "back", tmp_path / "half")]
    torch.testing.assert_close(scales[2], (scales[0] + scales[1]) / 2)


def test_a_runs_templates_are_used_wherever_its_model_labels(hf, shapes, tmp_path):
    own, labels, run = ["a {} disc", "{} bar"], ["red", "light_blue"], tmp_path / "run"
    train(shapes, run, from_=hf["clip"], templates=own, steps=1)
    noise(0).save(image := tmp_path / "picture.png")
    model = diptych.load(run, **EXACT)
    (expected,) = model.classify([image], labels, templates=own)
    assert expected != pytest.approx(model.classify([image], labels, templates="short")[0], abs=1e-3)
    assert model.classify([image], labels) == [expected]
    assert diptych.classify(run, image, labels=labels, **EXACT)["predictions"][0]["scores"] == pytest.approx(
        expected, abs=1e-6
    )
    scores = [diptych.evaluate(run, shapes / "labels.csv", **EXACT, **more) for more in ({}, {"templates": own})]
    assert scores[0] == scores[1]
    with serving(run) as api:
        served = api("/api/classify", {"image": encoded(image), "labels": labels})["scores"]
    assert served == pytest.approx(expected, abs=1e-4)
    diptych.export(run, to="onnx", out=tmp_path / "onnx")
    exported = OnnxEncoder(tmp_path / "onnx").classify([noise(0)], labels)[0]
    assert exported == pytest.approx([expected[label] for label in labels], abs=1e-3)
    diptych.export(run, to="transformers", out=tmp_path / "hf")
    assert json.loads((tmp_path / "hf/diptych-labels.json").read_text())["templates"] == own
    assert diptych.load(tmp_path / "hf", **EXACT).classify([image], labels) == [pytest.approx(expected, abs=1e-4)]
    diptych.shrink(run, shapes / "train.csv", keep=0.9, steps=0, out=tmp_path / "small")
    assert diptych.load(tmp_path / "small").model.templates == own
    assert diptych.load(hf["clip"]).model.templates == ["a photo of a {}."]


def test_a_kind_takes_its_members_score_and_a_member_yields_to_a_better_one():
    nouns = np.eye(len(NOUNS), dtype=np.float32)
    named = dict(zip(NOUNS, nouns, strict=True))
    background = 0.03 * embeddings(1, 0, len(NOUNS))[0] * len(NOUNS) ** 0.5
    child_and_dog = background + 0.2 * named["child"] + 0.3 * named["dog"] + 0.12 * named["cat"]
    classes = np.stack([named[name] for name in ("person", "dog", "cat", "vehicle")])
    person, dog, cat, vehicle = tag_scores(child_and_dog[None], classes, nouns)[0]
    assert min(person, dog) > 0.9 and cat < 0.2 and vehicle < 0.5


@pytest.mark.hub
def test_real_photos_get_their_subjects_and_not_their_relatives():
    model = diptych.load(from_hub(SIGLIP), **EXACT)
    photos = {one.source: one for one in general_inputs("probe").images}
    dog, person = model.classify(
        [photos["dog.webp"], photos["photographer.webp"]], ["dog", "cat", "person"], multi_label=True
    )
    assert dog["dog"] > 0.8 and dog["cat"] < 0.1 and dog["person"] < 0.5
    assert person["person"] > 0.5 > max(person["dog"], person["cat"])
