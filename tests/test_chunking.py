"""Chunks give exactly the whole batch's gradients, with everything that can come on top."""

import numpy as np
import pytest
import torch

from diptych.data.sampling.mixture import Drawn
from diptych.engine.passes import Passes
from diptych.models.runtime import choose_runtime
from diptych.shared.contrastive import task as dual_task
from diptych.shared.contrastive.pairs import join_batch
from tests.pictures import write_noise_pairs, write_table
from tests.runs import EXACT, gradients_of, loss_and_gradients, make_task


@pytest.mark.parametrize(
    "options",
    [
        {"arch": "tiny"},
        {"arch": "flip-tiny", "mask": 0.5, "text_mask": 0.8, "text_mask_order": "random", "loss": "sigmoid"},
        {"arch": "tiny", "mask": 0.75, "random_crop": 0.5, "flip": True, "activation_checkpointing": True},
        {"from_": "siglip", "lora": 2, "mask": 0.5, "text_mask": 0.5, "learn_temperature": True},
        {"from_": "clip", "layers": 1, "lock": "image"},
    ],
    ids=str,
)
@pytest.mark.parametrize("chunk_size", [1, 7])
def test_chunked_gradients_equal_the_whole_batch(shapes, hf, options, chunk_size, monkeypatch):
    if "from_" in options:
        options = options | {"from_": hf[options["from_"]]}
    whole = loss_and_gradients(make_task(shapes / "train.csv", batch_size=24, chunk_size=24, **options))
    monkeypatch.setattr(dual_task, "_PRELOADED_BYTES", 0)  # All but the first chunk are loaded twice.
    chunked = loss_and_gradients(make_task(shapes / "train.csv", batch_size=24, chunk_size=chunk_size, **options))
    assert ("log_scale" in whole[1]) == ("lock" not in options)
    # Locked layers are rounded to fp16, which can turn a last-bit difference into a larger one.
    tolerance = 2e-3 if "lock" in options else 1e-4
    torch.testing.assert_close(chunked, whole, atol=tolerance, rtol=tolerance)


def test_accumulation_is_one_large_batch(shapes):
    whole = loss_and_gradients(make_task(shapes / "train.csv", arch="tiny", batch_size=24))
    task = make_task(shapes / "train.csv", arch="tiny", batch_size=8, accumulate=3)
    assert task.options.chunk_size == 8
    torch.testing.assert_close(loss_and_gradients(task), whole, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("precision", "atol"), [("fp32", 1e-5), ("bf16", 0.02)])
def test_the_replay_draws_the_same_dropout(shapes, monkeypatch, precision, atol):
    options = {"batch_size": 24, "chunk_size": 5, "dropout": 0.3, "drop_path": 0.3, "precision": precision}
    task = make_task(shapes / "train.csv", arch="tiny", **options)
    torch.manual_seed(1)
    replayed, next_draw = loss_and_gradients(task), torch.rand(1)
    monkeypatch.setattr(Passes, "in_chunks", lambda _, compute, chunks, trains: torch.cat([*map(compute, chunks)]))
    torch.manual_seed(1)
    torch.testing.assert_close(replayed, loss_and_gradients(task), atol=atol, rtol=10 * atol)
    assert torch.rand(1) == next_draw


def test_a_step_may_have_several_backward_passes():
    layer, x = torch.nn.Linear(3, 2), torch.randn(6, 3)
    passes = Passes(choose_runtime(**EXACT), torch.amp.GradScaler(enabled=False))
    for power in (2, 3):
        passes.backward(passes.in_chunks(layer, x.split(2)).sum() ** power)
    chunked = gradients_of(layer)
    layer.zero_grad()
    (layer(x).sum() ** 2 + layer(x).sum() ** 3).backward()
    torch.testing.assert_close(chunked, gradients_of(layer))


def matches_of(task, rows, random):
    """The batch's pairs and known matches, as image names and token ids."""
    samples = [task.order.held[row] for row in rows]
    chosen = task.pairs.select(Drawn(samples, list(range(len(rows))), []), random)
    places = (torch.arange(len(items))[:, None] for items in (chosen.images, chosen.texts))
    images, texts, matches = join_batch(chosen, *places)
    return [
        sorted((chosen.images[images[image]].source, chosen.texts[texts[text]]) for image, text in links)
        for links in (matches.pairs, matches.known)
    ]


def test_a_text_is_no_negative_even_if_its_row_is_not_in_the_batch(tmp_path):
    write_noise_pairs(tmp_path, 3)
    (tmp_path / "copy.png").write_bytes((tmp_path / "0.png").read_bytes())
    rows = [("0.png", "a cat"), ("1.png", "a pet"), ("2.png", "A Cat"), ("copy.png", "a pet")]
    task = make_task(write_table(tmp_path / "t.csv", rows), arch="tiny")
    cat, pet = task.encoder.tokenize(["a cat", "a pet"])
    pairs, known = matches_of(task, [0, 1, 2], np.random.default_rng(0))
    assert pairs == [("0.png", cat), ("1.png", pet), ("2.png", cat)]
    assert known == sorted([*pairs, ("0.png", pet)])


def test_a_label_in_another_template_is_no_negative(tmp_path):
    write_noise_pairs(tmp_path, 3)
    table = write_table(tmp_path / "t.csv", [("0.png", "cat"), ("1.png", "cat"), ("2.png", "dog")], ("image", "label"))
    task, random = make_task(table, arch="tiny"), np.random.default_rng(0)
    batches = [matches_of(task, [0, 1, 2], random) for _ in range(20)]
    assert len({text for pairs, _ in batches for _, text in pairs}) == 4
    pairs, known = next(batch for batch in batches if len({text for _, text in batch[0]}) == 3)
    assert known == sorted([*pairs, ("0.png", pairs[1][1]), ("1.png", pairs[0][1])])
