"""`train classifier`, and what becomes of its model."""

import csv
import itertools
import json
import shutil
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.exporters.onnx_encoder import OnnxEncoder
from diptych.methods.classifier import heads, selection
from diptych.methods.classifier.examples import Examples
from diptych.methods.classifier.folds import ALWAYS_TRAINED, deal_folds
from diptych.methods.classifier.selection import Selection
from diptych.models.image_tower import ImageTower
from tests.pictures import COLOURS, SHAPES, draw, noise, photo, write_table
from tests.runs import EXACT
from tests.serving import encoded, serving


def write_labelled(folder, each, seed=0, labels=lambda colour, shape: [f"c{list(COLOURS).index(colour)}{shape[0]}"]):
    """By default with class names that mean nothing."""
    random = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for colour in COLOURS:
        for shape in SHAPES:
            for copy in range(each):
                name = f"{colour}-{shape}-{copy}.png"
                # A backdrop of its own keeps it from being a near copy of the others.
                Image.blend(draw(colour, shape, random), photo(random.integers(1 << 30), (48, 40)), 0.3).save(
                    folder / name
                )
                rows += [(name, label, shape) for label in labels(colour, shape)]
    return write_table(folder / "labels.csv", rows, ("image", "label", "shape"))


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    return write_labelled(folder / "train", 6), write_labelled(folder / "test", 3, seed=1)


