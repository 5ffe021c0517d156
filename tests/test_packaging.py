"""The package outside its checkout, and its models on the hub."""

import graphlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import grimp
import pytest

import diptych
from diptych.cli.main import main
from diptych.methods import METHODS
from diptych.training.method import BaseMethod
from tests.hub import TOKEN, hub

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    options.setdefault("env", {name: value for name, value in os.environ.items() if name != "PYTHONPATH"})
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def installed(source, folder):
    """A new environment, which borrows only the dependencies of this one. Returns its scripts' folder."""
    venv.create(folder)
    paths = sysconfig.get_paths("venv", vars={"base": folder, "platbase": folder})
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = shutil.which("python", path=paths["scripts"])
    run(python, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "-I", source)
    assert run(python, "-c", "import diptych; print(diptych.__file__)", cwd=folder).startswith(str(folder))
    return shutil.which("diptych", path=paths["scripts"])


def test_the_wheel_of_the_sdist_trains_outside_the_checkout(clone, shapes, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, clone)
    (wheel,), (sdist,) = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")
    sources = {one.relative_to(clone / "src").as_posix() for one in (clone / "src").rglob("*") if one.is_file()}
    with zipfile.ZipFile(wheel) as files, tarfile.open(sdist) as archive:
        assert {"diptych/py.typed", "diptych/serving/static/index.html"} < sources < set(files.namelist())
        assert any(name.endswith("/LICENSE") for name in archive.getnames())
    command = installed(wheel, tmp_path / "environment")
    run(command, "train", "clip", shapes / "train.csv", "--arch", "tiny", "--steps", 2, "--out", "run", cwd=tmp_path)
    assert (tmp_path / "run/report.html").exists()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_it_installs_from_a_git_url(clone, shapes, tmp_path):
    shutil.copytree(clone, repository := tmp_path / "repository")
    author = "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        run("git", *words, cwd=repository)
    command = installed(f"git+{repository.as_uri()}", tmp_path / "environment")
    assert run(command, "--version").strip() == diptych.__version__
    run(command, "train", "clip", shapes / "train.csv", "--arch", "tiny", "--steps", 2, "--out", "run", cwd=tmp_path)
    assert (tmp_path / "run/report.html").exists()


def test_the_first_help_imports_no_config():
    script = "import sys; from diptych.cli.main import main; main(['--help']); print(*sys.modules, sep='\\n')"
    assert not {"numpy", "pydantic", "torch"} & set(run(sys.executable, "-c", script).splitlines())


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_commands_and_flags(capsys, tmp_path):
    assert main(["completion", "bash"]) == 0
    (script := tmp_path / "completion.bash").write_text(capsys.readouterr().out)
    for words, expected in (
        ("ser", "serve"),
        ("train cl", "clip classifier"),
        ("train clip --text-mask-o", "--text-mask-order"),
    ):
        typed = f"COMP_WORDS=(diptych {words}); COMP_CWORD={len(words.split())}"
        assert run("bash", "-c", f'. "$0"; {typed}; _diptych; echo "${{COMPREPLY[@]}}"', script).strip() == expected


PUSH_AND_LOAD = """
import pathlib, sys, diptych, pytest
from PIL import Image
image, (shapes, writer, talker, labels) = Image.new("RGB", (32, 32), "red"), sys.argv[1:]
assert diptych.push(talker, "me/model")["private"]
assert diptych.load("me/model").caption([image]) == diptych.load(talker).caption([image])
pushed = diptych.push(writer, "me/model")
assert pushed["left_out"] == ["secrets.json", "seen.npz"]
assert diptych.load("me/model@" + pushed["revision"]).caption([image]) == diptych.load(writer).caption([image])
assert not diptych.push(shapes, "open", public=True, share_training_text=True)["private"]
with pytest.raises(diptych.InputError, match="is public, so nothing was sent"):
    diptych.push(writer, "me/open")
assert (diptych.load("me/open").embed_texts(["a"]) == diptych.load(shapes).embed_texts(["a"])).all()
sorter = diptych.train_classifier(labels, encoder="me/open", out=pathlib.Path(writer).with_name("sorter"))["model"]
assert "encoder/diptych.json" not in diptych.push(sorter, "me/sorter")["files"]  # It only names its encoder.
assert diptych.load("me/sorter").classify([image]) == diptych.load(sorter).classify([image])
with pytest.raises(diptych.InputError, match="other than a Diptych model"):
    diptych.push(shapes, "me/theirs")
with pytest.raises(diptych.InputError, match="is private"):
    diptych.push(shapes, "me/model", public=True, share_training_text=True)
import os
os.environ["HF_TOKEN"] = "hf_wrong"
with pytest.raises(diptych.InputError, match="write access"):
    diptych.push(shapes, "me/other")
print("pushed", flush=True)
input()
assert diptych.load("me/model@" + pushed["revision"]).caption([image])
"""


def test_models_go_to_the_hub_and_come_back_whole(shelf, shapes, tmp_path):
    writer = shutil.copytree(shelf / "writer/model", tmp_path / "writer")
    (writer / "secrets.json").write_text("{}")
    # The hub's client reads its address once, so this takes a process of its own.
    plain = {
        name: one for name, one in os.environ.items() if not name.startswith("HF_") and "proxy" not in name.lower()
    }
    with hub() as server:
        server.repositories["me/theirs"] = {"files": {"config.json": b"{}"}, "private": False}
        variables = plain | {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hub"), "HF_TOKEN": TOKEN}
        command = [
            sys.executable,
            "-c",
            PUSH_AND_LOAD,
            shelf / "shapes",
            writer,
            shelf / "talker",
            shapes / "labels.csv",
        ]
        with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as user:
            assert user.stdout.readline() == "pushed\n"
            files = set(server.repositories["me/model"]["files"])
            assert server.repositories["me/theirs"]["files"] == {"config.json": b"{}"}
            server.repositories.clear()  # What was loaded once needs no hub.
            user.communicate("\n")
    assert user.returncode == 0
    assert files == {one.relative_to(writer).as_posix() for one in writer.rglob("*.*")} - {"secrets.json", "seen.npz"}


def test_no_modules_import_each_other():
    graph = grimp.build_graph("diptych", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {"diptych"} for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) >= len(imports)


def test_the_registry_agrees_with_each_methods_folder():
    folders = {path.name for path in Path(diptych.methods.__path__[0]).iterdir() if (path / "method.py").exists()}
    assert folders == set(METHODS)
    for entry in METHODS.values():
        assert (
            entry.kind == entry.loader.KIND and issubclass(entry.method, BaseMethod) and callable(entry.checks.trials)
        )
        assert set(entry.options.COMMON) <= set(entry.options.model_fields)
