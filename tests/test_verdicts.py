"""No gain is claimed on what a model has seen, and nothing is chosen on the rows that report it."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import ImageOps

import diptych
from benchmarks import verdicts
from diptych.cli import show
from diptych.data.splits.seen import Seen
from diptych.errors import InputError
from diptych.metrics.bootstrap import Tally, compare
from diptych.metrics.calibration import best_softmax_scale
from diptych.training.lineage import seen_by
from tests.pictures import photo, write_table
from tests.runs import EXACT

TINY = {"arch": "tiny", "steps": 2, **EXACT}


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    """240 photos and a mirrored copy of each, with captions that cannot be learned."""
    folder = tmp_path_factory.mktemp("album")
    for number in range(240):
        photo(number, (40, 30)).save(folder / f"{number}.png")
        ImageOps.mirror(photo(number, (40, 30))).save(folder / f"{number}-copy.jpg", quality=95)
    return folder


def table(album, numbers, suffix=".png", name=None, **columns):
    rows = [(f"{n}{suffix}", f"photo {n}", *(cell(n) for cell in columns.values())) for n in numbers]
    path = album / (name or f"{numbers[0]}-{numbers[-1]}{suffix}{''.join(columns)}.csv")
    return write_table(path, rows, ("image", "caption", *columns))


@pytest.fixture(scope="module")
def first(album, tmp_path_factory):
    """Trained on photos 0 to 59, chosen on 60 to 79, and tested on 80 to 109."""
    sets = {"val": table(album, range(60, 80)), "test": table(album, range(80, 110))}
    return diptych.train_clip(table(album, range(60)), out=tmp_path_factory.mktemp("first"), **sets, **TINY)


@pytest.mark.parametrize("case", verdicts.CASES)
def test_a_memoriser_of_random_labels_is_judged_and_earns_nothing(case):
    counts = verdicts.outcomes(case, 4)
    assert counts["helped"] <= 1 and counts["unclear"] >= 3


def test_memorised_copies_with_random_labels_do_not_help(album, tmp_path):
    random = np.random.default_rng(0)
    labels = random.choice(["cat", "dog"], 120)
    rows = [(f"{n}{suffix}", labels[n]) for n in range(120) for suffix in (".png", "-copy.jpg")]
    data = write_table(album / "random.csv", rows, ("image", "label"))
    result = diptych.train_clip(data, out=tmp_path, holdout=0.4, **TINY | {"steps": 120, "val_every": 120})
    assert diptych.evaluate(tmp_path, data, part="train", **EXACT)["top1"] > 90
    assert result["outcome"] == "unclear"
    assert (result["unseen"]["trained"], result["unseen"]["count"]) == (0, 2 * result["unseen"]["groups"])


def test_intervals_over_few_correlated_groups_are_honest():
    random, significant = np.random.default_rng(0), 0
    units, ones = np.arange(10).repeat(20), np.ones((1, 200))
    for _ in range(200):
        before, after = (Tally(1.0 * (random.random((1, 200)) < random.beta(0.5, 0.5, 10)[units]), ones) for _ in "ab")
        significant += compare(before, after, units).gain.low > 0
    assert significant <= 10
    assert compare(Tally(0 * ones, ones), Tally(1.0 * (random.random((1, 200)) < 0.5), ones), units).gain.low > 35


def test_a_test_set_that_overlaps_is_scored_whole_and_judged_on_the_rest(album, tmp_path):
    data, clean = table(album, range(60)), table(album, range(100, 130))
    rows = [f"{n}.png" for n in (*range(10), *range(100, 130))] + [f"{n}-copy.jpg" for n in range(10, 20)]
    mixed = write_table(album / "mixed.csv", [(name, f"photo {name.split('.')[0]}") for name in rows])
    result = diptych.train_clip(data, test=mixed, holdout=0, out=tmp_path / "mixed", **TINY)
    alone = diptych.train_clip(data, test=clean, holdout=0, out=tmp_path / "clean", **TINY)
    assert (result["after"]["images"], result["unseen"]["trained"], result["samples"]) == (50, 20, alone["samples"])
    assert (result["gain"], result["unseen"]["after"]) == (alone["gain"], alone["after"])
    assert "on the 30 unseen of 50 images" in result["verdict"]
    assert "On its unseen part, 30 images" in show.training(result)
    assert "the other 30 alone" in Path(result["report"]).read_text()


def test_the_data_as_its_own_test_set_proves_nothing(album, tmp_path):
    result = diptych.train_clip(data := table(album, range(60)), test=data, out=tmp_path, **TINY)
    assert (result["outcome"], result["gain"], result["after"]["images"]) == ("not_held_out", {}, 60)
    assert "prove nothing" in show.training(result) and "gain " not in show.training(result).partition("Before")[0]


def test_a_group_that_was_trained_on_gives_its_other_images_away(album, tmp_path):
    data, test = (table(album, numbers, patient=lambda n: n // 2 % 40) for numbers in (range(40), range(40, 120)))
    result = diptych.train_clip(data, test=test, group="patient", holdout=0, out=tmp_path / "a", **TINY)
    assert [result["unseen"][name] for name in ("trained", "count", "groups")] == [40, 40, 20]
    assert diptych.evaluate(tmp_path / "a", test, **EXACT)["left_out"] == 40
    # A later run groups by that column unasked, and says so if its data lacks it.
    common = {"from_": tmp_path / "a", "test": test, "holdout": 0, "steps": 1, **EXACT}
    more = table(album, range(200, 220), patient=lambda n: n)
    for _ in ("new", "finished"):
        assert diptych.train_clip(more, out=tmp_path / "b", **common)["unseen"]["trained"] == 40
    assert (
        "--group patient" in diptych.train_clip(table(album, range(200, 220)), out=tmp_path / "c", **common)["notes"][0]
    )


def test_the_unseen_rows_may_have_other_scores_than_their_set(album, tmp_path):
    rows = [(f"{n}.png", f"photo {n}" * (n < 20), ("cat", "dog")[n % 2]) for n in (*range(20), *range(100, 130))]
    test = write_table(album / "both.csv", rows, ("image", "caption", "label"))
    result = diptych.train_clip(table(album, range(40)), test=test, holdout=0, out=tmp_path, **TINY)
    assert "mean_recall" in result["after"] and "Top-1 accuracy went" in result["verdict"]


def test_a_source_of_test_rows_beside_one_of_training_rows_is_refused(album, tmp_path):
    sources = [table(album, range(20), split=lambda _: "train"), table(album, range(20, 40), split=lambda _: "test")]
    with pytest.raises(InputError, match=r"Every row of .* is in the test split"):
        diptych.train_clip(sources, out=tmp_path, **TINY)


def test_one_half_of_a_lone_validation_set_chooses_and_the_other_reports(album, tmp_path):
    result = diptych.train_clip(table(album, range(40)), val=table(album, range(40, 90)), out=tmp_path / "a", **TINY)
    (chooser,) = result["val"]
    assert (result["after"]["images"], result["unseen"]["count"], chooser["after"]["images"]) == (50, 25, 25)
    assert (result["outcome"], chooser["outcome"], chooser["gain"]) == ("unclear", "not_held_out", {})
    small = diptych.train_clip(table(album, range(40)), val=table(album, range(40, 70)), out=tmp_path / "b", **TINY)
    assert (small["outcome"], small["gain"]) == ("not_held_out", {})


def test_a_search_reports_on_rows_that_compared_no_trials(album, tmp_path):
    recipe = f'arch = "tiny"\nsteps = 2\nval = "{table(album, range(40, 90))}"\n[tune]\nmethod = "clip"\n'
    (tmp_path / "search.toml").write_text(recipe + "[tune.space]\nlr = [1e-3, 1e-4]")
    result = diptych.tune(tmp_path / "search.toml", table(album, range(40)), out=tmp_path / "search", trials=2)
    assert result["best"]["score"] == result["val"][0]["after"]["mean_recall"]
    assert (result["unseen"]["count"], result["unseen"]["validated"]) == (25, 25)
    assert diptych.evaluate(tmp_path / "search", table(album, range(90)), **EXACT)["images"] == 25


def test_eval_leaves_out_what_the_model_has_seen_unless_asked(first, album):
    run, everything = Path(first["model"]).parent, table(album, range(110), "-copy.jpg")
    for model in (run, run / "model", next((run / "checkpoints").iterdir()), diptych.load(run)):
        scores = diptych.evaluate(model, everything)
        assert (scores["images"], scores["left_out"], scores["seen"]) == (30, 80, 0)
    assert "left out 60 that the model was trained on and 20" in show.scores(scores)
    scores = diptych.evaluate(run, everything, part="all")
    assert (scores["images"], scores["left_out"], scores["seen"]) == (110, 0, 80)
    assert "was chosen on 20" in diptych.evaluate(run, table(album, range(60, 80)))["notes"][0]
    with pytest.raises(InputError, match=r"trained on all 60 .* --part all"):
        diptych.evaluate(run, table(album, range(60)))
    with pytest.raises(InputError, match="all but one"):
        diptych.evaluate(run, table(album, [*range(60), 200]))


@pytest.mark.parametrize("way", ["from", "checkpoint", "shrink", "teacher", "blend", "caption", "fusion", "ground"])
def test_what_a_model_has_seen_passes_to_all_that_is_made_from_it(way, first, album, hf, tmp_path):
    model, data = first["model"], table(album, range(200, 240))
    common = {"test": table(album, range(110), "-copy.jpg"), "holdout": 0, "out": tmp_path, "steps": 1, **EXACT}
    if way == "blend":
        diptych.blend(model, model, out=tmp_path / "blend")
        model, common["out"] = tmp_path / "blend", tmp_path / "run"
    if way == "checkpoint":
        model = next(Path(model).with_name("checkpoints").iterdir())
    result = {
        "shrink": lambda: diptych.shrink(model, data, keep=0.8, **common),
        "teacher": lambda: diptych.shrink(hf["clip"], data, teacher=model, keep=0.8, **common),
        "caption": lambda: diptych.train_caption(data, encoder=model, arch="tiny", **common),
        "fusion": lambda: diptych.train_fusion(data, task="match", encoder=model, arch="tiny", **common),
        "ground": lambda: diptych.train_ground(data, encoder=model, lm=hf["llama"], **common),
    }.get(way, lambda: diptych.train_clip(data, from_=model, **common))()
    assert [result["unseen"][name] for name in ("trained", "validated", "count")] == [60, 20, 30]
    assert result["gain"] and result["unseen"]["after"]["images"] == 30
    scores = diptych.evaluate(result["model"], table(album, range(240)), **EXACT)
    assert (scores["left_out"], scores["images"]) == (120, 120)


def test_a_default_run_after_one_with_a_test_set_proves_nothing_on_that_table(album, tmp_path):
    data = table(album, range(200))
    diptych.train_clip(data, test=table(album, range(200, 240)), out=tmp_path / "a", **TINY)
    result = diptych.train_clip(data, from_=tmp_path / "a", out=tmp_path / "b", steps=1, **EXACT)
    assert (result["outcome"], result["unseen"]["trained"]) == ("not_held_out", result["after"]["images"])


def test_a_captioner_has_seen_the_images_whose_captions_it_has_read(first, album, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(f"Photo  {number}" for number in range(120, 150)))
    settings = {"encoder": first["model"], "holdout": 0, "out": tmp_path / "run", **TINY}
    result = diptych.train_caption(tmp_path / "text.txt", test=table(album, range(120, 180)), **settings)
    assert (result["unseen"]["trained"], result["unseen"]["count"]) == (30, 30)
    assert diptych.evaluate(tmp_path / "run", table(album, range(120, 180)), **EXACT)["left_out"] == 30


def test_streamed_copies_of_held_out_images_are_left_out_and_the_rest_is_remembered(album, tmp_path):
    rows = [(f"{n}.png", f"photo {n}") for n in range(60)] + [(f"{n}-copy.jpg", f"photo {n}") for n in range(100, 120)]
    diptych.pack(write_table(album / "packed.csv", rows), out=tmp_path / "shards", shard_size=10)
    test = table(album, range(100, 160))
    with mock.patch("diptych.data.reading.HELD_SAMPLES", 10):
        result = diptych.train_clip(
            tmp_path / "shards", test=test, holdout=0, out=tmp_path / "run", arch="tiny", epochs=1
        )
    in_memory = result["unseen"]["trained"]
    assert in_memory < 10 and result["samples"] == 60 + in_memory
    assert diptych.evaluate(tmp_path / "run", table(album, range(160)))["left_out"] == 60 + in_memory
    assert seen_by(tmp_path / "run").is_complete
    assert not seen_by(next((tmp_path / "run/checkpoints").iterdir())).is_complete


def test_the_record_is_small_and_stays_at_home(first, album, tmp_path):
    model = Path(first["model"])
    assert len(Seen.read(model).trained.sketches) == 60 and (model / "seen.npz").stat().st_size < 80 * 330
    with mock.patch("diptych.commands.push.hub_client") as hub:
        hub().HfApi().model_info().siblings = []
        assert "seen.npz" not in diptych.push(model, "user/model")["files"]
    assert "seen.npz" not in diptych.export(model, to="transformers", out=tmp_path / "export")["files"]
    assert "no full record" in diptych.evaluate(tmp_path / "export", table(album, range(60)))["notes"][0]


@pytest.mark.parametrize(("cell", "named"), [("extra", "'extra'"), ("", "blank"), ("2", "'2'")])
def test_a_split_column_is_obeyed_or_refused(cell, named, first, album, tmp_path):
    odd = table(album, range(40), name="odd.csv", split=lambda n: cell if n == 7 else "Test" if n > 29 else "train")
    parallel = write_table(
        tmp_path / "p.csv", [("a", "b", "train"), ("c", "d", "test"), ("e", "f", cell)], ("en", "de", "split")
    )
    for command in (
        lambda: diptych.train_clip(odd, out=tmp_path / "run", **TINY),
        lambda: diptych.train_fusion(odd, task="match", encoder=first["model"], out=tmp_path / "run", **TINY),
        lambda: diptych.train_caption(odd, text_only=True, encoder=first["model"], out=tmp_path / "run", **TINY),
        lambda: diptych.train_caption(parallel, encoder=first["model"], out=tmp_path / "run", **TINY),
        lambda: diptych.evaluate(first["model"], odd),
        lambda: diptych.pack(odd, out=tmp_path / "shards"),
    ):
        with pytest.raises(InputError, match=f"the split of (7.png|photo 7|e) is {named}"):
            command()
    assert named in diptych.check(odd)["warnings"][0]
    assert diptych.embed(first["model"], odd, out=tmp_path / "vectors.npy")["count"] == 40


def test_a_few_examples_that_are_all_right_do_not_make_scores_certain():
    classes, links = np.eye(5, dtype=np.float32), np.arange(5)[:, None].repeat(2, 1)
    images = 0.2 * classes
    scale = best_softmax_scale(images, classes, links)
    assert np.exp(0.2 * scale) / (np.exp(0.2 * scale) + 4) == pytest.approx(6 / 7, abs=0.04)


def test_the_label_scale_comes_from_validation_or_else_from_training(first, album, tmp_path):
    def scale(name, **sets):
        common = {"from_": first["model"], "temperature": 0.25, "steps": 1, "out": tmp_path / name, **EXACT}
        result = diptych.train_clip(table(album, range(120, 160)), **common, **sets)
        return json.loads(Path(result["model"], "diptych.json").read_text())["config"]["label_scale"]

    few, tests = table(album, range(160, 164)), [table(album, range(170, 200)), table(album, range(200, 240))]
    assert scale("a", val=few, test=tests[0]) == scale("b", val=few, test=tests[1]) != 4
    assert scale("c", holdout=0, test=tests[0]) == 4
