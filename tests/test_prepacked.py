"""Packed matrices, against plain products."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import diptych
from diptych.models import prepacked
from diptych.models.linear import Linear
from diptych.models.mlp import Mlp

pytestmark = pytest.mark.skipif(not prepacked._IS_OFFERED, reason="This CPU has no bf16 instructions.")


@torch.no_grad()
def assert_as_in_fp32(module, inputs):
    with torch.autocast("cpu", torch.bfloat16):
        fast = module(inputs)
    torch.testing.assert_close(fast.float(), module(inputs), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu", "quick_gelu", "swiglu"])
@pytest.mark.parametrize("rows", [(1,), (70,), (3, 5)])
def test_an_mlp(activation, rows):
    mlp = Mlp(24, 37, activation).requires_grad_(False)
    assert_as_in_fp32(mlp, torch.randn(*rows, 48)[..., ::2])
    assert mlp.up.weight in prepacked._packs and mlp.down.weight in prepacked._packs
    assert_as_in_fp32(copy.deepcopy(mlp), torch.randn(2, 24))


def test_a_changed_matrix_is_packed_again():
    layer, inputs = Linear(8, 8).requires_grad_(False), torch.randn(4, 8)
    assert_as_in_fp32(layer, inputs)
    layer.load_state_dict(Linear(8, 8).state_dict())
    assert_as_in_fp32(layer, inputs)
    layer.requires_grad_()(inputs).sum().backward()
    torch.optim.AdamW(layer.parameters(), 0.3, fused=True).step()
    assert_as_in_fp32(layer.requires_grad_(False), inputs)
    layer.add_lora(2, 2.0)
    torch.nn.init.normal_(layer.lora_up)
    assert_as_in_fp32(layer, inputs)
    layer.merge_lora()
    assert_as_in_fp32(layer, inputs)


@pytest.mark.parametrize("learner", ["inputs", "bias"])
def test_gradients_pass_a_frozen_matrix(learner):
    layer, inputs = Linear(8, 3).requires_grad_(False), torch.randn(4, 8)
    learning = (inputs if learner == "inputs" else layer.bias).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = layer(inputs).sum()
    fast, plain = (torch.autograd.grad(output, learning) for output in (mixed, layer(inputs).sum()))
    torch.testing.assert_close(fast, plain, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("frozen", [(), ("weight", "bias"), ("bias",), ("inputs",)], ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_a_matrix_that_is_packed_in_each_step(frozen, gated):
    layer, inputs, upstream = Linear(24, 37), torch.randn(600, 48)[:, ::2], torch.randn(600, 37)
    gates = torch.rand(24, requires_grad=True) if gated else None
    named = {"inputs": inputs, "weight": layer.weight, "bias": layer.bias, **({"gates": gates} if gated else {})}
    learning = [one for name, one in named.items() if one.requires_grad_(name not in frozen).requires_grad]
    with torch.autocast("cpu", torch.bfloat16):
        fast = layer(inputs, gates)
        plain = torch.nn.functional.linear(inputs, layer.weight * gates if gated else layer.weight, layer.bias)
    assert type(fast.grad_fn) is not type(plain.grad_fn)
    found = [(output, *torch.autograd.grad(output, learning, upstream)) for output in (fast, plain)]
    torch.testing.assert_close(*found, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_a_loaded_model_gives_the_same_embeddings_and_counts_the_same_flops(hf, shapes, family):
    found, images = [], sorted((shapes / "images").iterdir())[:3]
    for precision in ("fp32", "bf16"):
        model = diptych.load(hf[family], device="cpu", precision=precision)
        with (
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
            FlopCounterMode(display=False, custom_mapping=prepacked.flop_rules()) as counter,
        ):
            embeddings = model.embed_images(images)
        found.append((embeddings, model.embed_texts(["a", "a red disc"]), counter.get_total_flops()))
    assert model.model.image.transformer.blocks[0].mlp.up.weight in prepacked._packs
    torch.testing.assert_close(found[1][:2], found[0][:2], atol=0.03, rtol=0)
    assert found[1][2] == found[0][2]
