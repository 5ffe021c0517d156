"""A fault costs at most the steps since the last good checkpoint."""

import errno
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import diptych
from diptych import InputError, TrainingError
from diptych.cli.main import main
from diptych.engine import checkpoints
from diptych.engine.checkpoints import Checkpoints
from diptych.engine.feature_cache import FeatureCache
from diptych.files import digest
from diptych.shared.contrastive.feeds import Chunk
from diptych.shared.contrastive.task import DualTask
from tests.pictures import noise
from tests.runs import assert_same_weights, dying_after, metrics_of, scores_of, train, weights_of

SAVING = {"steps": 8, "save_every": 2, "val_every": 2}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_bit(folder / "weights-00000.safetensors"),
        lambda folder: (folder / "moments-00000.safetensors").unlink(),
        lambda folder: (folder / "state.json").write_text(""),
        lambda folder: (state := folder / "state.json").write_text(state.read_text().replace('"step": 6', '"step": 7')),
    ],
    ids=["a flipped bit", "a missing file", "an empty state", "a changed counter"],
)
def test_any_damage_to_the_newest_checkpoint_is_noticed(shapes, tmp_path, capsys, damage):
    unbroken = train(shapes, tmp_path / "unbroken", **SAVING)
    with dying_after(7):
        train(shapes, tmp_path / "broken", **SAVING)
    damage(tmp_path / "broken/checkpoints/step-00000006")
    assert train(shapes, tmp_path / "broken", **SAVING)["best_step"] == unbroken["best_step"]
    assert "Resuming after step 4" in capsys.readouterr().err
    assert_same_weights(tmp_path / "unbroken", tmp_path / "broken")


def test_a_full_disk_leaves_the_earlier_checkpoints_whole(shapes, tmp_path, monkeypatch, capsys):
    write = checkpoints.write_weights

    def filling(path, weights):
        write(path, weights)
        if len(Checkpoints(tmp_path / "broken", 0).steps()) == 2:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")

    command = ["train", "clip", str(shapes / "train.csv"), "--arch", "tiny", "--steps", "8", "--save-every", "2"]
    assert main([*command, "--out", str(tmp_path / "unbroken")]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_weights", filling)
        assert main([*command, "--out", str(tmp_path / "broken")]) == 1
    assert "The disk is full" in capsys.readouterr().err
    assert [path.name[:5] for path in (tmp_path / "broken/checkpoints").iterdir()] == ["step-"] * 2
    assert main([*command, "--out", str(tmp_path / "broken")]) == 0
    assert_same_weights(tmp_path / "unbroken", tmp_path / "broken")


@pytest.mark.parametrize("start", ["scratch", "lora", "paired"])
def test_every_checkpoint_can_be_evaluated_also_while_the_run_is_unfinished(shapes, hf, tmp_path, start):
    options = {
        "scratch": {"ema": 0.5, "mask": 0.5},
        "lora": {"from_": hf["siglip"], "lora": 2, "lr": 0.01, "image_size": 48},
        "paired": {"image_tower": hf["vit"], "text_tower": hf["bert"], "lora": 2},
    }[start]
    with dying_after(7):
        train(shapes, tmp_path / "run", keep_checkpoints=0, **SAVING, **options)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert Checkpoints(moved, 0).steps() == [2, 4, 6] + [7] * (start == "scratch")  # where masking ends
    for logged in metrics_of(moved, "val")[1:]:
        scores = scores_of(moved / f"checkpoints/step-{logged['step']:08d}", shapes / "val.csv")
        assert {name: logged[name] for name in scores} == scores
    assert train(shapes, tmp_path / "next", from_=moved / "checkpoints/step-00000006")["before"]["images"] == 24


def test_a_checkpoint_whose_start_has_changed_is_refused(shapes, hf, tmp_path):
    shutil.copytree(hf["siglip"], tmp_path / "base")
    train(shapes, tmp_path / "run", from_=tmp_path / "base", steps=1)
    flip_a_bit(tmp_path / "base/model.safetensors")
    with pytest.raises(InputError, match="has changed since"):
        diptych.load(tmp_path / "run/checkpoints/step-00000001")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), MemoryError()])
def test_running_out_of_memory_shrinks_the_chunk_and_goes_on(shapes, tmp_path, monkeypatch, capsys, error):
    train(shapes, tmp_path / "roomy", mask=0.5, eps=0.01)
    compute, room = Chunk.compute, 5

    def limited(chunk):
        if len(chunk.keys) > room:
            raise error
        return compute(chunk)

    monkeypatch.setattr(Chunk, "compute", limited)
    assert train(shapes, tmp_path / "tight", mask=0.5, eps=0.01)["steps"] == 6
    assert "Out of memory. Going on with --chunk-size" in capsys.readouterr().err
    torch.testing.assert_close(weights_of(tmp_path / "tight"), weights_of(tmp_path / "roomy"), atol=1e-5, rtol=0)
    room = 0
    with pytest.raises(TrainingError, match="smaller chunks would not help"):
        train(shapes, tmp_path / "hopeless")


def test_an_image_that_vanishes_ends_the_run_saved(shapes, tmp_path, monkeypatch):
    data = shutil.copytree(shapes, tmp_path / "data")
    train(data, tmp_path / "unbroken", val_every=6)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="file not found"):
        patch.setattr(DualTask, "after_update", lambda _: (data / "images").rename(data / "away"))
        train(data, tmp_path / "broken", val_every=6, workers=0)
    assert Checkpoints(tmp_path / "broken", 0).steps() == [1]
    (data / "away").rename(data / "images")
    train(data, tmp_path / "broken", val_every=6)
    assert_same_weights(tmp_path / "unbroken", tmp_path / "broken")


def test_a_crash_in_a_worker_reaches_the_caller(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(Chunk, "preload", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(shapes, tmp_path / "run", workers=2)


def test_writers_that_share_a_store_never_mix_their_entries():
    def values(number):
        return np.full((1 + number % 3, 8), number, np.float16)

    def write(numbers):
        store = FeatureCache().store("0" * 32)
        for number in numbers:
            store.add({digest(str(number)): values(number)})
            assert np.array_equal(store.get(digest(str(number))), values(number))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, [range(20), range(10, 30), range(29, 0, -1)]))
    store = FeatureCache().store("0" * 32)
    assert all(np.array_equal(store.get(digest(str(number))), values(number)) for number in range(30))


def test_a_changed_image_misses_the_cache(shapes, hf, tmp_path, monkeypatch):
    data, options = shutil.copytree(shapes, tmp_path / "data"), {"from_": hf["siglip"], "layers": 0, "epochs": 2}
    train(data, tmp_path / "first", **options)
    noise(0).save(data / "images/train-red-disc-0.png")
    train(data, tmp_path / "warm", **options)
    monkeypatch.setenv("DIPTYCH_CACHE", str(tmp_path / "another-cache"))
    train(data, tmp_path / "cold", **options)
    warm = weights_of(tmp_path / "warm")
    torch.testing.assert_close(warm, weights_of(tmp_path / "cold"), atol=2e-5, rtol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(warm, weights_of(tmp_path / "first"), atol=2e-5, rtol=0)
