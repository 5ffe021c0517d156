"""An ONNX export as a model, against the torch model that it came from."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.exporters.onnx_encoder import RULES_FILE, OnnxEncoder
from diptych.models.folder_kinds import EXPORT_FILE
from tests.pictures import noise

EXACT = {"device": "cpu", "precision": "fp32"}
LABELS = ["red disc", "green_bar", "dog"]
TEXTS = ["a red disc", "A black/white Cat!", "a", "a red disc", "bar " * 200]
ADDED_IN_VERSION_3 = ("towers", "fingerprint", "labels", "nouns", "image_tokens")


@pytest.fixture(scope="module")
def work(hf, tmp_path_factory):
    """Photos with a table, exports of the tiny CLIP, and an index that the original made."""
    folder = tmp_path_factory.mktemp("onnx")
    (folder / "photos").mkdir()
    rows = ["image,caption,label"]
    for number in range(12):
        noise(number).resize((40 + 9 * number, 70)).save(folder / f"photos/{number}.jpg")
        rows.append(f"photos/{number}.jpg,a photo of {number} red bars,{LABELS[number % 3]}")
    (folder / "pairs.csv").write_text("\n".join(rows))
    diptych.export(hf["clip"], to="onnx", out=folder / "both")
    diptych.export(hf["clip"], to="onnx", out=folder / "image", tower="image", labels=LABELS)
    diptych.export(hf["clip"], to="onnx", out=folder / "text", tower="text")
    diptych.export(hf["clip"], to="onnx", out=folder / "int8", int8=True)
    diptych.index(hf["clip"], folder / "photos", out=folder / "index", **EXACT)
    return folder


@pytest.fixture(scope="module")
def original(hf):
    return diptych.load(hf["clip"], **EXACT)


@pytest.fixture
def photos(work):
    return sorted((work / "photos").iterdir())


def edited(source, target, without=(), **changes):
    shutil.copytree(source, target)
    rules = json.loads((target / RULES_FILE).read_text()) | changes
    (target / RULES_FILE).write_text(json.dumps({key: rules[key] for key in rules if key not in without}))
    return target


def assert_same_scores(actual, expected):
    assert actual == [pytest.approx(scores, abs=1e-3) for scores in expected]


def assert_same_hits(actual, expected):
    assert [hit["image"] for hit in actual] == [hit["image"] for hit in expected]
    assert [hit["score"] for hit in actual] == pytest.approx([hit["score"] for hit in expected], abs=1e-4)


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_an_export_embeds_and_classifies_as_its_source(hf, photos, tmp_path, capsys, family):
    ours = diptych.load(hf[family], **EXACT)
    diptych.export(ours, to="onnx", out=tmp_path / "out")
    (tmp_path / "out/onnx_encoder.py").write_text("raise SystemExit('never run')")
    exported = diptych.load(tmp_path / "out", workers=2)
    assert isinstance(exported, diptych.ExportedEncoder) and EXPORT_FILE == RULES_FILE
    images = [*photos, noise(3).convert("L")]
    with mock.patch.dict("diptych.models.base_encoder._TOKENS_PER_BATCH", cpu=50):
        np.testing.assert_allclose(exported.embed_images(images), ours.embed_images(images), atol=1e-5)
        capsys.readouterr()
        texts = exported.embed_texts(TEXTS)
    assert "1 of 5 texts were cut" in capsys.readouterr().err
    np.testing.assert_allclose(texts, ours.embed_texts(TEXTS), atol=1e-5)
    assert exported.embed_images([]).shape == exported.embed_texts([]).shape == (0, ours.width)
    for options in ({}, {"multi_label": True}, {"templates": "a drawing of {}"}):
        assert_same_scores(exported.classify(photos, LABELS, **options), ours.classify(photos, LABELS, **options))


def test_a_video_is_the_mean_of_its_frames(hf, work, tmp_path):
    av = pytest.importorskip("av")
    with av.open(str(tmp_path / "clip.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", rate=4, width=32, height=32)
        for number in range(6):
            container.mux(stream.encode(av.VideoFrame.from_image(noise(number).resize((32, 32)))))
        container.mux(stream.encode())
    expected = diptych.load(hf["clip"], frames=3, **EXACT).embed_images([tmp_path / "clip.mp4"])
    diptych.embed(work / "both", tmp_path / "clip.mp4", out=tmp_path / "out.npy", frames=3)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)


def test_eval_gives_the_same_scores_and_admits_to_no_record(work, original, tmp_path):
    expected = diptych.evaluate(original, work / "pairs.csv")
    scores = diptych.evaluate(work / "both", work / "pairs.csv")
    assert "no full record" in scores["notes"][0]
    assert scores | {"notes": []} == expected | {"notes": []}
    rows = [f"{work}/photos/{number}.jpg,{LABELS[number % 3]}" for number in range(12)]
    (tmp_path / "labels.csv").write_text("\n".join(["image,label", *rows]))
    top1 = diptych.evaluate(original, tmp_path / "labels.csv")["top1"]
    assert diptych.evaluate(diptych.load(work / "image"), tmp_path / "labels.csv")["top1"] == top1
    with pytest.raises(InputError, match="one process"):
        diptych.evaluate(work / "both", work / "pairs.csv", processes=2)


def test_an_image_tower_classifies_with_its_stored_classes(work, original, photos):
    files = {file.name for file in (work / "image").iterdir()}
    assert files == {"README.md", "classes.npy", RULES_FILE, "image.onnx", "onnx_encoder.py", "requirements.txt"}
    assert "tokenizers" not in (work / "image/requirements.txt").read_text()
    assert "tokenizers" in (work / "both/requirements.txt").read_text()
    for multi_label in (False, True):
        predictions = diptych.classify(work / "image", photos, multi_label=multi_label)["predictions"]
        expected = original.classify(photos, LABELS, multi_label=multi_label)
        assert_same_scores([prediction["scores"] for prediction in predictions], expected)
    exported = diptych.load(work / "image")
    assert_same_scores(exported.classify(photos, LABELS[1:]), original.classify(photos, LABELS[1:]))
    program = OnnxEncoder(work / "image")
    scores = dict(zip(program.labels, program.classify([noise(0)])[0], strict=True))
    assert_same_scores([scores], original.classify([noise(0)], LABELS))


def test_what_an_export_lacks_is_named(work, original, photos, tmp_path):
    for options in ({"labels": "kite,drone"}, {"templates": "long"}):
        with pytest.raises(InputError, match="no text tower"):
            diptych.classify(work / "image", photos, **options)
    with pytest.raises(InputError, match="no image tower"):
        diptych.index(work / "text", photos[0], out=tmp_path / "index")
    assert not (tmp_path / "index").exists()
    for model in (work / "both", original):
        with pytest.raises(InputError, match="carries no classes"):
            diptych.classify(model, photos)
    with pytest.raises(ValueError, match="no image tower"):
        OnnxEncoder(work / "text").embed_images([noise(0)])
    with pytest.raises(ValueError, match="Give labels"):
        OnnxEncoder(work / "both").classify([noise(0)])


def test_export_takes_labels_as_classify_does(hf, tmp_path, capsys):
    (tmp_path / "labels.txt").write_text("cat\nhot dog\n")
    flags = ["--to", "onnx", "--tower", "image", "--labels", str(tmp_path / "labels.txt")]
    assert main(["export", str(hf["clip"]), *flags, "--out", str(tmp_path / "out")]) == 0
    assert "for images." in capsys.readouterr().out
    assert diptych.load(tmp_path / "out").labels == ["cat", "hot dog"]
    for options, message in (
        ({"to": "transformers", "labels": "a,b"}, "only --to onnx"),
        ({"to": "open_clip", "tower": "image"}, "only --to onnx"),
        ({"to": "onnx", "tower": "text", "labels": "a,b"}, "cannot classify"),
        ({"to": "onnx", "labels": "a,a"}, "given twice"),
    ):
        with pytest.raises(InputError, match=message):
            diptych.export(hf["clip"], out=tmp_path / "refused", **options)


def test_an_export_and_its_source_search_each_other_s_indexes(hf, work, original, photos, tmp_path):
    expected = diptych.search(work / "index", "a red disc", model=original)["hits"]
    searcher = diptych.Searcher(work / "index", work / "both")
    assert_same_hits(searcher.search("a red disc"), expected)
    assert list(searcher.model._sessions) == ["text"]
    diptych.index(work / "image", work / "photos", out=tmp_path / "index")
    for model in (work / "text", original):
        assert_same_hits(diptych.search(tmp_path / "index", "a red disc", model=model)["hits"], expected)
    assert diptych.search(tmp_path / "index", photos[3])["hits"][0]["image"] == str(photos[3])
    with pytest.raises(InputError, match="other weights"):
        diptych.search(tmp_path / "index", "a red disc", model=hf["siglip"], **EXACT)


def test_an_index_does_not_mix_an_int8_export_s_rows_with_others(hf, work, photos, tmp_path):
    diptych.index(hf["clip"], photos[:3], out=tmp_path / "index", **EXACT)
    searcher = diptych.Searcher(tmp_path / "index", work / "int8")
    with pytest.raises(InputError, match="made in floats, not in ONNX int8"):
        searcher.add(photos[3])
    assert searcher.remove(photos[0])["images"] == 2
    assert isinstance(diptych.Searcher(tmp_path / "index").model, diptych.Encoder)


@pytest.mark.parametrize("version", [1, 2])
def test_earlier_formats_open(work, original, photos, tmp_path, version):
    without = [*ADDED_IN_VERSION_3, *(["templates"] if version == 1 else [])]
    old = edited(work / "both", tmp_path / "old", without, format_version=version)
    assert len(diptych.load(old).templates) == (2 if version == 1 else 1)
    diptych.index(old, work / "photos", out=tmp_path / "index")
    expected = diptych.search(work / "index", "a dog", model=original)["hits"]
    assert_same_hits(diptych.search(tmp_path / "index", "a dog")["hits"], expected)
    with pytest.raises(InputError, match="Export the model again"):
        diptych.search(work / "index", "a dog", model=old)
    shutil.copy(work / "int8/image.onnx", old)
    with pytest.raises(InputError, match="other weights"):
        diptych.search(tmp_path / "index", "a dog")


@pytest.mark.parametrize(("name", "version", "is_set"), [("int8", 2, True), ("int8", 3, False), ("both", 2, False)])
def test_only_earlier_int8_exports_guard_against_overflow(work, tmp_path, monkeypatch, name, version, is_set):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    folder = edited(work / name, tmp_path / "copy", format_version=version)
    ours = diptych.load(folder).session("text").get_session_options()
    assert ours.intra_op_num_threads == 3
    for options in (ours, OnnxEncoder(folder).text_tower.get_session_options()):
        if is_set:
            assert options.get_session_config_entry("session.x64quantprecision") == "1"
        else:
            with pytest.raises(RuntimeError):
                options.get_session_config_entry("session.x64quantprecision")


def test_what_cannot_be_followed_is_refused(work, tmp_path):
    for name, options, message in (
        ("both", {"device": "cuda"}, "runs on the CPU"),
        ("both", {"precision": "bf16"}, "in fp32, and cannot follow"),
        ("int8", {"precision": "fp32"}, "in int8, and cannot follow"),
    ):
        with pytest.raises(InputError, match=message):
            diptych.search(work / "index", "a dog", model=work / name, **options)
    with pytest.raises(InputError, match="Upgrade Diptych"):
        diptych.load(edited(work / "both", tmp_path / "newer", format_version=4))
    with pytest.raises(InputError, match="damaged at embed_width"):
        diptych.load(edited(work / "both", tmp_path / "rules", ["embed_width"]))
    with pytest.raises(InputError, match="does not fit the labels"):
        diptych.load(edited(work / "image", tmp_path / "classes", labels=["one"]))
    (edited(work / "both", tmp_path / "graph") / "text.onnx").write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"cannot open .*text\.onnx"):
        diptych.load(tmp_path / "graph").embed_texts(["a"])


def test_commands_that_need_the_weights_say_so(hf, work, shapes, tmp_path):
    export = work / "both"
    data = shapes / "val.csv"
    out = tmp_path / "out"
    for command in (
        lambda: diptych.train_clip(data, from_=export, out=out),
        lambda: diptych.train_caption(data, encoder=export, out=out),
        lambda: diptych.shrink(export, data, out=out),
        lambda: diptych.export(export, to="onnx", out=out),
        lambda: diptych.export(diptych.load(export), to="onnx", out=out),
        lambda: diptych.blend(hf["clip"], export, out=out),
        lambda: diptych.caption(export, work / "photos"),
    ):
        with pytest.raises(InputError, match=r"is an ONNX export, .* exported from"):
            command()


WITHOUT_TORCH = """
import base64, json, sys
from unittest import mock
from diptych.cli.main import main