@pytest.fixture(scope="module")
def fitted(tables, trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("classifier") / "run"
    return diptych.train_classifier(tables[0], encoder=trained["model"], out=out, feature_cache=False, **EXACT)


def fit(data, trained, out, **options):
    return diptych.train_classifier(data, out=out, **{"encoder": trained["model"]} | EXACT | options)


def clusters(counts, seed=0, spread=0.25, width=24):
    centres = F.normalize(torch.randn(len(counts), width, generator=torch.Generator().manual_seed(9)), dim=1)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    scatter = spread * torch.randn(len(labels), width, generator=torch.Generator().manual_seed(seed))
    return Examples(F.normalize(centres[labels] + scatter, dim=1)[None], labels[:, None], len(counts), False)


def selection_of(examples):
    return Selection(examples, deal_folds(examples, list(map(str, range(len(examples)))), 0), 0)


def test_a_small_set_gets_a_cross_validated_verdict_and_a_fit_on_everything(fitted, tables):
    assert fitted["outcome"] == "helped" and fitted["after"]["top1"] > 85 > 30 > fitted["before"]["top1"]
    assert fitted["after"]["images"] == 72 and fitted["baseline"].startswith("zero-shot")
    assert [head["chosen"] for head in fitted["heads"]].count(True) == 1 and len(fitted["heads"]) == 5
    assert {row["count"] for row in fitted["per_class"].values()} == {6}
    with pytest.raises(InputError, match="trained on all 72"):
        diptych.evaluate(fitted["model"], tables[0])
    assert diptych.evaluate(fitted["model"], tables[1], **EXACT)["top1"] > 85
    page = open(fitted["report"], encoding="utf-8").read()  # noqa: SIM115
    assert "Each class" in page and "chosen" in page and "Example searches" not in page


def test_a_test_set_gives_the_scores_that_eval_repeats_and_nothing_is_embedded_twice(tables, hf, tmp_path, monkeypatch):
    plain = selection._candidates
    monkeypatch.setattr(selection, "_candidates", lambda *given: plain(*given)[-1:])  # The tuned one wins.
    options = {"encoder": hf["siglip"], "test": tables[1], **EXACT}
    result = diptych.train_classifier(tables[0], out=tmp_path / "run", **options)
    assert result["heads"][-1]["chosen"] and result["drift"] is not None
    with mock.patch.object(ImageTower, "embed", side_effect=AssertionError):
        scores = diptych.evaluate(tmp_path / "run", tables[1], **EXACT)
        assert diptych.train_classifier(tables[0], out=tmp_path / "run", **options)["after"] == result["after"]
        monkeypatch.setattr(selection, "_candidates", lambda *given: plain(*given)[:-1])
        diptych.train_classifier(tables[0], out=tmp_path / "again", seed=1, **options)
    assert {name: scores[name] for name in result["after"]} == result["after"]
    assert scores["confusion"] == result["confusion"]
    diptych.cache(clear=True)  # The tuned matrix is in the weights, and not only in the cached embeddings.
    assert diptych.evaluate(tmp_path / "run", tables[1], **EXACT)["confusion"] == result["confusion"]


def test_random_labels_on_altered_copies_earn_nothing(trained, tmp_path):
    random = np.random.default_rng(0)
    rows = []
    for number in range(40):
        label = random.choice(["a", "b"])
        for copy, brightness in enumerate((1, 1.1, 0.9)):
            ImageEnhance.Brightness(photo(number)).enhance(brightness).save(tmp_path / f"{number}-{copy}.jpg")
            rows.append((f"{number}-{copy}.jpg", label))
    result = fit(write_table(tmp_path / "random.csv", rows, ("image", "label")), trained, tmp_path / "run")
    assert result["outcome"] != "helped" and result["after"]["top1"] < 70 and result["unseen"]["groups"] == 40


def test_what_the_encoder_was_trained_on_proves_nothing(tables, trained, tmp_path):
    tuned = diptych.train_clip(tables[0], from_=trained["model"], out=tmp_path / "tuned", steps=1, holdout=0, **EXACT)
    assert fit(tables[0], tuned, tmp_path / "run")["outcome"] == "not_held_out"
    assert diptych.load(tmp_path / "tuned").labels == sorted({f"c{n}{shape}" for n in range(6) for shape in "bd"})
    image = tables[1].with_name("red-bar-0.png")
    assert len(diptych.classify(tmp_path / "tuned", image)["predictions"][0]["scores"]) == 12
    diptych.export(tmp_path / "tuned", to="onnx", out=tmp_path / "onnx")
    assert len(OnnxEncoder(tmp_path / "onnx").labels) == 12


def test_one_example_a_class_gives_a_model_and_no_claim(tables, trained, tmp_path):
    result = fit(write_labelled(tmp_path / "one", 1), trained, tmp_path / "run")
    assert result["outcome"] == "not_held_out" and result["heads"] == [] and "rough" in " ".join(result["notes"])
    assert diptych.evaluate(tmp_path / "run", tables[1], **EXACT)["top1"] > 60


def test_a_class_of_one_image_is_learned_and_left_out_of_the_verdict(tables, trained, tmp_path):
    shutil.copytree(tables[0].parent, tmp_path / "data")
    noise(0).save(tmp_path / "data/rare.png")
    with open(tmp_path / "data/labels.csv", "a") as table:
        table.write("rare.png,rare,none\n")
    result = fit(tmp_path / "data/labels.csv", trained, tmp_path / "run")
    assert result["after"]["images"] == 72 and "leave out 1 image" in " ".join(result["notes"])
    assert diptych.load(tmp_path / "run").predict([tmp_path / "data/rare.png"]) == [["rare"]]


def test_a_large_set_is_split_and_keeps_its_rare_classes(tables, trained, tmp_path, monkeypatch):
    monkeypatch.setattr("diptych.methods.classifier.data.MOST_CROSS_VALIDATED", 10)
    table = write_labelled(tmp_path / "data", 12)
    with open(table, "a") as file:
        for number in range(20):
            photo(number).save(table.with_name(f"{number}.png"))
            file.write(f"{number}.png,rare{number},none\n")
    result = fit(table, trained, tmp_path / "run", views=False, tune_pooling=False, holdout=0.4, watch=tables[1])
    assert len(result["labels"]) == 32 and result["outcome"] == "helped" and len(result["val"]) == 1
    assert result["watch"][0]["after"]["top1"] > 80


def test_a_small_sets_own_validation_split_gives_the_verdict(trained, tmp_path):
    rows = []
    for seed, split in enumerate(("train", "val")):
        with open(write_labelled(tmp_path / split, 3, seed)) as file:
            rows += [(f"{split}/{row['image']}", row["label"], split) for row in csv.DictReader(file)]
    result = fit(write_table(tmp_path / "all.csv", rows, ("image", "label", "split")), trained, tmp_path / "run")
    assert (result["outcome"], result["after"]["images"]) == ("helped", 36)
    with pytest.raises(InputError, match="Spell them alike"):
        fit(
            tmp_path / "all.csv",
            trained,
            tmp_path / "other",
            test=write_labelled(tmp_path / "t", 1, labels=lambda *names: names[:1]),
        )


def test_a_few_held_out_images_set_the_rejections_alone():
    examples = clusters([3] * 4, spread=0.05)
    assert selection_of(examples).classifier(0.01).least_likeness > 0.8


def test_fine_tuning_says_that_it_leaves_the_head_behind(fitted, tables, tmp_path):
    result = diptych.train_clip(tables[1], from_=fitted["model"], out=tmp_path, steps=1, **EXACT)
    assert result["baseline"].endswith("without its classifier") and diptych.load(tmp_path).head is None


def test_several_labels_for_an_image(trained, tmp_path):
    both = {"labels": lambda colour, shape: [colour, shape]}
    train, test = write_labelled(tmp_path / "train", 5, **both), write_labelled(tmp_path / "test", 2, 1, **both)
    result = fit(train, trained, tmp_path / "run")
    assert result["multi_label"] and result["after"]["f1"] > 90 and "F1" in result["verdict"]
    image = test.with_name("blue-bar-0.png")
    assert set(diptych.classify(tmp_path / "run", image)["predictions"][0]["labels"]) == {"blue", "bar"}
    diptych.export(tmp_path / "run", to="onnx", out=tmp_path / "onnx")
    assert set(OnnxEncoder(tmp_path / "onnx").predict([Image.open(image)])[0]) == {"blue", "bar"}
    diptych.classify(tmp_path / "run", test, out=tmp_path / "labels.csv")
    assert diptych.evaluate(tmp_path / "run", tmp_path / "labels.csv")["f1"] == 100  # Its table reads back.


def test_mirrored_views_do_not_blur_classes_that_differ_by_their_side(hf, tmp_path):
    for number in range(40):
        side = ["left", "right"][number % 2]
        image = photo(number, (48, 48))
        ImageDraw.Draw(image).rectangle((0, 0, 15, 47) if side == "left" else (32, 0, 47, 47), "white")
        (tmp_path / "data" / side).mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / f"data/{side}/{number}.png")
    plain, viewed = (
        fit(tmp_path / "data", {"model": hf["clip"]}, tmp_path / str(views), views=views) for views in (False, True)
    )
    assert viewed["after"]["top1"] >= plain["after"]["top1"] - 5 > 70


