"""The same command goes on to the same weights, and a different one is refused."""

import os
import shutil
import signal

import pytest

import diptych
from diptych import InputError
from diptych.engine.checkpoints import Checkpoints
from diptych.engine.run_folder import RunFolder
from diptych.shared.contrastive.caching import GradualFill
from diptych.shared.contrastive.task import DualTask
from tests.checkpoints import edit_json
from tests.runs import EXACT, assert_same_weights, dying_after, metrics_of, train

MASKED = {"mask": 0.5, "text_mask": 0.7, "unmasked_share": 0.25, "random_crop": 0.6, "flip": True}


@pytest.mark.parametrize(
    ("options", "deaths"),
    [
        (MASKED | {"dropout": 0.1, "drop_path": 0.1, "chunk_size": 5, "ema": 0.8}, [5, 6, 1]),
        (MASKED | {"loss": "sigmoid", "save_every": 3, "val": [], "holdout": 0, "val_every": None}, [9]),
        ({"from_": "siglip", "lora": 2, "layers": 2, "blend": 0.3}, [0, 7]),
        ({"from_": "clip", "lock": "image", "precision": "fp16"}, [3]),
    ],
    ids=["everything random, across the phases", "at the change of phase", "lora with the cache", "fp16"],
)
def test_a_resumed_run_equals_an_unbroken_one(shapes, hf, tmp_path, monkeypatch, options, deaths):
    options = {"steps": 12, "save_every": 2, "val_every": 4} | options
    if "from_" in options:
        options["from_"] = hf[options["from_"]]
    unbroken = train(shapes, tmp_path / "unbroken", **options)
    monkeypatch.setenv("DIPTYCH_CACHE", str(tmp_path / "another-cache"))
    for steps in deaths:
        with dying_after(steps):
            train(shapes, tmp_path / "broken", workers=0, **options)
    resumed = train(shapes, tmp_path / "broken", workers=3, **options)
    assert_same_weights(tmp_path / "unbroken", tmp_path / "broken")
    assert (resumed["before"], resumed["after"]) == (unbroken["before"], unbroken["after"])
    for kind, name in (("train", "loss"), ("val", "mean_recall")):
        logs = [
            [(row["step"], row[name]) for row in metrics_of(tmp_path / run, kind)] for run in ("unbroken", "broken")
        ]
        assert logs[0] == logs[1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_in_hand(shapes, tmp_path, monkeypatch, number):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DualTask, "after_update", lambda _: os.kill(os.getpid(), number))
        train(shapes, tmp_path / "run", val_every=6)
    assert Checkpoints(tmp_path / "run", 0).steps() == [1]
    with pytest.raises(InputError, match="has no model yet"):
        diptych.load(tmp_path / "run")


