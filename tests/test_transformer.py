"""Every fast path of the transformer against a plain one, in values and gradients."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.nn.attention import varlen as torch_varlen

from diptych.models import attention, varlen
from diptych.models.config import LayerConfig, TransformerConfig
from diptych.models.dropout import dropped
from diptych.models.layout import Layout, Tokens
from diptych.models.linear import linear_layers
from diptych.models.mlp import Mlp
from diptych.models.transformer import Transformer

CPU = torch.device("cpu")
UNEVEN = [(3, 10), (0, 7), (1, 0), (2, 12)]


def make(layers=UNEVEN, lora=False, **settings):
    shapes = [LayerConfig(heads=heads, mlp_width=units) for heads, units in layers]
    transformer = Transformer(TransformerConfig(width=8, head_width=4, layers=shapes, **settings))
    for layer in linear_layers(transformer) if lora else []:
        layer.add_lora(2, 3.0)
    with torch.no_grad():
        for parameter in transformer.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return transformer.double()


def plain(transformer, x):
    """One sequence, every token, textbook attention."""
    config = transformer.config

    def linear(layer, x):
        return x @ layer.merged_weight().T + layer.bias

    def attend(attention, x):
        q, k, v = linear(attention.qkv, x).view(len(x), 3, attention.heads, -1).permute(1, 2, 0, 3)
        scores = q @ k.transpose(1, 2) / config.head_width**0.5
        if config.causal:
            scores = scores.masked_fill(torch.ones(len(x), len(x)).triu(1).bool(), -torch.inf)
        return linear(attention.out, (scores.softmax(2) @ v).transpose(0, 1).flatten(1))

    def feed(mlp, x):
        return linear(mlp.down, F.gelu(linear(mlp.up, x)))

    for block in transformer.blocks:
        for apply, branch, norm in ((attend, block.attention, block.attention_norm), (feed, block.mlp, block.mlp_norm)):
            if branch is not None:
                x = x + apply(branch, x if config.post_norm else norm(x))
            x = norm(x) if config.post_norm else x
    return x


def assert_same_with_gradients(fast, reference, inputs):
    torch.testing.assert_close(fast, reference)
    direction = torch.randn_like(fast)
    gradients = [torch.autograd.grad(output, inputs, direction, materialize_grads=True) for output in (fast, reference)]
    torch.testing.assert_close(*gradients)


@given(
    lengths=st.lists(st.integers(1, 7), min_size=1, max_size=4),
    only=st.sampled_from([None, "first", "last"]),
    causal=st.booleans(),
    post_norm=st.booleans(),
    lora=st.booleans(),
    recompute=st.booleans(),
    last_layer=st.sampled_from(UNEVEN),
)
def test_packing_and_pooled_last_block_are_exact(lengths, only, causal, post_norm, lora, recompute, last_layer):
    only = "last" if causal and only == "first" else only
    transformer = make([*UNEVEN, last_layer], lora, causal=causal, post_norm=post_norm)
    transformer.recompute = recompute
    x = torch.randn(sum(lengths), 8, dtype=torch.double, requires_grad=True)
    tokens = Tokens(x, Layout.of_lengths(torch.tensor(lengths), CPU))
    rows = {None: slice(None), "first": slice(1), "last": slice(-1, None)}[only]
    reference = torch.cat([plain(transformer, sequence)[rows] for sequence in x.split(lengths)])
    assert_same_with_gradients(transformer(tokens, only=only).hidden, reference, [x, *transformer.parameters()])


@pytest.mark.parametrize("causal", [False, True])
def test_attention_by_plain_products_is_exact(causal, monkeypatch):
    monkeypatch.setattr(attention, "_PLAIN_DTYPES", (torch.double,))
    monkeypatch.setattr(F, "scaled_dot_product_attention", None)
    transformer, lengths = make(causal=causal), [9, 4]
    x = torch.randn(sum(lengths), 8, dtype=torch.double, requires_grad=True)
    fast = transformer(Tokens(x, Layout.of_lengths(torch.tensor(lengths), CPU))).hidden
    reference = torch.cat([plain(transformer, sequence) for sequence in x.split(lengths)])
    assert_same_with_gradients(fast, reference, [x, *transformer.parameters()])


def test_gelu_without_gradients_equals_the_kernel():
    mlp, x = Mlp(8, 700, "gelu_tanh"), 20 * torch.randn(300, 8)
    with torch.no_grad():
        fast = mlp(x)
    torch.testing.assert_close(fast, mlp.down(F.gelu(mlp.up(x), approximate="tanh")), atol=2e-5, rtol=1e-5)


def test_merging_adapters_keeps_the_output():
    transformer, tokens = make(lora=True), Tokens(torch.randn(6, 8, dtype=torch.double), Layout(2, 3))
    before = transformer(tokens).hidden
    for layer in linear_layers(transformer):
        layer.merge_lora()
    assert not any("lora" in name for name in transformer.state_dict())
    torch.testing.assert_close(transformer(tokens).hidden, before)


def test_drop_path_drops_whole_sequences_and_only_in_training():
    transformer = make([(0, 0), (0, 5)])
    transformer.set_dropout(0.0, 0.25, first_block=0)
    x = torch.randn(2000 * 3, 8, dtype=torch.double)
    whole = transformer.eval()(Tokens(x, Layout(2000, 3))).hidden - x
    update = (transformer.train()(Tokens(x, Layout(2000, 3))).hidden - x).view(2000, -1)
    dropped = (update == 0).all(1)
    assert dropped.float().mean() == pytest.approx(0.25, abs=0.04)
    torch.testing.assert_close(update[~dropped], whole.view(2000, -1)[~dropped] / 0.75)


@pytest.mark.parametrize("only", [None, "first", "last"])
@pytest.mark.parametrize("causal", [False, True])
def test_rounding_up_the_rows_changes_nothing(only, causal):
    transformer, layout = make(causal=causal), Layout.of_lengths(torch.tensor([3, 40, 7, 1]), CPU)
    hidden, rows = torch.randn(51, 8, dtype=torch.float64, requires_grad=True), []
    transformer.blocks[0].register_forward_pre_hook(lambda _, arguments: rows.append(len(arguments[0])))
    only = "last" if causal and only else only
    with torch.autocast("cpu"):  # It leaves fp64 as it is.
        rounded = transformer(Tokens(hidden, layout), only=only).hidden
    exact = transformer(Tokens(hidden, layout), only=only).hidden
    assert_same_with_gradients(rounded, exact, [hidden, *transformer.parameters()])
    assert rows == [64, 51]


@pytest.mark.parametrize("chance", [0.1, 0.75])
def test_dropout_drops_its_share_in_every_place_and_keeps_the_mean(chance):
    values = torch.ones(20_001, 7, requires_grad=True)
    kept = dropped(values, chance)
    kept.sum().backward()
    torch.testing.assert_close((kept == 0).float().mean(0), torch.full((7,), chance), atol=0.015, rtol=0)
    torch.testing.assert_close(kept.unique(), torch.tensor([0, 1 / (1 - chance)]))
    assert torch.equal(values.grad, kept) and dropped(values, chance, training=False) is values


def test_a_first_pass_with_dropout_runs_the_code_of_its_replay(monkeypatch):
    """Compiled code draws in its own way, as this stand-in does."""

    def compiled(call, **_):
        return lambda *arguments: (torch.rand(1), call(*arguments))[1]

    monkeypatch.setattr(torch, "compile", compiled)
    transformer, tokens, outputs = make().train(), Tokens(torch.randn(6, 8).double(), Layout(2, 3)), []
    transformer.set_compiled(True)
    transformer.set_dropout(0.5, 0.0, 0)
    for with_gradients in (False, True):
        torch.manual_seed(0)
        with torch.set_grad_enabled(with_gradients):
            outputs.append(transformer(tokens).hidden)
    torch.testing.assert_close(*outputs)


def one_by_one(query, key, value, bounds, _, longest, __, window_size):
    """What torch documents for its variable-length kernel."""
    assert bounds.dtype == torch.int32 and longest == bounds.diff().max()
    parts = zip(*(one.transpose(0, 1).split(bounds.diff().tolist(), 1) for one in (query, key, value)), strict=True)
    mixed = [F.scaled_dot_product_attention(*part, is_causal=window_size == (-1, 0)) for part in parts]
    return torch.cat(mixed, 1).transpose(0, 1)


@pytest.mark.parametrize("causal", [False, True])
def test_variable_length_attention(monkeypatch, causal):
    kernel = mock.create_autospec(torch_varlen.varlen_attn, side_effect=one_by_one)
    monkeypatch.setattr(torch_varlen, "varlen_attn", kernel)
    monkeypatch.setattr(varlen, "is_offered", lambda _: True)
    monkeypatch.setattr(varlen, "takes", lambda _: True)
    transformer, lengths = make(causal=causal), [3, 1, 5]
    hidden = torch.randn(9, 8).double().requires_grad_()
    fast = transformer(Tokens(hidden, Layout.of_lengths(torch.tensor(lengths), CPU))).hidden
    reference = torch.cat([plain(transformer, one) for one in hidden.split(lengths)])
    assert_same_with_gradients(fast, reference, [hidden, *transformer.parameters()])
    assert kernel.call_count == 3


def test_a_kernel_that_is_missing_or_wrong_is_not_used(monkeypatch):
    def never_causal(*arguments, window_size):
        return one_by_one(*arguments, (-1, -1))

    for kernel, agrees in ((one_by_one, True), (never_causal, False), (mock.Mock(side_effect=RuntimeError), False)):
        monkeypatch.setattr(torch_varlen, "varlen_attn", kernel)
        assert varlen.agrees_with_plain.__wrapped__(CPU) == agrees