def test_a_foreign_image_gets_no_label_wherever_the_model_is_used(trained, tables, tmp_path):
    fitted = fit(tables[0], trained, tmp_path / "run", false_rejections=0.15)  # A tiny encoder finds little foreign.
    model = diptych.load(fitted["model"])
    tints = [Image.new("RGB", (48, 40), colour) for colour in itertools.product((0, 128, 255), repeat=3)]
    tints[model.head.likeness(model.embed_images(tints)).argmin()].save(foreign := tmp_path / "foreign.png")
    images = [tables[1].with_name("red-bar-0.png"), foreign]
    own, other = diptych.classify(fitted["model"], images)["predictions"]
    assert (own["label"], own["unfamiliar"], other["label"], other["labels"]) == ("c0b", False, None, [])
    assert diptych.classify(fitted["model"], foreign, reject=False)["predictions"][0]["label"] is not None
    diptych.export(fitted["model"], to="onnx", out=tmp_path / "onnx", tower="image")
    standalone = OnnxEncoder(tmp_path / "onnx")
    assert standalone.predict(list(map(Image.open, images))) == [["c0b"], []]
    assert standalone.classify([Image.open(images[0])]).max() == pytest.approx(own["scores"]["c0b"], abs=1e-3)
    assert (
        diptych.load(tmp_path / "onnx").predict(images)
        == diptych.load(fitted["model"]).predict(images)
        == [["c0b"], []]
    )
    assert (
        diptych.evaluate(tmp_path / "onnx", tables[1])["top1"] == diptych.evaluate(fitted["model"], tables[1])["top1"]
    )
    with serving(fitted["model"]) as api:
        assert api("/api/classify", {"image": encoded(images[0])})["scores"] == pytest.approx(own["scores"], abs=1e-3)
        assert api("/api/classify", {"image": encoded(foreign)})["unfamiliar"]


