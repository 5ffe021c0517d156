"""Imported models give what Transformers gives, from raw images and text."""

import pickle
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import diptych
from diptych.methods.clip.base_model import base_model
from diptych.methods.clip.config import ClipOptions
from diptych.models.config import SIGLIP, SIGLIP_2
from diptych.models.encoder import Encoder
from diptych.models.importers.paired import pair_towers
from diptych.models.importers.processors import import_tokenizer
from diptych.models.importers.source import Source
from diptych.models.loading import load_tokenizer
from diptych.models.readability import unreadable_language_warning
from diptych.models.runtime import choose_runtime
from tests.checkpoints import edit_json, from_hub
from tests.pictures import noise
from tests.runs import EXACT

TEXTS = ["a red disc", "A photo of a bar that is BLUE.", "a", "a green bar " * 30]
IMAGES = [noise(1, (48, 40)), noise(2, (33, 71)), noise(3)]
PROCESSORS = {"clip": "CLIP", "siglip": "Siglip", "siglip2": "Siglip", "vit": "ViT", "dinov2": "Bit"}


def pixel_values(folder, family, **settings):
    processor = getattr(transformers, f"{PROCESSORS[family.split('-')[0]]}ImageProcessorPil").from_pretrained(folder)
    return processor(IMAGES, return_tensors="pt", **settings)["pixel_values"]


@torch.no_grad()
def assert_matches_transformers(folder, family, texts=TEXTS):
    theirs, ours = transformers.AutoModel.from_pretrained(folder), diptych.load(folder, **EXACT)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        [text.lower() for text in texts] if family == "siglip2" else texts,
        padding="max_length",
        truncation=True,
        max_length=theirs.config.text_config.max_position_embeddings,
        return_tensors="pt",
    )
    expected = theirs(input_ids=tokens["input_ids"], pixel_values=pixel_values(folder, family))
    images, texts = ours.embed_images(IMAGES), ours.embed_texts(texts)
    np.testing.assert_allclose(images, expected.image_embeds, atol=1e-5)
    np.testing.assert_allclose(texts, expected.text_embeds, atol=1e-5)
    scale, bias = ours.model()
    np.testing.assert_allclose(scale.item() * images @ texts.T + bias.item(), expected.logits_per_image, atol=1e-3)


@pytest.mark.parametrize("family", ["clip", "siglip", "siglip2"])
def test_dual_encoders_match(hf, family):
    assert_matches_transformers(hf[family], family)


@pytest.mark.hub
def test_real_siglip_matches():
    assert_matches_transformers(from_hub(SIGLIP), "siglip", [*TEXTS, "a black/white <cat>", "Crème brûlée, 你好"])


@pytest.mark.hub
def test_real_siglip_2_matches():
    texts = [*TEXTS, "Ein Hund läuft über die Straße.", "有两只狗在雪地上奔跑。"]
    assert_matches_transformers(from_hub(SIGLIP_2), "siglip2", texts)


@pytest.fixture(scope="module")
def multilingual():
    return load_tokenizer(str(from_hub(SIGLIP_2)), 64)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("captions", "warns"),
    [
        (["A dog runs through the snow.", "Two children are playing with a ball."], False),
        (["Nike Air Max 270 React ENG", "Bosch GSR 12V-15 FC cordless drill"], False),
        (["Bilateral pneumothorax with subcutaneous emphysema", "Cardiomegaly, atelectasis"], False),
        (["Ein schwarzer Hund läuft durch den Schnee.", "Zwei Kinder spielen mit einem Ball."], True),
        (["Un chien noir court dans la neige.", "Deux enfants jouent avec une balle rouge."], True),
        (["Musta koira juoksee lumessa."], True),
        (["Egy fekete kutya fut a hóban."], True),
        (["Siyah bir köpek karda koşuyor."], True),
        (["Černý pes běží sněhem."], True),
        (["siyah köpek"], True),
        (["kedi", "köpek", "kuş"], True),
        (["kiwi", "mango", "papaya", "banana"], False),
        (["lasagna", "risotto", "tiramisu", "gnocchi"], False),
        (["Passer domesticus", "Turdus merula", "Erithacus rubecula"], False),
        (["有两只狗在雪地上奔跑。"], True),
        (["Собака бежит по снегу."], True),
    ],
)
def test_language_warning_for_real_siglip(captions, warns, multilingual):
    tokenizer = import_tokenizer(Source(SIGLIP, from_hub(SIGLIP)), 64)
    assert (unreadable_language_warning(captions, tokenizer) is not None) == warns
    assert unreadable_language_warning(captions, multilingual) is None


