"""Kills, moved folders, odd names, and jobs that grow."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.files import PARTIAL_MARK, staged
from tests.cases import fuse
from tests.pictures import noise, write_noise_pairs, write_table
from tests.runs import EXACT, train

ODD = os.fsdecode(b"ni\xf1os peque\xf1os")
has_odd_names = pytest.mark.skipif(sys.platform != "linux", reason="Other systems allow only Unicode names.")


@pytest.mark.parametrize("survived", [0, 1])
def test_a_kill_between_the_files_of_embed_leaves_no_wrong_pair(trained, tmp_path, survived):
    out, real, renames = tmp_path / "vectors.npy", Path.replace, iter(range(9))
    diptych.embed(trained["model"], write_noise_pairs(tmp_path / "old", 2), out=out)

    def replace(draft, target):
        if target.parent == tmp_path and next(renames) == survived:
            raise SystemExit
        return real(draft, target)

    new = write_noise_pairs(tmp_path / "new", 3)
    with mock.patch.object(Path, "replace", replace), pytest.raises(SystemExit):
        diptych.embed(trained["model"], new, out=out)
    assert not out.exists()
    assert diptych.embed(trained["model"], new, out=out)["count"] == len(np.load(out)) == 3


KILLED = """
import os, sys
from pathlib import Path
from diptych.files import staged
with staged(Path(sys.argv[1])) as draft:
    draft.write_bytes(b"half")
    os._exit(9)
