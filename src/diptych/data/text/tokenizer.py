"""Text to token ids, with the rules that a model was trained under."""

import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import sentencepiece
import tokenizers
from pydantic import BaseModel, ConfigDict, Field

from diptych.errors import InputError, first_line

_FILE_NAMES = {"tokenizers": "tokenizer.json", "siglip": "spiece.model"}
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class TextRules(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    # SigLIP's own tokenizer.json splits text such as "black/white" differently from the
    # SentencePiece model that it was trained with.
    backend: Literal["tokenizers", "siglip"] = "tokenizers"
    max_length: int = Field(gt=2)  # start and end tokens included
    lower_case: bool = False
    start_ids: tuple[int, ...] = ()
    end_ids: tuple[int, ...] = ()
    pad_id: int = 0
    unknown_id: int | None = None

    @property
    def room(self) -> int:
        """For a text's own tokens."""
        return self.max_length - len(self.start_ids) - len(self.end_ids)


@dataclass(frozen=True)
class Encoded:
    ids: list[tuple[int, ...]]
    truncated: int


class Tokenizer:
    def __init__(self, rules: TextRules, vocabulary: bytes) -> None:
        self.rules = rules
        self.vocabulary = vocabulary
        if rules.backend == "siglip":
            self._pieces = sentencepiece.SentencePieceProcessor(model_proto=vocabulary)
        else:
            self._fast = tokenizers.Tokenizer.from_str(vocabulary.decode())
            self._fast.no_padding()
            self._fast.no_truncation()
            self._fast.encode_special_tokens = True  # A "</s>" in a caption is text, not an end token.

    @cached_property
    def size(self) -> int:
        """One more than the highest id. It takes a pass over the whole vocabulary."""
        if self.rules.backend == "siglip":
            return int(self._pieces.get_piece_size())
        return int(max(self._fast.get_vocab().values())) + 1

    def has_at_least(self, tokens: int) -> bool:
        """Spares a large vocabulary the pass that `size` takes."""
        if self.rules.backend != "siglip" and self._fast.get_vocab_size(with_added_tokens=False) >= tokens:
            return True
        return self.size >= tokens

    @classmethod
    def load(cls, folder: Path, rules: TextRules) -> "Tokenizer":
        path = folder / _FILE_NAMES[rules.backend]
        try:
            return cls(rules, path.read_bytes())
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise InputError(f"Cannot read the tokenizer {path}: {first_line(error)}") from error

    def save(self, folder: Path) -> None:
        (folder / _FILE_NAMES[self.rules.backend]).write_bytes(self.vocabulary)

    @property
    def is_word_piece(self) -> bool:
        """Such a tokenizer forgets whether there were spaces around a hyphen."""
        return self.rules.backend != "siglip" and isinstance(self._fast.decoder, tokenizers.decoders.WordPiece)

    def id_of(self, *spellings: str) -> int | None:
        if self.rules.backend == "siglip":
            return None
        ids = map(self._fast.token_to_id, spellings)
        return next((token_id for token_id in ids if token_id is not None), None)

    def ordinary_ids(self) -> list[int]:
        """Without special and unused tokens."""
        if self.rules.backend == "siglip":
            return list(range(3, self.size))
        special = {token_id for token_id, token in self._fast.get_added_tokens_decoder().items() if token.special}
        tokens = self._fast.get_vocab().items()
        return sorted(
            token_id for token, token_id in tokens if token_id not in special and not token.startswith("[unused")
        )

    def with_max_length(self, max_length: int) -> "Tokenizer":
        return Tokenizer(self.rules.model_copy(update={"max_length": max_length}), self.vocabulary)

    def pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """Token ids without start and end tokens, at full length."""
        if self.rules.lower_case:
            texts = [text.lower() for text in texts]
        if self.rules.backend == "siglip":
            return list(self._pieces.encode([" ".join(text.translate(_NO_PUNCTUATION).split()) for text in texts]))
        return [encoding.ids for encoding in self._fast.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        if self.rules.backend == "siglip":
            return str(self._pieces.decode(list(ids)))
        text = str(self._fast.decode(list(ids)))
        mark = getattr(self._fast.model, "end_of_word_suffix", None)
        return text.replace(mark, " ") if mark else text  # CLIP's decoder leaves its marks in.

    def encode(self, texts: Sequence[str]) -> Encoded:
        """Over-long text loses its last words, never its end token."""
        rules = self.rules
        room = rules.room
        pieces = self.pieces(texts)
        ids = [(*rules.start_ids, *row[:room], *rules.end_ids) or (rules.pad_id,) for row in pieces]
        return Encoded(ids, sum(len(row) > room for row in pieces))


def train_tokenizer(texts: Iterable[str], vocab_size: int, max_length: int) -> Tokenizer:
    """Lower-cased byte-level BPE: it can spell any text, so no word is ever unknown."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.normalizer = tokenizers.normalizers.NFC()
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=["<pad>", "<start>", "<end>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator((text.lower() for text in texts), trainer)
    return Tokenizer(trained_rules(max_length), bpe.to_str().encode())


def trained_rules(max_length: int) -> TextRules:
    return TextRules(max_length=max_length, lower_case=True, start_ids=(1,), end_ids=(2,), pad_id=0)
