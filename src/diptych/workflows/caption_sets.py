"""The sets of a caption run. Each is sentences alone, or pictures with captions in one language."""

from collections.abc import Sequence
from dataclasses import replace

from diptych import console
from diptych.data.corpus import Corpus, joined
from diptych.data.corpus_files import UNKNOWN_LANGUAGE, CorpusFile
from diptych.data.corpus_split import MOST_HELD_OUT, hold_out, most_inputs, own_sentences
from diptych.data.dataset import Dataset, union
from diptych.data.language import seems_english
from diptych.data.language_names import language_of_file
from diptych.data.sources import Source, group_sources, split_cap
from diptych.errors import InputError
from diptych.methods.caption.config import CaptionOptions
from diptych.workflows.sets import ONE_SET_NOTE, Sets, divide, leaks, read_part, read_training_sources, refuse_missing

CaptionSets = Sets[Corpus]
_MOST_SCORED_OF_TRAINING = 500
_Divided = tuple[list[Corpus], Corpus | None, Corpus | None]  # for training, validation and the test


def read_caption_sets(options: CaptionOptions, earlier_languages: Sequence[str]) -> CaptionSets:
    refuse_missing(options)
    sources = (
        options.data if len(options.data) in (len(options.weight), len(options.lang)) else group_sources(options.data)
    )
    named = [*options.lang, *filter(None, [options.source_lang])]
    files = [CorpusFile(source, options, named, secondary=len(sources) > 1) for source in sources]
    options.require("the data has no pictures", any(file.has_pictures for file in files), "text_only")
    is_pairs = [file.has_pictures and not options.text_only for file in files]
    if any(is_pairs) and not all(is_pairs):
        raise InputError(
            f"{files[is_pairs.index(True)].name} has pictures, and {files[is_pairs.index(False)].name} has none. "
            "Add --text-only, or train on the text first and then on the pairs with --from."
        )
    if options.weight and len(options.weight) != len(files):
        raise InputError(f"Give a --weight for each of the {len(files)} sources, not {len(options.weight)} in all.")
    pairs = (
        read_training_sources(options, _of_one_language(files), need_text=True, streams=False) if all(is_pairs) else []
    )
    parts, val, test = _of_pairs(pairs, files, options) if pairs else _of_sentences(files, options)
    if empty := [part.name for part in parts if not part.examples]:
        raise InputError(f"All of {empty[0]} falls into the held-out part. Give --val, or a smaller --holdout.")
    train = joined(parts)
    languages, notes = list(dict.fromkeys([*train.languages, *earlier_languages])), list[str]()
    _check_languages(options, train, files, earlier_languages)

    def scored(source: Source, *splits: str) -> Corpus:
        file = CorpusFile(split_cap(source)[0], options, named, secondary=True)
        if file.has_pictures:
            dataset = read_part(source, options, *splits)
            if pairs:
                notes.extend(leaks(union(pairs).where(lambda row: row.picture.key in train.inputs), dataset))
            captions = [row.caption for row in dataset.samples]
            return Corpus.of_pairs(dataset, language_among(languages, file.name, captions))
        if pairs:
            raise InputError(f"{file.name} has no pictures, and a run on pairs is scored on pairs.")
        if file.columns:
            return most_inputs(file.sentences(languages, options.source_lang), split_cap(source)[1])
        own = file.sentences([], None)
        return most_inputs(
            _in_language(own, language_among(languages, file.name, list(own.inputs))), split_cap(source)[1]
        )

    vals = [scored(source, "val", "test") for source in options.val] or list(filter(None, [val]))
    test = test if options.test is None else scored(options.test, "test", "val")
    watch = [scored(source, "test", "val") for source in options.watch]
    for other in (*vals, *filter(None, [test])) if not pairs else ():
        seen = sum(example.sentence in train.inputs for example in other.examples)
        if seen > len(other.examples) / 10:
            notes.append(
                f"{seen:,} of the {len(other.examples):,} texts of {other.name} are also in the training data."
            )
    for note in notes:
        console.warn(note)
    notes += [ONE_SET_NOTE] * (test is None and bool(vals))
    proof = test or (vals[0] if vals else most_inputs(_one_language(train), _MOST_SCORED_OF_TRAINING))
    skipped = {one.name: one for one in (*parts, *vals, proof, *watch) if one.skipped}
    return Sets(parts, train, vals, proof, watch, bool(test or vals), notes, skipped)


def _of_one_language(files: Sequence[CorpusFile]) -> list[Source]:
    for file in (one for one in files if one.columns):
        raise InputError(
            f"{file.name} has pictures and a column for each language. Name the one to learn with --text-column, "
            "or learn them all without the pictures with --text-only."
        )
    return [file.source for file in files]