def test_an_interrupt_before_the_first_step_does_not_wait_for_the_cache(shapes, hf, tmp_path, monkeypatch):
    monkeypatch.setattr(GradualFill, "take", lambda *_: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(shapes, tmp_path / "run", from_=hf["clip"], layers=1, epochs=2)
    assert Checkpoints(tmp_path / "run", 0).steps() == []


def test_a_damaged_newest_checkpoint_costs_only_its_steps(shapes, tmp_path, capsys):
    options = {"save_every": 2, "val_every": 6}
    train(shapes, tmp_path / "unbroken", **options)
    with dying_after(5):
        train(shapes, tmp_path / "broken", **options)
    (tmp_path / "broken/checkpoints/step-00000004/moments-00000.safetensors").write_bytes(b"cut")
    train(shapes, tmp_path / "broken", **options)
    assert "Resuming after step 2" in capsys.readouterr().err
    assert_same_weights(tmp_path / "unbroken", tmp_path / "broken")


def test_a_finished_run_is_kept_and_can_be_made_longer(shapes, tmp_path):
    options = {"schedule": "constant", "warmup_steps": 2, "val_every": 3}
    first = train(shapes, tmp_path / "run", **options)
    with dying_after(0):
        assert train(shapes, tmp_path / "run", **options) == first
        train(shapes, tmp_path / "run", steps=9, **options)
    assert train(shapes, tmp_path / "run", steps=9, **options)["steps"] == 9
    train(shapes, tmp_path / "straight", steps=9, **options)
    assert_same_weights(tmp_path / "run", tmp_path / "straight")
    with pytest.raises(InputError, match="only be made longer"):
        train(shapes, tmp_path / "run", steps=8, **options)


def test_a_changed_command_is_refused_with_the_difference(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    with dying_after(3):
        train(data, tmp_path / "run", lr=0.002, save_every=1)
    with pytest.raises(InputError, match=r"--lr was 0\.002 and is now not given; --mask was not given and is now 0\.5"):
        train(data, tmp_path / "run", mask=0.5)
    moved = data.rename(tmp_path / "moved")
    table = (moved / "train.csv").read_text()
    (moved / "train.csv").write_text(table.replace("a red disc", "a crimson disc", 1))
    with pytest.raises(InputError, match="the training data has changed"):
        train(moved, tmp_path / "run", lr=0.002)
    (moved / "train.csv").write_text(table)
    assert train(moved, tmp_path / "run", lr=0.002, chunk_size=3, log_every=2)["steps"] == 6


def test_another_starting_model_is_refused(shapes, hf, tmp_path):
    train(shapes, tmp_path / "run", from_=hf["siglip"])
    with pytest.raises(InputError, match="the starting model has changed"):
        train(shapes, tmp_path / "run", from_=hf["clip"])


@pytest.mark.parametrize("start", ["scratch", "tuned", "paired"])
def test_the_stored_recipe_repeats_the_run_from_anywhere(shapes, hf, tmp_path, monkeypatch, start):
    options = {
        "scratch": {"arch": "flip-tiny", "mask": 0.5, "holdout": 0},
        "tuned": {"from_": hf["siglip"], "lora": 2, "lock": "text", "val": "val.csv:9"},
        "paired": {"image_tower": hf["vit"], "text_tower": hf["bert"], "layers": 0, "lock": "image"},
    }[start]
    monkeypatch.chdir(shapes)
    first = diptych.train_clip("train.csv", out=tmp_path / "first", epochs=1, **EXACT, **options)
    monkeypatch.chdir(tmp_path)
    diptych.train_clip(recipe="first/recipe.toml", out="second")
    assert_same_weights("first", "second")
    assert diptych.train_clip(recipe="first/recipe.toml", out="first")["after"] == first["after"]


def test_a_folder_that_is_not_ours_or_is_busy_is_left_alone(shapes, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("precious")
    with pytest.raises(InputError, match="holds other files"):
        train(shapes, tmp_path / "mine")
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["notes.txt"]
    with RunFolder(tmp_path / "busy").locked(), pytest.raises(InputError, match="Another process"):
        train(shapes, tmp_path / "busy")


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-00000002/state.json"])
def test_a_newer_format_is_refused(shapes, tmp_path, file):
    with dying_after(3):
        train(shapes, tmp_path / "run", save_every=2, val_every=6)
    edit_json(tmp_path / "run" / file, format_version=99)
    with pytest.raises(InputError, match="Upgrade Diptych"):
        train(shapes, tmp_path / "run", save_every=2, val_every=6)


def test_making_a_run_longer_keeps_the_users_files_and_spaces_validations_anew(shapes, tmp_path):
    train(shapes, tmp_path / "run", steps=2)
    (tmp_path / "run/model/LICENSE").write_text("mine")
    train(shapes, tmp_path / "run", steps=40)
    assert (tmp_path / "run/model/LICENSE").read_text() == "mine"
    assert len(metrics_of(tmp_path / "run", "val")) <= 12
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(InputError, match="no checkpoint left"):
        train(shapes, tmp_path / "run", steps=50)


def test_a_run_that_stopped_early_says_what_it_missed_and_is_not_made_longer(shapes, tmp_path):
    options = {"lr": 1e-12, "val_every": 1, "patience": 1, "mask": 0.5}
    result = train(shapes, tmp_path / "run", **options)
    assert (result["steps"], "The closing steps without masks were not reached." in result["notes"]) == (2, True)
    with pytest.raises(InputError, match="stopped early"):
        train(shapes, tmp_path / "run", steps=50, **options)


def test_resuming_by_the_recipe_does_not_lock_the_first_command_out(shapes, tmp_path):
    with dying_after(2):
        train(shapes, tmp_path / "run", epochs=0.5, save_every=1)
    finished = diptych.train_clip(recipe=tmp_path / "run/recipe.toml", out=tmp_path / "run")
    assert train(shapes, tmp_path / "run", epochs=0.5) == finished