@pytest.mark.parametrize("options", [{}, {"keep": 0.7, "steps": 0}])
def test_a_shrunk_classifier_is_still_one(fitted, tables, tmp_path, options):
    result = diptych.shrink(fitted["model"], tables[0], test=tables[1], out=tmp_path, **EXACT | options)
    assert result["before"]["top1"] == diptych.evaluate(fitted["model"], tables[1], **EXACT)["top1"]
    assert result["after"]["top1"] == diptych.evaluate(tmp_path, tables[1], **EXACT)["top1"] > 80
    assert result["after"]["rejected"] < 15 and "# A classifier" in (tmp_path / "model/README.md").read_text()


def test_its_folder_moves_and_pushes_whole(fitted, tables, tmp_path):
    shutil.copytree(fitted["model"], tmp_path / "moved")
    assert diptych.load(tmp_path / "moved").labels == fitted["labels"]
    pushed = diptych.push(tmp_path / "moved", "user/model", dry_run=True)
    assert {"classifier.npz", "encoder/model.safetensors"} <= set(pushed["files"]) and pushed["left_out"] == [
        "seen.npz"
    ]
    with pytest.raises(InputError, match="names of its classes"):
        diptych.push(tmp_path / "moved", "user/model", public=True)
    stored = dict(np.load(tmp_path / "moved/classifier.npz"))
    np.savez(tmp_path / "moved/classifier.npz", **stored | {"format_version": 2})
    with pytest.raises(InputError, match="Upgrade"):
        diptych.load(tmp_path / "moved")


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "parquet"])
def test_classify_writes_a_table(fitted, tables, tmp_path, suffix, capsys):
    out = tmp_path / f"labels.{suffix}"
    assert main(["classify", fitted["model"], str(tables[1]), "--out", str(out), "--top", "2"]) == 0
    assert "Wrote 36 images" in capsys.readouterr().out
    text = "" if suffix == "parquet" else out.read_text(encoding="utf-8-sig")
    rows = {
        "csv": lambda: list(csv.DictReader(text.splitlines())),
        "tsv": lambda: list(csv.DictReader(text.splitlines(), delimiter="\t")),
        "jsonl": lambda: list(map(json.loads, text.splitlines())),
        "json": lambda: json.loads(text),
        "parquet": lambda: pq.read_table(out).to_pylist(),
    }[suffix]()
    expected = diptych.classify(fitted["model"], tables[1])["predictions"]
    assert [(str((tmp_path / row["image"]).resolve()), row["label"] or None) for row in rows] == [
        (row["image"], row["label"]) for row in expected
    ]
    assert [row["best_2"] for row in rows] == [list(row["scores"])[1] for row in expected]
    with pytest.raises(InputError, match="exists"):
        diptych.classify(fitted["model"], tables[1], out=out)