def language_among(known: Sequence[str], name: str, texts: Sequence[str]) -> str:
    """The language of a set that is scored: by the file's name, or else by its words."""
    named, is_english = language_of_file(name), seems_english(texts)
    fitting = [one for one in known if (one == "en") == is_english]
    if named is not None and named in known:
        return named
    if (len(known) == 1 and (named is None or known[0] == UNKNOWN_LANGUAGE)) or (named is None and len(fitting) == 1):
        return (fitting or known)[0]
    raise InputError(
        f"Cannot tell that {name} is in a language of the model ({', '.join(known)}). "
        f"Name the file like val.{known[-1]}.csv, or for `eval`, give --lang."
    )


def encoded_part(sets: CaptionSets, most: int | None) -> CaptionSets:
    train = most_inputs(sets.train, most)
    if train is sets.train:
        return sets
    note = f"{most:,} of the {len(sets.train.inputs):,} {train.unit}s were used; see --minutes and --most-encoded."
    sources = [source.where(lambda example: example.key in train.inputs) for source in sets.sources]
    if empty := [source.name for source in sources if not source.examples]:
        raise InputError(
            f"Nothing of {empty[0]} is among the {most:,} {train.unit}s that are encoded. Raise --most-encoded."
        )
    return replace(sets, sources=sources, train=joined(sources), notes=[*sets.notes, note])


def _own_languages(files: Sequence[CorpusFile], options: CaptionOptions) -> list[list[str]]:
    """What --lang says of each source."""
    if len(options.lang) > 1 and not all(file.columns for file in files):
        if len(options.lang) != len(files):
            raise InputError(f"Give one --lang, or one for each of the {len(files)} sources. Only a table has several.")
        return [[language] for language in options.lang]
    return [options.lang] * len(files)


def _of_pairs(wholes: list[Dataset], files: Sequence[CorpusFile], options: CaptionOptions) -> _Divided:
    languages = [
        named[0] if named else file.language([row.caption for row in whole.samples])
        for named, file, whole in zip(_own_languages(files, options), files, wholes, strict=True)
    ]
    division = divide(wholes, 0 if options.val else options.holdout, options.test is not None)

    def held_out(part: Dataset | None) -> Corpus | None:
        if part is None:
            return None
        every = joined(list(map(Corpus.of_pairs, wholes, languages)))
        return _one_language(every.where(lambda example: example.key in part.keys, part.name))

    parts = []
    for source, language in zip(division.sources, languages, strict=True):
        part = _first(Corpus.of_pairs(source, language), options) if source.samples else Corpus(source.name, [])
        share = None if options.image_share is None else max(2, round(options.image_share * len(part.inputs)))
        parts.append(most_inputs(part, share, f"share {options.seed}"))
    return parts, held_out(division.val), held_out(division.test)


def _of_sentences(files: Sequence[CorpusFile], options: CaptionOptions) -> _Divided:
    named = _own_languages(files, options)
    wholes = [file.sentences(languages, options.source_lang) for file, languages in zip(files, named, strict=True)]
    parts = [_first(own_sentences(whole, "train") or replace(whole, examples=[]), options) for whole in wholes]
    val, test = (own_sentences(joined(wholes), split) for split in ("val", "test"))
    val, test = (part and most_inputs(part, MOST_HELD_OUT) for part in (val, test))
    if options.val or options.holdout == 0:
        return parts, None, test
    if val is not None:
        options.require(f"{val.name} is used", False, "holdout")
        return parts, val, test
    val, own_test = hold_out(joined(parts), options.holdout, has_test=bool(test or options.test is not None))
    held = {key for part in (val, own_test) if part for key in part.inputs}
    return [part.where(lambda example: example.key not in held) for part in parts], val, test or own_test


def _check_languages(
    options: CaptionOptions, train: Corpus, files: Sequence[CorpusFile], earlier: Sequence[str]
) -> None:
    options.require("no source has a column for each language", any(file.columns for file in files), "source_lang")
    if missing := [language for language in options.lang if language not in train.languages]:
        raise InputError(f"{train.name} has no text in '{missing[0]}' (--lang).")
    if options.source_share is not None:
        is_mixed = any(len(one.texts) > 1 and (options.source_lang or "en") in one.texts for one in train.examples)
        options.require(f"no row has both {options.source_lang or 'en'} and another language", is_mixed, "source_share")
    if UNKNOWN_LANGUAGE in train.languages and UNKNOWN_LANGUAGE not in earlier:
        console.warn(
            f"The text does not seem to be English, so its language is called '{UNKNOWN_LANGUAGE}'. --lang names it."
        )


def _first(corpus: Corpus, options: CaptionOptions) -> Corpus:
    return replace(corpus, examples=corpus.examples[: options.sentences])


def _in_language(corpus: Corpus, language: str) -> Corpus:
    return replace(corpus, examples=[replace(one, texts={language: one.key}) for one in corpus.examples])


def _one_language(corpus: Corpus) -> Corpus:
    """Pictures are captioned in one language at a time."""
    return corpus.where(lambda example: corpus.languages[0] in example.texts or not corpus.has_pictures)
