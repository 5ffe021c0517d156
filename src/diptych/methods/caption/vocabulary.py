"""The decoder's tokens: training a vocabulary, and turning tokens into clean text."""

from collections.abc import Sequence

import regex
import tokenizers

from diptych.data.text.tidying import tidy
from diptych.data.text.tokenizer import TextRules, Tokenizer

_MOST_TEXTS = 1_000_000  # that merges are learned from
_FEWEST_USES = 6  # of a merge
_SPLIT_BY_WORDPIECE = regex.compile(r"(?<=\w) ([-'’]) (?=\w)")


def train_vocabulary(texts: Sequence[str], size: int, max_tokens: int) -> Tokenizer:
    """Cased BPE over characters, not bytes, so that any row of tokens is valid text."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unknown>"))
    pieces = tokenizers.pre_tokenizers
    bpe.pre_tokenizer = pieces.Sequence([pieces.Metaspace(), pieces.Split(tokenizers.Regex(r"▁?\p{P}"), "isolated")])
    bpe.decoder = tokenizers.decoders.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        # In a script without spaces, rare merges are whole phrases, which a decoder can only learn by heart.
        min_frequency=min(max(2, len(texts) // 500), _FEWEST_USES),
        special_tokens=["<unknown>"],
        initial_alphabet=sorted(set().union(*texts) - {" "}),
        show_progress=False,
    )
    bpe.train_from_iterator(texts[:: 1 + len(texts) // _MOST_TEXTS], trainer)
    return Tokenizer(TextRules(max_length=max_tokens + 2, unknown_id=0), bpe.to_str().encode())


def text_of(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    text = tokenizer.decode(ids)
    return tidy(_SPLIT_BY_WORDPIECE.sub(r"\1", text) if tokenizer.is_word_piece else text)