def test_refusals(fitted, tables, trained, shapes, tmp_path):
    image = tables[1].with_name("red-bar-0.png")
    for call, message in [
        (lambda: diptych.classify(fitted["model"], image, labels="c0b,cat"), "no class 'cat'"),
        (lambda: diptych.classify(fitted["model"], image, multi_label=True), "one label"),
        (lambda: diptych.classify(trained["model"], image, labels="a,b", reject=False), "no effect"),
        (lambda: diptych.export(fitted["model"], to="transformers", out=tmp_path / "hf"), "classifier"),
        (lambda: fit(shapes / "train.csv", trained, tmp_path / "run"), "no labels"),
        (lambda: fit(tables[0], trained, tmp_path / "run", lr=0.1), "Unknown option"),
        (lambda: fit(tables[0], trained, fitted["report"].removesuffix("report.html"), views=False), "different run"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert fit(tables[0], trained, tmp_path / "run", dry_run=True)["estimated_cache_bytes"] > 0
    assert not (tmp_path / "run").exists()


def test_the_heads_agree_with_scikit_learn(monkeypatch):
    monkeypatch.setattr(heads, "_RIDGES", (1e-6,))
    monkeypatch.setattr("diptych.methods.classifier.examples._VALUES_AT_ONCE", 1000)  # in several chunks
    examples = clusters([40] * 4, spread=0.5)
    inputs = examples.embeddings
    labels = examples.labels[:, 0]
    ours = heads.fit_heads(examples, torch.arange(len(examples)))
    scaled = (inputs - inputs.mean(0)) / (inputs - inputs.mean(0)).norm(dim=1).mean()
    references = {
        (heads.DISCRIMINANT, 1e-6): LinearDiscriminantAnalysis().fit(inputs, labels).decision_function(inputs),
        (heads.LOGISTIC, 0.3): LogisticRegression(C=1 / 0.3, tol=1e-8).fit(scaled, labels).decision_function(scaled),
    }
    for key, expected in references.items():
        expected = expected - expected.mean(1, keepdims=True)
        np.testing.assert_allclose(ours[key](inputs), expected / expected.std(), atol=0.02)


def test_probabilities_are_calibrated_and_rejections_keep_their_rate():
    chosen = selection_of(clusters([60] * 8, spread=0.4)).classifier(0.1)
    fresh = clusters([400] * 8, seed=1, spread=0.4)
    logits, is_unfamiliar = chosen.run(fresh, torch.arange(len(fresh)))
    accuracy = (logits.argmax(1) == fresh.labels[:, 0]).float().mean()
    assert 0.5 < accuracy < 0.9 and float(logits.softmax(1).amax(1).mean()) == pytest.approx(float(accuracy), abs=0.04)
    assert float(is_unfamiliar.float().mean()) == pytest.approx(0.1, abs=0.04)


def test_no_label_of_a_fold_reaches_the_classifier_that_scores_it():
    examples = clusters([10] * 4)
    folds = deal_folds(examples, list(map(str, range(40))), 0)
    labels = torch.where(folds[:, None] == 0, (examples.labels + 1) % 4, examples.labels)
    first, second = (
        Selection(Examples(examples.views, own, 4, False), folds, 0).nested(0.01)[0]
        for own in (examples.labels, labels)
    )
    assert first[folds == 0].equal(second[folds == 0]) and not first[folds == 1].equal(second[folds == 1])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 11)), min_size=1, max_size=40), st.integers(0, 9))
def test_folds_keep_units_whole_and_never_take_a_class_away(rows, seed):
    labels = torch.tensor([[label] for label, _ in rows])
    units = [f"{label}/{unit}" for label, unit in rows]
    folds = deal_folds(Examples(torch.zeros(1, len(rows), 2), labels, 4, False), units, seed)
    assert len(set(zip(units, folds.tolist(), strict=True))) == len(set(units))
    for fold in set(folds.tolist()) - {ALWAYS_TRAINED}:
        assert set(labels[folds != fold, 0].tolist()) == set(labels[:, 0].tolist())