"""


@pytest.mark.parametrize("command", ["embed", "export", "pack", "pack into an empty folder"])
def test_the_next_run_clears_what_a_killed_one_left(trained, shapes, tmp_path, command):
    out = tmp_path / "outputs" / ("vectors.parquet" if command == "embed" else "result")
    (out if "empty" in command else out.parent).mkdir(parents=True)
    subprocess.run([sys.executable, "-c", KILLED, out], check=False)
    assert list(tmp_path.rglob(f"{PARTIAL_MARK}*"))
    with staged(out.with_name("another")) if "empty" in command else contextlib.nullcontext() as living:
        if living:
            living.write_bytes(b"kept")
        if command == "embed":
            diptych.embed(trained["model"], shapes / "val.csv", out=out)
        elif command == "export":
            diptych.export(trained["model"], to="open_clip", out=out)
        else:
            diptych.pack(shapes / "val.csv", out=out)
    assert not list(tmp_path.rglob(f"{PARTIAL_MARK}*")) and out.exists()


def test_checkpoints_open_after_the_project_has_moved(shapes, cases, hf, trained, tmp_path):
    project = tmp_path / "project"
    start, lm = (
        shutil.copytree(trained["model"], project / "models/start"),
        shutil.copytree(hf["llama"], project / "lm"),
    )
    (templates := project / "templates.txt").write_text("my {}")
    common = EXACT | {"encoder": start, "steps": 2, "holdout": 0}
    train(shapes, project / "runs/clip", from_=start, steps=2, templates=templates)
    diptych.train_caption(shapes / "train.csv", out=project / "runs/caption", arch="tiny", **common)
    diptych.train_ground(shapes / "train.csv", out=project / "runs/ground", lm=lm, **common)
    fuse(cases, "vqa", project / "runs/fusion", regions=None, val=None, **common)

    def outputs(folder):
        clip, *others, fusion = (
            diptych.load(folder / f"runs/{name}/checkpoints/step-00000002", **EXACT)
            for name in ("clip", "caption", "ground", "fusion")
        )
        captions = [one.caption([noise(0)]) for one in others]
        return clip.classify([noise(0)], ["a", "b"]), captions, fusion.ask(noise(0), "what")

    before = outputs(project)
    (tmp_path / "disk").mkdir()
    moved = project.rename(tmp_path / "disk/renamed")
    for run in moved.glob("runs/*"):
        shutil.rmtree(run / "model")  # as in a run that is unfinished
    assert outputs(moved) == before
    shutil.rmtree(moved / "models/start")
    train(shapes, tmp_path / "other", steps=1)
    shutil.copytree(tmp_path / "other/model", moved / "models/start")
    with pytest.raises(InputError, match="is not the one that"):
        diptych.load(moved / "runs/caption/checkpoints/step-00000002")


@pytest.mark.parametrize("name", ["writer/model", "vqa/model", "talker"])
def test_a_model_whose_hub_encoder_is_gone_takes_a_copy(shelf, shapes, hf, tmp_path, name):
    def use(**options):
        noise(0).save(image := tmp_path / "a.png")
        if "vqa" in name:
            return diptych.ask(model, image, "what", **EXACT, **options)
        return diptych.caption(model, image, **EXACT, **options)

    model = shutil.copytree(shelf / name, tmp_path / "model")
    expected, described = use(), json.loads((model / "diptych.json").read_text())
    config = described["config"]
    config.get("regions", config.get("frozen", config))["encoder"] = "maker/gone@0123"
    (model / "diptych.json").write_text(json.dumps(described))
    copy = (model / "encoder").rename(tmp_path / "copy")
    with mock.patch("diptych.models.hub._fetch", side_effect=OSError("404")):
        with pytest.raises(InputError, match="give it as --encoder, or put it beside"):
            use()
        with pytest.raises(InputError, match="is not the one that"):
            use(encoder=hf["clip"])
        assert use(encoder=copy) == expected
        go_on = diptych.train_caption if "caption" in name else diptych.train_ground if "ground" in name else None
        if go_on is not None:
            options = EXACT | {"from_": model, "steps": 1, "out": tmp_path / "more"}
            with pytest.raises(InputError, match="is not the one that"):
                go_on(shapes / "train.csv", encoder=hf["clip"], **options)
            assert go_on(shapes / "train.csv", encoder=copy, **options)["steps"] == 1
        copy.rename(model / "encoder")
        assert use() == expected


@has_odd_names
def test_names_that_are_not_utf8_work_everywhere(shapes, hf, tmp_path, capsys):
    top = shutil.copytree(hf["siglip"], tmp_path / ODD / "start").parent
    for number, file in enumerate(sorted((shapes / "images").glob("val-*"))):
        (folder := top / "classes" / (ODD if "disc" in file.name else "bar")).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / f"{ODD} {number}.png")
    data, run = top / "classes", top / f"run {ODD}"
    for command in (
        ["train", "clip", data, "--from", top / "start", "--val", data, "--steps", 2, "--out", run],
        ["train", "clip", "--recipe", run / "recipe.toml", "--out", top / "again"],
        ["eval", run / "checkpoints/step-00000002", data, "--part", "all"],
        ["embed", run, data, "--out", top / f"{ODD}.parquet"],
        ["index", run, data, "--out", top / f"index {ODD}"],
        ["export", run, "--to", "onnx", "--out", top / f"onnx {ODD}"],
        ["pack", data, "--out", top / "shards"],
        ["train", "caption", shapes / "val.csv", "--encoder", run, "--arch", "tiny", "--steps", 1, "--out", top / "w"],
        *(["caption", top / "w", data, "--out", top / f"captions.{kind}"] for kind in ("csv", "jsonl")),
    ):
        assert main(list(map(str, command))) == 0, capsys.readouterr().err
    assert diptych.check(data)["labels"] == {"bar": 12, "niños pequeños": 12}
    assert [diptych.check(top / f"captions.{kind}")["images"] for kind in ("csv", "jsonl")] == [24, 24]
    hits = diptych.search(top / f"index {ODD}", "a disc", where="label~niños", top=99)["hits"]
    assert len(hits) == 12 and all(os.path.isfile(hit["image"]) for hit in hits)


def test_one_long_name_does_not_stop_the_side_files(shelf, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    names = ["a" * 251 + ".png", "b" * 251 + ".jpg", "b" * 251 + ".png", "c.png"]
    for number, name in enumerate(names):
        noise(number).save(folder / name)
    result = diptych.caption(shelf / "writer", folder, side_files=True)
    assert [Path(one).name for one in result["written"]] == ["a" * 251 + ".txt", "c.txt"]
    assert [Path(one["source"]).name for one in result["skipped"]] == names[1:3]


def test_embed_classify_and_search_name_an_image_alike(trained, tmp_path, monkeypatch):
    write_noise_pairs(tmp_path / "photos", 3)
    (tmp_path / "tables").mkdir()
    monkeypatch.chdir(tmp_path)
    write_table("tables/t.csv", [(f"../photos/{number}.png", "x") for number in range(3)])
    diptych.index(model := trained["model"], "photos", out="index")
    for name in ("vectors.parquet", "vectors.npy"):
        diptych.embed(model, "tables/t.csv", out=name)
    listed = json.loads(Path("vectors.sources.json").read_text())
    rows = (
        pq.read_table("vectors.parquet").to_pylist(),
        diptych.classify(model, "./photos/*.png", labels="a,b")["predictions"],
        diptych.search("index", "a")["hits"],
    )
    names = [sorted((row["image"], row["id"]) for row in own) for own in rows]
    assert names == [list(zip(listed["images"], listed["ids"], strict=True))] * 3
    assert listed["images"][0] == str(tmp_path / "photos/0.png") and listed["sources"][0] == "../photos/0.png"


def test_classify_prints_as_it_goes(trained, tmp_path, capsys):
    table = write_noise_pairs(tmp_path, 3)
    command = ["classify", trained["model"], str(table), "--labels", "red,green,blue", "--precision", "fp32"]
    assert main([*command, "--json"]) == 0
    whole = json.loads(capsys.readouterr().out)
    assert whole == diptych.classify(trained["model"], table, labels="red,green,blue", **EXACT)
    best = diptych.classify(trained["model"], table, labels="red,green,blue", top=1, **EXACT)["predictions"]
    assert [list(one["scores"]) for one in best] == [[one["label"]] for one in whole["predictions"]]

    def peak(count):
        command[2], command[4] = str(write_noise_pairs(tmp_path / str(count), count)), ",".join(map(str, range(300)))
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            tracemalloc.start()
            assert main([*command, "--json"]) == 0
            _, most = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        return most

    with mock.patch("diptych.models.base_encoder._CLASSIFIED_AT_ONCE", 20):
        assert peak(400) - peak(40) < 360 * 300 * 8  # less than the scores would take as one array
