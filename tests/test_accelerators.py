"""What only a CUDA or MPS device can show."""

import numpy as np
import pytest
import torch

import diptych
from diptych.engine.passes import Passes
from diptych.models import varlen
from tests.cases import fuse
from tests.grounding import ground
from tests.runs import EXACT, dying_after, loss_and_gradients, make_task, train

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
pytestmark = pytest.mark.skipif(DEVICE is None, reason="This machine has no CUDA or MPS device.")


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_embeddings_equal_the_cpus(hf, shapes, family):
    images, texts = sorted((shapes / "images").iterdir())[:9], ["a", "a red disc"]
    cpu, device = diptych.load(hf[family], **EXACT), diptych.load(hf[family], device=DEVICE, precision="fp32")
    np.testing.assert_allclose(device.embed_images(images), cpu.embed_images(images), atol=1e-3)
    np.testing.assert_allclose(device.embed_texts(texts), cpu.embed_texts(texts), atol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_training_resumes_and_learns(shapes, tmp_path, precision, capsys):
    options = {"device": DEVICE, "precision": precision, "steps": 100, "mask": 0.5, "chunk_size": 6, "save_every": 10}
    with dying_after(25):
        train(shapes, tmp_path / "run", **options)
    assert train(shapes, tmp_path / "run", **options)["outcome"] == "helped"
    assert "Resuming after step 20" in capsys.readouterr().err


def test_fine_tuning_through_the_cache(shapes, hf, tmp_path):
    result = train(
        shapes, tmp_path / "run", from_=hf["clip"], device=DEVICE, precision="auto", lora=2, layers=2, ema=0.9
    )
    assert (result["skipped_steps"], diptych.cache()["stores"]) == (0, 2)


def test_the_replay_draws_the_same_dropout(shapes, monkeypatch):
    task = make_task(shapes / "train.csv", arch="tiny", device=DEVICE, batch_size=24, chunk_size=5, dropout=0.3)
    torch.manual_seed(1)
    replayed = loss_and_gradients(task)
    monkeypatch.setattr(Passes, "in_chunks", lambda _, compute, chunks, trains: torch.cat([*map(compute, chunks)]))
    torch.manual_seed(1)
    torch.testing.assert_close(replayed, loss_and_gradients(task), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("pick", ["one-shot+gates", "manual"])
def test_shrinking(trained, shapes, tmp_path, pick):
    options = {"val": shapes / "val.csv", "device": DEVICE, "pick": pick, "steps": 40, "lr": 1e-3, "batch_size": 16}
    result = diptych.shrink(trained["model"], shapes / "train.csv", out=tmp_path, **options)
    assert result["parameters_after"] == pytest.approx(result["parameters_before"] / 2, rel=0.01)
    assert result["after"]["mean_recall"] > 0.85 * result["before"]["mean_recall"]


def test_captioning(trained, shapes, tmp_path):
    options = {"val": shapes / "val.csv", "encoder": trained["model"], "arch": "tiny", "steps": 150}
    result = diptych.train_caption(shapes / "train.csv", out=tmp_path, device=DEVICE, **options)
    assert result["after"]["cider"] > 300


def test_fusion(cases, tmp_path):
    result = fuse(cases, "vqa", tmp_path, device=DEVICE, precision="auto", steps=200, adversarial="both")
    assert result["outcome"] == "helped"


def test_tuning_a_vision_language_model(shapes, hf, tmp_path):
    options = {"from_": hf["llava"], "test": shapes / "test.csv", "steps": 100, "lr": 0.01, "chunk_size": 5}
    assert diptych.train_vlm(shapes / "train.csv", out=tmp_path, device=DEVICE, **options)["outcome"] == "helped"


def test_grounding(trained, shapes, hf, tmp_path):
    options = {"lm": hf["llama"], "encoder": trained["model"], "steps": 40, "chunk_size": 5}
    assert ground(shapes, tmp_path, device=DEVICE, precision="auto", **options)["outcome"] == "helped"


@pytest.mark.skipif(DEVICE != "cuda", reason="Only CUDA has these kernels.")
def test_compiled_blocks_with_variable_length_attention(shapes, monkeypatch):
    task = make_task(shapes / "train.csv", arch="tiny", device=DEVICE, precision="fp16", batch_size=24)
    assert varlen.is_offered(task.encoder.runtime.device) or torch.cuda.get_device_capability() < (8, 0)
    for compiled in (False, True):
        task.model.text.transformer.set_compiled(compiled)
        fast = loss_and_gradients(task)
        with monkeypatch.context() as patch:
            patch.setattr(varlen, "is_offered", lambda _: False)
            task.model.text.transformer.set_compiled(False)
            torch.testing.assert_close(fast, loss_and_gradients(task), atol=0.02, rtol=0.05)
