"""Caption scores against pycocoevalcap, and the splitting into words."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from diptych.metrics.bootstrap import compare
from diptych.metrics.captions import bleu, cider, rouge_l
from diptych.metrics.words import words_of

WORDS = st.sampled_from("a dog cat runs on grass".split())
IMAGES = st.tuples(
    st.lists(WORDS, max_size=9), st.lists(st.lists(WORDS, min_size=1, max_size=12), min_size=1, max_size=4)
)


@given(st.lists(IMAGES, min_size=1, max_size=8))
def test_the_scores_equal_cocos(images):
    captions, references = zip(*images, strict=True)
    theirs = {place: list(map(" ".join, own)) for place, own in enumerate(references)}
    ours = {place: [" ".join(one)] for place, one in enumerate(captions)}
    expected = Bleu(4).compute_score(theirs, ours, verbose=0)[0]
    assert [one.score() / 100 for one in bleu(captions, references)] == pytest.approx(expected, abs=1e-9)
    for score, scorer in ((cider, Cider()), (rouge_l, Rouge())):
        assert score(captions, references).hits[0] == pytest.approx(scorer.compute_score(theirs, ours)[1], abs=1e-9)


def test_bleu_is_resampled_as_a_whole_set():
    references = [[f"a dog runs on grass {number}".split()] for number in range(30)]
    short, right = (bleu([own[0][:length] for own in references], references)[3] for length in (4, 6))
    gain = compare(short, right, np.arange(30)).gain
    assert gain.low == gain.high == pytest.approx(100 - 100 * 2.718281828 ** (1 - 6 / 4), abs=0.01)


@pytest.mark.parametrize(
    ("caption", "words"),
    [
        ("A man's T-shirt, 3.5 metres; he doesn’t run .", "a man 's t-shirt 3.5 metres he does n't run"),
        ("Ein Mädchen läuft über die Straße.", "ein mädchen läuft über die straße"),
        ("一只狗在2个iPad上。", "一 只 狗 在 2 个 ipad 上"),
        ("犬がサッカーボールで遊ぶ、", "犬 が サッカーボール で 遊 ぶ"),
        ("एक कुत्ता दौड़ता है।", "एक कुत्ता दौड़ता है"),
        ("개가 달린다!", "개가 달린다"),
    ],
)
def test_words(caption, words):
    assert words_of(caption) == words.split()
