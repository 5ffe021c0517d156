import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diptych.data.text.tokenizer import train_tokenizer
from diptych.models.dual_encoder import DualEncoder
from diptych.models.image_tower import ImageInput
from diptych.models.layout import Layout, Tokens
from diptych.models.presets import PRESETS
from diptych.models.text_tower import TextInput
from diptych.shared.contrastive.masking import draw_patches, kept_count, mask_text

TOKENIZER = train_tokenizer(["some words"], 300, 16)


@pytest.fixture(params=["tiny", "flip-tiny"])
def model(request):
    return DualEncoder.from_scratch(PRESETS[request.param].config(TOKENIZER))


def test_counts():
    assert [kept_count(196, ratio) + 1 for ratio in (0.5, 0.75)] == [99, 50]
    assert (kept_count(4, 0.999), kept_count(20, 0.9), kept_count(49, 0)) == (1, 2, 49)


def test_patches_are_distinct_uniform_and_differ_by_image():
    kept = draw_patches(np.random.default_rng(0), 2000, 196, 0.75)
    assert all(len(set(row)) == 49 for row in kept.tolist())
    assert len(set(map(tuple, kept.tolist()))) == 2000
    assert (kept.flatten().bincount() / 2000 - 0.25).abs().max() < 0.04


def test_dropped_pixels_affect_nothing_and_order_is_irrelevant(model):
    pixels = (255 * torch.rand(2, 32, 32, 3)).requires_grad_()
    kept = draw_patches(np.random.default_rng(0), 2, 16, 0.5)
    embeddings = model.image(ImageInput(pixels, kept)).hidden
    embeddings.backward(torch.randn_like(embeddings))
    touched = pixels.grad.view(2, 4, 8, 4, 24).abs().sum((2, 4)).flatten(1) > 0
    assert torch.equal(touched, torch.zeros(2, 16, dtype=torch.bool).scatter(1, kept, True))
    torch.testing.assert_close(model.image(ImageInput(pixels, kept.flip(1))).hidden, embeddings)


def test_picking_before_or_after_the_embedding_agrees(model):
    pixels = torch.randint(0, 256, (3, 32, 32, 3), dtype=torch.uint8)
    kept = draw_patches(np.random.default_rng(0), 3, 16, 0.6)
    every = model.image.input_norm(model.image.embed(ImageInput(pixels)).hidden).view(3, 17, -1)
    rows = torch.cat([torch.zeros(3, 1, dtype=torch.long), kept + 1], dim=1)
    picked = Tokens(every[torch.arange(3)[:, None], rows].flatten(0, 1), Layout(3, rows.shape[1]))
    outputs = [model.image(inputs).hidden for inputs in (ImageInput(pixels, kept), picked)]
    torch.testing.assert_close(*outputs)
    direction, parameters = torch.randn(3, 64), list(model.image.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(output, parameters, direction) for output in outputs), atol=1e-4, rtol=1e-4
    )


@given(
    lengths=st.lists(st.integers(2, 16), min_size=1, max_size=5),
    ratio=st.floats(0.01, 0.99),
    padding_first=st.booleans(),
    pooling=st.sampled_from(["first", "last", "mean"]),
    attends_to_padding=st.booleans(),
)
def test_text_masking(lengths, ratio, padding_first, pooling, attends_to_padding):
    changes = {"pooling": pooling, "attends_to_padding": attends_to_padding}
    config = PRESETS["tiny"].config(TOKENIZER).text.model_copy(update=changes)
    text = TextInput.of_ids([list(range(100, 100 + length)) for length in lengths], config)
    masked = mask_text(text, torch.tensor(lengths), torch.rand(len(lengths), 16), config, ratio, padding_first)
    for row, length in enumerate(lengths):
        count = masked.lengths[row]
        positions, ids = masked.positions[row, :count].tolist(), masked.ids[row, :count].tolist()
        assert 1 <= count <= kept_count(16, ratio)
        assert ids == [100 + place if place < length else 0 for place in positions]
        assert positions[-1] == text.lengths[row] - 1 if pooling == "last" else positions[0] == 0
        spare = set(positions[:-1] if pooling == "last" else positions) - set(range(length))
        if padding_first and (spare or count < kept_count(16, ratio)):
            assert set(range(length)) <= set(positions)


def test_random_text_masking_drops_words_too():
    config = PRESETS["tiny"].config(TOKENIZER).text
    text = TextInput.of_ids([list(range(8))] * 500, config)
    masked = mask_text(text, text.lengths, torch.rand(500, 16), config, 0.5, padding_first=False)
    assert masked.lengths.float().mean() == pytest.approx(1 + 7 * 7 / 15, abs=0.2)
