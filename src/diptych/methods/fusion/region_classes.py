"""The names of the regions' classes, and their tokens in each language."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from diptych.data.questions.region_stores import Floats
from diptych.data.rows import BadCellError
from diptych.data.tables.opening import read_side_table
from diptych.data.tables.to_rows import one_text
from diptych.data.text.files import read_lines
from diptych.data.text.language_names import is_language, language_name
from diptych.data.text.tokenizer import Tokenizer
from diptych.errors import InputError
from diptych.metrics.ranks import Indices

ClassNames = Mapping[str, Sequence[str]]  # by language; the first is the one that an encoder reads


def read_region_classes(path: Path) -> ClassNames:
    if path.suffix.lower() in (".txt", ""):
        names = {"": [line.strip() for line in read_lines(path) if line.strip()]}
    else:
        table = read_side_table(path, lambda columns: sum(map(is_language, columns)))
        places = [place for place, column in enumerate(table.columns) if is_language(column)]
        places.sort(key=lambda place: language_name(table.columns[place]) != "en")
        try:
            rows = [list(map(one_text, cells)) for _, cells in table.select(places)] if places else []
        except BadCellError as error:
            raise InputError(f"{path} {error}.") from error
        names = {language_name(table.columns[place]): [row[n] for row in rows] for n, place in enumerate(places)}
    if not names or not all(len(classes) > 1 and all(classes) for classes in names.values()):
        raise InputError(f"{path} should name two classes or more: in lines, or in a full column for each language.")
    return names


class ClassWords:
    def __init__(self, names: ClassNames, tokenizer: Tokenizer) -> None:
        self._tokens = {language: tokenizer.pieces(classes) for language, classes in names.items()}
        if not all(ids for pieces in self._tokens.values() for ids in pieces):
            raise InputError("One of the regions' classes has a name without any token. Rename it.")
        self.used: Indices = np.unique([token for pieces in self._tokens.values() for ids in pieces for token in ids])
        self._pairs = {}  # by language: each token's class, and its place in `used`
        for language, pieces in self._tokens.items():
            owners = np.repeat(np.arange(len(pieces)), list(map(len, pieces)))
            self._pairs[language] = (owners, self.used.searchsorted(np.concatenate(pieces)))

    def drawn(self, classes: Floats, language: str, random: np.random.Generator) -> Indices:
        """[n,C] -> [n]: one token of the name of each row's likeliest class."""
        tokens = self._tokens[self._language(language)]
        return np.array([random.choice(tokens[best]) for best in classes[:, 1:].argmax(1)])

    def spread(self, classes: Floats, language: str) -> Floats:
        """[n,C] -> [n,used]: each class gives its probability to every token of its name."""
        owners, tokens = self._pairs[self._language(language)]
        chances = np.stack([np.bincount(tokens, row[1:][owners], len(self.used)) for row in classes]) + 1e-12
        return np.asarray(chances / chances.sum(1, keepdims=True), np.float32)

    def _language(self, language: str) -> str:
        return language if language in self._tokens else next(iter(self._tokens))
