"""The splits of a caption run. Each is sentences alone, or images with captions in one language."""

from collections.abc import Sequence
from dataclasses import replace

from diptych import console
from diptych.data.dataset import Dataset
from diptych.data.reading import read_dataset
from diptych.data.sources.names import Source, group_sources, split_cap
from diptych.data.splits.corpus_holdout import MOST_HELD_OUT, hold_out, most_inputs, named_corpus_split
from diptych.data.splits.holdout import SPLIT_VERSION, refuse_held_out_sources
from diptych.data.splits.seen import Traces
from diptych.data.text.corpus import Corpus, joined
from diptych.data.text.corpus_files import UNKNOWN_LANGUAGE, CorpusFile
from diptych.errors import InputError
from diptych.methods.caption.config import CaptionOptions
from diptych.methods.caption.model import CaptionParts
from diptych.methods.caption.scored_data import checked_language, read_scored, seen_notes
from diptych.training.splits import (
    TRAINING_ROWS_SCORED,
    Splits,
    choosing,
    divide,
    inherited_by,
    read_training_source,
    refuse_missing,
)

_IMAGES_FOR_THE_MEAN = 1000
_FEWEST_FOR_THE_MEAN = 50
CaptionSplits = Splits[Corpus]
_Divided = tuple[list[Corpus], Corpus | None, Corpus | None]  # for training, validation and the test


def read_caption_splits(options: CaptionOptions, earlier: CaptionParts | None) -> CaptionSplits:
    refuse_missing(options)
    sources = (
        options.data if len(options.data) in (len(options.weight), len(options.lang)) else group_sources(options.data)
    )
    named = [*options.lang, *filter(None, [options.source_lang])]
    files = [CorpusFile(source, options, named, secondary=len(sources) > 1) for source in sources]
    options.require("the data has no images", any(file.has_images for file in files), "text_only")
    is_pairs = [file.has_images and not options.text_only for file in files]
    if any(is_pairs) and not all(is_pairs):
        raise InputError(
            f"{files[is_pairs.index(True)].name} has images, and {files[is_pairs.index(False)].name} has none. "
            "Add --text-only, or train on the text first and then on the pairs with --from."
        )
    if not (options.val or options.watch or options.test is not None or options.pictures is not None):
        for_tables = "image_column", "text_column", "group", "images", "sheet"
        options.require("the data is no table", not all(file.is_lines for file in files), *for_tables)
    parts, val, test = _of_pairs(files, options) if all(is_pairs) else _of_sentences(files, options)
    options.check_weights(len(parts))
    if empty := [part.name for part in parts if not part.examples]:
        raise InputError(f"All of {empty[0]} falls into the held-out part. Give --val, or a smaller --holdout.")
    train = joined(parts)
    known = earlier.decoder.config.languages if earlier else ()
    languages = list(dict.fromkeys([*train.languages, *known]))
    _check_languages(options, train, files, known)

    def scored(source: Source, *splits: str) -> Corpus:
        part = read_scored(source, options, languages, *splits)
        if train.has_images and not part.has_images:
            raise InputError(f"{part.name} has no images, and a run on pairs is scored on pairs.")
        return part

    vals = [scored(source, "val", "test") for source in options.val] or list(filter(None, [val]))
    test = test if options.test is None else scored(options.test, "test", "val")
    watch = [scored(source, "test", "val") for source in options.watch]
    inherited, notes = inherited_by(options)
    read = inherited.trained if train.has_images else inherited.trained | Traces.of(train.examples, None)
    for note in (note for part in (*vals, *filter(None, [test])) for note in seen_notes(part, read)):
        console.warn(note)
        notes.append(note)
    reported = test or (vals[0] if vals else most_inputs(_one_language(train), TRAINING_ROWS_SCORED))
    skipped = {corpus.name: corpus for corpus in (*parts, *vals, reported, *watch) if corpus.skipped}
    return Splits(
        parts, train, choosing(vals, reported, options), reported, watch, notes, skipped, inherited, options.group
    )


def encoded_part(splits: CaptionSplits, most: int | None) -> CaptionSplits:
    train = most_inputs(splits.train, most)
    if train is splits.train:
        return splits
    note = f"{most:,} of the {len(splits.train.inputs):,} {train.unit}s were used; see --minutes and --max-encoded."
    sources = [source.where(lambda example: example.key in train.inputs) for source in splits.sources]
    if empty := [source.name for source in sources if not source.examples]:
        raise InputError(
            f"Nothing of {empty[0]} is among the {most:,} {train.unit}s that are encoded. Raise --max-encoded."
        )
    return replace(splits, sources=sources, train=joined(sources), notes=[*splits.notes, note])


def _source_languages(files: Sequence[CorpusFile], options: CaptionOptions) -> list[list[str]]:
    """What --lang says of each source."""
    if len(options.lang) > 1 and not all(file.columns for file in files):
        if len(options.lang) != len(files) or any(file.columns for file in files):
            raise InputError(
                "Give one --lang, or one for each source if each has one language. Beside a table of several, "
                "leave it out, and name the other files like text.de.txt."
            )
        return [[language] for language in options.lang]
    return [options.lang] * len(files)


