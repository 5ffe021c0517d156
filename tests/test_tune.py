"""Parameter search, and the callback that it shares with outside tuners."""

import csv
import itertools
import json
import shutil
import subprocess
import sys
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import tomli_w
from optuna.storages import RDBStorage

import diptych
from diptych.cli.main import main
from diptych.engine.loop import Loop
from diptych.hpo.config import TuneOptions
from diptych.hpo.folder import SearchFolder
from diptych.hpo.space import Space
from diptych.hpo.study import Study
from diptych.methods.clip.config import ClipOptions
from diptych.models.encoder import Encoder
from tests.cases import usual_options
from tests.runs import EXACT, assert_same_weights, metrics_of, scores_of, train

RANGE = {"lr": {"low": 1e-4, "high": 1e-2, "log": True}, "batch_size": {"low": 8, "high": 16, "step": 4}}


def recipe_of(shapes, folder, space=RANGE, table=None, **settings):
    usual = {"data": shapes / "train.csv", "val": shapes / "val.csv", "arch": "tiny", "steps": 4, "val_every": 2}
    written = json.loads(
        json.dumps({n: one for n, one in (usual | EXACT | settings).items() if one is not None}, default=str)
    )
    (path := folder / "search.toml").write_text(
        tomli_w.dumps(written | {"tune": {"method": "clip", "space": space} | (table or {})})
    )
    return path


@pytest.mark.parametrize("processes", [1, 2])
def test_the_callback_gets_each_validation_with_a_checkpoint_that_opens(shapes, tmp_path, processes):
    heard = []

    def hear(progress):
        heard.append(progress)
        assert scores_of(progress.checkpoint, shapes / "val.csv")["mean_recall"] == pytest.approx(
            progress.scores["mean_recall"], abs=0.5
        )

    result = train(shapes, tmp_path, val_every=2, on_validation=hear, processes=processes)
    assert [(one.step, one.steps) for one in heard] == [(2, 6), (4, 6), (6, 6)]
    assert [one.goal for one in heard] == [row["mean_recall"] for row in metrics_of(tmp_path, "val")[1:]]
    assert [one.step for one in heard if one.is_best][-1] == result["best_step"]


def test_a_callback_that_raises_leaves_a_run_that_resumes(shapes, tmp_path):
    with pytest.raises(KeyError):
        train(shapes, tmp_path / "stopped", val_every=2, on_validation=mock.Mock(side_effect=[None, KeyError]))
    train(shapes, tmp_path / "stopped", val_every=2, on_validation=(rest := mock.Mock()))
    train(shapes, tmp_path / "whole", val_every=2)
    assert rest.call_count == 1
    assert_same_weights(tmp_path / "stopped", tmp_path / "whole")
    with pytest.raises(diptych.InputError, match="never be called"):
        train(shapes, tmp_path / "unheard", val=None, holdout=0, on_validation=print)


def test_the_best_trial_is_the_result_and_poor_ones_stop_early(shapes, tmp_path, capsys):
    rates, out = [1e-3, 8e-4, 1.2e-3, 1e-9], tmp_path / "search"
    recipe = recipe_of(shapes, tmp_path, {"lr": rates}, steps=40, val_every=10, test=shapes / "test.csv")
    result = diptych.tune(recipe, out=out)
    trials, best = result["trials"], result["best"]
    assert [(one["settings"]["lr"], one["state"]) for one in trials] == list(
        zip(rates, ["finished"] * 3 + ["stopped early"], strict=True)
    )
    assert metrics_of(out / "trials/0003", "val")[-1]["step"] == 10
    assert (
        best["score"]
        == max(one["score"] for one in trials)
        == pytest.approx(result["val"][0]["after"]["mean_recall"], abs=1e-3)
    )
    assert result["data"].endswith("test.csv") and isinstance(diptych.load(out), Encoder)
    assert [one.parent.name for one in out.glob("trials/*/model")] == [f"{best['trial']:04}"]
    with open(result["table"], encoding="utf-8-sig", newline="") as file:
        assert [float(row["lr"]) for row in csv.DictReader(file)] == rates
    diptych.train_clip(recipe=result["recipe"], out=tmp_path / "again")
    assert_same_weights(tmp_path / "again", out)
    with mock.patch.object(Loop, "run", side_effect=AssertionError):
        assert main(["tune", str(recipe), "--out", str(out)]) == 0
    assert f"{best['trial']}      best" in capsys.readouterr().out
    with pytest.raises(diptych.InputError, match="diptych tune"):
        diptych.train_clip(recipe=recipe, out=tmp_path / "plain")


