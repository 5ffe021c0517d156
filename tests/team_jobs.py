"""What the tests of several processes run in each of them. Starting one takes seconds, so a job does many things."""

import os
import signal
import time
from unittest import mock

import torch
from safetensors.torch import save_file

import diptych
from diptych.data import reading
from diptych.distributed import current_world
from diptych.engine.config import ProcessOptions
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen_encoder import FrozenEncoder
from diptych.engine.optimizer import Optimizer
from diptych.engine.parallel import is_sharded
from diptych.engine.processes import joined
from diptych.shared.contrastive.task import DualTask
from diptych.shared.frozen_embeddings import embeddings_of
from tests.runs import dying_after, make_task


def first_step(options):
    """The logged values, and the whole gradients that reach the optimiser."""
    task = make_task(**options)
    optimizer, gradients = Optimizer(task, task.options.replace(clip_norm=0), task.encoder.runtime), {}

    def keep():
        for name, parameter in optimizer.parameters.items():
            gradients[name] = parameter.grad.full_tensor() if is_sharded(parameter) else parameter.grad.clone()

    optimizer.adamw.step = keep
    values = optimizer.step(task.batch(0, task.phases(100, 0)[0]), 0.0).values
    sharded = sum(map(is_sharded, optimizer.parameters.values()))
    return gradients | {name: torch.tensor(value) for name, value in values.items()}, sharded


def everything(steps, runs, scored, folder, processes):
    """`runs` are options for training; with `dies_after`, the run is cut off there."""
    results = {}
    with joined(ProcessOptions(processes=processes)), mock.patch.object(reading, "HELD_SAMPLES", 12):
        for name, options in steps.items():
            tensors, results[name] = first_step(options)
            save_file(tensors, f"{folder}/{name}-{current_world().rank}.safetensors")
        for name, options in runs:
            command = diptych.shrink if "model" in options else diptych.train_clip
            if (deaths := options.pop("dies_after", None)) is None:
                results[name] = command(out=f"{folder}/{name}", **options)
            else:
                with dying_after(deaths):
                    command(out=f"{folder}/{name}", **options)
        frozen, texts = FrozenEncoder(diptych.load(scored[0]), FeatureCache()), ["a shared bar", "a shared disc"]
        embeddings_of(texts, frozen, 1)
        results["cached"] = current_world().gather([frozen.texts.has(text) for text in texts])
        return results | {"scored": diptych.evaluate(*scored, precision="fp32")}


def faulty(fault, options, processes):
    """The second process meets a fault after its third step."""
    steps = iter(range(10**6))

    def after_update(_):
        if os.environ["RANK"] == "1" and next(steps) == 2:
            time.sleep(600) if fault == "hang" else os.kill(os.getpid(), getattr(signal, fault))

    with mock.patch.object(DualTask, "after_update", after_update):
        return diptych.train_clip(processes=processes, **options)
