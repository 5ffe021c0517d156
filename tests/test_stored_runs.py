"""Runs and searches of format 1 keep their split and their templates. Add to these tests; never edit them to pass."""

import json
import shutil

import numpy as np
import pytest

import diptych
from diptych.commands.trials import Plan
from diptych.data.splits.corpus_holdout import hold_out
from diptych.data.text.corpus import Corpus, Example
from diptych.engine.recipes import build_options
from diptych.engine.run_folder import RunFolder
from diptych.errors import InputError
from diptych.methods import METHODS
from diptych.models.config import SIGLIP
from tests.pictures import noise
from tests.runs import EXACT, dying_after
from tests.stored_runs import FORMATS, SENTENCES, restore
from tests.test_promises import embeddings_of, with_weights

COMMAND = {"from_": "start", "out": "run", "steps": 6, "save_every": 3, "val_every": 3, "batch_size": 16, **EXACT}
OLD_TEMPLATES = ["a photo of a {}.", "an aerial photo of a {}."]


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_as_it_was(expected):
    np.testing.assert_allclose(embeddings_of("run"), expected["embeddings"], atol=1e-4)
    for part, top1 in expected["eval"].items():
        assert diptych.evaluate("run", "labels.csv", part=part, **EXACT)["top1"] == top1


@pytest.mark.parametrize("command", [COMMAND, {"recipe": "run/recipe.toml", "out": "run"}], ids=["flags", "recipe"])
def test_an_unfinished_run_ends_as_it_would_have(tmp_path, command):
    expected = restore("run-v1-unfinished", tmp_path)
    assert diptych.load("run/checkpoints/step-00000003").model.templates == OLD_TEMPLATES
    with dying_after(1):  # By now its record is in the new format.
        diptych.train_clip("labels.csv", **command)
    result = diptych.train_clip("labels.csv", **COMMAND)
    assert {name: result["after"][name] for name in expected["after"]} == expected["after"]
    assert diptych.load("run").model.templates == OLD_TEMPLATES
    assert_as_it_was(expected)


def test_a_finished_run_keeps_its_parts_and_templates_and_says_what_it_lacks(tmp_path):
    expected, templates = restore("run-v1-finished", tmp_path), ["short", "a {} thing"]
    assert_as_it_was(expected)
    (scores,) = diptych.load("run", **EXACT).classify([noise(0)], ["disc", "bar"])
    assert scores == pytest.approx(expected["classify"], abs=1e-4)  # Processors round differently.
    result = diptych.train_clip("labels.csv", templates=templates, **COMMAND)
    assert (result["after"], result["drift"]) == (expected["after"], None)
    assert "earlier release" in result["notes"][-1]
    scores = diptych.evaluate("run", "labels.csv", **EXACT)
    assert scores["images"] == 120 and "no full record" in scores["notes"][0]
    # What is made from it knows no more.
    chained = diptych.train_clip("labels.csv", **COMMAND | {"from_": "run", "out": "next"})
    assert "no full record" in chained["notes"][0]
    assert "no full record" in diptych.evaluate("next", "labels.csv", **EXACT)["notes"][0]
    assert diptych.load("next").model.templates == [*OLD_TEMPLATES, "a {} thing"]


def test_a_model_folder_alone_has_the_templates_of_its_format(tmp_path):
    with_weights(FORMATS / "model-v1-clip", tmp_path / "model")
    assert diptych.load("model").model.templates == OLD_TEMPLATES


def test_sentences_keep_their_split():
    corpus = Corpus("corpus", [Example(text, {"en": text}) for text in SENTENCES])
    expected = json.loads((FORMATS / "run-v1-finished/expected.json").read_text())["sentences"]
    assert [list(part.inputs) for part in hold_out(corpus, None, False, version=1)] == expected


