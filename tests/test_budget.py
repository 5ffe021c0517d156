"""--minutes is kept by watching the clock, and a run without a length does not look at it."""

import json
import re
import time
import tomllib
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import diptych
from diptych import InputError
from diptych.engine.optimizer import Optimizer
from diptych.engine.pacing import ending_at
from diptych.engine.task import Phase
from diptych.training.costs import most_steps_within
from tests.runs import EXACT, assert_same_weights, dying_after, metrics_of, train

MINUTES = 20


@contextmanager
def slow_steps(timed, real):
    """A made-up clock, which only steps move. `real` gives the seconds of the nth step that is not just timed."""
    now, taken, plain = [time.monotonic()], [], Optimizer.step

    def step(self, batch, lr, *more):
        taken.extend([lr] if lr else [])
        now[0] += real(len(taken)) if lr else timed
        return plain(self, batch, lr, *more)

    with mock.patch.object(Optimizer, "step", step), mock.patch("time.monotonic", lambda: now[0]):
        yield


def run(method, shapes, hf, trained, out, **options):
    encoder = {"encoder": trained["model"]}
    own = {
        "train_clip": {"arch": "tiny", "mask": 0.5},
        "shrink": {"model": trained["model"], "pick": "gates", "keep": 0.8},
        "train_caption": encoder | {"arch": "tiny"},
        "train_fusion": encoder | {"arch": "tiny", "task": "match"},
        "train_ground": encoder | {"lm": hf["llama"]},
        "train_vlm": {"from_": hf["idefics3"]},
    }[method]
    return getattr(diptych, method)(data=shapes / "train.csv", out=out, batch_size=16, **EXACT | own | options)


@pytest.mark.parametrize("real", [12, 50], ids=["faster than timed", "slower than timed"])
@pytest.mark.parametrize(
    "method", ["train_clip", "shrink", "train_caption", "train_fusion", "train_ground", "train_vlm"]
)
def test_the_budget_is_kept_whatever_the_first_measurement_said(shapes, hf, trained, tmp_path, method, real):
    small_test = {"holdout": 0, "test": f"{shapes / 'test.csv'}:4"}
    with slow_steps(25, lambda _: real):
        result = run(method, shapes, hf, trained, tmp_path, minutes=MINUTES + 10, **small_test)
    assert result["seconds"] == pytest.approx(60 * (MINUTES + 10), rel=0.1)
    recipe = tomllib.loads((tmp_path / "recipe.toml").read_text())
    assert recipe["steps"] == result["steps"] and "minutes" not in recipe
    assert not any("stopped early" in note for note in result["notes"])


def test_a_machine_that_slows_down_ends_on_time_with_its_schedule_whole(shapes, tmp_path):
    with slow_steps(10, lambda step: 10 if step < 40 else 30):
        result = train(shapes, tmp_path, minutes=MINUTES, mask=0.5, unmasked_share=0.1, log_every=1)
    assert result["seconds"] == pytest.approx(60 * MINUTES, rel=0.05)
    steps = metrics_of(tmp_path)
    masked = [row["lr"] for row in steps if row["phase"] == "masked"]
    assert steps[-1]["phase"] == "unmasked" and masked[-1] < 0.02 * max(masked)


def test_a_new_plan_is_in_the_checkpoint_and_the_time_of_both_sittings_counts(shapes, tmp_path):
    options = {"minutes": MINUTES, "mask": 0.5, "save_every": 5}
    with slow_steps(10, lambda _: 20), dying_after(30):
        train(shapes, tmp_path, **options)
    state = json.loads(max(tmp_path.glob("checkpoints/*/state.json")).read_text())["state"]
    assert (
        len(state["plan"]) == 2
        and state["plan"][-1] < 70 < json.loads((tmp_path / "run.json").read_text())["resolved"]["steps"]
    )
    with slow_steps(10, lambda _: 20):
        result = train(shapes, tmp_path, **options)
    assert result["seconds"] == pytest.approx(60 * MINUTES, rel=0.05)
    assert train(shapes, tmp_path, **options) == result


