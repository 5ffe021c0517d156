"""Text in any encoding, and cells as they are written."""

import csv
import gzip
import io

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.data.config import DataOptions
from diptych.data.reading import read_dataset
from diptych.data.sources.listing import list_rows
from diptych.data.text import files as text_files
from diptych.data.text.corpus_files import CorpusFile
from diptych.methods.ground.decision_files import read_decisions
from tests.pictures import write_noise_pairs

CAPTIONS = {
    "cp1250": ["mały żółw na plaży", "łódź na jeziorze o świcie", "mężczyzna jedzie na rowerze"],
    "cp1251": ["Собака бежит по траве", "Красный цветок в саду", "Дети играют в парке"],
    "cp1252": ["« Un café » à Paris", "“café”…", "un chat sur la fenêtre"],
    "cp1254": ["kırmızı şapkalı çocuk", "ağacın altında bir köpek", "dağda güneş doğuyor"],
    "cp932": ["猫が窓の上で寝ている", "赤い花が咲いている", "子供が公園で遊ぶ"],
    "gb18030": ["一只猫在窗台上睡觉", "红色的花朵", "孩子们在公园里玩"],
}


def write(folder, captions, encoding, name="t.csv"):
    write_noise_pairs(folder, 3).unlink()
    text = "image,caption\n" + "".join(f"{number % 3}.png,{caption}\n" for number, caption in enumerate(captions))
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


@pytest.mark.parametrize("encoding", CAPTIONS)
def test_a_code_page_is_read_and_shown(tmp_path, capsys, encoding):
    table = write(tmp_path, CAPTIONS[encoding], encoding)
    assert read_dataset(table, DataOptions()).captions == CAPTIONS[encoding]
    assert f"as {encoding}: '0.png,{CAPTIONS[encoding][0]}'" in capsys.readouterr().err


def test_every_command_shows_the_guess_once(trained, tmp_path, capsys):
    table, model = str(write(tmp_path, CAPTIONS["cp1250"], "cp1250")), trained["model"]
    for command in (
        ["check", table],
        ["embed", model, table, "--text", "--out", str(tmp_path / "texts.npy")],
        ["index", model, table, "--out", str(tmp_path / "index")],
        ["train", "caption", table, "--text-only", "--encoder", model, "--holdout", "0", "--steps", "1", "--dry-run"],
    ):
        assert main(command) == 0
        assert "".join(capsys.readouterr()).count("as cp1250: '0.png,mały żółw") == 1


def test_the_whole_file_decides_and_unicode_goes_without_a_word(tmp_path, capsys):
    captions = ["plain words"] * 30_000 + CAPTIONS["cp1251"]
    for encoding in ("utf-8", "cp1251"):
        table = write(tmp_path, captions, encoding)
        table.write_bytes(gzip.compress(table.read_bytes()))
        assert read_dataset(table, DataOptions()).captions == captions
        assert bool(capsys.readouterr().err) == (encoding != "utf-8")


def test_a_named_encoding_is_obeyed_and_leaves_other_unicode_files_alone(tmp_path):
    table, other = write(tmp_path, ["Bär"], "cp850"), write(tmp_path, ["Bär"], "utf-8", "val.csv")
    assert read_dataset(table, named := DataOptions(encoding="IBM850")).captions == ["Bär"]
    assert [read_dataset(one, named, secondary=True).captions for one in (table, other)] == [["Bär"], ["Bär"]]
    for encoding, message in (("utf-8", "line 2 is not valid utf-8"), ("hex", "no known encoding"), ("?", "no known")):
        with pytest.raises(InputError, match=message):
            diptych.check(table, encoding=encoding)


def test_short_side_files_are_judged_together(tmp_path, capsys):
    write_noise_pairs(tmp_path, 4).unlink()
    captions = [*CAPTIONS["cp1250"][:2], "żółw", "już"]
    for number, caption in enumerate(captions):
        (tmp_path / f"{number}.txt").write_text(caption, encoding="cp1250" if number < 3 else "utf-16")
    assert read_dataset(tmp_path, DataOptions()).captions == captions
    assert "0.txt and 2 more as cp1250" in capsys.readouterr().err


def test_a_file_that_unpacks_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 1000)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a" * 1001))
    with pytest.raises(InputError, match="over the limit"):
        diptych.check(tmp_path / "t.csv.gz")
    monkeypatch.setattr("diptych.data.tables.json_files.MAX_DOCUMENT_CHARACTERS", 500)
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(b'{"images": [' + b" " * 600 + b"]}"))
    with pytest.raises(InputError, match="for one JSON object"):
        diptych.check(tmp_path / "t.json.gz")


@given(
    captions=st.lists(
        st.lists(st.sampled_from(["cat", "1.png", "Source: a.jpg", *" ,;\t\n\"'"]), min_size=1).map("".join), min_size=1
    ),
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_valid_csv_and_tsv_are_read_as_written(tmp_path_factory, captions, separator, quoting):
    assume(separator != "\t" or not any("\t" in one and "\n" in one for one in captions))
    text, path = io.StringIO(), tmp_path_factory.mktemp("table") / "t.txt"
    rows = [("image", "caption"), *(("0.png", one) for one in captions)]
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(rows)
    path.write_bytes(text.getvalue().encode())
    assert [row.caption for row in list_rows(path, DataOptions())[0].rows] == [one.strip() for one in captions]


def test_stray_quotes_never_merge_rows_in_silence(tmp_path):
    (corpus := tmp_path / "t.tsv").write_text('en\tde\n"I am tired.\tMüde.\nA dog.\tEin Hund.\nGo home."\tHeim.\n')
    with pytest.raises(InputError, match="line 2 opens a quote"):
        CorpusFile(corpus, DataOptions(), [], False).sentences([], None)
    result = diptych.check(write(tmp_path, ['"a cat', 'a nail of 6"'], "utf-8"))
    assert result["samples"] == 1 and "line 2 has a quoted cell whose lines look like rows" in result["warnings"][0]


def test_decisions_go_by_majority(tmp_path, capsys):
    votes = ["ret,gen,gen,same,gen", "ret,ret,ret,ret,same", "same", "ret,gen,same,same,same", "ret,gen", "gen", "ret"]
    lines = [f'the word "{number}"\tAbstract\t{own}' for number, own in enumerate(votes)]
    (tmp_path / "t.tsv").write_text("\n".join(["Prompt\tCategory\tDecisions", *lines]))
    expected = [(f'the word "{number}"', retrieves) for number, retrieves in ((0, 0), (1, 1), (5, 0), (6, 1))]
    assert read_decisions(tmp_path / "t.tsv") == expected
    assert "Left out 3 prompts" in capsys.readouterr().err
