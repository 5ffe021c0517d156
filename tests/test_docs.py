"""The manual's examples run, on a tiny model and tiny data."""

import re
import shlex
import shutil
from pathlib import Path

from diptych.cli import reference
from diptych.cli.main import main
from diptych.methods.fusion.config import DEFAULT_BERT
from diptych.methods.ground.config import DEFAULT_LM
from diptych.models.config import DEFAULT_MODEL
from tests.pictures import noise, write_table
from tests.videos import write_video

ROOT = Path(__file__).parents[1]
SHORT = ["--steps", "2"]
PAGES = [
    ROOT / "README.md",
    *(
        ROOT / f"docs/{name}.md"
        for name in ("training", "data", "using", "shrinking", "export", "captioning", "fusion", "grounding", "search")
    ),
]


def blocks(language):
    return [block for page in PAGES for block in re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)]


def test_the_documented_commands_and_programs_run(hf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(hf["siglip"], DEFAULT_MODEL)  # A folder of that name comes before the hub.
    shutil.copytree(hf["bert"], DEFAULT_BERT)
    shutil.copytree(hf["llama"], DEFAULT_LM)
    Path("photos").mkdir()
    names = [f"photos/{number:03}.jpg" for number in range(1, 9)]
    for number, name in enumerate(names):
        noise(number).save(name)
    write_table("pairs.csv", [(name, f"photo {number}") for number, name in enumerate(names)])
    write_table("labels.csv", zip(names, ["cat", "dog"] * 4, strict=True), ("image", "label"))
    write_table(
        "questions.csv", zip(names, ["what"] * 8, ["cat", "dog"] * 4, strict=True), ("image", "question", "answer")
    )
    Path("sentences.txt").write_text("\n".join(f"A photo {number}" for number in range(40)))
    Path("parallel.tsv").write_text("\n".join(["en\tde", *(f"photo {one}\tFoto {one}" for one in range(9))]))
    write_video(Path("clip.mp4"), 5)
    lines = [line.removeprefix(".venv/bin/") for block in blocks("sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("diptych ")]
    assert {command[0] for command in commands} == set(
        "train blend check eval embed classify pack shrink export caption ask chat index search".split()
    )
    for command in commands:
        assert main(command + SHORT * (command[0] == "train" and command[1] != "clip")) == 0, command
    for program in blocks("python"):
        exec(program, {})
    assert Path("runs/python/report.html").exists()


def test_the_option_reference_is_current():
    written = {page.name: page.read_text("utf-8") for page in (ROOT / "docs/options").iterdir()}
    assert written == reference.pages(), "Run: make reference"


def test_links_between_the_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"]\(([^):#]+)[#)]", page.read_text("utf-8"))]
    assert len(links) > 8
    assert [link for link in links if not link.exists()] == []