def _of_pairs(files: Sequence[CorpusFile], options: CaptionOptions) -> _Divided:
    """Each language of a table is a source."""
    datasets = []
    languages = []
    is_one_of_many = len(files) > 1
    for file, named in zip(files, _source_languages(files, options), strict=True):
        for column in list[str | None](file.chosen_columns(named)) or [None]:
            dataset = read_training_source(file.source, file.options_for(column), True, is_one_of_many, streams=False)
            datasets.append(replace(dataset, name=f"{dataset.name} ({column})") if len(file.columns) > 1 else dataset)
            languages.append(column or _plain_language(file, named, dataset.captions))
    division = divide(datasets, 0 if options.val else options.holdout, options.test is not None, options.split_version)

    def held_out(part: Dataset | None) -> Corpus | None:
        if part is None:
            return None
        every = joined(list(map(Corpus.of_pairs, datasets, languages)))
        return _one_language(every.where(lambda example: example.key in part.keys, part.name))

    parts = []
    for source, language in zip(division.sources, languages, strict=True):
        part = _first(Corpus.of_pairs(source, language), options) if source.samples else Corpus(source.name, [])
        image_count = None if options.image_share is None else max(2, round(options.image_share * len(part.inputs)))
        parts.append(most_inputs(part, image_count, f"share {options.seed}"))
    return parts, held_out(division.val), held_out(division.test)


def _of_sentences(files: Sequence[CorpusFile], options: CaptionOptions) -> _Divided:
    named = _source_languages(files, options)
    corpora = [
        file.sentences(languages, options.source_lang, options.sentences)
        for file, languages in zip(files, named, strict=True)
    ]
    for file, languages, corpus in zip(files, named, corpora, strict=True):
        if not file.columns:
            _plain_language(file, languages, list(corpus.inputs))
    if options.split_version != 1:
        refuse_held_out_sources({corpus.name: {example.split for example in corpus.examples} for corpus in corpora})
    parts = [_first(named_corpus_split(corpus, "train") or replace(corpus, examples=[]), options) for corpus in corpora]
    val, test = (named_corpus_split(joined(corpora), split) for split in ("val", "test"))
    val, test = (part and most_inputs(part, MOST_HELD_OUT) for part in (val, test))
    if options.val or options.holdout == 0:
        return parts, None, test
    if val is not None:
        options.require(f"{val.name} is used", False, "holdout")
        return parts, val, test
    has_test = bool(test or options.test is not None)
    val, held_out_test = hold_out(joined(parts), options.holdout, has_test, options.split_version or SPLIT_VERSION)
    held = {key for part in (val, held_out_test) if part for key in part.inputs}
    return [part.where(lambda example: example.key not in held) for part in parts], val, test or held_out_test


def _check_languages(
    options: CaptionOptions, train: Corpus, files: Sequence[CorpusFile], earlier: Sequence[str]
) -> None:
    options.require("no source has a column for each language", any(file.columns for file in files), "source_lang")
    if missing := [language for language in options.lang if language not in train.languages]:
        raise InputError(f"{train.name} has no text in '{missing[0]}' (--lang).")
    if options.source_share is not None:
        is_mixed = any(
            len(example.texts) > 1 and (options.source_lang or "en") in example.texts for example in train.examples
        )
        options.require(f"no row has both {options.source_lang or 'en'} and another language", is_mixed, "source_share")
    if UNKNOWN_LANGUAGE in train.languages and UNKNOWN_LANGUAGE not in earlier:
        console.warn(
            f"The text does not seem to be English, so its language is called '{UNKNOWN_LANGUAGE}'. --lang names it."
        )


def _first(corpus: Corpus, options: CaptionOptions) -> Corpus:
    return replace(corpus, examples=corpus.examples[: options.sentences])


def _plain_language(file: CorpusFile, named: Sequence[str], texts: Sequence[str]) -> str:
    return checked_language(named[0] if named else file.language(texts), file.name, texts)


def _one_language(corpus: Corpus) -> Corpus:
    """Images are captioned in one language at a time."""
    return corpus.where(lambda example: corpus.languages[0] in example.texts or not corpus.has_images)


def plain_images(options: CaptionOptions) -> Dataset:
    if options.pictures is None:
        return Dataset("", [])
    source, cap = split_cap(options.pictures)
    dataset = read_dataset(
        source, options, need_text=False, secondary=True, streams=True, most_rows=10 * (cap or _IMAGES_FOR_THE_MEAN)
    )
    if len(dataset.images) < _FEWEST_FOR_THE_MEAN:
        console.warn(
            f"The mean of {console.counted(len(dataset.images), 'image')} is rough. Give --pictures a few hundred."
        )
    return dataset.capped(cap or _IMAGES_FOR_THE_MEAN)
