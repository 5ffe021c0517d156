"""The commands as a user types them."""

import json
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

import diptych
from diptych.cli.main import main
from diptych.commands import demo
from diptych.commands.emoji import every_method
from diptych.methods.fusion.config import DEFAULT_BERT
from diptych.models.config import DEFAULT_MODEL
from diptych.shared.vlm.config import DEFAULT_VLM
from tests.pictures import COLOURS, write_table
from tests.serving import serving


@pytest.fixture
def run(capsys):
    def run(*arguments, code=0):
        assert main([str(argument) for argument in arguments]) == code
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in arguments and not code else printed

    return run


def test_help_and_check_need_no_torch(shapes):
    script = (
        "import sys; from diptych.cli.main import main; main(['--help']); main(['train', 'clip', '--help']);"
        "main(['check', sys.argv[1]]); assert 'torch' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, shapes / "val.csv"], capture_output=True, text=True, check=True
    )
    assert "--save-every" in done.stdout
    assert "48 rows, 24 distinct images" in done.stdout


def test_training_flags_and_output(run, shapes, tmp_path):
    (tmp_path / "r.toml").write_text("arch = 'tiny'\nepochs = 50\nflip = true\nseed = 3")
    command = ["train", "clip", shapes / "train.csv", "--out", tmp_path / "run", "--recipe", tmp_path / "r.toml"]
    command += ["--steps", 4, "--no-flip", "--betas", 0.8, 0.9, "--layers", "all", "--seed", 0]
    command += ["--val", shapes / "val.csv", "--val", f"{shapes / 'labels.csv'}:12"]
    assert "Nothing was written" in run(*command, "--dry-run").out
    printed = run(*command)
    assert "trainable" in printed.err
    assert "Text to image R@1" in printed.out
    result = run(*command, "--json")
    assert result["seconds"] > 0
    assert {"text_to_image_r1", "image_to_text_r10"} < result["before"].keys() == result["after"].keys()
    requested = json.loads((tmp_path / "run/run.json").read_text())["asked"]
    assert [requested[name] for name in ("arch", "steps", "epochs", "flip", "betas", "seed")] == [
        "tiny",
        4,
        None,
        False,
        [0.8, 0.9],
        0,
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train clip train.csv --out {tmp}/run --batch-size 1", "batch of one"),
        ("train clip train.csv --out {tmp}/run --bach-size 4", "--batch-size"),
        ("train clip train.csv --out {tmp}/run --steps many", "--steps"),
        ("train clip train.csv --out {tmp}/run --mask 1", "--mask cannot be 1"),
        ("train clip trian.csv --out {tmp}/run", "Did you mean 'train.csv'"),
        ("train clip train.csv --out {tmp}/run --val gone.csv", "gone.csv"),
        ("train clip train.csv --out {tmp}/run --arch tiny --image-size 30", "--image-size 32"),
        ("train clip train.csv --out train.csv/run --arch tiny", "train.csv"),
        ("eval images/none val.csv", "no model folder"),
        ("eval {model} images", "no captions or labels"),
        ("eval {model} val.csv --templates long", "has no labels"),
        ("embed {model} val.csv --out {tmp}/vectors.csv", ".parquet or .npy"),
        ("classify {model} gone.png --labels a,b", "gone.png: file not found"),
        ("classify {model} images --labels a", "two labels"),
        ("blend {model} {model} --out images", "in use"),
        ("evaluate", "eval"),
    ],
)
def test_bad_input_exits_2_with_one_message(run, trained, shapes, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(shapes)
    printed = run(*(word.format(tmp=tmp_path, model=trained["model"]) for word in arguments.split()), code=2)
    assert (printed.out, printed.err.count("Error:"), message in printed.err) == ("", 1, True)
    assert not (tmp_path / "run").exists()


def test_eval(run, trained, shapes):
    assert "Image to text median rank" in run("eval", trained["model"], shapes / "val.csv").out
    assert (
        run("eval", trained["model"], shapes / "val.csv", "--protocol", "own-image", "--part", "all", "--json")["texts"]
        == 48
    )
    labelled = run("eval", trained["model"], shapes / "labels.csv", "--templates", "long", "--json")
    assert set(labelled) == set(
        "top1 top5 balanced_accuracy per_class confusion errors classes images skipped left_out seen notes".split()
    )


def test_embed_keeps_sources_and_embeddings_aligned(run, trained, shapes, tmp_path):
    good = [f"images/test-{colour}-bar-0.png" for colour in COLOURS]
    rows = [(name, f"text {number % 3}") for number, name in enumerate([good[0], "gone.png", *good])]
    table, model = write_table(tmp_path / "t.csv", rows), diptych.load(trained["model"])
    command = ["embed", trained["model"], table, "--images", shapes, "--json", "--out"]
    assert [entry["source"] for entry in run(*command, tmp_path / "v.parquet")["skipped"]] == ["gone.png"]
    stored = pq.read_table(tmp_path / "v.parquet").to_pydict()
    assert stored["source"] == good
    np.testing.assert_allclose(stored["embedding"], model.embed_images(shapes / name for name in good), atol=1e-6)
    run(*command, tmp_path / "v.npy", "--text")
    texts = json.loads((tmp_path / "v.sources.json").read_text())["sources"]
    assert texts == ["text 0", "text 1", "text 2"]
    np.testing.assert_allclose(np.load(tmp_path / "v.npy"), model.embed_texts(texts), atol=1e-6)


@pytest.mark.parametrize("name", ["v.npy", "v.parquet"])
def test_embed_replaces_only_its_own_files(run, trained, tmp_path, name):
    (tmp_path / "lines.txt").write_text("one, two\nthree\n")
    command = ["embed", trained["model"], tmp_path / "lines.txt", "--out", tmp_path / name]
    for _ in range(2):
        assert "2 text embeddings" in run(*command).out
    (tmp_path / name).write_text("precious")
    assert "did not write it" in run(*command, code=2).err
    assert (tmp_path / name).read_text() == "precious"


def test_classify(run, trained, shapes):
    images = [shapes / f"images/test-{colour}-disc-0.png" for colour in ("red", "blue")]
    command = [
        "classify",
        trained["model"],
        *images,
        "--templates",
        "a {} disc",
        "--templates",
        "a {} bar",
        "--labels",
    ]
    assert [one["label"] for one in run(*command, "blue, red,green", "--json")["predictions"]] == ["red", "blue"]
    assert run(*command, "green,Green", "--threshold", 0.6).out.count(": none") == 2
    fitted = run(*command, "red,green", "--multi-label", "--calibrate", shapes / "labels.csv", "--json")
    assert [one["labels"] for one in fitted["predictions"]] == [["red"], []]


def test_classify_goes_on_past_a_damaged_file(run, trained, shapes, tmp_path):
    (tmp_path / "bad.png").write_text("no image")
    images = [tmp_path / "bad.png", shapes / "images/test-red-disc-0.png"]
    result = run("classify", trained["model"], *images, "--labels", "red,blue", "--json")
    assert [result[key][0]["source"] for key in ("skipped", "predictions")] == list(map(str, images))


def test_users_text_stays_text_in_the_terminal_and_the_report(run, shapes, tmp_path):
    hostile = "<script>alert(1)</script>{{7*7}}\x1b[2J"
    data = shutil.copytree(shapes, tmp_path / "<b>data")
    rows = [(f"images/train-{colour}-bar-0.png", f"{colour} {hostile}") for colour in COLOURS]
    table = write_table(data / "t.csv", [*rows, (hostile, "a missing image")])
    printed = run("train", "clip", table, "--arch", "tiny", "--steps", 2, "--out", tmp_path / "run")
    assert "\x1b" not in printed.out + printed.err + run("check", table).out
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;script&gt;alert(1)&lt;/script&gt;{{7*7}}" in page
    assert not any(markup in page for markup in ("<script", "<b>", "http:", "https:"))


def test_the_report_shows_intervals_curves_and_searches(trained):
    with open(trained["report"], encoding="utf-8") as file:
        page = file.read()
    gain = trained["gain"]["mean_recall"]
    assert "Training helped on this data." in page
    assert f"{gain['low']:+.1f} to {gain['high']:+.1f}" in page
    assert (page.count("<polyline"), page.count('class="search"')) == (6, 4)  # No search fails afterwards.
    assert page.count("<img") == page.count('src="data:image/jpeg')


def test_the_report_says_when_training_did_not_help(run, trained, shapes, tmp_path):
    command = ["train", "clip", shapes / "train.csv", "--test", shapes / "test.csv", "--from", trained["model"]]
    assert "Training did not help" in run(*command, "--lr", 1e-12, "--steps", 2, "--out", tmp_path / "run").out
    assert "Training did not help" in (tmp_path / "run/report.html").read_text()


def test_cache(run, hf, shapes, tmp_path):
    run(
        "train",
        "clip",
        shapes / "val.csv",
        "--from",
        hf["clip"],
        "--layers",
        1,
        "--steps",
        4,
        "--out",
        tmp_path / "run",
    )
    assert run("cache", "--json")["stores"] == 2
    assert "holds 0.0 MB" in run("cache", "--clear").out


def test_the_demo_at_a_tiny_size(run, hf, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "TRAINING_IMAGES", 24)
    monkeypatch.setattr(demo, "TEST_IMAGES", 20)
    monkeypatch.setattr("diptych.training.trainer.DEFAULT_MODEL", str(hf["siglip"]))
    printed = run("demo", "--out", tmp_path / "demo").out
    assert all(part in printed for part in ("before  after", "Searches among", "report.html", "diptych train clip"))
    result = run("demo", "--out", tmp_path / "demo", "--json")
    assert result["before"]["images"] == 20 and result["drift"]["summary"] in printed


def test_the_whole_demo_ends_with_a_command_that_serves_it(run, hf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, family in ((DEFAULT_MODEL, "siglip"), (DEFAULT_BERT, "bert"), (DEFAULT_VLM, "idefics3")):
        shutil.copytree(hf[family], name)  # A folder of that name comes before the hub.
    monkeypatch.setattr(demo, "TRAINING_IMAGES", 12)
    monkeypatch.setattr(demo, "TEST_IMAGES", 6)
    monkeypatch.setattr(every_method, "NAMES", 20)
    for job, short in (
        ("questions", {"epochs": 1}),
        ("captioner", {"epochs": 1, "arch": "tiny"}),
        ("vlm", {"epochs": 1}),
        ("chat", {"epochs": 1}),
    ):
        monkeypatch.setitem(every_method.SETTINGS, job, every_method.SETTINGS[job] | short)
    printed = run("demo", "--all").out
    assert "What is its main colour?" in printed and "Captions in English and German" in printed
    words = shlex.split(printed.splitlines()[-1])
    with serving(*words[words.index("serve") + 1 :]) as api:
        catalogue = api("/api/models")
    assert {one["name"]: one["languages"] for one in catalogue["models"]} == {
        "captioner": ["en", "de"],
        **{name: [] for name in ("questions", "demo", "small", "chat", "vlm")},
    }
    assert [one["rows"] for one in catalogue["indexes"]] == [6, 6, 6]
