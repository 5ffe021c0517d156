"""open_clip's checkpoints open as models, or are refused with the reason."""

import json
import shutil
import string

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import diptych
from diptych.commands.export import export
from diptych.models.loading import load_tokenizer
from tests.pictures import noise
from tests.runs import EXACT

TEXTS = ["a red disc", "  A photo_of a   Bar that is BLUE. ", "a green bar " * 30]
IMAGES = [noise(1, (48, 32)), noise(2, (64, 80))]


@pytest.fixture(scope="module")
def exported(hf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("open_clip") / "clip"
    export(hf["clip"], to="open_clip", out=folder)
    return folder


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "copy")


def edit(folder, part, **changes):
    path = folder / "open_clip_config.json"
    stored = json.loads(path.read_text())
    (stored | stored["model_cfg"])[part].update(changes)
    path.write_text(json.dumps(stored))


def embeddings(model):
    opened = diptych.load(model, **EXACT)
    return np.concatenate([opened.embed_images(IMAGES), opened.embed_texts(TEXTS)])


def test_the_original_layout_loads_from_a_torch_file(hf, folder):
    stored = load_file(folder / "open_clip_model.safetensors")
    weights = {name.removeprefix("text."): tensor.clone() for name, tensor in stored.items()}
    torch.save(weights, folder / "open_clip_pytorch_model.bin")
    (folder / "open_clip_model.safetensors").unlink()
    edit(folder, "model_cfg", custom_text=False)
    np.testing.assert_allclose(embeddings(folder), embeddings(hf["clip"]), atol=1e-5)


def test_a_hub_repository_gives_only_the_weights_that_are_needed(exported, tmp_path, monkeypatch):
    remote, cache, online = shutil.copytree(exported, tmp_path / "remote"), tmp_path / "cache", []
    (remote / "config.json").write_text('{"architecture": "vit_base_patch32_clip_224"}')  # timm's, of one tower
    (remote / "model.safetensors").touch()
    cache.mkdir()

    def snapshot_download(name, *, allow_patterns, local_files_only, **_):
        for pattern in () if local_files_only else allow_patterns:
            online.extend(shutil.copy(file, cache) for file in remote.glob(pattern))
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    np.testing.assert_array_equal(embeddings("someone/clip"), embeddings(exported))
    assert not (cache / "model.safetensors").exists()
    online.clear()
    diptych.load("someone/clip")
    assert online == []


def test_text_is_cleaned_as_the_config_says(hf, tmp_path):
    export(hf["siglip2"], to="open_clip", out=tmp_path / "out")
    edit(tmp_path / "out", "text_cfg", tokenizer_kwargs={"clean": "canonicalize"})
    messy, clean = load_tokenizer(str(tmp_path / "out"), 16).encode([f" A_b {string.punctuation} C.", "a b c"]).ids
    assert messy == clean


def test_a_tokenizer_that_lies_elsewhere(hf, exported, folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    edit(folder, "text_cfg", hf_tokenizer_name=str(exported))
    np.testing.assert_array_equal(embeddings(folder), embeddings(exported))
    edit(folder, "text_cfg", hf_tokenizer_name=None)
    with pytest.raises(diptych.InputError, match="no tokenizer files"):
        diptych.load(folder)


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        ("vision_cfg", {"layers": [3, 4, 6, 3]}, "ResNet"),
        ("vision_cfg", {"timm_model_name": "convnext_base"}, "convnext_base"),
        ("vision_cfg", {"pool_type": "avg"}, "pools by 'avg'"),
        ("vision_cfg", {"image_size": [32, 48]}, "not square"),
        ("vision_cfg", {"layers": 2}, "no place for its weight"),
        ("text_cfg", {"hf_model_name": "xlm-roberta-base"}, "text tower from Transformers"),
        ("text_cfg", {"no_causal_mask": True}, "text pooling"),
        ("model_cfg", {"multimodal_cfg": {"layers": 2}}, "caption decoder"),
        ("model_cfg", {"vision_cfg": None}, "Cannot import"),
        ("preprocess_cfg", {"resize_mode": "longest"}, "another colour"),
    ],
)
def test_other_layouts_are_refused(folder, part, changes, message):
    edit(folder, part, **changes)
    with pytest.raises(diptych.InputError, match=message):
        diptych.load(folder)


def test_missing_weights_are_named(folder):
    (folder / "open_clip_model.safetensors").unlink()
    with pytest.raises(diptych.InputError, match=r"open_clip_model\.safetensors is missing"):
        diptych.load(folder)


@pytest.mark.parametrize(
    ("family", "part", "changes"),
    [
        ("clip", "model_cfg", {"custom_text": False}),
        ("clip", "vision_cfg", {"ls_init_value": 0.5, "pos_embed_type": "sin_cos_2d", "final_ln_after_pool": True}),
        ("clip", "text_cfg", {"no_causal_mask": True, "pool_type": "first"}),
        ("clip", "text_cfg", {"pool_type": "last", "proj_bias": True}),
        ("siglip2", "text_cfg", {"tokenizer_kwargs": {"clean": "canonicalize"}}),
    ],
)
@torch.no_grad()
def test_models_that_open_clip_makes_give_its_embeddings(hf, tmp_path, family, part, changes):
    open_clip = pytest.importorskip("open_clip")
    export(hf[family], to="open_clip", out=tmp_path / "out")
    edit(tmp_path / "out", part, **changes)
    name = f"local-dir:{tmp_path / 'out'}"
    model, _, preprocess = open_clip.create_model_and_transforms(name, load_weights=False)
    weights = {key: tensor + 0.1 * torch.randn_like(tensor) for key, tensor in model.eval().state_dict().items()}
    model.load_state_dict(weights)
    save_file(weights, tmp_path / "out/open_clip_model.safetensors")
    images = model.encode_image(torch.stack([preprocess(image) for image in IMAGES]), normalize=True)
    texts = model.encode_text(open_clip.get_tokenizer(name)(TEXTS), normalize=True)
    np.testing.assert_allclose(embeddings(tmp_path / "out"), torch.cat([images, texts]), atol=2e-5)


def test_text_is_repaired_and_padded_as_open_clip_does(folder):
    edit(folder, "text_cfg", hf_tokenizer_name=None)
    tokenizer = load_tokenizer(str(folder), 40)
    assert tokenizer.pieces(["a dog’s “b” &amp; c"]) == tokenizer.pieces(['a dog\'s "b" & c'])
    assert tokenizer.rules.pad_id == 0
