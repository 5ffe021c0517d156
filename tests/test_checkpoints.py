"""The checkpoints that users bring: other layouts, other kinds, gated ones, and SigLIP 2."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from huggingface_hub.errors import GatedRepoError

import diptych
from diptych import InputError
from diptych.models import dual_encoder
from diptych.models.config import SIGLIP, SIGLIP_2
from diptych.models.dual_encoder import hash_weights
from tests.checkpoints import edit_json, from_hub
from tests.pictures import noise
from tests.runs import EXACT, train

TIMM_CONFIG = {"architecture": "vit_base_patch32_clip_224", "num_classes": 512, "pretrained_cfg": {"tag": "laion2b"}}
WRAPPER_CONFIG = {
    "architectures": ["Wrapper"],
    "auto_map": {"AutoConfig": "wrapper.Config", "AutoModel": "wrapper.Model"},
    "model_type": "siglip",
    "open_clip_model_name": "hf-hub:someone/wrapped",
}


def embeddings(model):
    opened = diptych.load(model, **EXACT)
    return np.concatenate([opened.embed_images([noise(1)]), opened.embed_texts(["a red disc", "A bar."])])


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """A folder that any hub name stands for. What is fetched of it lies in `../cache`."""
    (cache := tmp_path / "cache").mkdir()

    def snapshot_download(name, *, allow_patterns, local_files_only, **_):
        for pattern in () if local_files_only else allow_patterns:
            for file in (tmp_path / "remote").glob(pattern):
                (target := cache / file.relative_to(tmp_path / "remote")).parent.mkdir(exist_ok=True)
                shutil.copy(file, target)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return tmp_path / "remote"


@pytest.mark.parametrize(("family", "config"), [("clip", TIMM_CONFIG), ("siglip", WRAPPER_CONFIG)])
def test_open_clip_beside_another_librarys_config(hf, remote, family, config, monkeypatch):
    diptych.export(hf[family], to="open_clip", out=remote)
    expected = embeddings(remote)
    (remote / "config.json").write_text(json.dumps(config))
    (remote / "model.safetensors").write_text("that library's own names")
    (remote / "wrapper.py").write_text("raise SystemExit")
    monkeypatch.setitem(sys.modules, "timm", None)
    for name in (remote, "someone/model"):
        np.testing.assert_array_equal(embeddings(name), expected)
    assert not (remote.parent / "cache/model.safetensors").exists()


def test_sentence_transformers_layout(hf, remote, shapes, tmp_path):
    inner = shutil.copytree(hf["clip"], remote / "0_CLIPModel")
    (remote / "modules.json").write_text('[{"idx": 0, "path": "0_CLIPModel"}]')
    edit_json(inner / "tokenizer_config.json", tokenizer_class=None)
    for name in (remote, "someone/model"):
        np.testing.assert_array_equal(embeddings(name), embeddings(hf["clip"]))
    diptych.train_caption(shapes / "train.csv", encoder=remote, arch="tiny", steps=1, out=tmp_path / "run")
    assert len(diptych.load(tmp_path / "run").caption([noise(0)])) == 1
    (remote / "1_Dense").mkdir()
    with pytest.raises(InputError, match="a layer after its CLIP model"):
        diptych.load(remote)


USES = {
    "load": lambda name, _: diptych.load(name),
    "caption": lambda name, shapes: diptych.caption(name, shapes / "val.csv"),
    "from_": lambda name, shapes: train(shapes, None, from_=name, dry_run=True),
    "encoder": lambda name, shapes: diptych.train_caption(shapes / "train.csv", encoder=name, dry_run=True),
    "lm": lambda name, shapes: diptych.train_ground(shapes / "train.csv", lm=name, encoder=name, dry_run=True),
    "towers": lambda name, shapes: train(shapes, None, image_tower=name, text_tower=name, dry_run=True),
}


@pytest.mark.parametrize(
    ("use", "family", "kind"),
    [
        *((use, "idefics3", "a vision-language model") for use in USES),
        ("load", "llama", "a language model.*train ground --lm"),
        ("lm", "bert", "a text encoder"),
        ("load", "detr", "an object detector"),
        ("load", "siglip2", "NaFlex"),
        ("from_", "chinese_clip", "a dual encoder .*frozen --encoder"),
    ],
)
def test_another_kind_is_named_before_its_weights_are_fetched(hf, remote, shapes, use, family, kind):
    edit_json(shutil.copytree(hf["clip"], remote) / "config.json", model_type=family)
    with pytest.raises(InputError, match=kind):
        USES[use]("someone/model", shapes)
    assert not list(remote.parent.glob("cache/*.safetensors"))


def test_an_open_clip_variant_is_refused_before_its_weights_are_fetched(hf, remote):
    diptych.export(hf["clip"], to="open_clip", out=remote)
    stored = json.loads((remote / "open_clip_config.json").read_text())
    stored["model_cfg"]["vision_cfg"]["timm_model_name"] = "convnext_base"
    (remote / "open_clip_config.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="convnext_base"):
        diptych.load("someone/model")
    assert not list(remote.parent.glob("cache/*.safetensors"))


def test_a_gated_repository_says_to_log_in(monkeypatch):
    refusal = GatedRepoError("401", response=mock.MagicMock(headers={}))
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=refusal))
    with pytest.raises(InputError, match=r"someone/model is gated.*hf auth login"):
        diptych.load("someone/model@main")


def test_a_large_table_of_words_stays_in_its_file(hf, shapes, tmp_path, monkeypatch):
    held, content = diptych.load(hf["siglip2"], **EXACT), (hf["siglip2"] / "model.safetensors").read_bytes()
    expected = hash_weights(held.model.state_dict()), embeddings(hf["siglip2"])
    for home in ("diptych.models.dual_encoder", "diptych.models.importers.blocks"):
        monkeypatch.setattr(f"{home}.MAX_RESIDENT_BYTES", 100)
    monkeypatch.setattr(dual_encoder, "_HASHED_AT_ONCE", 1000)
    model = diptych.load(hf["siglip2"], **EXACT).model
    assert not model.text.words.untyped_storage().resizable() and model.text.positions.untyped_storage().resizable()
    with torch.no_grad():
        assert hash_weights(model.state_dict()) == expected[0]
        changed = model.text.words.add_(1).clone()
        assert hash_weights(model.state_dict()) != expected[0] and torch.equal(model.text.words, changed)
    train(shapes, tmp_path / "run", from_=hf["siglip2"], layers="all")
    np.testing.assert_array_equal(embeddings(hf["siglip2"]), expected[1])
    assert (hf["siglip2"] / "model.safetensors").read_bytes() == content


@pytest.mark.hub
def test_real_siglip_2_loads_without_a_warning():
    script = "import sys; from diptych.models.loading import load_tokenizer; load_tokenizer(sys.argv[1], 64)"
    ended = subprocess.run([sys.executable, "-c", script, from_hub(SIGLIP_2)], capture_output=True, check=True)
    assert not ended.stderr


@pytest.mark.parametrize("method", ["clip", "caption", "fusion", "ground"])
def test_a_new_run_takes_siglip_2_and_a_stored_one_keeps_its_model(hf, shapes, tmp_path, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    for name, family in ((SIGLIP, "siglip"), (SIGLIP_2, "siglip2")):
        shutil.copytree(hf[family], name)  # A folder of that name comes before the hub.
    own = {
        "clip": {},
        "caption": {"arch": "tiny"},
        "fusion": {"arch": "tiny", "task": "match"},
        "ground": {"lm": hf["llama"]},
    }
    option = "from_" if method == "clip" else "encoder"

    def model_of(out, steps):
        getattr(diptych, f"train_{method}")(shapes / "val.csv", out=out, steps=steps, holdout=0, **own[method], **EXACT)
        return json.loads((tmp_path / out / "run.json").read_text())["resolved"][option]

    assert model_of("new", 1) == SIGLIP_2
    with mock.patch("diptych.training.trainer.DEFAULT_MODEL", SIGLIP):
        model_of("old", 1)
    record = json.loads((tmp_path / "old/run.json").read_text())
    record["asked"][option] = record["resolved"][option] = None  # as the released fusion and ground runs have it
    (tmp_path / "old/run.json").write_text(json.dumps(record))
    assert model_of("old", 2) == SIGLIP


def test_search_and_classify_say_what_the_model_cannot_read(hf, shapes, tmp_path, capsys):
    model, image = diptych.load(hf["siglip"], **EXACT), next((shapes / "images").iterdir())
    diptych.index(model, image, out=tmp_path / "index")
    for texts, warns in (
        (["a red disc", "a blue bar"], False),
        (["musta koira juoksee", "kissa nukkuu sohvalla"], True),
    ):
        capsys.readouterr()
        diptych.search(tmp_path / "index", texts[0], model=model)
        diptych.classify(model, image, labels=texts)
        printed = capsys.readouterr().err
        assert ["cannot read the query" in printed, "cannot read the labels" in printed] == [warns, warns]