def test_a_search_gives_its_later_trials_the_same_split_and_templates(tmp_path):
    restore("run-v1-finished", tmp_path)
    (tmp_path / "search").mkdir()
    (tmp_path / "search/tune.json").write_text('{"format_version": 1, "id": "old"}')
    recipe = 'from = "start"\nsteps = 2\n[tune]\nmethod = "clip"\n[tune.space]\nlr = [1e-3]'
    (tmp_path / "search.toml").write_text(recipe)
    diptych.tune("search.toml", "labels.csv", out="search", trials=1)
    assert (
        RunFolder(tmp_path / "search/trials/0000").record().inputs["the test data"]
        == (RunFolder(tmp_path / "run").record().inputs["the test data"])
    )
    assert diptych.load("search").model.templates == OLD_TEMPLATES
    assert diptych.evaluate("search", "labels.csv", part="test")["left_out"] == 0


def test_a_search_gives_its_later_trials_the_same_method(tmp_path):
    for method, kept in (("clip", {"optimizer": "adamw"}), ("caption", {"concepts_by": "encoder"})):
        plan = Plan(method, tmp_path / "search.toml", {}, ["pairs.csv"], {"lr": [1e-3]})
        old, new = (
            plan.options({}, RunFolder(tmp_path / "run"), version).as_json(include=set(kept)) for version in (1, 2)
        )
        assert (old, new) == (kept, dict.fromkeys(kept))


def test_its_recipe_repeats_it_in_a_new_folder(tmp_path):
    expected = restore("run-v1-finished", tmp_path)
    diptych.train_clip(recipe="run/recipe.toml", out="again")
    first, again = (RunFolder(tmp_path / name).record() for name in ("run", "again"))
    assert again.inputs["the test data"] == first.inputs["the test data"]
    assert diptych.load("again").model.templates == [*OLD_TEMPLATES, "a {} thing"]
    assert diptych.evaluate("again", "labels.csv", part="test", **EXACT)["top1"] == expected["eval"]["test"]


@pytest.mark.parametrize(
    ("method", "settings", "kept"),
    [
        ("clip", 'arch = "small"', {"optimizer": "adamw", "anchor": 0, "split_version": 1}),
        ("caption", "concepts = 16", {"concepts_by": "encoder", "encoder": SIGLIP}),
        ("fusion", 'task = "vqa"', {"encoder": SIGLIP}),
        ("ground", "", {"encoder": SIGLIP, "lm": "HuggingFaceTB/SmolLM2-135M-Instruct"}),
    ],
)
def test_a_recipe_keeps_what_its_format_left_unsaid(tmp_path, method, settings, kept):
    for first_line, expected in (("format_version = 1", kept), ("", dict.fromkeys(kept))):
        (tmp_path / "recipe.toml").write_text(f"{first_line}\n{settings}")
        options = build_options(METHODS[method].options, {"data": "pairs.csv", "out": "run"}, "recipe.toml")
        assert options.as_json(include=set(kept)) == expected


def test_flags_override_an_earlier_recipe(tmp_path):
    def built(method, written, **flags):
        (tmp_path / "recipe.toml").write_text(f"format_version = 1\n{written}")
        return build_options(METHODS[method].options, {"data": "pairs.csv", "out": "run"} | flags, "recipe.toml")

    assert built("fusion", 'task = "vqa"', blind=True).encoder is None
    assert built("caption", "concepts = 16", concepts=0).concepts_by is None
    assert built("clip", "", templates="short").templates == ["short"]
    assert built("clip", "split_version = 2").label_level is None


def test_a_newer_or_damaged_record_is_refused(trained, shapes, tmp_path):
    model = shutil.copytree(trained["model"], tmp_path / "model")
    np.savez(model / "seen.npz", format_version=2)
    with pytest.raises(InputError, match="Upgrade Diptych"):
        diptych.evaluate(model, shapes / "test.csv")
    np.savez(model / "seen.npz", format_version=np.array([print], object))
    with pytest.raises(InputError, match=r"Cannot read .*seen\.npz"):
        diptych.evaluate(model, shapes / "test.csv")
