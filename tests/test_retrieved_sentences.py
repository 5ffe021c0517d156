"""What a captioner takes from the training sentences nearest to an image: concepts, and the choice among beams."""

import math
import tomllib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import diptych
from diptych import InputError
from diptych.methods.caption.concepts import mentions_in
from diptych.methods.caption.consensus import Consensus
from diptych.methods.caption.folder import read_captioner
from diptych.methods.caption.shape import SpaceConfig
from diptych.methods.caption.space import FeatureSpace
from diptych.methods.caption.vocabulary import text_of
from diptych.shared import captioning
from tests.decoders import WIDTH, unit
from tests.pictures import write_table
from tests.runs import EXACT
from tests.test_caption import train

SENTENCES = [
    f"{size} {colour} {shape}" for size in ("big", "thin") for colour in ("red", "blue") for shape in ("disc", "bar")
]


def padded(sets, width):
    return torch.tensor([[one + 1 for one in own] + [0] * (width - len(own)) for own in sets]).float()


def test_a_sentence_mentions_its_phrases_and_its_verbs_in_any_form():
    sentences = ["A brown dog runs.", "Two dogs are running", "the hotdog", "一只狗在草地上"]
    concepts = ["dog", "Brown dog", "running", "草地", "!"]
    assert mentions_in(sentences, concepts) == [{0, 1, 2}, {2}, set(), {3}]


@given(st.integers(0, 1000), st.integers(1, 30))
def test_recurring_concepts_equal_brute_force(seed, count):
    torch.manual_seed(seed)
    sets = [torch.randperm(5)[: place % 4].tolist() for place in range(1, count + 1)]
    own = FeatureSpace(SpaceConfig(width=WIDTH, gap="projection", bank_size=count, concepts=tuple("abcde"), mentions=3))
    own.bank, own.concepts, own.mentions, features = unit(count)[:, 0], unit(5)[:, 0], padded(sets, 3), unit(4)
    own.text_mean = 0.6 * unit(1)[0, 0]
    for picked, feature in zip(own.nearest_concepts(features, 4), features[:, 0], strict=True):
        nearest = (own.of_texts(own.bank) @ feature).argsort(descending=True)[:7]
        votes = Counter(concept for row in nearest for concept in sets[row])
        recurring = sorted((one for one in votes if votes[one] >= 3), key=lambda one: (-votes[one], one))[:4]
        assert picked.equal(F.pad(own.concepts[recurring], (0, 0, 0, 4 - len(recurring))))


@given(st.integers(0, 1000))
def test_the_consensus_equals_brute_force(seed):
    torch.manual_seed(seed)
    bags = [torch.randperm(9)[: place % 5].tolist() for place in range(20)]  # Every fifth lacks this language.
    bank, frames = unit(20)[:, 0], unit(3, 2)
    beams = [[torch.randint(9, (length,)).tolist() for length in (3, 0, 5, 2)] for _ in frames]
    written = [row for row, bag in enumerate(bags) if bag]
    rarity = [math.log(17 / max(1, sum(token in bag for bag in bags))) for token in range(9)]

    def agreement(beam, video):
        shares = (5 * bank[written] @ F.normalize(video.mean(0), dim=0)).softmax(0)
        length = math.hypot(*(count * rarity[token] for token, count in Counter(beam).items())) or 1
        return sum(
            float(share)
            * sum(rarity[token] ** 2 for token in set(beam) & set(bags[row]))
            / (length * math.hypot(*(rarity[token] for token in bags[row])))
            for share, row in zip(shares, written, strict=True)
        )

    for best, own, video in zip(Consensus(bank, padded(bags, 4), 9, 5).best(frames, beams), beams, frames, strict=True):
        assert agreement(best, video) == pytest.approx(max(agreement(beam, video) for beam in own))


