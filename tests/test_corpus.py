"""Corpora as people save them."""

import gzip
import json

import pytest

from diptych import InputError
from diptych.methods.caption.config import CaptionOptions
from diptych.methods.caption.data import read_caption_splits
from diptych.methods.caption.scored_data import language_among

ENGLISH, GERMAN = ["A dog, running.", 'The "big" cat'], ["Ein Hund läuft mit dem Ball.", "Die große Katze"]


def read(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_caption_splits(CaptionOptions.parse({"data": path, "holdout": 0} | options), None)


def rows(sets):
    return [(example.read, dict(example.texts)) for example in sets.train.examples]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n".join(ENGLISH)),
        ("a.txt", ("\r\n\r\n".join(f" {text}\t" for text in ENGLISH) + "\r\n").encode("utf-16")),
        ("a.en.gz", gzip.compress("\r".join(ENGLISH).encode("utf-8-sig"), mtime=0)),
        ("a.csv", 'id,sentence\n1,"A dog, running."\n2,"The ""big"" cat"'),
        ("a.csv", 'to,text\nme,"A dog, running."\nyou,"The ""big"" cat"'),
        ("a.jsonl", "\n".join(json.dumps({"text": text}) for text in ENGLISH)),
    ],
)
def test_sentences(tmp_path, name, content):
    assert rows(read(tmp_path / name, content)) == [(text, {"en": text}) for text in ENGLISH]


@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
@pytest.mark.parametrize(
    "header", ["id\tde\ten", "is_test\tde\ten", "ts\tde\ten", "no\tDeutsch\tEnglish", "n\tcaption_DE\ten_text"]
)
def test_a_column_for_each_language(tmp_path, name, header):
    content = "\n".join([header, *(f"1\t{one}\t{other}" for one, other in zip(GERMAN, ENGLISH, strict=True))])
    expected = [(one, {"de": other, "en": one}) for one, other in zip(ENGLISH, GERMAN, strict=True)]
    assert rows(read(tmp_path / name, content)) == expected
    assert rows(read(tmp_path / name, content, source_lang="de", lang="en"))[0] == (GERMAN[0], {"en": ENGLISH[0]})


def test_gaps_are_named_and_any_column_can_be_a_language(tmp_path):
    sets = read(tmp_path / "a.csv", "en,gsw\na dog,en Hund\n,e Chatz\na cow,\n", lang="gsw")
    assert rows(sets) == [("a dog", {"gsw": "en Hund"})]
    assert [(one.source[-6:], one.reason) for one in sets.sources[0].skipped] == [
        ("line 3", "no text in en"),
        ("line 4", "no text in gsw"),
    ]


def test_a_plain_column_beside_a_translation_is_a_language_too(tmp_path):
    content = "caption,caption_de\na dog,ein Hund"
    assert rows(read(tmp_path / "a.csv", content)) == [("a dog", {"en": "a dog", "de": "ein Hund"})]
    assert rows(read(tmp_path / "a.csv", content, lang="de")) == [("a dog", {"de": "ein Hund"})]


def test_pairs_may_have_a_column_for_each_language(shapes, tmp_path):
    images = sorted((shapes / "images").iterdir())[:10]
    lines = ["image,en,de", *(f"{path},a disc {path.stem},eine Scheibe" for path in images)]
    sets = read(tmp_path / "a.csv", "\n".join(lines), holdout=0.2, test=tmp_path / "a.csv")
    assert [len(source.examples) for source in sets.sources] == [8, 8] and sets.train.languages == ["en", "de"]
    assert sets.val[0].languages == sets.test.languages == ["en"] and not sets.val[0].inputs.keys() & sets.train.inputs


def test_the_split_of_a_parallel_table(tmp_path):
    content = "en,de,split\na dog,ein Hund,train\na cow,eine Kuh,Train\na cat,ein Hund,test\na pig,ein Schwein,val"
    sets = read(tmp_path / "a.csv", content, test=tmp_path / "a.csv")
    assert (list(sets.train.inputs), list(sets.test.inputs)) == (["a dog", "a cow"], ["a cat"])


def test_the_language_of_plain_text(tmp_path, capsys):
    assert language_among(["de"], "val.csv", ENGLISH) == "de" and "looks English" in capsys.readouterr().err
    for name, options, language in (("a.txt", {}, "und"), ("a.de.txt", {}, "de"), ("a.txt", {"lang": "Dutch"}, "nl")):
        assert read(tmp_path / name, "\n".join(GERMAN), **options).train.languages == [language]
    assert (
        language_among(["en", "de"], "val.csv", GERMAN) == language_among(["en", "de", "fr"], "val.de.csv", []) == "de"
    )
    for known, name in ((["en", "de", "fr"], "val.csv"), (["en"], "val.de.csv")):
        with pytest.raises(InputError, match="Cannot tell"):
            language_among(known, name, GERMAN)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", "\n \n", {}, "has no sentence"),
        ("a.txt", "a\n" + "b" * 10_001, {}, "line 2 is over the limit"),
        ("a.txt", "a dog", {"lang": ["en", "de"]}, "Give one --lang"),
        ("a.txt", "a dog", {"text_only": True}, "--text-only would have no effect"),
        ("a.csv", "en,de\na,b", {"lang": "fr"}, "no 'fr' column"),
        ("a.csv", "de,German\na,b", {}, "two columns of one language"),
        ("a.csv", "left,right\na,b", {}, "has no captions"),
        ("a.txt", "A dog.\tEin Hund.\nA cat.\tEine Katze.", {}, "no header"),
        ("a.txt", "a dog", {"group": "x"}, "--group would have no effect"),
        ("a.jsonl", '{"en": ["a", "b"], "de": ["c"]}', {}, "different lengths"),
    ],
)
def test_bad_corpora(tmp_path, name, content, options, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content, **options)


def test_held_out_sentences_are_never_trained_on_whatever_the_order(tmp_path):
    lines = [f"{number // 4}.jpg,sentence {number % 190}" for number in range(200)]
    first, second = (
        read(tmp_path / "captions.txt", "\n".join(["image,caption", *own]), holdout=None, text_only=True)
        for own in (lines, lines[::-1])
    )
    train, val, test = (set(part.inputs) for part in (first.train, first.val[0], first.test))
    assert len(train) + len(val) + len(test) == len(train | val | test) == 190
    assert (val, test) == (set(second.val[0].inputs), set(second.test.inputs)) and len(val) >= 16
