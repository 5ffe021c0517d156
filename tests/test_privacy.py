"""What leaves the machine, and what is written down."""

import json
from unittest import mock

import pytest

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.models.privacy import card_without_paths, content_to_share
from tests.runs import train
from tests.shards import serving, write_shards
from tests.stored_runs import restore


def uploads(model, **options):
    with mock.patch("diptych.commands.push.hub_client") as hub:
        hub().HfApi().model_info().siblings = []
        hub().HfApi().model_info().private = not options.get("public")
        diptych.push(model, "me/model", **options)
    contents = (call.args for call in hub().CommitOperationAdd.call_args_list)
    return {name: one if isinstance(one, bytes) else one.read_bytes() for name, one in contents}


def test_no_model_folder_holds_a_local_path(shelf, trained, shapes, hf, tmp_path, tmp_path_factory):
    diptych.shrink(hf["clip"], shapes / "train.csv", out=tmp_path / "small", steps=1)
    diptych.blend(trained["model"], trained["model"], out=tmp_path / "blended")
    runs = [shelf / "writer", shelf / "vqa", shelf / "match", tmp_path / "small"]
    for model in (shelf / "shapes", shelf / "talker", tmp_path / "blended", *(run / "model" for run in runs)):
        for file in filter(lambda one: one.is_file(), model.rglob("*")):
            assert tmp_path_factory.getbasetemp().name.encode() not in file.read_bytes(), file
    assert "rows of 72 images from train.csv" in (shelf / "shapes/README.md").read_text()


def test_a_card_keeps_the_last_part_of_each_path_and_names_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Dr Ada/scans").mkdir(parents=True)
    names = ["Dr Ada/scans/", "Dr Ada/{0..9}.tar:50", "https://ada:key@clinic.example/x/0.tar?sig=1", "maker/model"]
    card = f"Dr Ada/scans, {tmp_path}/Dr Ada/scans/model, {names[1]}, https://clinic.example/x/0.tar, maker/model"
    assert card_without_paths(card, names) == "scans, scans/model, {0..9}.tar:50, 0.tar, maker/model"
    config = {"_name_or_path": "/home/ada/lm", "text": {"name_or_path": "maker/model", "vocab_file": "C:\\ada\\v.txt"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert json.loads(content_to_share(tmp_path / "config.json")) == {"text": {"name_or_path": "maker/model"}}


def test_the_card_of_a_model_in_format_1_leaves_without_its_paths(tmp_path):
    restore("run-v1-finished", tmp_path)
    stored = (tmp_path / "run/model/README.md").read_bytes()
    card = uploads(tmp_path / "run")["README.md"]
    assert b"labels.csv" in stored and b"labels.csv" not in card and b"    Start" not in card
    assert b"# A dual encoder trained with Diptych" in card and b"diptych.load(" in card
    assert (tmp_path / "run/model/README.md").read_bytes() == stored


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("shapes", ["a tokenizer that was trained"]),
        ("talker", ["a tokenizer in encoder/ that"]),
        ("vqa", ["answers or labels of its data"]),
        ("writer", ["phrases of its corpus", "embeddings of 6 of its sentences", "a tokenizer that was trained"]),
    ],
)
def test_training_text_becomes_public_only_with_consent(shelf, name, holds, capsys):
    with mock.patch("diptych.commands.push.hub_client") as hub:
        assert main(["push", str(shelf / name), "me/model", "--public"]) == 2
        assert "add --share-training-text" in capsys.readouterr().err
        assert main(["push", str(shelf / name), "me/model", "--dry-run"]) == 0
    shown, printed = reversed(capsys.readouterr())
    assert all(one in shown for one in [*holds, "MB  model.safetensors"]) and "Nothing was sent" in printed
    assert not hub.called
    assert uploads(shelf / name).keys() == uploads(shelf / name, public=True, share_training_text=True).keys()


def test_a_model_without_training_text_needs_no_consent(shapes, hf, tmp_path):
    train(shapes, tmp_path / "run", from_=hf["clip"], steps=1)
    assert "model.safetensors" in uploads(tmp_path / "run", public=True)
    with pytest.raises(InputError, match="belongs to --public"):
        uploads(tmp_path / "run", share_training_text=True)


def test_a_run_stores_no_password_or_signature_and_still_resumes(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving(write_shards(tmp_path / "shards", [10, 10])) as server:
        host = server.url.replace("//", "//ada:hunter2@")
        data = {"data": f"{host}/00.tar?signature=s3cret", "val": f"{host}/01.tar?signature=s3cret:8"}
        train(shapes, run := tmp_path / "run", steps=1, **data)
        assert train(shapes, run, steps=2, **data)["steps"] == 2
    for file in filter(lambda one: one.is_file(), run.rglob("*")):
        assert b"hunter2" not in file.read_bytes() and b"s3cret" not in file.read_bytes(), file
    assert f'"{server.url}/01.tar:8"' in (run / "recipe.toml").read_text()
    assert b"127.0.0.1" not in (run / "model/README.md").read_bytes()
