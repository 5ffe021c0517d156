import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from diptych.losses.contrastive import Matches, sigmoid_loss, softmax_loss
from tests.runs import diagonal


def leaves(images, texts):
    embeddings = [F.normalize(torch.randn(count, 6, dtype=torch.double)) for count in (images, texts)]
    scalars = [torch.tensor([value], dtype=torch.double) for value in (4.0, -1.5)]
    return [tensor.requires_grad_() for tensor in (*embeddings, *scalars)]


def assert_same(fast, reference, inputs):
    torch.testing.assert_close(fast, reference)
    gradients = [torch.autograd.grad(loss, inputs, materialize_grads=True) for loss in (fast, reference)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("block_rows", [None, 1, 3])
def test_without_repeats_they_are_the_papers_losses(block_rows):
    inputs = images, texts, scale, bias = leaves(7, 7)
    matches, targets = diagonal(7), torch.arange(7)
    logits = scale * images @ texts.T
    clip = (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2
    ours = softmax_loss(images, texts, scale, matches, block_rows)
    assert ours.accuracy == (logits.argmax(1) == targets).float().mean()
    assert_same(ours.loss, clip, inputs)
    siglip = -F.logsigmoid((2 * torch.eye(7) - 1) * (scale * images @ texts.T + bias)).sum() / 7
    assert_same(sigmoid_loss(images, texts, scale, bias, matches, block_rows).loss, siglip, inputs)


links = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3)), max_size=12)


@given(pairs=links.filter(len), also_true=links, block_rows=st.sampled_from([None, 1, 2]))
def test_true_combinations_are_never_negatives(pairs, also_true, block_rows):
    inputs = images, texts, scale, bias = leaves(5, 4)
    known = sorted({*pairs, *also_true})
    matches = Matches(torch.tensor(pairs), torch.tensor(known))
    z, terms = scale * images @ texts.T, []
    for i, j in pairs:
        row = [z[i, j], *(z[i, k] for k in range(4) if (i, k) not in known)]
        column = [z[i, j], *(z[k, j] for k in range(5) if (k, j) not in known)]
        terms += [-torch.stack(rivals).log_softmax(0)[0] for rivals in (row, column)]
    assert_same(softmax_loss(images, texts, scale, matches, block_rows).loss, torch.stack(terms).mean(), inputs)

    z = scale * images @ texts.T + bias
    wrong = sum(F.softplus(z[i, j]) for i in range(5) for j in range(4) if (i, j) not in known)
    expected = (wrong + sum(F.softplus(-z[i, j]) for i, j in pairs)) / len(pairs)
    assert_same(sigmoid_loss(images, texts, scale, bias, matches, block_rows).loss, expected, inputs)


def test_known_values_and_no_overflow_at_scale_100():
    same, matches = F.normalize(torch.ones(8, 4)).requires_grad_(), diagonal(8)
    scale, bias = torch.tensor([100.0]), torch.tensor([-10.0])
    softmax = softmax_loss(same, same, scale, matches)
    assert softmax.loss.item() == pytest.approx(math.log(8), abs=1e-4)
    assert softmax.accuracy == 0  # A tie earns nothing.
    at_zero = sigmoid_loss(same, same, 0 * scale, bias, matches).loss
    assert at_zero.item() == pytest.approx((F.softplus(-bias) + 7 * F.softplus(bias)).item())
    (softmax.loss + sigmoid_loss(same, same, scale, bias, matches).loss).backward()
    assert same.grad.isfinite().all()


def test_blocks_keep_no_full_matrix_for_the_backward_pass():
    images, texts, scale, _ = leaves(400, 400)
    kept = {}

    def keep(tensor):
        kept[tensor.data_ptr()] = tensor.numel()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        softmax_loss(images, texts, scale, diagonal(400), block_rows=50)
    assert sum(kept.values()) < 400 * 400 / 4
