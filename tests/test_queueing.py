"""A step never waits for its device. Torch's `meta` device stands in for a GPU: it has no values to read."""

from contextlib import nullcontext, suppress
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

import diptych
from diptych.engine.loop import Loop
from diptych.engine.passes import Passes
from diptych.models.runtime import choose_runtime
from tests import cases as fusing
from tests import grounding
from tests.runs import EXACT, make_task

META = torch.device("meta")


class NoWaiting(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result, keywords = function(*arguments, **keywords or {}), keywords or {}
        if isinstance(result, torch.Tensor) and result.is_meta and result.numel():
            is_copy = function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) or (
                function is torch.Tensor.to and arguments[0].is_cpu
            )
            assert not is_copy or keywords.get("non_blocking"), f"{function.__name__} would wait for the device"
        return result


def assert_no_waiting(task, runtime, monkeypatch):
    batch = task.batch(0, task.phases(100, 0)[0])
    task.module.to(META).train()
    monkeypatch.setitem(runtime.__dict__, "device", META)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    passes = Passes(choose_runtime(**EXACT), torch.amp.GradScaler(enabled=False))
    with NoWaiting():
        passes.backward(sum(task.losses(batch, passes).terms.values()), is_last=True)
    assert any(one.grad is not None and one.grad.is_meta for one in task.module.parameters())


def task_of(train, /, *arguments, **options):
    with mock.patch.object(Loop, "run", autospec=True, side_effect=SystemExit) as run, suppress(SystemExit):
        train(*arguments, **EXACT | {"steps": 4, "holdout": 0} | options)
    return run.call_args.args[0].task


@pytest.mark.parametrize("options", [{"mask": 0.5, "text_mask": 0.5, "chunk_size": 5}, {"loss": "sigmoid"}], ids=str)
def test_contrastive_training(shapes, options, monkeypatch):
    task = make_task(shapes / "train.csv", arch="tiny", batch_size=12, **options)
    assert_no_waiting(task, task.encoder.runtime, monkeypatch)


def test_shrinking_with_gates(shapes, trained, tmp_path, monkeypatch):
    task = task_of(diptych.shrink, trained["model"], shapes / "train.csv", out=tmp_path, pick="gates", steps=40)
    assert task.gates is not None
    assert_no_waiting(task, task.encoder.runtime, monkeypatch)


def test_captioning(shapes, trained, tmp_path, monkeypatch):
    task = task_of(diptych.train_caption, shapes / "train.csv", out=tmp_path, encoder=trained["model"], arch="tiny")
    assert_no_waiting(task, task.runtime, monkeypatch)


@pytest.mark.parametrize(
    ("job", "options"),
    [
        ("vqa", {"adversarial": "both"}),
        ("match", {}),
        ("choice", {}),
        ("classify", {}),
        *(("pretrain", {"objective": [one]}) for one in ("itm", "mlm", "mrfr", "mrc-kl", "mrm-nce", "itkm")),
    ],
    ids=str,
)
def test_fusion(cases, job, options, monkeypatch):
    task = fusing.task_of(cases, job, **options)
    assert_no_waiting(task, task.runtime, monkeypatch)


def test_grounding(shapes, hf, monkeypatch):
    task = grounding.task_of(shapes, lm=hf["llama"], encoder=hf["clip"])
    task.script.lm.model.to(META)
    task.script.lm.device = META
    assert_no_waiting(task, task.runtime, monkeypatch)
