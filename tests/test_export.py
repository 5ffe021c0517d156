"""Exports give our embeddings in the target's own hands, and again when they are imported."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import diptych
from diptych.commands.export import export
from diptych.data.media.images import open_image
from diptych.data.text.tokenizer import train_tokenizer
from diptych.exporters import to_transformers
from diptych.exporters.onnx_encoder import OnnxEncoder
from diptych.exporters.to_onnx import read_onnx
from diptych.models.config import LayerConfig
from diptych.models.dual_encoder import DualEncoder
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.importers.paired import pair_towers
from diptych.models.loading import load_pretrained
from diptych.models.presets import find_preset
from diptych.models.runtime import choose_runtime
from tests.checkpoints import WORDS
from tests.pictures import noise
from tests.runs import EXACT

TEXTS = ["a red disc", "A photo of a Bar, that is BLUE <end> </s>.", "", "a green bar " * 30]
IMAGES = [noise(1, (48, 40)), noise(2, (33, 71)), noise(3)]
HAS_OPEN_CLIP = importlib.util.find_spec("open_clip") is not None
PRUNED = (
    LayerConfig(heads=3, mlp_width=17),
    LayerConfig(heads=0, mlp_width=29, keeps_biases=True),
    LayerConfig(heads=0, mlp_width=0),
    LayerConfig(heads=1, mlp_width=0, keeps_biases=True),
)


def changed(config, **changes):
    """A copy of a config, in which a dict changes the part of that name."""
    parts = {name: changed(getattr(config, name), **part) for name, part in changes.items() if isinstance(part, dict)}
    return config.model_copy(update=changes | parts)


def build(hf, base, max_length=None, tokenizer=None, **changes):
    """A model of a family or preset, changed, with random weights that leave no bias zero and no gain one."""
    if "+" in base:
        start = pair_towers(*(str(hf[family]) for family in base.split("+")), 16)
        config, tokenizer = start.model.config, start.tokenizer
    elif "tiny" in base:
        tokenizer = load_pretrained(hf[tokenizer]).tokenizer if tokenizer else train_tokenizer(WORDS * 2, 300, 24)
        config = find_preset(base).config(tokenizer)
    else:
        start = load_pretrained(hf[base])
        config, tokenizer = start.model.config, start.tokenizer
    tokenizer = tokenizer.with_max_length(max_length or tokenizer.rules.max_length)
    model = DualEncoder.from_scratch(changed(changed(config, **changes), text={"rules": tokenizer.rules}))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return Encoder(Pretrained(model, tokenizer), choose_runtime(**EXACT), workers=0)


def images_by(**rules):
    return {"image": {"preprocess": rules}}


def narrowed(width, **tower):
    return {"transformer": {"width": width, "layers": PRUNED}, **tower}


BOTH, NEITHER = ("transformers", "open_clip"), ()
# Name: the base, its changes, and the libraries that can hold it.
MODELS = {
    "clip": ("clip", {}, BOTH),
    "siglip": ("siglip", {}, BOTH),
    "siglip2": ("siglip2", {}, BOTH),
    "scratch": ("tiny", {"loss": "sigmoid"}, BOTH),
    "borrowed-tokenizer": ("tiny", {"tokenizer": "siglip"}, BOTH),
    "short-text": ("clip", {"max_length": 9, **images_by(fit="squash", resample="bilinear")}, BOTH),
    "padded-clip": ("tiny", images_by(fit="pad"), BOTH),
    "padded-siglip": ("siglip", images_by(fit="pad", size=36), BOTH),
    "cropped": ("siglip", images_by(fit="crop", crop_share=0.875), ("transformers",)),
    "lanczos": ("clip", images_by(resample="lanczos"), ("transformers",)),
    "relu": ("clip", {"text": {"transformer": {"activation": "relu"}}}, ("transformers",)),
    "layer-scale": ("clip", {"image": {"transformer": {"layer_scale": True}}}, BOTH),
    "flip": ("flip-tiny", {}, ("open_clip",)),
    "mean-text": ("tiny", {"text": {"pooling": "mean"}}, NEITHER),
    "vit+bert": ("vit+bert", {"text": {"transformer": {"layers": PRUNED}}}, NEITHER),
    "dinov2+xlm-roberta": ("dinov2-swiglu+xlm-roberta", images_by(resample="nearest"), NEITHER),
    "pruned-siglip": ("siglip", {"image": narrowed(21, pooler_width=32), "text": narrowed(19)}, BOTH),
    "pruned-clip": ("clip", {"image": narrowed(30), "text": narrowed(27)}, BOTH),
    "odd-clip": ("clip", {"image": narrowed(23)}, NEITHER),
}


def model_named(hf, name):
    base, changes, _ = MODELS[name]
    return build(hf, base, **changes)


def assert_same_embeddings(ours, theirs, texts=TEXTS):
    np.testing.assert_allclose(theirs.embed_images(IMAGES), ours.embed_images(IMAGES), atol=2e-5)
    np.testing.assert_allclose(theirs.embed_texts(texts), ours.embed_texts(texts), atol=2e-5)


@pytest.mark.parametrize(("name", "to"), [(name, to) for name, (*_, targets) in MODELS.items() for to in targets])
def test_libraries_agree_and_the_round_trip_is_exact(hf, tmp_path, name, to):
    ours = model_named(hf, name)
    result = export(ours, to=to, out=tmp_path / "out")
    if to == "transformers" or HAS_OPEN_CLIP:
        assert min(result["parity"].values()) > 0.9999
    else:
        assert result["parity"] is None and "not checked" in result["notes"][-1]
    assert any("not smaller" in note for note in result["notes"]) == name.startswith("pruned")
    back = diptych.load(tmp_path / "out", **EXACT)
    assert_same_embeddings(ours, back, [text.strip() for text in TEXTS])
    assert back.model.log_scale == ours.model.log_scale
    assert result["exported_parameters"] == sum(parameter.numel() for parameter in back.model.parameters())


@pytest.mark.parametrize(
    ("name", "to"), [(name, to) for name, (*_, targets) in MODELS.items() for to in BOTH if to not in targets]
)
def test_what_a_library_cannot_hold_is_sent_to_onnx(hf, tmp_path, name, to):
    with pytest.raises(diptych.InputError, match=r"cannot hold this model: .* Use --to onnx"):
        export(model_named(hf, name), to=to, out=tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", MODELS)
def test_onnx_takes_every_model(hf, tmp_path, name):
    ours = model_named(hf, name)
    result = export(ours, to="onnx", out=tmp_path / "out")
    assert result["exported_parameters"] == result["parameters"] and result["notes"] == []
    assert_same_embeddings(ours, read_onnx(tmp_path / "out"))


@pytest.mark.parametrize("name", ["scratch", "pruned-siglip", "dinov2+xlm-roberta"])
def test_int8_is_smaller_close_and_independent_of_the_batch(hf, tmp_path, name):
    import onnx

    ours = model_named(hf, name)
    export(ours, to="onnx", out=tmp_path / "fp32")
    assert min(export(ours, to="onnx", out=tmp_path / "int8", int8=True)["parity"].values()) > 0.99
    for file in ("image.onnx", "text.onnx"):
        onnx.checker.check_model(tmp_path / "int8" / file, full_check=True)
        assert (tmp_path / "int8" / file).stat().st_size < (tmp_path / "fp32" / file).stat().st_size
    theirs = read_onnx(tmp_path / "int8")
    np.testing.assert_allclose(theirs.embed_images(IMAGES)[:1], theirs.embed_images(IMAGES[:1]), atol=1e-5)


def test_large_onnx_weights_go_beside_the_graph(hf, tmp_path, monkeypatch):
    monkeypatch.setattr("diptych.exporters.onnx_graph.LARGEST_SINGLE_FILE", 1000)
    result = export(hf["clip"], to="onnx", out=tmp_path / "out")
    assert {"image.onnx.data", "text.onnx.data"} <= set(result["files"])
    assert_same_embeddings(diptych.load(hf["clip"], **EXACT), read_onnx((tmp_path / "out").rename(tmp_path / "moved")))


def test_siglip_with_a_lowered_length(hf, tmp_path):
    ours = build(hf, "siglip", max_length=10)
    export(ours, to="onnx", out=tmp_path / "onnx")
    assert_same_embeddings(ours, read_onnx(tmp_path / "onnx"))
    (note,) = export(ours, to="transformers", out=tmp_path / "out")["notes"]
    assert "at 16 tokens, and this model at 10" in note
    assert_same_embeddings(ours, diptych.load(tmp_path / "out", **EXACT), ["a red", "bar"])


@pytest.mark.parametrize("to", ["transformers", "onnx", "open_clip"])
def test_the_readme_s_program_runs(hf, tmp_path, monkeypatch, capsys, to):
    if to == "open_clip" and not HAS_OPEN_CLIP:
        pytest.skip("open_clip is not installed")
    monkeypatch.chdir(tmp_path)
    IMAGES[0].save("photo.jpg")
    result = export(hf["siglip"], to=to, out="out")
    assert json.loads(json.dumps(result))["files"] == sorted(file.name for file in (tmp_path / "out").iterdir())
    program = 'FOLDER = "out"\n' + re.findall("```python\n(.*?)```", (tmp_path / "out/README.md").read_text(), re.S)[0]
    if to == "onnx":
        barred = "import sys; sys.path.insert(0, 'out'); sys.modules.update(torch=None, diptych=None)\n"
        printed = subprocess.run([sys.executable, "-c", barred + program], capture_output=True, text=True).stdout
    else:
        exec(program, {})
        printed = capsys.readouterr().out
    ours = diptych.load(hf["siglip"], **EXACT)
    expected = (ours.embed_images(["photo.jpg"]) @ ours.embed_texts(["a dog"]).T).item()
    assert float(re.findall(r"\[\[(.*?)]]", printed)[0]) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_sentence_transformers_agrees(hf, tmp_path, family):
    library = pytest.importorskip("sentence_transformers")
    export(hf[family], to="transformers", out=tmp_path / "out")
    ours, theirs = diptych.load(hf[family], **EXACT), library.SentenceTransformer(str(tmp_path / "out"), device="cpu")
    for inputs, embed in ((IMAGES, ours.embed_images), (TEXTS, ours.embed_texts), (["a"], ours.embed_texts)):
        assert (theirs.encode(inputs, normalize_embeddings=True) * embed(inputs)).sum(1).min() > 0.999


def test_a_copy_that_disagrees_leaves_nothing_behind(hf, tmp_path, monkeypatch):
    right = to_transformers._processor_config
    monkeypatch.setattr(to_transformers, "_processor_config", lambda *given: right(*given) | {"do_normalize": False})
    with pytest.raises(diptych.InputError, match="embeds images at a cosine"):
        export(hf["clip"], to="transformers", out=tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_only_a_new_or_empty_folder_is_written(hf, tmp_path):
    (tmp_path / "out").mkdir()
    files = export(hf["clip"], to="open_clip", out=tmp_path / "out")["files"]
    for used in (tmp_path / "out", tmp_path / "out/README.md"):
        with pytest.raises(diptych.InputError, match="in use"):
            export(hf["clip"], to="onnx", out=used)
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == files


@pytest.mark.parametrize(
    ("options", "message"),
    [({"to": "openclip"}, "Did you mean 'open_clip'"), ({"to": "transformers", "int8": True}, "--int8 would have no")],
)
def test_bad_options_are_refused_before_loading(tmp_path, options, message):
    with pytest.raises(diptych.InputError, match=message):
        export(tmp_path / "absent", out=tmp_path / "out", **options)


def test_onnx_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(diptych.InputError, match=r"\.\[onnx\]"):
        export(tmp_path / "absent", to="onnx", out=tmp_path / "out")


def test_an_empty_current_folder_is_filled_and_deep_grey_is_rescaled(hf, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    files = export(hf["clip"], to="onnx", out=".")["files"]
    assert sorted(os.listdir()) == files
    deep = Image.fromarray(np.random.default_rng(0).integers(0, 4096, (32, 32), dtype=np.uint16))
    np.testing.assert_array_equal(OnnxEncoder(".").fit(deep), open_image(deep))


def test_padded_heads_alone_get_the_notice(hf, tmp_path):
    layers = (LayerConfig(heads=3, mlp_width=20),) * 2
    result = export(
        build(hf, "clip", image={"transformer": {"width": 30, "layers": layers}}), to="open_clip", out=tmp_path / "o"
    )
    assert result["exported_parameters"] > result["parameters"] and "not smaller" in result["notes"][0]
