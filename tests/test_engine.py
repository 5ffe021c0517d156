"""The loop on a task that is no method of ours, and its guards on a real one."""

import math
import sys
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from diptych import TrainingError
from diptych.engine import timing
from diptych.engine.checkpoints import Checkpoints
from diptych.engine.config import TrainOptions
from diptych.engine.loop import Loop, Validation
from diptych.engine.schedule import lr_factor
from diptych.engine.task import Losses, Phase, Task
from diptych.models.runtime import choose_runtime
from diptych.shared.contrastive.task import DualTask
from tests.runs import dying_after, loss_and_gradients, make_task, metrics_of, train


class Regression(Task):
    def __init__(self, poisoned=()):
        self.module, self.poisoned, self.history = torch.nn.Linear(3, 1), poisoned, []

    def batch(self, step, phase):
        x = torch.randn(8, 3, generator=torch.Generator().manual_seed(step))
        return x * math.nan if step in self.poisoned else x

    def losses(self, batch, passes):
        with passes.runtime.autocast():
            guess = self.module(batch)
        return Losses({"error": (guess.float() - 5 * batch[:, :1]).square().mean()}, len(batch))

    def after_update(self):
        self.history.append(self.module.weight.detach().clone())


def run(task, folder, goals=None, **settings):
    options = TrainOptions(**{"steps": 10, "warmup_steps": 0, "lr": 0.1, "precision": "fp32"} | settings)
    scores = iter(goals or [])
    validate = goals and (lambda _: Validation({}, next(scores), "scored"))
    return Loop(task, options, choose_runtime("cpu", options.precision), folder, validate, time.monotonic()).run()


def test_the_loop_is_plain_adamw_with_clipping(tmp_path):
    task, plain = Regression(), Regression()
    plain.module.load_state_dict(task.module.state_dict())
    run(task, tmp_path, schedule="constant", weight_decay=0.3, betas=(0.8, 0.9), eps=1e-3, clip_norm=7.0)
    groups = [
        {"params": [plain.module.weight], "weight_decay": 0.3},
        {"params": [plain.module.bias], "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(groups, lr=0.1, betas=(0.8, 0.9), eps=1e-3)
    for step in range(10):
        x = plain.batch(step, None)
        (plain.module(x) - 5 * x[:, :1]).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(plain.module.parameters(), 7.0)
        adamw.step()
        adamw.zero_grad()
    torch.testing.assert_close(task.module.state_dict(), plain.module.state_dict())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "constant"}, [0.5, 1, 1, 1, 1, 1]),
        ({"schedule": "invsqrt"}, [0.5, 1, 0.8165, 0.7071, 0.6325, 0.5774]),
        ({"schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine"}, [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
        ({"schedule": "step", "decay_every": 2, "decay_factor": 0.2}, [0.5, 1, 1, 1, 0.2, 0.2]),
        ({"schedule": "linear", "warmup_start": 0.5, "final_lr_share": 0.2}, [0.75, 1, 1, 0.8, 0.6, 0.4]),
    ],
)
def test_schedules(settings, expected):
    shares = [lr_factor(step, Phase("later", 10, 16, 2), TrainOptions(**settings)) for step in range(10, 16)]
    assert shares == pytest.approx(expected, abs=1e-4)


def test_the_average_weighs_updates_and_not_the_start(tmp_path):
    task = Regression()
    run(task, tmp_path, ema=0.8)
    shares = 0.8 ** torch.arange(9, -1, -1)
    torch.testing.assert_close(
        task.module.weight, (shares[:, None, None] * torch.stack(task.history)).sum(0) / shares.sum()
    )


def test_early_stopping_keeps_the_best_and_the_latest(tmp_path):
    task = Regression()
    state = run(task, tmp_path, goals=[1, 5, 4, 3, 2, 9], val_every=1, patience=3, save_every=1)
    assert (state.step, state.best_step) == (5, 2)
    assert torch.equal(task.module.weight, task.history[1])
    assert Checkpoints(tmp_path, 0).steps() == [2, 4, 5]


def test_a_bad_step_is_skipped_and_counted(tmp_path):
    task = Regression(poisoned={2, 3, 7})
    assert run(task, tmp_path, max_bad_steps=3).skipped_steps == 3
    assert len(task.history) == 7
    assert task.module.weight.isfinite().all()
    assert [row["step"] for row in metrics_of(tmp_path) if row["loss"] is None] == [3, 4, 8]


@pytest.mark.parametrize(("poisoned", "limit"), [({2, 3, 4}, 3), (range(10), 20)])
def test_a_run_of_bad_steps_stops_training(tmp_path, poisoned, limit):
    with pytest.raises(TrainingError, match="diverged"):
        run(Regression(poisoned), tmp_path, max_bad_steps=limit)


