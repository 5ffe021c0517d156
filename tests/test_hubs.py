"""Correcting searches for hubs, and queries of several parts."""

import shutil
from unittest import mock

import numpy as np
import pytest

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.models.hubs import HUBS_FILE, HubCorrection, corrected_ranks, fit_hubs
from tests.runs import EXACT, scores_of, train
from tests.serving import encoded, serving


def unit(rows):
    return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(np.float32)


@pytest.fixture
def corrected(trained, shapes, tmp_path):
    """A model whose correction holds red images back, and its index."""
    shutil.copytree(trained["model"], tmp_path / "model")
    captions = diptych.load(trained["model"], **EXACT).embed_texts(["a red bar", "a red disc"])
    HubCorrection(captions, 1, 3.0).write(tmp_path / "model")
    diptych.index(tmp_path / "model", shapes / "test.csv", out=tmp_path / "index", **EXACT)
    return tmp_path / "model", tmp_path / "index"


def test_a_correction_is_kept_only_where_it_wins():
    random = np.random.default_rng(0)
    content = random.normal(size=(600, 32))
    common = random.normal(size=32)
    texts = unit(content + 1.2 * random.normal(size=content.shape) + common)
    images = unit(content + random.uniform(0, 1.5, (600, 1)) * common)[:100]
    links = np.arange(100).repeat(2).reshape(100, 2)
    hubs = fit_hubs(texts[100:], texts[:100], images, links)
    penalties = hubs.weight * np.sort(images @ hubs.captions.T)[:, -hubs.neighbours :].mean(1)
    scores = texts[:100] @ images.T - penalties
    ranks = corrected_ranks(texts[:100], images, links, hubs.penalties(images))
    assert ranks.tolist() == (scores >= scores.diagonal()[:, None]).sum(1).tolist()
    assert ranks.mean() < corrected_ranks(texts[:100], images, links, 0.0).mean() / 1.5
    assert fit_hubs(texts[100:], images, images, links) is None


def test_before_and_after_get_the_same_treatment_and_eval_repeats_it(hf, shapes, tmp_path, monkeypatch):
    for name in ("_FEWEST_HUB_CAPTIONS", "_FEWEST_IMAGES"):
        monkeypatch.setattr(f"diptych.shared.contrastive.evaluator.{name}", 1)

    def forced(captions, *_):
        return HubCorrection(captions.astype(np.float16).astype(np.float32), 2, 1.0)

    with mock.patch("diptych.shared.contrastive.evaluator.fit_hubs", side_effect=forced) as fit:
        result = train(shapes, tmp_path / "run", from_=hf["clip"], test=shapes / "test.csv")
    assert fit.call_count == 2 and result["hubs"] == {"captions": 24, "neighbours": 2, "weight": 1.0}
    assert result["before"] != scores_of(hf["clip"], shapes / "test.csv")
    assert result["after"] == scores_of(tmp_path / "run", shapes / "test.csv")
    assert result["after"] != scores_of(tmp_path / "run", shapes / "test.csv", hubs=False)
    diptych.shrink(tmp_path / "run", shapes / "train.csv", out=tmp_path / "small")
    diptych.blend(tmp_path / "run", hf["clip"], out=tmp_path / "blend")
    assert diptych.load(tmp_path / "small").hubs and not diptych.load(tmp_path / "blend").hubs


def test_a_start_is_scored_with_its_own_correction(corrected, shapes, tmp_path):
    result = train(shapes, tmp_path / "run", from_=corrected[0], test=shapes / "test.csv", steps=1)
    assert (
        result["before"]
        == scores_of(corrected[0], shapes / "test.csv")
        != scores_of(corrected[0], shapes / "test.csv", hubs=False)
    )
    assert result["hubs"] is None and "corrected for hubs" in result["notes"][-1]


def test_a_text_search_is_reordered_and_its_scores_stay_cosines(corrected, shapes):
    _, index = corrected
    plain, hits = (diptych.search(index, "a red bar", top=36, hubs=hubs)["hits"] for hubs in (False, True))
    assert "red" in plain[0]["image"] and "red" not in hits[0]["image"]
    assert {hit["image"]: hit["score"] for hit in hits} == {hit["image"]: hit["score"] for hit in plain}
    assert diptych.search(index, shapes / "images/test-red-bar-0.png")["hits"][0]["image"].endswith("red-bar-0.png")
    with serving(index) as api:
        served = api("/api/search", {"text": "a red bar", "top": 3})["hits"]
    assert [hit["image"] for hit in served] == [hit["image"] for hit in hits[:3]]


def test_the_captions_embeddings_leave_only_with_consent(corrected, tmp_path):
    model, index = corrected
    assert HUBS_FILE in diptych.push(model, "user/model", dry_run=True)["left_out"]
    assert HUBS_FILE in diptych.push(model, "user/model", dry_run=True, share_training_text=True)["files"]
    exported = diptych.export(model, to="onnx", out=tmp_path / "onnx")
    assert HUBS_FILE not in exported["files"] and "hubs" in exported["notes"][-1]
    diptych.export(model, to="onnx", out=tmp_path / "shared", share_training_text=True)
    assert "red" not in diptych.search(index, "a red bar", model=tmp_path / "shared")["hits"][0]["image"]


def test_a_query_adds_and_subtracts_texts_and_images(shelf, shapes, capsys):
    index = shelf / "shapes.index"
    image = shapes / "images/test-red-bar-0.png"
    model = diptych.load(shelf / "shapes")
    added, subtracted = model.embed_texts(["a blue bar", "a red disc"])
    query = unit((model.embed_images([image])[0] + added) / 2 - subtracted / 2)
    hits = diptych.search(index, image, plus="a blue bar", minus=["a red disc"], top=3)["hits"]
    assert [hit["score"] for hit in hits] == pytest.approx(
        model.embed_images([hit["image"] for hit in hits]) @ query, abs=0.01
    )
    assert "blue-bar" in hits[0]["image"]
    assert main(["search", str(index), "a blue bar", "--plus", str(image), "--minus", "a red disc", "--top", "1"]) == 0
    assert hits[0]["image"] in capsys.readouterr().out
    with serving(index) as api:
        body = {"text": "a blue bar", "plus": [{"image": encoded(image)}], "minus": [{"text": "a red disc"}]}
        assert api("/api/search", body)["hits"][0]["image"] == hits[0]["image"]
    with pytest.raises(InputError, match="empty"):
        diptych.search(index, "a bar", minus=" ")
