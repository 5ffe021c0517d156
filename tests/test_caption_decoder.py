"""The caption decoder against Transformers' BERT, and decoding against plain references."""

import itertools
import math

import pytest
import torch
import transformers

from diptych.data.text.tidying import tidy
from diptych.methods.caption import space
from diptych.methods.caption.concepts import mine_concepts
from diptych.methods.caption.decoder import CachedSteps
from diptych.methods.caption.shape import SpaceConfig
from diptych.methods.caption.vocabulary import text_of, train_vocabulary
from diptych.models.attention import CrossAttention
from diptych.models.context import Memory
from diptych.models.decoding import Rules, beam_search, sample
from diptych.models.layout import Layout
from tests.decoders import LAYOUTS, VOCABULARY, WIDTH, PlainSteps, logits_after, make_decoder, unit

END = VOCABULARY - 1
IDS, LENGTHS, LANGUAGES = (
    torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0], [7, 7, 7, 7]]),
    torch.tensor([4, 2, 0]),
    torch.tensor([0, 1, 1]),
)


def bert_names(layers):
    names = {
        "bert.embeddings.word_embeddings.weight": "words",
        "bert.embeddings.position_embeddings.weight": "positions",
        "bert.embeddings.token_type_embeddings.weight": "languages",
        "cls.predictions.bias": "word_bias",
    }
    pairs = {
        "bert.embeddings.LayerNorm": "input_norm",
        "cls.predictions.transform.dense": "head.linear",
        "cls.predictions.transform.LayerNorm": "head.norm",
    }
    inner = {
        "attention.output.dense": "attention.out",
        "attention.output.LayerNorm": "attention_norm",
        **{f"crossattention.self.{part}": f"cross.{part}" for part in ("query", "key", "value")},
        "crossattention.output.dense": "cross.out",
        "crossattention.output.LayerNorm": "cross_norm",
        "intermediate.dense": "mlp.up",
        "output.dense": "mlp.down",
        "output.LayerNorm": "mlp_norm",
    }
    for number in range(layers):
        pairs |= {
            f"bert.encoder.layer.{number}.{key}": f"transformer.blocks.{number}.{one}" for key, one in inner.items()
        }
    return names | {f"{key}.{part}": f"{one}.{part}" for key, one in pairs.items() for part in ("weight", "bias")}


