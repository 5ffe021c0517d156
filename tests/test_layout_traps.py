"""Layouts that invite a silent misreading."""

import json

import openpyxl
import pandas
import pytest

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.data import reading
from diptych.data.config import DataOptions
from diptych.data.reading import read_dataset
from tests.pictures import noise, write_noise_pairs, write_table
from tests.runs import train
from tests.shards import members_of, write_shards, write_tar


def write_images(folder, names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        noise(number).save(folder / name)


def captions(path):
    return [sample.caption for sample in read_dataset(path, DataOptions()).samples]


@pytest.mark.parametrize("wrapper", ["", "archive/pets/"])
def test_split_folders_never_become_the_classes(tmp_path, wrapper):
    write_images(tmp_path, [f"{wrapper}{split}/{pet}/1.png" for split in ("train", "val") for pet in ("cat", "dog")])
    (tmp_path / wrapper / "annotations").mkdir()
    result = diptych.check(tmp_path)
    assert (result["labels"], result["splits"]) == ({"cat": 2, "dog": 2}, {"train": 2, "val": 2})
    write_images(tmp_path, [f"{wrapper}unsorted/1.png"])
    with pytest.raises(InputError, match="but also 'unsorted'"):
        diptych.check(tmp_path)


def test_splits_in_the_names_of_files_are_followed_or_refused(tmp_path):
    write_images(tmp_path, ["pictures/0.png"])
    for folder, names in {"two": ["cats_train", "cats_test"], "three": ["train-0", "test-0", "unsupervised-0"]}.items():
        (tmp_path / folder).mkdir()
        for name in names:
            rows = {"image": [str(tmp_path / "pictures/0.png")], "caption": [name]}
            pandas.DataFrame(rows).to_parquet(tmp_path / folder / f"{name}.parquet")
    assert diptych.check(tmp_path / "two")["splits"] == {"train": 1, "test": 1}
    for name in ("flat/cc-train-0.tar", "flat/cc-validation-0.tar", "deep/train/0.tar", "deep/test/0.tar"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_tar(tmp_path / name, members_of(range(3)))
    for source in ("three", "flat", "deep", "deep/*/*.tar"):
        with pytest.raises(InputError, match="Name one split"):
            diptych.check(tmp_path / source)
    assert diptych.check(tmp_path / "flat/*train*")["samples"] == 3


def test_one_metadata_file_above_the_splits(tmp_path):
    write_images(tmp_path, names := ["train/0.png", "train/1.png", "test/0.png"])
    write_table(tmp_path / "metadata.csv", zip(names, "abc", strict=True))
    assert diptych.check(tmp_path)["splits"] == {"train": 2, "test": 1}


def test_a_stray_note_does_not_turn_classes_into_captions(tmp_path):
    write_images(tmp_path, [f"{pet}/{number}.png" for pet in ("cat", "dog") for number in range(3)])
    (tmp_path / "cat/0.txt").write_text("blurred\nretake")
    result = diptych.check(tmp_path)
    assert (result["labels"], result["captions"]) == ({"cat": 3, "dog": 3}, 0)
    assert "Only 1 of the 6 images" in result["warnings"][0]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("image,caption,,\n0.png,a cat,,\n", ["a cat"]),
        ("image,caption,caption_2,Caption 3\n0.png,one,,three\n", ["one", "three"]),
        ("text1,image,text2\none,0.png,two\n", ["one", "two"]),
        ('image,caption\n0.png,"' + json.dumps(["a 🐈", "b"]).replace('"', '""') + '"\n', ["a 🐈", "b"]),
        ("image,caption,,\n0.png,a cat, on a mat,\n", "4 cells under a header of 2"),
        ('caption\timage\n"a 5 inch nail\t0.png\na nail of 6"\t0.png\n', "could be one row or several"),
    ],
)
def test_captions_are_whole_or_the_table_is_refused(tmp_path, content, expected):
    write_images(tmp_path, ["0.png"])
    (tmp_path / "pairs.csv").write_text(content, encoding="utf-8")
    if isinstance(expected, list):
        assert captions(tmp_path / "pairs.csv") == expected
    else:
        with pytest.raises(InputError, match=expected):
            captions(tmp_path / "pairs.csv")


def test_a_line_break_in_a_workbook_still_parts_two_words(tmp_path):
    write_images(tmp_path, ["0.png"])
    book = openpyxl.Workbook()
    for row in (("image", "caption"), ("0.png", "one_x000D_two_x000D_\nthree")):
        book.active.append(row)
    book.save(tmp_path / "pairs.xlsx")
    assert captions(tmp_path / "pairs.xlsx") == ["one\ntwo\nthree"]


def test_packing_hides_no_leak_and_invents_no_copy(tmp_path):
    table = write_noise_pairs(tmp_path / "set", 3)
    write_table(table, [(f"{number % 3}.png", f"caption {number}") for number in range(6)])
    diptych.pack(table, out=tmp_path / "shards", size=16)
    result = diptych.check(tmp_path / "shards", val=table)
    assert (result["shared_with_val"], result["duplicate_images"], result["copies"]) == (3, 0, [])
    assert diptych.check(table, val=tmp_path / "shards")["shared_with_val"] == 3


def test_a_rewritten_shard_is_refused_on_resuming(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "HELD_SAMPLES", 10)
    shards = write_shards(tmp_path / "shards", [10, 10])
    train(shapes, tmp_path / "run", data=shards, steps=1)
    write_tar(shards / "01.tar", members_of(range(50, 60)))
    with pytest.raises(InputError, match="the training data has changed"):
        train(shapes, tmp_path / "run", data=shards, steps=2)


def test_check_says_where_the_captions_or_the_images_may_be(tmp_path, capsys):
    write_images(tmp_path, ["coco/train2017/0.png"])
    (tmp_path / "coco/annotations").mkdir()
    coco = {"images": [{"id": 1, "file_name": "0.png"}], "annotations": [{"image_id": 1, "caption": "a"}]}
    for name in ("captions_train2017", "instances_train2017", "captions_test2017"):
        (tmp_path / f"coco/annotations/{name}.json").write_text(json.dumps(coco))
    assert "captions_train2017.json" in diptych.check(tmp_path / "coco")["read_as"]
    write_table(tmp_path / "pairs.csv", [("gone.png", caption) for caption in "abc"])
    assert main(["check", str(tmp_path / "pairs.csv")]) == 2
    printed = capsys.readouterr()
    assert ("file not found (line 2), and 2 more rows" in printed.out, "--images" in printed.err) == (True, True)
