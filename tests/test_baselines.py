"""A run that loses to its baseline does not hand its own weights over."""

import numpy as np
import pytest
from safetensors.torch import load_file

import diptych
from diptych.models.privacy import training_text_in
from tests.cases import fuse
from tests.pictures import write_table
from tests.runs import EXACT, assert_same_weights, dying_after, scores_of, train


@pytest.mark.parametrize("options", [{"lr": 0.002}, {"lora": 2, "ema": 0.5}, {"blend": 0.1}])
def test_a_spoiled_dual_encoder_keeps_its_starting_weights(trained, shapes, tmp_path, options):
    images = sorted(shapes.glob("images/train-*"))
    captions = [f"a {' '.join(image.stem.split('-')[1:3])}" for image in images]
    write_table(tmp_path / "wrong.csv", list(zip(images, np.roll(captions, 20), strict=True)))
    options |= {"data": tmp_path / "wrong.csv", "from_": trained["model"], "test": shapes / "test.csv"}
    options = {"lr": 0.01, "val_every": 3, "save_every": 2} | options
    with dying_after(5):
        train(shapes, tmp_path / "run", **options)
    result = train(shapes, tmp_path / "run", **options)
    assert (result["steps"], result["best_step"], result["outcome"]) == (6, 0, "unclear")
    assert result["after"] == result["before"] and "the model has the starting weights" in result["verdict"]
    ours, base = (diptych.load(run["model"], **EXACT) for run in (result, trained))
    np.testing.assert_array_equal(ours.embed_texts(["a red bar"]), base.embed_texts(["a red bar"]))
    last = scores_of(tmp_path / "run/checkpoints/step-00000006", shapes / "test.csv")
    assert last["mean_recall"] < result["after"]["mean_recall"]


def test_a_spoiled_fusion_model_keeps_its_starting_weights(cases, tmp_path):
    fuse(cases, "vqa", tmp_path / "first", steps=60)
    result = fuse(cases, "vqa", tmp_path / "second", from_=tmp_path / "first", steps=4, lr=0.1)
    assert result["best_step"] == 0 and result["after"] == result["before"]
    assert_same_weights(tmp_path / "first", tmp_path / "second")


def test_a_spoiled_vision_language_model_answers_as_before(shapes, hf, tmp_path):
    options = EXACT | {"from_": hf["idefics3"], "val": f"{shapes / 'val.csv'}:6", "test": f"{shapes / 'test.csv'}:4"}
    result = diptych.train_vlm(shapes / "train.csv", out=tmp_path / "run", steps=2, lr=30, train="all", **options)
    assert result["best_step"] == 0 and result["after"] == result["before"]
    photo = [shapes / "images/test-red-bar-0.png"]
    ours, base = (
        diptych.load(name, **EXACT).caption(photo, max_length=6) for name in (result["model"], hf["idefics3"])
    )
    assert ours == base


@pytest.mark.parametrize("chooser", ["val", "test"])
def test_a_decoder_that_loses_to_copying_gives_way_to_it(trained, shapes, tmp_path, chooser):
    options = EXACT | {"encoder": trained["model"], "arch": "tiny", "steps": 2, chooser: shapes / "test.csv"}
    result = diptych.train_caption(shapes / "train.csv", out=tmp_path / "run", **options)
    assert result["copies"] and result["after"] == result["before"] and result["after"]["cider"] > 200
    assert (
        "so the model copies" in result["verdict"] and "word for word" in (tmp_path / "run/model/README.md").read_text()
    )
    model, photo = diptych.load(result["model"], **EXACT), [shapes / "images/test-red-bar-0.png"]
    assert {"red", "bar"} <= set(model.caption(photo)[0].split())
    assert model.caption(photo, beams=3) != model.caption(photo)
    scored = diptych.evaluate(result["model"], shapes / "test.csv", part="all", **EXACT)
    assert scored["cider"] == result["after"]["cider"]
    assert any("of its training texts, word for word" in leak for leak in training_text_in(tmp_path / "run/model"))

    longer = diptych.train_caption(shapes / "train.csv", out=tmp_path / "run", **options | {"steps": 3})
    assert longer["copies"] and "copied_embeddings" in load_file(tmp_path / "run/model/model.safetensors")


def test_a_model_at_another_size_is_not_put_back_to_its_untrained_state(trained, shapes, tmp_path):
    result = train(shapes, tmp_path / "run", from_=trained["model"], image_size=16, steps=10, lr=1e-3)
    assert result["best_step"] and not result["kept_baseline"]


def test_going_on_from_a_captioner_falls_back_to_that_very_model(trained, shapes, tmp_path):
    def run(name, **options):
        options = EXACT | {"test": shapes / "test.csv", "holdout": 0} | options
        return diptych.train_caption(shapes / "train.csv", out=tmp_path / name, **options)

    new = {"encoder": trained["model"], "arch": "tiny"}
    run("copier", **new, steps=2)
    still = run("still", from_=tmp_path / "copier", steps=2)
    assert still["copies"] and still["after"] == still["before"] and "So will this one" in " ".join(still["notes"])
    writer = run("writer", **new, steps=100, test=None)
    spoiled = run("spoiled", from_=tmp_path / "writer", steps=3, lr=1)
    assert not (writer["copies"] or spoiled["copies"]) and spoiled["kept_baseline"]
    assert (spoiled["outcome"], spoiled["best_step"]) == ("unclear", 0)
    assert_same_weights(tmp_path / "writer", tmp_path / "spoiled")