def test_an_interrupted_search_ends_as_an_unbroken_one(shapes, tmp_path):
    recipe, plain, calls = recipe_of(shapes, tmp_path), Loop._tell, []

    def interrupting(loop, validation):
        calls.append(loop.state.step)
        plain(loop, validation)
        if len(calls) == 3:
            raise KeyboardInterrupt

    whole = diptych.tune(recipe, out=tmp_path / "whole", trials=3, keep_models=True)
    with mock.patch.object(Loop, "_tell", interrupting):
        with pytest.raises(KeyboardInterrupt):
            diptych.tune(recipe, out=tmp_path / "broken", trials=2)
        assert len(diptych.tune(recipe, out=tmp_path / "broken", trials=2)["trials"]) == 2
        resumed = diptych.tune(recipe, out=tmp_path / "broken", trials=3)
    assert calls == [2, 4] * 3  # No step was taken twice.
    for name in ("settings", "score", "state"):
        assert [one[name] for one in resumed["trials"]] == [one[name] for one in whole["trials"]]
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")
    diptych.tune(recipe, out=tmp_path / "whole", trials=3)
    assert len(list(tmp_path.glob("whole/trials/*/model"))) == 3
    with pytest.raises(diptych.InputError, match="another study"):
        diptych.tune(recipe, out=tmp_path / "whole", storage=f"sqlite:///{(tmp_path / 'other.db').as_posix()}")
    shutil.rmtree(tmp_path / "broken/trials")
    assert diptych.tune(recipe, out=tmp_path / "broken", trials=3)["after"] == whole["after"]
    with pytest.raises(diptych.InputError, match="training data has changed"):
        diptych.tune(recipe_of(shapes, tmp_path, data=shapes / "test.csv"), out=tmp_path / "whole", trials=4)
    with pytest.raises(diptych.InputError, match="steps was 4 and is now 5"):
        diptych.tune(recipe_of(shapes, tmp_path, steps=5), out=tmp_path / "whole")
    with pytest.raises(diptych.InputError, match="validation data has changed"):
        diptych.tune(recipe_of(shapes, tmp_path, val=shapes / "test.csv"), out=tmp_path / "whole", trials=4)
    assert len(diptych.tune(recipe_of(shapes, tmp_path), out=tmp_path / "whole", trials=4)["trials"]) == 4


