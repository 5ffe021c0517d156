"""A language model's own tokenizer, and which of its tokens end a line."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from diptych.models.hub import has_tokenizer


class Words:
    def __init__(self, folder: Path, rows: int) -> None:
        """The model has so many `rows` of embeddings."""
        import transformers

        if not has_tokenizer(folder):
            raise ValueError("it has no tokenizer")
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(os.fspath(folder), trust_remote_code=False)
        self.size = min(rows, len(self._tokenizer))
        start = self._tokenizer.bos_token_id
        end = self._tokenizer.eos_token_id
        self.start: list[int] = [start] if start is not None and start < rows else []
        self.line_break = next(iter(self.ids(["\n"])[0][::-1]), 0)
        if self.start and self._tokenizer("a")["input_ids"][:1] != self.start and "\n" in self.text([self.line_break]):
            # Such a token opens a turn or a new document, after which the model would ignore the image.
            self.start = [self.line_break]
        self._end = [end] if end is not None and end < rows else []

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """A special token's name in a text is only text."""
        if not texts:
            return []
        texts = [text.encode(errors="replace").decode() for text in texts]
        encoded = self._tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return list(encoded["input_ids"])

    def text(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False))

    @cached_property
    def enders(self) -> list[int]:
        """The tokens that end a line, the plainest first."""
        spelled = self._tokenizer.batch_decode([[token] for token in range(self.size)])
        breaks = sorted((len(text), token) for token, text in enumerate(spelled) if "\n" in text)
        return [token for _, token in breaks] + self._end or [self.size - 1]

    @cached_property
    def special(self) -> list[int]:
        """The special tokens, which no reply may have."""
        added = self._tokenizer.added_tokens_decoder.items()
        marked = {*self._tokenizer.all_special_ids, *(token for token, entry in added if entry.special)}
        return sorted(token for token in marked - set(self.enders) if token < self.size)
