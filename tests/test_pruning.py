"""Gates, fusing, inheritance and least squares, each against a plain reference."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diptych.losses.contrastive import softmax_loss
from diptych.losses.distillation import affinity_loss, matching_loss
from diptych.methods.shrink import surgeon
from diptych.methods.shrink.allocation import Curve, allocate
from diptych.methods.shrink.branches import branches_of, embeddings_from, first_tokens
from diptych.methods.shrink.fusing import fuse, parts_of, towers_of, with_towers, without_layer_scale
from diptych.methods.shrink.gating import Gates, TowerLogits, open_chance, sampled
from diptych.methods.shrink.inheritance import chosen_layers, inherit, inherit_within
from diptych.methods.shrink.one_shot import Surgery
from diptych.methods.shrink.picking import fused
from diptych.methods.shrink.sizes import Budget
from diptych.methods.shrink.stages import sizes_of
from diptych.models.config import LayerConfig
from diptych.models.dual_encoder import DualEncoder, count_parameters
from diptych.models.gates import LayerGates, TowerGates
from diptych.models.image_tower import ImageInput
from diptych.models.importers.paired import pair_towers
from diptych.models.loading import load_pretrained
from diptych.models.presets import PRESETS
from diptych.models.runtime import choose_runtime
from diptych.models.text_tower import TextInput
from tests.runs import diagonal

CPU = choose_runtime("cpu", "fp32")
KINDS = ("hidden", "heads", "units", "branches")


@pytest.fixture(scope="module", params=["clip", "siglip", "paired", "flip"])
def model(request, hf):
    """Between them: both norm orders, all three poolings, SwiGLU, layer scales and sin-cos positions."""
    torch.manual_seed(0)
    if request.param == "flip":
        return DualEncoder.from_scratch(PRESETS["flip-tiny"].config(load_pretrained(hf["clip"]).tokenizer))
    if request.param != "paired":
        return load_pretrained(hf[request.param]).model
    paired = pair_towers(str(hf["dinov2-swiglu"]), str(hf["bert"]), 16).model
    plain = with_towers(paired, {"image": without_layer_scale(parts_of(paired.image))})
    pixels = inputs_for(paired, "image")
    torch.testing.assert_close(plain.image(pixels).hidden, paired.image(pixels).hidden)
    return plain


def inputs_for(model, name, count=6):
    if name == "image":
        return ImageInput(torch.randint(256, (count, 32, 32, 3), dtype=torch.uint8))
    texts = [torch.randint(3, model.config.text.vocab_size, (3 + row % 7,)).tolist() for row in range(count)]
    return TextInput.of_ids(texts, model.config.text)


def gates_for(tower, values):
    shape = tower.config.transformer
    layers = [LayerGates(values(one.heads), values(one.mlp_width), values(2)) for one in shape.layers]
    return TowerGates(values(shape.width), layers)


def unit_rows(*shape):
    return torch.nn.functional.normalize(torch.randn(*shape, dtype=torch.float64), dim=1).requires_grad_()


@pytest.mark.parametrize("block_rows", [None, 2])
def test_affinity_equals_its_formula_in_values_and_gradients(block_rows):
    student, teacher = (unit_rows(5, 4), unit_rows(7, 4)), (unit_rows(5, 9).detach(), unit_rows(7, 9).detach())
    scale = torch.tensor([20.0], dtype=torch.float64, requires_grad=True)
    ours, theirs = scale * student[0] @ student[1].T, 50 * teacher[0] @ teacher[1].T
    cross_entropy = torch.nn.functional.cross_entropy
    plain = (cross_entropy(ours, theirs.softmax(1)) + cross_entropy(ours.T, theirs.T.softmax(1))) / 2
    loss = affinity_loss(student, teacher, scale, 50.0, block_rows)
    torch.testing.assert_close(loss, plain)
    torch.testing.assert_close(*(torch.autograd.grad(one, [*student, scale]) for one in (loss, plain)))


def test_a_student_that_is_its_teacher_has_no_gradient_and_pays_the_entropy():
    sides = unit_rows(6, 4), unit_rows(6, 4)
    loss = affinity_loss(sides, tuple(one.detach() for one in sides), torch.tensor(5.0), 5.0)
    logits = 5 * sides[0] @ sides[1].T
    entropies = [torch.distributions.Categorical(logits=one).entropy().mean() for one in (logits, logits.T)]
    torch.testing.assert_close(loss, sum(entropies) / 2)
    assert max(gradient.abs().max() for gradient in torch.autograd.grad(loss, sides)) < 1e-12
    assert matching_loss(*sides).item() == pytest.approx(1 - torch.cosine_similarity(*sides).mean().item())


def test_a_one_hot_teacher_gives_the_contrastive_loss():
    sides, sure, scale = (unit_rows(6, 4), unit_rows(6, 4)), torch.eye(6, dtype=torch.float64), torch.tensor(10.0)
    contrastive = softmax_loss(*sides, scale, diagonal(6)).loss
    torch.testing.assert_close(affinity_loss(sides, (sure, sure), scale, 1000.0), contrastive)


@pytest.mark.parametrize("logit", [-3.0, 0.0, 2.0])
def test_a_gate_is_open_as_often_as_its_chance_says(logit):
    draws = sampled(torch.tensor(logit), torch.rand(200_000))
    assert (draws > 0).float().mean().item() == pytest.approx(open_chance(torch.tensor(logit)).item(), abs=0.005)
    assert open_chance(torch.tensor(logit)).item() == pytest.approx(1 / (1 + math.exp(-logit - 2 / 3 * math.log(11))))


@pytest.mark.parametrize("name", ["image", "text"])
def test_open_gates_and_single_branches_reproduce_the_tower(model, name):
    tower, inputs = towers_of(model)[name], inputs_for(model, name)
    tokens = first_tokens(tower, inputs, CPU)
    for branch in branches_of(tower, CPU):
        tokens = branch(tokens)
    torch.testing.assert_close(embeddings_from(tower, tokens, CPU), tower(inputs).hidden)
    torch.testing.assert_close(tower(inputs, gates=gates_for(tower, torch.ones)).hidden, tower(inputs).hidden)


@pytest.mark.parametrize("name", ["image", "text"])
def test_fused_equals_gated_and_can_be_pruned_again(model, name):
    inputs = inputs_for(model, name)
    for _ in range(2):
        tower = towers_of(model)[name]
        gates = gates_for(tower, lambda count: (0.2 + torch.rand(count)) * (torch.rand(count) < 0.8))
        gates.layers[0].heads.zero_()
        gates.layers[0].branches.fill_(0.7)
        gates.layers[-1].neurons.zero_()
        size, expected = sizes_of(model)[name], tower(inputs, gates=gates).hidden
        model = with_towers(model, {name: fuse(parts_of(tower), gates)})
        torch.testing.assert_close(towers_of(model)[name](inputs).hidden, expected, atol=2e-5, rtol=0)
        shape = towers_of(model)[name].config.transformer
        assert (shape.layers[0].heads, shape.layers[-1].mlp_width) == (0, 0)
        sure = TowerGates(
            (gates.hidden > 0).float(), [LayerGates(*((one > 0).float() for one in layer)) for layer in gates.layers]
        )
        assert size.expected(sure) == size.exact(shape.width, shape.layers) == count_parameters(towers_of(model)[name])


def test_the_size_loss_acts_only_below_the_target_and_fusing_meets_the_budget(model):
    whole = count_parameters(model) - 2
    gates = Gates(sizes_of(model), KINDS, [Budget(("image", "text"), whole // 2, whole)])
    loss, facts = gates(1.0)
    gap = facts["target_sparsity"] - facts["expected_sparsity"]
    torch.testing.assert_close(loss, 10 * gap + 10 * gap**2)
    loss.backward()
    assert (gates.multipliers.grad > 0).all() and (gates.towers["text"].logits.grad >= 0).all()
    assert gates(0.0)[0] == 0
    for one in gates.towers.values():
        one.logits.data.normal_(1, 2)
    assert count_parameters(fused(model, gates, to_size=True)) == pytest.approx(whole / 2, rel=0.005)


def test_rounding_closes_the_lowest_gates_and_leaves_other_kinds_whole(model):
    logits = TowerLogits(sizes_of(model)["image"], ["hidden"])
    logits.logits.data[:8] = torch.tensor([-4.0, -9.0, 1.0, -8.0, -1.0, -7.0, 9.0, 9.0])
    gates = logits.discrete(0, 0)
    assert (gates.hidden == 0).nonzero()[:, 0].tolist() == [0, 1, 3, 5]
    assert gates.hidden[2].item() == pytest.approx(1 / (1 + math.exp(-1.2)))
    assert all((one == 1).all() for layer in gates.layers for one in layer)


def test_inheritance_at_the_same_size_is_the_identity_and_else_takes_whole_heads(model):
    parts = parts_of(model.text)
    shape = parts.config.transformer
    same = inherit(parts, shape.width, len(shape.layers), "even")
    assert same.config == parts.config
    torch.testing.assert_close(same.weights, parts.weights, atol=0, rtol=0)
    half, last = shape.width // 2, len(shape.layers) - 1
    small = inherit(parts, half, 2, "even").weights["transformer.blocks.1.attention.qkv.weight"]
    source = parts.weights[f"transformer.blocks.{last}.attention.qkv.weight"]
    assert torch.equal(small, torch.cat([one[:half, :half] for one in source.chunk(3)]))
    assert chosen_layers(12, 9, "stride") == list(range(9))
    assert chosen_layers(12, 4, "even") == [0, 4, 7, 11]


@pytest.mark.parametrize("share", [0.9, 0.6, 0.3])
def test_inheritance_meets_a_size(model, share):
    wanted = round(share * count_parameters(model.text))
    parts = inherit_within(parts_of(model.text), sizes_of(model)["text"], wanted, "even")
    assert count_parameters(with_towers(model, {"text": parts}).text) == pytest.approx(wanted, rel=0.01)


@pytest.mark.parametrize(("group", "mended"), [(1, False), (3, False), (1, True)])
def test_the_surgeon_equals_plain_least_squares(monkeypatch, group, mended):
    monkeypatch.setattr(surgeon, "_TOKENS_AT_ONCE", 200)
    inputs, weights = torch.randn(400, 12) @ (torch.eye(12) + 0.3 * torch.randn(12, 12)) + 3, torch.rand(400) + 0.1
    matrix, bias = torch.randn(5, 12), torch.randn(5)
    targets = inputs @ (matrix.T + mended * torch.randn(12, 5)) + bias + mended * torch.randn(400, 5)
    moments, metric = surgeon.Moments(CPU), torch.randn(5, 5)
    for rows in torch.arange(400).split(150):
        moments.add(inputs[rows], (targets - inputs @ matrix.T - bias)[rows], weights[rows])
    fit, roots = moments.fit(matrix, bias), (weights / weights.sum()).sqrt()[:, None].double()

    def plain(groups):
        columns = [group * one + offset for one in sorted(groups) for offset in range(group)]
        design = torch.cat([inputs[:, columns], torch.ones(400, 1)], dim=1).double()
        solution = torch.linalg.lstsq(design * roots, targets * roots).solution
        return columns, solution, (((design @ solution - targets) * roots) @ metric.double().T).square().sum().item()

    ranking, left = fit.rank(group, metric, 1e-7), set(range(12 // group))
    for dropped, error in zip(ranking.order.tolist(), ranking.errors[1:], strict=True):
        assert mended or dropped == min(left, key=lambda one: plain(left - {one})[2])
        left.remove(dropped)
        columns, solution, plain_error = plain(left)
        assert mended or error == pytest.approx(plain_error - plain(range(12 // group))[2], rel=0.01, abs=1e-3)
        refitted, new_bias, _ = fit.keeping(torch.isin(torch.arange(12), torch.tensor(columns)), 1e-7)
        torch.testing.assert_close(torch.cat([refitted.T, new_bias[None]]), solution.float(), atol=5e-3, rtol=0)


def test_the_ridge_rises_when_the_samples_are_too_few_to_trust():
    inputs, errors, moments = torch.randn(2, 40, 30), torch.randn(2, 40, 5), surgeon.Moments(CPU)
    moments.add(inputs[0], errors[0], torch.ones(40))

    def loss(matrix, bias):
        return (errors[1] - inputs[1] @ matrix.T - bias).square().mean().item()

    fit, everything = moments.fit(torch.zeros(5, 30), torch.zeros(5)), torch.ones(30, dtype=torch.bool)
    *chosen, ridge = fit.keeping(everything, 0.01, loss)
    assert ridge > 1 and loss(*chosen) < loss(*fit.keeping(everything, 0.01)[:2]) / 2


@pytest.mark.parametrize("name", ["image", "text"])
def test_one_shot_beats_leading_slices_and_changes_nothing_that_it_keeps_whole(model, name):
    tower, batches = towers_of(model)[name], [inputs_for(model, name, 64) for _ in range(5)]
    unseen, before = batches.pop(), {key: one.clone() for key, one in tower.state_dict().items()}
    layers = tower.config.transformer.layers

    def pruned(kept):
        return Surgery(name, tower, batches, CPU).prune(kept)[0]

    def error(parts):
        return (
            (towers_of(with_towers(model, {name: parts}))[name](unseen).hidden - tower(unseen).hidden).square().mean()
        )

    assert error(pruned([count for one in layers for count in (one.heads, one.mlp_width)])) < 1e-10
    halved = [count // 2 for one in layers for count in (one.heads, one.mlp_width)]
    sliced = gates_for(tower, lambda count: (torch.arange(count) < count // 2).float())
    sliced = TowerGates(torch.ones_like(sliced.hidden), [one._replace(branches=torch.ones(2)) for one in sliced.layers])
    assert error(pruned(halved)) < error(fuse(parts_of(tower), sliced)) / 2
    torch.testing.assert_close(tower.state_dict(), before, atol=0, rtol=0)


@given(st.floats(0.5, 0.98), st.integers(0, 5))
def test_the_budget_is_met_and_spares_the_branch_that_matters(hf, share, vital):
    model = load_pretrained(hf["siglip"]).model
    size, whole = sizes_of(model)["text"], count_parameters(model.text)
    curves = [
        Curve(
            list(range(count, -1, -1)),
            [(1e6 if number == vital else 1) * (lost / count) ** 2 for lost in range(count + 1)],
        )
        for number, count in enumerate([4, 48] * 3)
    ]
    kept = allocate(Budget(("text",), round(share * whole), whole), {"text": curves}, {"text": size})["text"]
    layers = [LayerConfig(heads=heads, mlp_width=units) for heads, units in zip(kept[::2], kept[1::2], strict=True)]
    assert size.exact(32, layers) == pytest.approx(share * whole, rel=0.01)
    assert kept[vital] == curves[vital].kept[0]
