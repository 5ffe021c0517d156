"""Reading sentences: a file of lines, a table with a column for each language, or any source's captions."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeVar

from diptych import console
from diptych.data.config import DataOptions
from diptych.data.dataset import Skipped
from diptych.data.media.images import MEDIA_SUFFIXES
from diptych.data.reading import describe_first_skipped, source_name, warn_of_reading, warn_of_skipped
from diptych.data.rows import BadCellError, cell_texts, clean, split_named
from diptych.data.sources.listing import list_rows
from diptych.data.sources.names import Source, is_hub_dataset, is_shard, is_url, name_of
from diptych.data.sources.patterns import expand
from diptych.data.tables.columns import assign_roles, count_known, list_columns
from diptych.data.tables.flattening import flattened
from diptych.data.tables.opening import read_table
from diptych.data.tables.table import Table
from diptych.data.text.corpus import Corpus, Example
from diptych.data.text.files import TextFile
from diptych.data.text.language import seems_english
from diptych.data.text.language_names import is_language, language_name, language_of_file
from diptych.errors import InputError, suggest

Item = TypeVar("Item")
MOST_EXAMPLES = 10_000_000
LONGEST_SENTENCE = 10_000
UNKNOWN_LANGUAGE = "und"
_ROWS_LOOKED_AT = 200
_PLAIN_SUFFIXES = (".txt", ".text", "")


class CorpusFile:
    """A source, before it is known whether its images will be opened."""

    def __init__(self, source: Source, options: DataOptions, named: Sequence[str], secondary: bool) -> None:
        """Columns that are `named` are languages, whatever they are called."""
        self.source = source
        self.name = source_name(source)
        self._options = options
        self._secondary = secondary
        self._named = set(map(language_name, named))
        self._path = _one_file(source)
        self._table: Table | None = None
        self._decoding = options.decoding(secondary)
        self.is_lines = self._path is not None and self._holds_lines(self._path)
        if self._path is not None and not self.is_lines:
            self._table = flattened(read_table(self._path, self._header_score, options.sheet, self._decoding))
        columns = self._table.columns if self._table and options.text_column is None else []
        self.columns = {language_name(name): place for place, name in enumerate(columns) if self._is_language(name)}
        if len(self.columns) < sum(map(self._is_language, columns)):
            raise InputError(f"{self.name} has two columns of one language. {list_columns(columns)}")
        # A plain column of captions beside them is one more language.
        if self._table and self.columns:
            plain = self._roles(self._table, "text").get("text")
            if plain is not None:
                self._add_plain_column(self._table, plain)

    @cached_property
    def has_images(self) -> bool:
        if self._table is not None:
            return "image" in self._roles(self._table, "image")
        return not self.is_lines and "image" in list_rows(self.source, self._options, True, ["image"], 100)[0].roles

    def options_for(self, language: str | None) -> DataOptions:
        """With which the other readers take this language's column, if there is one."""
        if self._table is None or language is None or language not in self.columns:
            return self._options
        return self._options.replace(text_column=self._table.columns[self.columns[language]])

    def chosen_columns(self, languages: Sequence[str]) -> list[str]:
        """All by default. One source of several need not have each."""
        if self._table and self.columns and not self._secondary:
            for name in languages:
                self._require_column(name)
        return [name for name in languages or self.columns if name in self.columns]

    def language(self, texts: Sequence[str]) -> str:
        """Of a source that has one: by its column's name, its own name, or its words."""
        column = self._options.text_column
        if column is not None and self._is_language(column):
            return language_name(column)
        return language_of_file(self.name) or ("en" if seems_english(texts) else UNKNOWN_LANGUAGE)

    def sentences(self, languages: Sequence[str], source_language: str | None, first: int | None = None) -> Corpus:
        """Opens no image. `languages` are the columns to write, or else the name of the one language.

        Of a file of lines, only the `first` so many are read.
        """
        skipped: list[Skipped] = []
        if self.columns:
            unlimited = self._parallel(self.chosen_columns(languages), source_language, skipped)
        else:
            rows = list(self._limited(islice(self._plain_rows(skipped), first if self.is_lines else None)))
            language = languages[0] if languages else self.language([text for text, _, _ in rows])
            unlimited = (Example(text, {language: text}, group, split) for text, group, split in rows)
        examples = list(self._limited(unlimited))
        if not examples:
            raise InputError(
                f"{self.name} has no sentence. {describe_first_skipped(skipped) if skipped else ''}".strip()
            )
        warn_of_skipped(skipped, self.name)
        return Corpus(self.name, examples, skipped)

    def _plain_rows(self, skipped: list[Skipped]) -> Iterable[tuple[str, str, str]]:
        if self.is_lines:
            assert self._path is not None
            for number, line in enumerate(TextFile(self._path, self._decoding).announce().lines(), start=1):
                if text := self._sentence(line, f"line {number}"):
                    yield text, "", ""
            return
        listing = list_rows(self.source, self._options, self._secondary, ("image", "text"))[0]
        warn_of_reading(listing, self.name)
        if "text" not in listing.roles:
            raise InputError(
                f"{self.name} has no captions. {listing.hint} Or head a column for each language, as in 'en' and 'de'."
            )
        for row in listing.rows:
            if text := self._sentence(row.caption, listing.place_of(row).strip(" ()") or row.source):
                yield text, row.group or row.source, row.split
            else:
                skipped.append(Skipped(row.source or self.name, f"no caption{listing.place_of(row)}"))

    def _parallel(self, languages: Sequence[str], source: str | None, skipped: list[Skipped]) -> Iterable[Example]:
        assert self._table is not None
        table = self._table
        if not source:
            source = "en" if "en" in self.columns else next(iter(self.columns))
        self._require_column(source)
        for remark in table.remarks:
            console.warn(remark)
        roles = self._roles(table, "image", "split")
        extras = {role: roles[role] for role in ("group", "image", "split") if role in roles}
        places = list(dict.fromkeys([*(self.columns[language] for language in (source, *languages)), *extras.values()]))
        for line, selected in table.select(places):
            place = f"{table.unit} {line}"
            cells = dict(zip(places, selected, strict=True))
            try:
                by_language = {language: cell_texts(cells[self.columns[language]]) for language in (source, *languages)}
            except BadCellError as error:
                raise InputError(f"{self.name}, {place} {error}.") from error
            if len({len(texts) for texts in by_language.values() if any(texts)}) > 1:
                raise InputError(
                    f"{self.name}, {place} has lists of different lengths. Give each sentence its own row."
                )
            about = {
                role: str(cells[at] or "") for role, at in extras.items() if not isinstance(cells[at], dict | bytes)
            }
            for number in range(max(map(len, by_language.values()))):
                texts = {
                    language: self._sentence(cell[number], place) for language, cell in by_language.items() if any(cell)
                }
                targets = {language: texts[language] for language in languages if texts.get(language)}
                if texts.get(source) and targets:
                    split = split_named(about["split"]) if "split" in about else ""
                    yield Example(texts[source], targets, about.get("group") or about.get("image", ""), split)
                else:
                    lacking = " or ".join(languages) if texts.get(source) else source
                    skipped.append(Skipped(f"{self.name}, {place}", f"no text in {lacking}"))

    def _require_column(self, name: str) -> None:
        assert self._table is not None
        if name not in self.columns:
            listed = list_columns(self._table.columns)
            raise InputError(f"{self.name} has no '{name}' column. {listed}{suggest(name, self.columns)}")

    def _add_plain_column(self, table: Table, place: int) -> None:
        texts = [str(cells[0] or "") for _, cells in islice(table.select([place]), _ROWS_LOOKED_AT)]
        language = "en" if seems_english(texts) else UNKNOWN_LANGUAGE
        if language not in self.columns:
            self.columns = {language: place} | self.columns

    def _sentence(self, text: str, place: str) -> str:
        if len(text) > LONGEST_SENTENCE:
            raise InputError(
                f"{self.name}, {place} is over the limit of {LONGEST_SENTENCE:,} characters. Give one sentence each."
            )
        return " ".join(clean(text).split())

    def _limited(self, items: Iterable[Item]) -> Iterable[Item]:
        for count, item in enumerate(items):
            if count == MOST_EXAMPLES:
                raise InputError(f"{self.name} is over the limit of {MOST_EXAMPLES:,} sentences. Give a part of it.")
            yield item

    def _roles(self, table: Table, *wanted: str) -> dict[str, int]:
        return assign_roles(table.columns, self._options, self.name, self._secondary, wanted, table.images)

    def _is_language(self, column: str) -> bool:
        return is_language(column) or language_name(column) in self._named

    def _header_score(self, cells: Sequence[str]) -> int:
        return count_known(cells, self._options) + sum(map(self._is_language, cells))

    def _holds_lines(self, path: Path) -> bool:
        """A .txt file may be a table all the same. Its first line tells."""
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix not in _PLAIN_SUFFIXES and not is_language(suffix[1:]):
            return False
        lines = filter(None, map(str.strip, TextFile(path, self._decoding).lines()))
        first_lines = list(islice(lines, _ROWS_LOOKED_AT)) or [""]
        cells = [cell.strip(' "') for cell in re.split("[\t,;|#]", first_lines[0])]
        if len(cells) > 1 and (self._header_score(cells) > 1 or cells[0].lower().endswith(MEDIA_SUFFIXES)):
            return False
        if all("\t" in line for line in first_lines):
            raise InputError(f"{path} has tabs in each line, but no header. Head its columns, as in 'en' and 'de'.")
        return True


def _one_file(source: Source) -> Path | None:
    if is_hub_dataset(source) or isinstance(source, list) or is_url(name := name_of(source)):
        return None
    names = expand(name)
    is_file = len(names) == 1 and not is_shard(names[0]) and not names[0].lower().endswith(MEDIA_SUFFIXES)
    return Path(names[0]) if is_file and Path(names[0]).is_file() else None
