"""Small training runs, and ways to look inside them."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import diptych
from diptych.data.reading import read_dataset
from diptych.engine.optimizer import Optimizer
from diptych.engine.passes import Passes
from diptych.losses.contrastive import Matches
from diptych.methods.clip.base_model import base_model
from diptych.methods.clip.config import ClipOptions
from diptych.methods.clip.defaults import choose_defaults
from diptych.models.encoder import Encoder
from diptych.models.runtime import choose_runtime
from diptych.shared.contrastive.pairs import training_texts
from diptych.shared.contrastive.task import DualTask

EXACT = {"device": "cpu", "precision": "fp32"}


def train(shapes, out, **options):
    """A few steps on the shapes: from scratch, unless a starting point is given."""
    usual = EXACT | {"val": shapes / "val.csv", "batch_size": 16}
    if not options.keys() & {"from_", "image_tower"}:
        usual["arch"] = "tiny"
    if not options.keys() & {"epochs", "samples", "minutes"}:
        usual["steps"] = 6
    return diptych.train_clip(out=out, **{"data": shapes / "train.csv"} | usual | options)


def scores_of(model, data, **options):
    """As a run's result has them. A few of the shapes are near copies of each other, so none is left out."""
    result = diptych.evaluate(model, data, **EXACT | {"part": "all"} | options)
    others = "skipped left_out seen notes per_class confusion errors".split()
    return {name: value for name, value in result.items() if name not in others}


def weights_of(run):
    return load_file(Path(run) / "model" / "model.safetensors")


def assert_same_weights(first, second):
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)


def metrics_of(run, kind="train"):
    rows = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
    return [row for row in rows if row["kind"] == kind]


@contextmanager
def dying_after(steps):
    """The block must end in a crash, which comes after this many optimiser steps."""
    real, calls = Optimizer.step, iter(range(10**6))

    def step(self, *arguments, **keywords):
        if next(calls) == steps:
            raise SystemExit("power cut")
        return real(self, *arguments, **keywords)

    with mock.patch.object(Optimizer, "step", step), pytest.raises(SystemExit, match="power cut"):
        yield


def make_task(table, **options):
    requested = ClipOptions.parse({"data": table} | EXACT | options)
    dataset, runtime = (
        read_dataset(table, requested, streams=True),
        choose_runtime(requested.device, requested.precision),
    )
    templates = ["a {}", "the {}"]
    start = base_model(requested, training_texts(dataset, templates))
    resolved = choose_defaults(requested, start.model, len(dataset.samples), len(dataset.images), runtime)
    return DualTask(Encoder(start, runtime), [dataset], templates, resolved)


def loss_and_gradients(task, step=0):
    passes = Passes(task.encoder.runtime, torch.amp.GradScaler(enabled=False))
    task.module.train().zero_grad()
    loss = task.losses(task.batch(step, task.phases(100, 0)[0]), passes).terms["contrastive"]
    passes.backward(loss)
    return loss.detach(), gradients_of(task.module)


def gradients_of(module):
    return {name: parameter.grad.clone() for name, parameter in module.named_parameters() if parameter.grad is not None}


def diagonal(size):
    """Each image matches the text in its own place, and no other."""
    pairs = torch.arange(size)[:, None].expand(size, 2)
    return Matches(pairs, pairs)