def ask(server, sockets):
    from starlette.testclient import TestClient

    image = "data:image/jpeg;base64," + base64.b64encode(open("photos/0.jpg", "rb").read()).decode()
    with TestClient(server.config.app, base_url="http://127.0.0.1") as client:
        assert client.get("/").status_code == client.get("/openapi.json").status_code == 200
        models = {model["name"]: model for model in client.get("/api/models").json()["models"]}
        assert models["both"]["verbs"] == ["embed", "classify"] and len(models["image"]["labels"]) == 3
        for route, body, status in (
            ("search", {"text": "a red disc"}, 200),
            ("embed", {"model": "both", "texts": ["a"], "images": [image]}, 200),
            ("classify", {"model": "both", "image": image, "labels": ["cat", "dog"]}, 200),
            ("classify", {"model": "image", "image": image, "multi_label": True}, 200),
            ("classify", {"model": "both", "image": image}, 400),
            ("embed", {"model": "image", "texts": ["a"]}, 400),
            ("chat", {"messages": [{"role": "user", "parts": [{"text": "a"}]}]}, 404),
        ):
            response = client.post(f"/api/{route}", json=body)
            assert response.status_code == status, response.text

with mock.patch("uvicorn.Server.run", ask):
    for command in json.loads(sys.argv[1]):
        assert main(command) == 0, command
        assert not {"torch", "transformers"} & sys.modules.keys(), command
        if command[0] == "search":
            assert not {"pandas", "py3langid", "lance_namespace_urllib3_client.api"} & sys.modules.keys()
            assert sys.modules["lance_namespace_urllib3_client"].ApiClient  # What was deferred still loads.
"""


def test_the_commands_import_no_torch(work, tmp_path):
    commands = [
        ["search", "index", "dog", "--model", "both"],
        ["eval", "both", "pairs.csv"],
        ["embed", "both", "photos", "--out", str(tmp_path / "out.parquet")],
        ["classify", "image", "photos"],
        ["index", "both", "pairs.csv", "--out", str(tmp_path / "index")],
        ["serve", "image", "both", "index", "--port", "0"],
    ]
    program = [sys.executable, "-c", WITHOUT_TORCH, json.dumps(commands)]
    finished = subprocess.run(program, cwd=work, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