def test_two_workers_share_a_study_through_a_database(shapes, tmp_path):
    recipe, storage = recipe_of(shapes, tmp_path), f"sqlite:///{(tmp_path / 'shared.db').as_posix()}"
    # Each waits in its first trial for the other, so that both take part however slowly they start.
    script = """if True:
        import pathlib, sys, time, diptych
        from diptych.engine.loop import Loop
        plain, (recipe, storage, out) = Loop.run, sys.argv[1:]
        def run(loop, *arguments):
            pathlib.Path(out + ".ready").touch()
            while len(list(pathlib.Path(out).parent.glob("*.ready"))) < 2:
                time.sleep(0.05)
            return plain(loop, *arguments)
        Loop.run = run
        diptych.tune(recipe, out=out, storage=storage, trials=4)
    """
    workers = [subprocess.Popen([sys.executable, "-c", script, recipe, storage, tmp_path / name]) for name in "ab"]
    try:
        assert [worker.wait(200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    results = [diptych.tune(recipe, out=tmp_path / name, storage=storage, trials=4) for name in "ab"]
    assert results[0]["trials"] == results[1]["trials"] and not results[0]["running"]
    runs = [[int(one.name) for one in (tmp_path / name / "trials").glob("0*")] for name in "ab"]
    assert all(runs) and sorted(runs[0] + runs[1]) == [one["trial"] for one in results[0]["trials"]]
    assert len({one["settings"]["lr"] for one in results[0]["trials"]}) == len(results[0]["trials"]) in (4, 5)
    assert sorted(("model" in one, "elsewhere" in one) for one in results) == [(False, True), (True, False)]


def join_study(folder, name, settings):
    options = TuneOptions.parse({"storage": f"sqlite:///{(folder / 'shared.db').as_posix()}"})
    return Study(SearchFolder(folder / name), options, Space(RANGE, ClipOptions, "a test"), settings)


def begin_trial(folder, name, settings):
    with closing(join_study(folder, name, settings)) as study, study.next_trial():
        return json.loads((folder / name / "tune.json").read_text())["study"], study.agreed("score", name)


@pytest.mark.parametrize("overtaken_at", range(10))
def test_a_worker_that_is_overtaken_after_any_read_agrees_with_the_other(tmp_path, monkeypatch, overtaken_at):
    reads, others = itertools.count(), []

    def overtaken(read):
        def stale(*arguments, **keywords):
            found = read(*arguments, **keywords)
            if next(reads) == overtaken_at:
                others.append(begin_trial(tmp_path, "b", {"steps": 4}))
            return found

        return stale

    for name in ("get_study_user_attrs", "get_all_trials", "_get_trials"):
        monkeypatch.setattr(RDBStorage, name, overtaken(getattr(RDBStorage, name)))
    assert [begin_trial(tmp_path, "a", {"steps": 4})] == others


def test_workers_with_different_recipes_never_share_a_study(tmp_path):
    with closing(join_study(tmp_path, "a", {"steps": 4})) as early:
        begin_trial(tmp_path, "b", {"steps": 5})
        with pytest.raises(diptych.InputError, match="steps was 5 and is now 4"), early.next_trial():
            pass


@pytest.mark.parametrize("method", ["shrink", "caption", "fusion", "ground", "vlm"])
def test_every_method_can_be_tuned_on_shared_features(shapes, cases, hf, trained, tmp_path, method):
    frozen = {"encoder": trained["model"], "arch": None}
    settings = {
        "shrink": {"model": trained["model"], "arch": None, "steps": 0, "val_every": None},
        "caption": frozen | {"arch": "tiny"},
        "fusion": usual_options(cases, "vqa", {"regions": None}) | {"encoder": trained["model"]},
        "ground": frozen | {"lm": hf["llama"]},
        "vlm": {"from": hf["idefics3"], "arch": None},
    }[method]
    space = {"keep": [0.6, 0.9]} if method == "shrink" else {"betas": [[0.9, 0.98], [0.5, 0.9]]}
    recipe = recipe_of(shapes, tmp_path, space, {"method": method}, **settings)
    diptych.tune(recipe, out=tmp_path / "search", trials=1)
    filled = diptych.cache()["bytes"]
    result = diptych.tune(recipe, out=tmp_path / "search", trials=2)
    assert [one["state"] for one in result["trials"]] == ["finished"] * 2
    assert sorted(next(iter(one["settings"].values())) for one in result["trials"]) == sorted(*space.values())
    if method != "shrink":  # which adds each student's own embeddings
        assert diptych.cache()["bytes"] == filled > 0
    assert type(diptych.load(tmp_path / "search")) is type(diptych.load(result["model"]))


def test_a_failed_trial_is_named_and_a_wrong_recipe_can_be_mended(shapes, tmp_path):
    with pytest.raises(diptych.InputError, match=r"gone\.csv"):
        diptych.tune(recipe_of(shapes, tmp_path, data="gone.csv", seed=1), out=tmp_path / "search")
    recipe = recipe_of(shapes, tmp_path, {"schedule": ["cosine", "linear", "constant", "step"]}, decay_every=2)
    with pytest.raises(diptych.InputError, match="Did you mean 'mean_recall'"):
        diptych.tune(recipe, out=tmp_path / "search", metric="mean_recal")
    result = diptych.tune(recipe, out=tmp_path / "search", metric="text_to_image_mean_rank")
    assert [one["state"] for one in result["trials"]][-2:] == ["failed", "finished"]
    assert "--decay-every would have no effect" in result["trials"][-2]["note"]
    assert np.isclose(result["best"]["score"], result["val"][0]["after"]["text_to_image_mean_rank"], atol=1e-3)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({}, {}, "no search space"),
        ({"lrr": [1]}, {}, "Did you mean 'lr'"),
        ({"lr": 0.1}, {}, "list of choices"),
        ({"lr": [-1]}, {}, "greater than 0"),
        ({"lr": {"low": 1, "high": 0.1}}, {}, "below high"),
        ({"mask": {"low": 0, "high": 0.5, "log": True}}, {}, "above 0"),
        ({"holdout": [0.1, 0.2]}, {}, "cannot be searched"),
        (RANGE, {"study": "mine"}, "belongs to --storage"),
        (RANGE, {"storage": "study.db"}, "is a URL"),
        (RANGE, {"storage": "nothing://user:secret@/x"}, "database(?!.*secret)"),
        (RANGE, {"storage": "postgresql://user@127.0.0.1:port/x"}, "not a valid URL"),
    ],
)
def test_a_wrong_search_is_refused(shapes, tmp_path, space, options, message):
    with pytest.raises(diptych.InputError, match=message):
        diptych.tune(recipe_of(shapes, tmp_path, space), **{"out": tmp_path / "search"} | options)


def test_a_folder_of_other_files_is_left_alone(shapes, tmp_path):
    with pytest.raises(diptych.InputError, match="is not a search"):
        diptych.tune(recipe_of(shapes, tmp_path), out=tmp_path)
    assert [one.name for one in tmp_path.iterdir()] == ["search.toml"]


def test_a_trial_that_keeps_dying_is_given_up_and_a_model_s_shape_can_be_searched(shapes, tmp_path):
    recipe = recipe_of(shapes, tmp_path, {"vocab_size": [270, 280, 400]})
    for _ in range(2):
        with (
            mock.patch.object(Loop, "run", side_effect=SystemExit),
            pytest.raises(SystemExit),
        ):
            diptych.tune(recipe, out=tmp_path / "search")
    trials = diptych.tune(recipe, out=tmp_path / "search")["trials"]
    assert [one["state"] for one in trials] == ["failed", "finished", "finished"] and "died 2" in trials[0]["note"]