@pytest.mark.parametrize(("image", "text"), [("vit", "bert"), ("dinov2", "xlm-roberta"), ("dinov2-swiglu", "bert")])
@torch.no_grad()
def test_paired_towers_match(hf, image, text):
    ours = Encoder(pair_towers(str(hf[image]), str(hf[text]), 16), choose_runtime(**EXACT))

    def projected(tower, pooled):
        return torch.nn.functional.normalize(tower.projection(pooled))

    hidden = transformers.AutoModel.from_pretrained(hf[image])(pixel_values(hf[image], image)).last_hidden_state
    np.testing.assert_allclose(ours.embed_images(IMAGES), projected(ours.model.image, hidden[:, 0]), atol=1e-5)

    tokenizer = transformers.AutoTokenizer.from_pretrained(hf[text])
    tokens = tokenizer(TEXTS, padding=True, truncation=True, max_length=40, return_tensors="pt")
    real = tokens["attention_mask"][..., None]
    mean = (transformers.AutoModel.from_pretrained(hf[text])(**tokens).last_hidden_state * real).sum(1) / real.sum(1)
    np.testing.assert_allclose(ours.embed_texts(TEXTS), projected(ours.model.text, mean), atol=1e-5)


@pytest.mark.parametrize("family", ["clip", "siglip"])
@torch.no_grad()
def test_another_image_size_resamples_positions_as_transformers_does(hf, family):
    start = base_model(ClipOptions(from_=hf[family], image_size=48), [])
    square = {"height": 48, "width": 48}
    sizes = {"size": {"shortest_edge": 48}, "crop_size": square} if family == "clip" else {"size": square}
    pixels = pixel_values(hf[family], family, **sizes)
    theirs = transformers.AutoModel.from_pretrained(hf[family])
    expected = theirs(input_ids=torch.tensor([[5, 1]]), pixel_values=pixels, interpolate_pos_encoding=True).image_embeds
    np.testing.assert_allclose(Encoder(start, choose_runtime(**EXACT)).embed_images(IMAGES), expected, atol=1e-5)


@pytest.fixture
def clip_copy(hf, tmp_path):
    return shutil.copytree(hf["clip"], tmp_path / "clip")


def test_a_missing_weight_is_an_error(clip_copy):
    weights = load_file(clip_copy / "model.safetensors")
    save_file(
        {name: tensor.clone() for name, tensor in weights.items() if name != "text_projection.weight"},
        clip_copy / "model.safetensors",
    )
    with pytest.raises(diptych.InputError, match=r"text_projection\.weight"):
        diptych.load(clip_copy)


def test_torch_files_load_but_are_never_executed(hf, clip_copy, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save(load_file(clip_copy / "model.safetensors"), clip_copy / "pytorch_model.bin")
    (clip_copy / "model.safetensors").unlink()
    np.testing.assert_array_equal(
        diptych.load(clip_copy).embed_texts(TEXTS), diptych.load(hf["clip"]).embed_texts(TEXTS)
    )
    (clip_copy / "pytorch_model.bin").write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(diptych.InputError, match="more than tensors"):
        diptych.load(clip_copy)
    assert not (tmp_path / "ran").exists()


def test_sharded_checkpoints_load(hf, clip_copy):
    (clip_copy / "model.safetensors").unlink()
    transformers.AutoModel.from_pretrained(hf["clip"]).save_pretrained(clip_copy, max_shard_size="100KB")
    assert len(list(clip_copy.glob("*.safetensors"))) > 1
    np.testing.assert_array_equal(
        diptych.load(clip_copy).embed_texts(TEXTS), diptych.load(hf["clip"]).embed_texts(TEXTS)
    )


def test_a_half_cached_hub_model_is_completed_and_a_whole_one_needs_no_network(hf, clip_copy, monkeypatch):
    rules, asked_online = clip_copy / "preprocessor_config.json", []
    rules.unlink()

    def snapshot_download(name, *, local_files_only, **_):
        if not local_files_only:
            asked_online.append(name)
            shutil.copy(hf["clip"] / rules.name, rules)
        return clip_copy

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    for _ in range(2):
        diptych.load("someone/clip")
        assert asked_online == ["someone/clip"]


def test_a_checkpoint_without_its_tokenizer_is_refused(clip_copy):
    for file in clip_copy.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(diptych.InputError, match="no tokenizer"):
        diptych.load(clip_copy)


@pytest.mark.parametrize(("family", "message"), [("siglip2", "fixed-resolution"), ("bert", "--text-tower")])
def test_other_families_get_advice(clip_copy, family, message):
    edit_json(clip_copy / "config.json", model_type=family)
    with pytest.raises(diptych.InputError, match=message):
        diptych.load(clip_copy)
