"""Parts of an earlier fusion model, and the learning rates of what is inherited."""

import pytest
import torch

from diptych import InputError
from diptych.engine.checkpoints import Checkpoints
from tests.cases import fuse, task_of
from tests.runs import weights_of

LAYER = "transformer.blocks.{}.mlp.up.weight"
HEAD = "heads.answer.out.weight"


@pytest.fixture(scope="module")
def first(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first") / "run"
    fuse(cases, "vqa", folder, steps=2)
    return folder


@pytest.mark.parametrize(("taken", "depth", "layers"), [(0, None, 2), (1, None, 1), (1, 3, 3), (2, None, 2)])
def test_only_some_layers_are_taken(cases, first, taken, depth, layers):
    network = task_of(cases, "vqa", from_=first, from_layers=taken, depth=depth, seed=1).network
    before, now = weights_of(first), network.state_dict()
    kept = {name for name in now.keys() & before.keys() if torch.equal(now[name], before[name])}
    assert len(network.transformer.blocks) == layers and {"words", "regions.features.linear.weight"} <= kept
    assert [LAYER.format(number) in kept for number in range(layers)] == [number < taken for number in range(layers)]
    assert (HEAD in kept) == (taken == 2) == (HEAD not in network.config.new_weights)


def test_more_layers_than_there_are_are_refused(cases, first, tmp_path):
    with pytest.raises(InputError, match="at most the 2 that --from has"):
        fuse(cases, "vqa", tmp_path / "run", from_=first, from_layers=3)
    with pytest.raises(InputError, match="every weight is pretrained"):
        fuse(cases, "vqa", tmp_path / "run", from_=first, pretrained_schedule="step", decay_every=2)
    result = fuse(
        cases, "vqa", tmp_path / "run", from_=first, schedule="step", decay_every=2, steps=1, head_lr_factor=3
    )
    assert result["steps"] == 1 and any("--head-lr-factor has no effect" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("options", "layer", "head"),
    [
        ({}, 0.5, 0.5),
        ({"head_lr_for": "all"}, 0.5, 5),
        ({"head_lr_for": "all", "pretrained_warmup_steps": 0}, 1, 5),
        ({"head_lr_for": "all", "warmup_steps": 0, "steps": 2, "pretrained_schedule": "constant"}, 2, 15),
    ],
)
def test_heads_and_pretrained_layers_have_their_own_rates(cases, first, tmp_path, options, layer, head):
    """With Adam's betas at 0, each step moves a weight by its learning rate."""
    usual = {"steps": 2, "warmup_steps": 2, "save_every": 1, "lr": 1e-5, "betas": (0, 0), "eps": 1e-12}
    usual |= {"weight_decay": 0, "schedule": "linear", "val": None, "holdout": 0}
    fuse(cases, "vqa", tmp_path / "run", from_=first, **usual | options)
    step = options.get("steps", 1)
    after = Checkpoints(tmp_path / "run", keep=0).load(step).weights
    moved = [(after[name] - weights_of(first)[name]).abs().max().item() / 1e-5 for name in (LAYER.format(0), HEAD)]
    assert moved == pytest.approx([layer, head], rel=0.02)
