"""Muon beside torch's own, and inside runs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diptych import InputError
from diptych.engine.muon import Muon, orthogonalised
from diptych.engine.optimizer import Optimizer
from tests.runs import assert_same_weights, dying_after, make_task, metrics_of, train


def test_its_steps_are_those_of_torchs_muon():
    starts = [torch.randn(shape) for shape in ((8, 24), (24, 8), (8, 24), (16, 16))]
    ours, theirs = ([start.clone().requires_grad_() for start in starts] for _ in range(2))
    optimizers = (
        Muon([{"params": ours, "lr": 0.1, "weight_decay": 0.3}], {weight: weight for weight in ours}, torch.float32),
        torch.optim.Muon(theirs, 0.1, 0.3, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(4):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for start, own, other in zip(starts, ours, theirs, strict=True):
        assert (own - other).norm() < 0.02 * (other - start).norm()  # torch's iterates in bf16


@given(st.integers(1, 12), st.integers(24, 40), st.booleans(), st.sampled_from([1e-4, 1.0, 1e4]))
def test_every_direction_gets_about_the_same_size(short, long, is_tall, scale):
    matrices = scale * torch.randn(2, *((long, short) if is_tall else (short, long)))
    result = orthogonalised(matrices)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    sizes = left.mT @ result @ right.mT
    assert 0.6 < sizes.diagonal(dim1=1, dim2=2).min() <= sizes.max() < 1.25
    torch.testing.assert_close(left @ sizes.diagonal(dim1=1, dim2=2).diag_embed() @ right, result, atol=1e-3, rtol=0)


def test_it_takes_the_blocks_matrices_and_skips_a_bad_step(shapes):
    task = make_task(shapes / "train.csv", arch="tiny", optimizer="muon", batch_size=12)
    optimizer = Optimizer(task, task.options, task.runtime)
    batch = task.batch(0, task.phases(9, 0)[0])
    assert optimizer.step(batch, 1e-3).applied
    kinds = {tuple(key.split("/")) for key in optimizer.state()[0]}
    by_muon = {name for name, kind in kinds if kind == "momentum"}
    assert len(by_muon) == 2 * 2 * 4 and all(".blocks." in name for name in by_muon)
    assert {name for name, kind in kinds if kind == "exp_avg"} == optimizer.parameters.keys() - by_muon
    before = {name: tensor.clone() for name, tensor in (optimizer.state()[0] | optimizer.parameters).items()}
    task.model.image.patches.weight.register_hook(lambda gradient: gradient * torch.inf)
    assert not optimizer.step(batch, 1e-3).applied
    torch.testing.assert_close(optimizer.state()[0] | optimizer.parameters, before, rtol=0, atol=0)


def test_a_run_resumes_exactly_and_logs_its_loss_scale(shapes, tmp_path):
    options = {"optimizer": "muon", "precision": "fp16", "captions_per_image": 2, "save_every": 2, "batch_size": 6}
    train(shapes, tmp_path / "whole", **options)
    with dying_after(3):
        train(shapes, tmp_path / "broken", **options)
    train(shapes, tmp_path / "broken", **options)
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")
    assert metrics_of(tmp_path / "whole")[0]["loss_scale"] == 1024


def test_it_is_refused_where_no_block_is_trained(shapes, hf, tmp_path):
    with pytest.raises(InputError, match="none is trained"):
        train(shapes, tmp_path / "run", from_=hf["clip"], lora=2, optimizer="muon")
    assert train(shapes, tmp_path / "run", from_=hf["clip"], lora=2, steps=1)["steps"] == 1
