"""The splits that a captioner is scored on: their language, and whether it has seen their texts."""

from collections.abc import Sequence
from dataclasses import replace

from diptych import console
from diptych.data.sources.names import Source, split_cap
from diptych.data.splits.corpus_holdout import most_inputs, named_corpus_split
from diptych.data.splits.parts import read_part
from diptych.data.splits.seen import Traces
from diptych.data.text.corpus import Corpus
from diptych.data.text.corpus_files import UNKNOWN_LANGUAGE, CorpusFile
from diptych.data.text.language import seems_english
from diptych.data.text.language_names import language_of_file
from diptych.errors import InputError
from diptych.methods.caption.config import CaptionOptions

_USUAL_OVERLAP = 0.1  # Short captions recur by chance.


def read_scored(source: Source, options: CaptionOptions, languages: Sequence[str], *splits: str) -> Corpus:
    """Of a source with a split of its own, the first of `splits`."""
    name, cap = split_cap(source)
    file = CorpusFile(name, options, [*languages, *filter(None, [options.source_lang])], secondary=True)
    if file.has_images:
        language = next((column for column in languages if column in file.columns), None)
        dataset = read_part(source, file.options_for(language), *splits)
        return Corpus.of_pairs(dataset, language or language_among(languages, file.name, dataset.captions))
    corpus = file.sentences(languages if file.columns else [], options.source_lang)
    part = next(filter(None, (named_corpus_split(corpus, split) for split in splits)), corpus)
    if not file.columns:
        language = language_among(languages, file.name, list(part.inputs))
        part = replace(part, examples=[replace(example, texts={language: example.key}) for example in part.examples])
    return most_inputs(part, cap)


def language_among(known: Sequence[str], name: str, texts: Sequence[str]) -> str:
    """By the file's name, or else by its words."""
    named = language_of_file(name)
    is_english = seems_english(texts)
    fitting = [language for language in known if (language == "en") == is_english]
    if named is not None and named in known:
        return named
    if (len(known) == 1 and (named is None or known[0] == UNKNOWN_LANGUAGE)) or (named is None and len(fitting) == 1):
        return checked_language((fitting or known)[0], name, texts)
    raise InputError(
        f"Cannot tell that {name} is in a language of the model ({', '.join(known)}). "
        f"Name the file like val.{known[-1]}.csv, or for `eval`, give --lang."
    )


def checked_language(language: str, name: str, texts: Sequence[str]) -> str:
    """Words tell too little for a refusal."""
    if language != UNKNOWN_LANGUAGE and language.startswith("en") != seems_english(texts):
        looks = "does not look" if language.startswith("en") else "looks"
        console.warn(f"{name} is taken to be in '{language}', but it {looks} English.")
    return language


def seen_notes(part: Corpus, trained_on: Traces) -> list[str]:
    """An image counts as unseen even if a few of its captions are known."""
    seen, count = trained_on.count_texts(part.examples)
    if not part.has_images or seen <= _USUAL_OVERLAP * count:
        return []
    return [
        f"{seen:,} of the {count:,} texts of {part.name} were in the training data. Unless they recur by nature, that "
        "flatters its scores."
    ]