def test_fp16_scales_the_loss_and_backs_off(tmp_path):
    class Large(Regression):
        def losses(self, batch, passes):
            return Losses({"error": 100 * super().losses(batch, passes).terms["error"]}, 8)

    task = Large()
    state = run(task, tmp_path, precision="fp16", steps=60, lr=0.3)
    assert 0 < state.skipped_steps < 10
    assert state.scaler["scale"] == 1024 / 2**state.skipped_steps
    assert task.module.weight[0, 0].item() == pytest.approx(5, abs=0.3)


class WeightsThenBias(Regression):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()

    def phases(self, steps, warmup_steps):
        return [Phase("weight", 0, 5, 0), Phase("bias", 5, steps, 0)]

    def begin_phase(self, phase, step):
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(name == phase.name)


@pytest.mark.parametrize("death", [3, 5, 7])
def test_phases_that_train_different_parts_resume(tmp_path, death):
    unbroken, resumed, settings = WeightsThenBias(), WeightsThenBias(), {"ema": 0.5, "save_every": 1}
    run(unbroken, tmp_path / "unbroken", **settings)
    with dying_after(death):
        run(WeightsThenBias(), tmp_path / "broken", **settings)
    run(resumed, tmp_path / "broken", **settings)
    torch.testing.assert_close(resumed.module.state_dict(), unbroken.module.state_dict(), atol=0, rtol=0)
    start = WeightsThenBias().module
    assert not torch.equal(resumed.module.weight, start.weight)
    assert resumed.module.bias != start.bias


def test_the_best_checkpoint_comes_from_the_last_shape_of_the_model(tmp_path):
    assert run(WeightsThenBias(), tmp_path, goals=[9, 8, 1, 3, 2], val_every=2).best_step == 8


def test_running_out_of_memory_names_the_setting(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(DualTask, "losses", mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory.")))
    with pytest.raises(TrainingError, match=r"smaller chunks would not help.*--activation-checkpointing"):
        train(shapes, tmp_path / "run")


@pytest.mark.parametrize("has_validation", [True, False])
def test_collapsed_embeddings_are_no_success(shapes, tmp_path, monkeypatch, has_validation):
    def collapse(task):
        task.model.image.final_norm.weight.zero_()
        task.model.image.final_norm.bias.fill_(1)

    monkeypatch.setattr(DualTask, "after_update", collapse)
    with pytest.raises(TrainingError, match="image embeddings have collapsed"):
        train(shapes, tmp_path / "run", **{} if has_validation else {"val": [], "holdout": 0})
    assert not (tmp_path / "run/model").exists()


def test_an_absurd_rate_is_no_success(shapes, tmp_path):
    with pytest.raises(TrainingError):
        train(shapes, tmp_path / "run", lr=1e4, steps=30, val_every=30)


def test_compiled_blocks_give_the_same_gradients(shapes, monkeypatch):
    # This traces the blocks and their backward pass as the real backend does, without a C++ compiler.
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **settings: compile(function, backend="aot_eager", **settings)
    )
    task = make_task(shapes / "train.csv", arch="tiny", batch_size=8, mask=0.5, lock="text")
    eager = loss_and_gradients(task, step=1)
    assert timing.try_compiling(task, task.batch(0, task.phases(9, 0)[0]), task.options, task.encoder.runtime, False)
    torch.testing.assert_close(loss_and_gradients(task, step=1), eager, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("compiled_seconds", "used"), [(0.8, True), (0.99, False)])
def test_compiling_is_kept_only_where_it_pays(shapes, monkeypatch, compiled_seconds, used):
    monkeypatch.setattr(timing, "seconds_per_step", mock.Mock(side_effect=[1.0, compiled_seconds]))
    task = make_task(shapes / "train.csv", arch="tiny")
    eager = task.model.image.transformer._call
    assert timing.try_compiling(task, None, task.options, task.encoder.runtime, must_pay=True) == used
    assert (task.model.image.transformer._call is not eager) == used


def test_a_failing_compiler_is_no_obstacle(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: mock.Mock(side_effect=RuntimeError("no C++ compiler")))
    assert train(shapes, tmp_path / "run", compile=True)["steps"] == 6
    assert "goes on without it: no C++ compiler" in capsys.readouterr().err


def test_weights_and_biases_is_optional(shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ValueError, match=r'pip install "\.\[wandb\]"'):
        train(shapes, tmp_path / "run", wandb="project")
    session = mock.Mock()
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **_: session))
    train(shapes, tmp_path / "run", wandb="project")
    sent = [call.args[0]["train/loss"] for call in session.log.call_args_list if "train/loss" in call.args[0]]
    assert sent == [row["loss"] for row in metrics_of(tmp_path / "run")]
    session.finish.assert_called_once()