@pytest.mark.parametrize("longer", [{"steps": 80}, {"minutes": 24}])
def test_an_extension_survives_an_interruption_and_gets_a_schedule_of_its_own(shapes, tmp_path, longer):
    options = {"mask": 0.5, "unmasked_share": 0.1, "log_every": 1}
    with slow_steps(10, lambda _: 20):
        first = train(shapes, tmp_path, minutes=12, **options)["steps"]
        with dying_after(2):
            train(shapes, tmp_path, **options | longer)
        steps = train(shapes, tmp_path, **options | longer)["steps"]
    assert steps > 1.8 * first
    added = [row["phase"] for row in metrics_of(tmp_path)[first:]]
    assert added.count("masked") > 2 * added.count("unmasked") > 0


def test_a_budget_that_is_refused_after_the_encoding_leaves_no_run_behind(shapes, hf, trained, tmp_path):
    with slow_steps(60, lambda _: 60):
        with pytest.raises(InputError, match="is too short") as refusal:
            run("train_caption", shapes, hf, trained, tmp_path / "run", minutes=1)
        assert not (tmp_path / "run").exists()
        least = float(re.search(r"about ([\d.]+) minutes", str(refusal.value))[1])
        with pytest.raises(InputError, match="is too short"):
            run("train_caption", shapes, hf, trained, tmp_path / "run", minutes=0.7 * least)


@pytest.mark.parametrize("method", ["train_clip", "train_caption"])
def test_too_short_a_budget_is_refused_with_one_that_does(shapes, hf, trained, tmp_path, method):
    slow_encoder = mock.patch("diptych.engine.frozen_encoder.FrozenSide.seconds_each", return_value=2.0)
    with slow_steps(60, lambda _: 60), slow_encoder:
        with pytest.raises(InputError, match="--minutes 1 is too short") as refusal:
            run(method, shapes, hf, trained, tmp_path / "run", minutes=1)
        assert not (tmp_path / "run").exists() and not diptych.cache()["bytes"]
        least = float(re.search(r"about ([\d.]+) minutes", str(refusal.value))[1])
        assert run(method, shapes, hf, trained, tmp_path / "run", minutes=least)["seconds"] <= 1.1 * 60 * least


def test_without_a_length_neither_speed_nor_the_cache_changes_a_run(shapes, hf, trained, tmp_path, monkeypatch):
    monkeypatch.setattr("diptych.methods.ground.method._MOST_IMAGES", 30)
    monkeypatch.setattr("diptych.methods.ground.method._MOST_ROWS", 80)
    for name, seconds in (("cold and slow", 3600), ("warm and fast", 0.001)):
        with slow_steps(seconds, lambda _, seconds=seconds: seconds):
            result = run("train_ground", shapes, hf, trained, tmp_path / name)
        assert 80 <= result["samples"] < 96 and any("30 of the" in note for note in result["notes"])
    assert_same_weights(tmp_path / "cold and slow", tmp_path / "warm and fast")


def test_measuring_the_speed_leaves_the_weights_alone(shapes, hf, tmp_path):
    options = {"from_": hf["siglip"], "layers": 1, "dropout": 0.1}
    with slow_steps(100, lambda _: 100), mock.patch("diptych.training.budget.TimeBudget.is_due", return_value=False):
        timed = train(shapes, tmp_path / "timed", minutes=MINUTES, **options)
    train(shapes, tmp_path / "plain", steps=timed["steps"], **options)
    assert_same_weights(tmp_path / "timed", tmp_path / "plain")


@given(st.lists(st.tuples(st.integers(1, 50), st.booleans()), min_size=1, max_size=4), st.data())
def test_a_new_plan_keeps_the_past_and_every_coming_phase(lengths, data):
    phases, start = [], 0
    for length, replaces in lengths:
        phases.append(Phase(str(start), start, start := start + length, 0, replaces_model=replaces))
    step = data.draw(st.integers(0, start))
    planned = ending_at(phases, step, end := data.draw(st.integers(step, 300)))
    assert planned[0].start == 0 and all(before.stop == after.start for before, after in pairwise(planned))
    for old, new in zip(phases[:-1], planned, strict=False):
        assert new == old if old.stop <= step else new.stop > max(step, new.start)
    assert planned[-1].stop >= end and ending_at(phases, step, start) == phases


@given(st.floats(0, 1e5), st.floats(0.01, 100), st.integers(1, 9))
def test_the_search_for_a_length_is_within_a_hundredth(seconds, each, fewest):
    found, best = most_steps_within(seconds, lambda steps: steps * each, fewest), max(fewest, int(seconds / each))
    assert 0.99 * best - 1 <= found <= best + 1
