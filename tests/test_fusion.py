"""Training and using fusion models, as a user does."""

import csv
import json
import shutil
import tomllib

import numpy as np
import pytest
import torch
from PIL import Image

import diptych
from diptych.cli.main import main
from diptych.errors import InputError
from diptych.methods.fusion.config import OBJECTIVE_NAMES
from tests.cases import fuse, images_of
from tests.pictures import write_table
from tests.runs import EXACT, assert_same_weights, dying_after, metrics_of, scores_of, weights_of

LEARNS = {"lr": 3e-3, "dropout": 0}


@pytest.fixture(scope="module")
def answering(cases, trained, tmp_path_factory):
    """From the images themselves."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DIPTYCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        out, test = tmp_path_factory.mktemp("answering") / "run", cases / "vqa.test.csv"
        return fuse(cases, "vqa", out, encoder=trained["model"], test=test, steps=80, val_every=40, **LEARNS)


@pytest.fixture(scope="module")
def pretrained(cases, tmp_path_factory):
    return fuse(cases, "pretrain", tmp_path_factory.mktemp("pretrained") / "run", steps=12)


@pytest.mark.parametrize("objective", OBJECTIVE_NAMES)
def test_every_objective_learns(objective, cases, tmp_path):
    names = {"region_classes": cases / "classes.csv"} if objective.startswith(("vmlm", "mmxlm")) else {}
    steps = {"itm": 150, "itkm": 240, "tlm-itm": 300, "blind-tlm": 90, "mrc": 60, "mrc-kl": 60}.get(objective, 30)
    result = fuse(
        cases, "pretrain", tmp_path / "run", objective=objective, steps=steps, val_every=steps // 3, **names, **LEARNS
    )
    losses = [row["loss"] for row in metrics_of(tmp_path / "run")]
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:3])
    assert result["after"]["mean_score"] > result["before"]["mean_score"]
    assert np.isfinite(result["after"][f"{objective}/loss"])


@pytest.mark.parametrize(
    ("task", "options", "score"),
    [
        ("vqa", {"answer_loss": "sigmoid"}, "accuracy"),
        ("choice", {}, "accuracy"),
        ("classify", {"balance": True}, "auroc"),
        ("match", {"protocol": "full", "rank_loss": "softmax", "negatives": 2}, "de/mean_r1"),
    ],
)
def test_every_task_learns_a_tiny_set(task, options, score, cases, tmp_path):
    result = fuse(cases, task, tmp_path / "run", steps=200, val_every=100, **options, **LEARNS)
    assert result["after"][score] > 90 > 60 > result["before"][score]
    again = diptych.evaluate(result["model"], cases / f"{task}.val.csv", regions=cases / "regions", **EXACT)
    assert again[score] == result["after"][score]


def test_a_run_proves_that_it_looks_at_the_images(answering):
    run = answering["report"].removesuffix("/report.html")
    assert answering["outcome"] == "helped" and "commonest answer" in answering["baseline"]
    assert answering["before"]["accuracy"] == 25  # "disc" or "bar", for half of half of the questions
    assert answering["after"]["accuracy"] > 85 > 45 > answering["without_images"]["accuracy"]
    with open(answering["report"]) as page:
        text = page.read()
    assert (
        "With the images withheld" in text
        and ("what colour is that" in text or "a disc or a bar" in text)
        and "<h3>Right</h3>" in text
    )
    with open(f"{run}/predictions/val-00000080.jsonl") as file:
        saved = list(map(json.loads, file))
    logged = metrics_of(run, "val")[-1]
    assert 100 * np.mean([row["answer"] == row["truth"] for row in saved]) == pytest.approx(
        logged["accuracy"], abs=0.01
    )


def test_one_question_equals_its_row_in_a_table(answering, cases, tmp_path, capsys):
    moved = shutil.copytree(answering["model"], tmp_path / "moved")
    assert json.loads((moved / "diptych.json").read_text())["config"]["regions"]["encoder"] is None
    model, image = diptych.load(moved, **EXACT), cases / "images/test-red-disc-0.png"
    best = model.ask(image, "what colour is that", top=3)
    assert best[0][0] == "red" and len(best) == 3 and best[0][1] > best[1][1] > best[2][1]
    with Image.open(image) as opened:
        assert model.ask(opened, "what colour is that", top=3) == best
    assert main(["ask", str(moved), str(image), "what colour is that", "--json", "--precision", "fp32"]) == 0
    assert json.loads(capsys.readouterr().out)["answer"] == "red"
    table = write_table(
        tmp_path / "new.csv", [(image, "=what colour is that"), (image, "what colour is that")], ("image", "question")
    )
    assert diptych.ask(model, table, out=tmp_path / "answers.csv")["rows"] == 2
    with open(tmp_path / "answers.csv", encoding="utf-8-sig") as file:
        first, second = csv.DictReader(file)
    assert first["text"].startswith(" =") and float(second["confidence"]) == pytest.approx(best[0][1], abs=1e-3)
    assert (tmp_path / second["image"]).samefile(image)
    with pytest.raises(InputError, match="exists"):
        diptych.ask(model, table, out=tmp_path / "answers.csv")
    for arguments, options, message in (
        ((image,), {}, "Give a question"),
        ((image, ""), {}, "empty"),
        ((image, "what"), {"choices": ["a", "b"]}, "multiple choice"),
        ((image, "what"), {"regions": cases / "regions"}, "finds its own"),
        ((tmp_path / "none.png", "what"), {}, "Cannot read the image"),
    ):
        with pytest.raises(InputError, match=message):
            diptych.ask(model, *arguments, **options)
    with pytest.raises(InputError, match="is a fusion model, and this needs a dual encoder"):
        diptych.embed(moved, table, out=tmp_path / "vectors.npy")


def test_an_unseen_answer_is_wrong_and_reported(answering, cases, tmp_path):
    image = cases / "images/test-red-disc-0.png"
    rows = [(image, "what colour is that", answer) for answer in ("Red", "crimson")]
    scores = diptych.evaluate(
        answering["model"], write_table(tmp_path / "new.csv", rows, ("image", "question", "answer")), **EXACT
    )
    assert (scores["accuracy"], scores["unseen_answers"]) == (50, 1)
    (tmp_path / "answers.txt").write_text("disc\nbar\nred\n")
    result = fuse(cases, "vqa", tmp_path / "run", answers=tmp_path / "answers.txt")
    assert diptych.load(result["model"]).answers == ["disc", "bar", "red"]
    assert result["after"]["unseen_answers"] == 20 and any("20 of the 48 rows" in note for note in result["notes"])


def test_a_blind_model_needs_no_encoder_and_knows_no_colour(cases, tmp_path):
    result = fuse(cases, "vqa", tmp_path / "run", blind=True, regions=None, steps=40, **LEARNS)
    assert result["after"]["accuracy"] == pytest.approx(100 * (1 / 6 + 1 / 2) / 2, abs=0.01)
    assert diptych.ask(result["model"], cases / "images/test-red-disc-0.png", "a disc or a bar")["answer"] in (
        "disc",
        "bar",
    )


def test_reranking_mends_a_weak_encoder_and_leaves_it_alone_at_weight_0(cases, shapes, trained, hf, tmp_path):
    sets = {"data": shapes / "train.csv", "val": shapes / "val.csv", "test": shapes / "test.csv"}
    result = fuse(
        cases, "match", tmp_path / "run", encoder=trained["model"], steps=150, val_every=150, **sets, **LEARNS
    )
    assert result["before"]["text_to_image_r1"] == pytest.approx(trained["after"]["text_to_image_r1"], abs=5)
    own = scores_of(trained["model"], shapes / "test.csv", rerank=result["model"])
    assert own["mean_r1"] == result["after"]["mean_r1"] and own["rerank_weight"] == result["rerank_weight"]
    alone = scores_of(result["model"], shapes / "test.csv", protocol="rerank")
    assert (alone["protocol"], alone["mean_r1"]) == ("rerank", own["mean_r1"])
    weak = {"model": hf["siglip"], "data": shapes / "test.csv", "rerank": result["model"], "part": "all", **EXACT}
    with pytest.raises(InputError, match="fitted for another encoder"):
        diptych.evaluate(**weak)
    with pytest.raises(InputError, match="cannot be fitted on the rows that score it"):
        diptych.evaluate(**weak, val=shapes / "test.csv")
    mended = diptych.evaluate(**weak, val=shapes / "val.csv")
    assert mended["rerank_weight"] > 0 and mended["mean_r1"] > mended["first_stage"]["mean_r1"] + 20
    assert mended["text_to_image_r10"] == mended["first_stage"]["text_to_image_r10"]
    alone, plain = (
        diptych.evaluate(**weak, rerank_weight=0),
        diptych.evaluate(hf["siglip"], shapes / "test.csv", **EXACT),
    )
    assert alone["mean_recall"] == pytest.approx(plain["mean_recall"], abs=1)
    images = [cases / f"images/test-{name}-0.png" for name in ("red-disc", "blue-bar")]
    texts = ["a red disc", "a blue bar", "a green disc"]
    logits = diptych.load(result["model"], **EXACT).match(images, texts)
    assert (logits > 0).tolist() == [[True, False, False], [False, True, False]]
    checkpoint = diptych.load(tmp_path / "run/checkpoints/step-00000150", **EXACT)
    assert checkpoint.match(images, texts) == pytest.approx(logits, abs=1e-5)
    assert checkpoint.network.config.rerank_weight == result["rerank_weight"]


def test_without_validation_the_test_set_has_no_part_in_a_rerankers_weight(cases, shapes, hf, tmp_path):
    common = {"data": shapes / "train.csv", "encoder": hf["siglip"], "val": None, "holdout": 0, "steps": 40, **LEARNS}
    first, second = (
        fuse(cases, "match", tmp_path / name, test=shapes / f"{name}.csv", **common) for name in ("val", "test")
    )
    assert first["rerank_weight"] == second["rerank_weight"] and "training rows" in first["notes"][0]
    assert_same_weights(tmp_path / "val", tmp_path / "test")


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("pretrain", {"adversarial": "alternating", "adv_steps": 2, "objective": "itm,mlm:2,mrm-nce,mkm"}),
        ("match", {"hard_negatives": "mined", "mine_every": 3, "hard_among": 6, "ema": 0.5}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(task, options, cases, tmp_path):
    options |= {"steps": 7, "save_every": 1}
    fuse(cases, task, tmp_path / "whole", **options)
    with dying_after(4):
        fuse(cases, task, tmp_path / "broken", **options)
    fuse(cases, task, tmp_path / "broken", **options)
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")
    diptych.train_fusion(recipe=tmp_path / "whole/recipe.toml", out=tmp_path / "again")
    assert_same_weights(tmp_path / "whole", tmp_path / "again")
    step = sorted((tmp_path / "whole/checkpoints").iterdir())[-1]
    assert diptych.evaluate(step, cases / "match.val.csv", regions=cases / "regions", **EXACT)["protocol"] == "quick"


@pytest.mark.parametrize(
    ("task", "options", "strategy"),
    [
        ("pretrain", {"objective": "itm,mmxlm,mrm-nce,mkm", "adversarial": "both", "adv_steps": 2}, "ddp"),
        ("match", {"hard_negatives": "online", "hard_among": 5, "hard_count": 2}, "fsdp"),
    ],
)
def test_chunks_and_processes_change_no_gradient(task, options, strategy, cases, tmp_path):
    names = {"region_classes": cases / "classes.csv"} if task == "pretrain" else {}
    options |= {"dropout": 0, "batch_size": 5, "log_every": 1, "lr": 1e-4, **names}
    ways = {"one": {}, "chunks": {"chunk_size": 2}, "two": {"processes": 2, "strategy": strategy, "chunk_size": 2}}
    results = [fuse(cases, task, tmp_path / name, **options, **way) for name, way in ways.items()]
    for name in ("chunks", "two"):
        for key in ("loss", "gradient_norm"):
            ours, plain = ([row[key] for row in metrics_of(tmp_path / one)] for one in (name, "one"))
            assert ours == pytest.approx(plain, rel=2e-3)
    assert results[2]["before"] == results[0]["before"]


def test_heads_start_from_the_matching_head(pretrained, cases, tmp_path):
    assert {
        "itm/accuracy",
        "mlm/loss",
        "mrfr/cosine",
        "mrc-kl/accuracy",
        "tlm/accuracy",
        "itm/matched_distance",
    } <= pretrained["after"].keys()
    match = weights_of(pretrained["model"].removesuffix("/model"))["heads.match.out.weight"]
    memes = [
        {"id": 1, "img": str(cases / image), "text": "a", "label": int(shape == "bar")}
        for image, _, shape in images_of(cases, "val")
    ]
    (tmp_path / "memes.jsonl").write_text("\n".join(map(json.dumps, memes)))
    for name, task, head, expected, data in (
        ("rank", "match", "rank", match[1:], {}),
        ("binary", "classify", "label", match, {}),
        ("memes", "classify", "label", match.flip(0), {"data": tmp_path / "memes.jsonl", "val": None}),
    ):
        result = fuse(cases, task, tmp_path / name, from_=pretrained["model"], lr=1e-12, steps=1, **data)
        torch.testing.assert_close(weights_of(tmp_path / name)[f"heads.{head}.out.weight"], expected)
        assert result["baseline"] == "the model that the run started from"


def test_going_on_keeps_the_old_answers_and_adds_new_ones(answering, cases, tmp_path):
    rows = [
        (cases / image, "what colour is that", {"red": "crimson"}.get(colour, colour))
        for image, colour, _ in images_of(cases, "train")
    ]
    table, test = write_table(tmp_path / "new.csv", rows, ("image", "question", "answer")), cases / "vqa.test.csv"
    result = fuse(
        cases, "vqa", tmp_path / "run", from_=answering["model"], data=table, test=test, regions=None, steps=1
    )
    assert diptych.load(result["model"]).answers == [*diptych.load(answering["model"]).answers, "crimson"]
    assert result["before"]["accuracy"] == pytest.approx(answering["after"]["accuracy"], abs=3)


def test_a_dry_run_writes_nothing_and_a_time_limit_is_resolved(cases, trained, tmp_path):
    options = {"encoder": trained["model"], "steps": None}
    estimate = fuse(cases, "match", tmp_path / "dry", dry_run=True, **options)
    assert estimate["estimated_cache_bytes"] > 0 and not (tmp_path / "dry").exists() and diptych.cache()["bytes"] == 0
    result = fuse(cases, "vqa", tmp_path / "run", minutes=0.15, max_encoded=30, **options)
    assert tomllib.loads((tmp_path / "run/recipe.toml").read_text())["steps"] == result["steps"]
    assert any("30 of the 72 images" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("vqa", {"margin": 0.1}, "belongs to --task match"),
        ("vqa", {"adv_lr": 1.0}, "takes --adversarial"),
        ("vqa", {"grid": 2}, "precomputed"),
        ("vqa", {"batch_tokens": 5}, "must be at least"),
        ("vqa", {"data": "match.train.csv"}, "no answer column"),
        ("match", {"hard_pool": 3}, "only encoder and mined"),
        ("match", {"protocol": "rerank"}, "needs images"),
        ("match", {"negatives": 0}, "nothing to be ranked against"),
        ("pretrain", {"objective": "mlmm"}, "Did you mean 'mlm'"),
        ("pretrain", {"objective": "mlm", "ot_weight": 1}, "no --objective mismatches"),
        ("pretrain", {"objective": "vmlm"}, "names of the regions' classes"),
        ("pretrain", {"objective": "mrfr", "blind": True}, "needs regions"),
        ("pretrain", {"objective": "tlm", "data": "match.train.csv"}, "translation column"),
    ],
)
def test_what_cannot_work_is_refused(task, options, message, cases, tmp_path):
    data = {"data": cases / options["data"]} if "data" in options else {}
    with pytest.raises(InputError, match=message):
        fuse(cases, task, tmp_path / "run", **options | data)