@pytest.mark.parametrize("frames", [1, 3])
def test_the_decoder_is_berts_in_values_and_gradients(frames):
    decoder, features, names = make_decoder(), unit(3, frames), bert_names(2)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        **sizes,
        max_position_embeddings=11,
        is_decoder=True,
        add_cross_attention=True,
        pad_token_id=None,
    )
    bert = transformers.BertLMHeadModel(config).eval()
    with torch.no_grad():
        for theirs, ours in names.items():
            bert.get_parameter(theirs).copy_(decoder.get_parameter(ours))
        for layer, block in zip(bert.bert.encoder.layer, decoder.transformer.blocks, strict=True):
            for place, part in enumerate(
                (layer.attention.self.query, layer.attention.self.key, layer.attention.self.value)
            ):
                part.weight.copy_(block.attention.qkv.weight.chunk(3)[place])
                part.bias.copy_(block.attention.qkv.bias.chunk(3)[place])
    losses, logits, true = decoder(features, IDS, LENGTHS, LANGUAGES, 0.1)
    real, inputs = torch.arange(5) <= LENGTHS[:, None], torch.cat([torch.full((3, 1), END), IDS], dim=1)
    memory = decoder.feature_projector(features).detach()
    expected = bert(inputs, real, LANGUAGES[:, None].expand(-1, 5), encoder_hidden_states=memory).logits[real]
    assert true.tolist() == [1, 2, 3, 4, END, 5, 6, END, END]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    losses.sum().backward()
    torch.nn.functional.cross_entropy(expected, true, label_smoothing=0.1, reduction="sum").backward()
    for theirs, ours in names.items():
        gradient, wanted = decoder.get_parameter(ours).grad, bert.get_parameter(theirs).grad
        torch.testing.assert_close(
            torch.zeros_like(wanted) if gradient is None else gradient, wanted, atol=1e-3, rtol=1e-3
        )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_later_tokens_padding_and_the_batch_change_no_logit(layout):
    decoder, features = make_decoder(**LAYOUTS[layout]), unit(3)
    logits = decoder(features, IDS, LENGTHS, torch.zeros(3, dtype=torch.long))[1]
    torch.testing.assert_close(
        logits, torch.cat(logits_after(decoder, features, [[1, 2, 3, 4], [5, 6], []])), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(logits[:3], logits_after(decoder, features[:1], [[1, 2, 0]])[0][:3], atol=1e-4, rtol=0)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(decoder(features, IDS, LENGTHS, 0 * LANGUAGES)[1].float(), logits, atol=0.3, rtol=0)


def test_the_first_loss_is_near_that_of_guessing():
    assert make_decoder(spread=0)(unit(3), IDS, LENGTHS, LANGUAGES)[0].mean().item() == pytest.approx(
        math.log(VOCABULARY), abs=0.3
    )


@pytest.mark.parametrize("layout", ["lone", "memory", "both"])
def test_frames_have_no_order_and_equal_ones_are_one_image(layout):
    decoder, frames = make_decoder(**LAYOUTS[layout]), unit(1, 8)
    for first, second in ((frames, frames.flip(1)), (frames[:, :1], frames[:, :1].expand(-1, 8, -1))):
        torch.testing.assert_close(
            *(logits_after(decoder, one, [[1, 2]]) for one in (first, second)), atol=1e-4, rtol=0
        )


def test_dropout_on_a_lone_feature_drops_whole_heads():
    cross, memory = CrossAttention(8, 2, 4), Memory(torch.randn(1, 1, 8))
    plain, cross.dropout = cross(torch.zeros(1, 8), Layout(1, 1), memory), 0.5
    dropped = cross(torch.zeros(4000, 8), Layout(1, 4000), memory)
    assert len(dropped.round(decimals=3).unique(dim=0)) == 4
    torch.testing.assert_close(dropped.mean(0), plain[0], atol=0.05, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("beams", "prompt"), [(1, ()), (3, (2, 5)), (12, ())])
def test_the_cache_and_the_batch_change_no_beam(layout, beams, prompt):
    decoder, features, rules = make_decoder(**LAYOUTS[layout]), unit(4), Rules(END, 2, 6, 2, prompt)
    decoder.word_bias[END] += 1
    cached = beam_search(CachedSteps(decoder, features, 0, prompt, 6 * beams), rules, beams, 1.0)
    for own, feature in zip(cached, features, strict=True):
        (plain,) = beam_search(PlainSteps(decoder, feature[None], prompt), rules, beams, 1.0)
        assert [one.tokens for one in own] == [one.tokens for one in plain]
        assert [one.score for one in own] == pytest.approx([one.score for one in plain], abs=1e-3)
        for one in own:
            pairs = list(itertools.pairwise(one.tokens))
            assert (
                2 <= len(one.tokens) <= 6
                and len(set(pairs)) == len(pairs)
                and tuple(one.tokens[: len(prompt)]) == prompt
            )


@torch.no_grad()
def test_one_beam_is_greedy_and_many_find_the_likeliest_text():
    decoder, features = make_decoder(), unit(5)
    for feature, (found,) in zip(
        features, beam_search(CachedSteps(decoder, features, 0, (), 8), Rules(END, 0, 8), 1, 1.0), strict=True
    ):
        text = []
        while len(text) < 8 and (token := int(logits_after(decoder, [feature], [text])[0][-1].argmax())) != END:
            text.append(token)
        assert found.tokens == text
    texts = [list(one) for length in (1, 2) for one in itertools.product(range(END), repeat=length)]
    chances = [one.log_softmax(1) for one in logits_after(decoder, [features[0]] * len(texts), texts)]
    scores = [
        own[range(len(own)), [*text, END]].sum() / len(own) ** 0.7 for own, text in zip(chances, texts, strict=True)
    ]
    best = beam_search(CachedSteps(decoder, features[:1], 0, (), 200), Rules(END, 1, 2), 80, 0.7)[0][0]
    assert (best.tokens, best.score) == (
        texts[torch.stack(scores).argmax()],
        pytest.approx(max(scores).item(), abs=1e-4),
    )


@torch.no_grad()
def test_sampling_follows_the_chances_and_not_the_batch():
    decoder, features, draws = make_decoder(spread=0.1), unit(1).expand(3000, -1, -1), torch.rand(3000, 7)
    texts = sample(CachedSteps(decoder, features, 0, (), 6), Rules(END, 0, 6), draws, 0.7, 1.0)
    chances = (logits_after(decoder, features[:1], [[]])[0][0] / 0.7).softmax(0)
    torch.testing.assert_close(
        torch.tensor([[*text, END][0] for text in texts]).bincount(minlength=9) / 3000, chances, atol=0.03, rtol=0
    )
    for place in range(4):
        assert sample(PlainSteps(decoder, features[:1]), Rules(END, 0, 6), draws[place, None], 0.7, 1.0) == [
            texts[place]
        ]
    narrow = sample(CachedSteps(decoder, features[:50], 0, (), 6), Rules(END, 0, 6), draws, 1.0, 1e-6)
    assert narrow == [beam_search(PlainSteps(decoder, features[:1]), Rules(END, 0, 6), 1, 1.0)[0][0].tokens] * 50


@torch.no_grad()
def test_a_language_writes_only_its_own_tokens_and_ends_when_none_is_left():
    decoder = make_decoder()
    decoder.used_tokens[1, 2:END] = 0
    found = beam_search(CachedSteps(decoder, unit(3), 1, (), 30), Rules(END, 9, 10, 1), 3, 1.0)
    assert [sorted(own[0].tokens) for own in found] == [[0, 1]] * 3


def test_concepts_neighbours_and_the_projection_equal_brute_force(monkeypatch):
    monkeypatch.setattr(space, "_SCORES_AT_ONCE", 100)
    own = space.FeatureSpace(
        SpaceConfig(width=WIDTH, gap="projection", gap_scale=7, bank_size=30, concepts=tuple("abcde"))
    )
    own.bank, own.concepts, frames = unit(30)[:, 0], unit(5)[:, 0], unit(9, 2)
    own.text_mean = own.bank.mean(0)
    for picked, video in zip(own.nearest_concepts(frames, 3), frames, strict=True):
        assert picked.equal(torch.stack(sorted(own.concepts, key=lambda row: -float((video @ row).mean()))[:3]))
    assert own.nearest_concepts(own.concepts[:, None], 1)[:, 0].equal(own.concepts)
    mix = sum(math.exp(7 * float(frames[8, 1] @ row)) * row for row in own.bank)
    centred = mix / mix.norm() - own.text_mean
    torch.testing.assert_close(own.of_images(frames, averaged=False)[8, 1], centred / centred.norm())
    assert space.neighbours_of(own.bank, 4, "cpu").equal((own.bank @ own.bank.T).argsort(1, descending=True)[:, :4])
    assert space.neighbours_of(own.bank[[0, 0, 0]], 9, "cpu")[:, 0].tolist() == [0, 1, 2]
    monkeypatch.setattr(space, "_SEARCHED_TOGETHER", 16)
    assert space.neighbours_of(own.bank, 2, "cpu")[1].tolist() == [
        1,
        3 + 2 * int((own.bank[3::2] @ own.bank[1]).argmax()),
    ]


def test_concepts_are_the_commonest_phrases_and_verbs():
    corpus = ["A brown dog runs on the grass.", "The brown dog is running near a building.", "Two men are running."]
    assert mine_concepts(corpus, 3, "both") == ["running", "brown dog", "dog"]
    assert set(mine_concepts(corpus, 99, "nouns")) == {"dog", "brown dog", "grass", "building", "men", "two men"}
    assert mine_concepts(corpus, 99, "verbs") == ["running"]
    assert mine_concepts(["黑狗在草地上", "草地上有黑狗", "草地"], 2, "both") == ["草地", "黑狗"]


def test_text_comes_back_clean_in_any_script():
    texts = [
        "Ein Hund läuft, oder?",
        "一只狗在跑。",
        "L'homme (à vélo) : 3.5 km !",
        "كلب يركض",
        "कुत्ता 🐕",
        "a <unknown> tag",
    ]
    tokenizer = train_vocabulary(texts * 2, 120, 20)
    assert [text_of(ids, tokenizer) for ids in tokenizer.pieces(texts)] == texts
    assert tidy("A dog 's ball , 狗 在 跑 。 and .5 \x1b.") == "A dog's ball, 狗在跑。 and .5 ."


def test_a_phrase_that_a_corpus_has_twice_is_no_token():
    texts = ["两只狗沿着小路奔跑"] * 2 + [f"一个人{number}" for number in range(3000)]
    rare, common = train_vocabulary(texts, 8000, 96).pieces([texts[0], "一个人"])
    assert (len(rare), len(common)) == (1 + len(texts[0]), 1)
