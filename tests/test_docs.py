"""The manual's examples run, on a tiny model and tiny data."""

import csv
import re
import shlex
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import diptych
from diptych import methods
from diptych.cli import app, reference
from diptych.cli.main import main
from diptych.methods.fusion.config import DEFAULT_BERT
from diptych.models.config import DEFAULT_MODEL, SIGLIP
from diptych.shared.vlm.config import DEFAULT_VLM
from tests.pictures import noise, write_table
from tests.serving import serving
from tests.videos import write_video

ROOT = Path(__file__).parents[1]
SHORT = ["--steps", "2"]
IN_ORDER = """training forgetting data audit classifier using api shrinking export vlm captioning fusion grounding
search tuning serving workbench"""
PAGES = [
    ROOT / "README.md",
    *(ROOT / f"docs/{name}.md" for name in IN_ORDER.split()),
]


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)]


def test_the_documented_commands_and_programs_run(hf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(hf["siglip"], DEFAULT_MODEL)  # A folder of that name comes before the hub.
    shutil.copytree(hf["siglip"], SIGLIP)
    shutil.copytree(hf["bert"], DEFAULT_BERT)
    shutil.copytree(hf["idefics3"], DEFAULT_VLM)
    Path("photos").mkdir()
    names = [f"photos/{number:03}.jpg" for number in range(1, 9)]
    for number, name in enumerate(names):
        noise(number).save(name)
    write_table("pairs.csv", [(name, f"photo {number}") for number, name in enumerate(names)])
    write_table("labels.csv", zip(names, ["cat", "dog"] * 4, strict=True), ("image", "label"))
    write_table(
        "questions.csv", zip(names, ["what"] * 8, ["cat", "dog"] * 4, strict=True), ("image", "question", "answer")
    )
    write_table("items.csv", zip(names, ["red", "blue"] * 4, "SMLSMLSM", strict=True), ("image", "colour", "size"))
    Path("sentences.txt").write_text("\n".join(f"A photo {number}" for number in range(40)))
    Path("parallel.tsv").write_text("\n".join(["en\tde", *(f"photo {one}\tFoto {one}" for one in range(9))]))
    write_video(Path("clip.mp4"), 5)
    lines = [line.removeprefix(".venv/bin/") for block in blocks("sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("diptych ")]
    assert {command[0] for command in commands} == set(
        """train audit blend check eval embed classify pack shrink export caption ask chat index search tune serve
        push""".split()
    )
    Path("search.toml").write_text(*blocks("toml", [ROOT / "docs/tuning.md"]))
    # The server is built but does not wait for requests, and the hub is not called. Both have tests of their own.
    with mock.patch("uvicorn.Server.run") as served, mock.patch("diptych.commands.push.hub_client") as hub:
        hub().HfApi().model_info().siblings = []
        for command in commands:
            short = SHORT * (command[0] == "train" and command[1] not in ("clip", "classifier")) + ["--port", "0"] * (
                command[0] == "serve"
            )
            assert main(command + short) == 0, command
    assert served.called and hub().HfApi().create_commit.called
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving("runs/mine") as api:
        for program in blocks("python"):
            exec(program.replace("http://127.0.0.1:8000", api.url), {})
    assert Path("runs/python/report.html").exists()


def test_the_commands_for_many_machines_have_valid_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("big.toml").write_text('arch = "B/16"')
    lines = "".join(blocks("sh", [ROOT / "docs/scale.md"])).splitlines()
    commands = [shlex.split(line.partition("diptych ")[2]) for line in lines if "diptych " in line]
    run = mock.Mock(return_value={})
    with mock.patch("diptych.training.trainer.run_training", run), mock.patch("diptych.commands.train.launch", run):
        assert [main([*command, "--json"]) for command in commands] == [0, 0, 0]
    assert [(call.args[1].arch, call.args[1].processes) for call in run.mock_calls] == [("B/16", n) for n in (8, 1, 1)]


def test_the_worked_example_adds_a_method(shapes, trained, tmp_path, monkeypatch):
    line, *files = blocks("python", [ROOT / "docs/architecture.md"])
    (folder := tmp_path / "methods/adapter").mkdir(parents=True)
    for name, program in zip(("config", "model", "method"), files, strict=True):
        (folder / f"{name}.py").write_text(program)
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(folder.parent)])
    monkeypatch.setitem(methods.METHODS, "adapter", eval(line, vars(methods).copy()))
    monkeypatch.setattr("diptych.cli.main.app", app._build())
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained["model"], DEFAULT_MODEL)
    with (shapes / "train.csv").open() as file:  # Names that the encoder cannot know.
        rows = [(shapes / row["image"], row["image"].split("-")[1][::-1]) for row in csv.DictReader(file)]
    write_table("labels.csv", dict(rows).items(), ("image", "label"))
    assert main(["train", "adapter", "labels.csv", "--out", "runs/adapter"]) == 0
    assert "--encoder" in reference.pages()["train-adapter.md"]
    train = partial(diptych.train_adapter, "labels.csv", steps=40, val_every=10, lr=0.03)
    result = train(out="whole")
    assert result["after"]["top1"] >= max(90, result["before"]["top1"] + 30)
    with pytest.raises(KeyError):
        train(out="broken", on_validation=mock.Mock(side_effect=KeyError))
    assert train(out="broken")["after"] == result["after"]
    assert len({Path(run, "model/adapter.safetensors").read_bytes() for run in ("whole", "broken")}) == 1
    assert "the model before training" in Path("runs/adapter/report.html").read_text("utf-8")


def test_the_option_reference_is_current():
    written = {page.name: page.read_text("utf-8") for page in (ROOT / "docs/options").iterdir()}
    assert written == reference.pages(), "Run: make reference"


def test_links_between_the_pages_lead_somewhere():
    def anchors(page):
        titles = re.findall("^#+ (.*)", page.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    links = [
        (page.parent / (path or page.name), anchor)
        for page in pages
        for path, anchor in re.findall(r"]\(([^):#]*)#?([^):]*)\)", page.read_text("utf-8"))
    ]
    assert len(links) > 8
    assert [
        (path, anchor) for path, anchor in links if not path.exists() or (anchor and anchor not in anchors(path))
    ] == []