@pytest.fixture(scope="module")
def first(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrieving")
    (folder / "first.txt").write_text("\n".join(SENTENCES))
    return train(trained, folder / "first.txt", folder / "run", holdout=0, lang="en", steps=30)


def kept_of(run):
    """Each sentence's tokens by language, and its concepts."""
    parts = read_captioner(Path(run["model"]))
    decoder = parts.decoder
    concepts = [{decoder.config.space.concepts[int(one) - 1] for one in row if one} for row in decoder.space.mentions]
    if decoder.bags is None:
        return None, concepts
    words = [[{text_of([int(one) - 1], parts.tokenizer) for one in bag if one} for bag in row] for row in decoder.bags]
    return words, concepts


def test_the_model_keeps_each_sentences_tokens_and_concepts_through_later_runs(trained, first, shapes, tmp_path):
    words, concepts = kept_of(first)
    assert [own for (own,) in words] == [set(sentence.split()) for sentence in SENTENCES]
    assert concepts[0] == {"disc", "red disc", "big red disc"}
    rows = [("red bar", "bar red"), ("blue disc", "disc blue"), ("red disc", "")]
    table = write_table(tmp_path / "more.csv", rows, ("en", "fr"))
    more_words, more_concepts = kept_of(train(trained, table, tmp_path / "more", from_=first["model"], holdout=0))
    assert more_words[:8] == [[own, set()] for (own,) in words] and more_concepts[:8] == concepts
    assert more_concepts[8:] == [{"bar", "red bar"}, {"disc", "blue disc"}, {"disc", "red disc"}]
    assert [bool(french) for _, french in more_words[8:]] == [True, True, False]
    pairs = write_table(
        tmp_path / "pairs.csv", [(shapes / f"images/val-red-{shape}-0.png", "red bar") for shape in ("bar", "disc")]
    )
    tuned = train(trained, pairs, tmp_path / "pairs", from_=first["model"], holdout=0, gap="mean")
    assert kept_of(tuned) == (None, concepts)
    assert kept_of(train(trained, table, tmp_path / "text-again", from_=tuned["model"], holdout=0))[0] is None
    with pytest.raises(InputError, match="--consensus would have no effect"):
        diptych.load(tuned["model"]).caption([shapes / "images/val-red-bar-0.png"], consensus=False)
    with pytest.raises(InputError, match="--text-only first"):
        train(trained, pairs, tmp_path / "refused", holdout=0, concepts_by="retrieval")


def test_the_consensus_overrules_the_likeliest_beam_unless_it_is_turned_off(first, shapes, monkeypatch):
    model = diptych.load(first["model"], **EXACT)
    texts = "thin blue bar", "big red disc"
    beams = [SimpleNamespace(tokens=ids) for ids in model.tokenizer.pieces(texts)]
    widths = []
    monkeypatch.setattr(captioning, "beam_search", lambda steps, rules, width, penalty: widths.append(width) or [beams])
    photo = [shapes / "images/val-red-disc-0.png"]
    assert (*model.caption(photo, consensus=False), *model.caption(photo)) == texts and widths == [3, 10]


@pytest.mark.parametrize(
    ("options", "optimizer", "lr"),
    [({}, "muon", 5e-3), ({"lr": 1e-3}, "adamw", 1e-3), ({"max_encoded": 2}, "adamw", 1.6e-3)],
)
def test_a_larger_corpus_takes_muon_and_its_recipe_says_so(trained, tmp_path, monkeypatch, options, optimizer, lr):
    monkeypatch.setattr("diptych.methods.caption.defaults.ROWS_FOR_MUON", 3)
    (tmp_path / "a.txt").write_text("\n".join(SENTENCES))
    usual = {"encoder": trained["model"], "holdout": 0, "lang": "en", "steps": 2, "device": "cpu"}
    result = diptych.train_caption(tmp_path / "a.txt", **usual, **options, out=tmp_path / "run")
    recipe = tomllib.loads((tmp_path / "run/recipe.toml").read_text())
    assert (recipe["optimizer"], recipe["lr"], result["skipped_steps"]) == (optimizer, lr, 0)
