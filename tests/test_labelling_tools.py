"""Folders and the exports of labelling tools, from their top folder."""

import json

import pandas
import pytest

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.data.config import DataOptions, StoreOptions
from diptych.data.questions.reading import Stores, read_fusion_dataset
from diptych.data.questions.region_stores import CountRule
from diptych.data.reading import read_dataset
from tests.pictures import noise, write_table

BOX = "0.5 0.5 0.25 0.25"


def lay_out(folder, files):
    """An image for each None, and JSON for what is no text."""
    for number, (name, content) in enumerate(files.items()):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            noise(number).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


def rows_of(source, **options):
    samples = read_dataset(source, DataOptions(**options)).samples
    return sorted((row.image.location.stem, row.caption or row.label, *filter(None, [row.split])) for row in samples)


def unused_in(source):
    return {one["kind"]: one["sources"] for one in diptych.check(source)["unused"]}


@pytest.mark.parametrize(
    ("images", "labels", "names"),
    [
        ("{}", "{}", {"classes.txt": "disc\nno\n"}),
        ("images/{}", "labels/{}", {"classes.txt": "disc\nno\n", "notes.json": {}}),
        ("obj_train_data/{}", "obj_train_data/{}", {"obj.names": "disc\r\nno"}),
        ("images/{1}/{0}", "labels/{1}/{0}", {"data.yaml": "names:\n  0: disc\n  1: no"}),
        ("{1}/images/{0}", "{1}/labels/{0}", {"data.yaml": "nc: 2\nnames: ['disc', 'no']"}),
    ],
)
def test_yolo_gives_labels_and_never_captions(tmp_path, images, labels, names):
    files, objects = (
        dict(names),
        {"a": f"0 {BOX}\n1 {BOX}\n0 {BOX}", "b": f"1 {BOX} 0.1 1e-05", "c": "", "d": f"7 {BOX}"},
    )
    for name, text in objects.items():
        split = "valid" if name == "b" else "train"
        files |= {images.format(f"{name}.jpg", split): None, labels.format(f"{name}.txt", split): text}
    train, val = (["train"], ["val"]) if "{1}" in images else ([], [])
    assert rows_of(lay_out(tmp_path, files)) == [("a", "disc", *train), ("a", "no", *train), ("b", "no", *val)]
    result = diptych.check(tmp_path)
    assert [one["reason"] for one in result["skipped"]] == ["no label", "d.txt has the class 7, which has no name"]
    assert [name for kind in result["unused"] for name in kind["sources"]] == ["notes.json"] * ("notes.json" in names)


def test_yolo_without_names_asks_for_them(tmp_path):
    folder = lay_out(tmp_path / "set", {"a.jpg": None, "a.txt": f"1 {BOX}", "../classes.txt": "disc\nbar"})
    with pytest.raises(InputError, match=r"YOLO's.*--class-names"):
        rows_of(folder)
    assert rows_of(folder, class_names=tmp_path / "classes.txt") == [("a", "bar")]


def coco(name, label):
    categories = [{"id": 0, "name": "all"}, {"id": 1, "name": label}]
    annotations = [{"image_id": 0, "category_id": 1}]
    return {"categories": categories, "images": [{"id": 0, "file_name": name}], "annotations": annotations}


@pytest.mark.parametrize(
    ("table", "content"),
    [
        ("_annotations.coco.json", coco),
        ("_classes.csv", lambda name, label: f"filename, Unlabeled, other, {label}\n{name}, 0, 0, 1"),
        ("_annotations.csv", lambda name, label: f"filename,width,height,class,xmin\n{name},9,9,{label},0"),
    ],
)
def test_roboflow(tmp_path, table, content):
    files = {"README.roboflow.txt": "Exported"}
    for split, label in (("train", "red"), ("valid", "green"), ("test", "blue")):
        files |= {f"{split}/{label}_jpg.rf.0.jpg": None, f"{split}/{table}": content(f"{label}_jpg.rf.0.jpg", label)}
    assert [row[1:] for row in rows_of(lay_out(tmp_path, files))] == [
        ("blue", "test"),
        ("green", "val"),
        ("red", "train"),
    ]
    assert unused_in(tmp_path) == {".txt file": ["README.roboflow.txt"]}


def task(image, *values, **more):
    results = [{"value": value} for value in values]
    cancelled = {"result": [{"value": {"choices": ["wrong"]}}], "was_cancelled": True}
    return {"id": 1, "data": {"image": image}, "annotations": [{"result": results}, cancelled]} | more


BOXES = [{"x": 1, "rectanglelabels": ["green"]}, {"x": 2, "rectanglelabels": ["disc"]}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "p.json",
            [task("/data/local-files/?d=a%20b.jpg", {"choices": ["red"]}), task("/data/local-files/?d=c.jpg", *BOXES)],
        ),
        ("p.json", [task("images/a b.jpg", {"taxonomy": [["colour", "red"]]}), task("images/c.jpg", *BOXES)]),
        (
            "p.json",
            [{"image": "a b.jpg", "choice": "red"}, {"image": "c.jpg", "choice": {"choices": ["green", "disc"]}}],
        ),
        (
            "p.csv",
            "annotator,choice,image\n1,red,/data/local-files/?d=images/a%20b.jpg\n"
            '1,"{""choices"": [""green"", ""disc""]}",/data/local-files/?d=images/c.jpg',
        ),
    ],
)
def test_label_studio(tmp_path, name, content):
    lay_out(tmp_path, {"images/a b.jpg": None, "images/c.jpg": None, name: content})
    assert rows_of(tmp_path) == rows_of(tmp_path / name) == [("a b", "red"), ("c", "disc"), ("c", "green")]


TURNS = [("<image>\nWhat is shown?", "A red disc."), ("Is it large?", "no")]
LLAVA = [{"from": who, "value": text} for turn in TURNS for who, text in zip(("human", "gpt"), turn, strict=True)]
MESSAGES = [{"role": "system", "content": "Be brief."}]
MESSAGES += [{"role": {"human": "user", "gpt": "assistant"}[one["from"]], "content": one["value"]} for one in LLAVA]
IN_PARTS = [{"role": one["role"], "content": [{"type": "text", "text": one["content"]}]} for one in MESSAGES]
WITH_IMAGE = [*IN_PARTS[:1], {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.jpg"}}]}]


@pytest.mark.parametrize(
    ("name", "item"),
    [
        ("chat.json", {"id": "7", "image": "a.jpg", "conversations": LLAVA}),
        ("chat.jsonl", {"images": ["images/a.jpg"], "messages": MESSAGES}),
        ("chat.json", {"messages": [*WITH_IMAGE, *IN_PARTS[1:]]}),
        ("chat.parquet", {"images": ["a.jpg"], "messages": IN_PARTS}),
    ],
)
def test_conversations_give_questions_with_answers_or_captions(tmp_path, name, item):
    lay_out(tmp_path, {"images/a.jpg": None, name: item if name.endswith("l") else [item]})
    if name.endswith("parquet"):
        pandas.DataFrame([item]).to_parquet(tmp_path / name)
    assert rows_of(tmp_path) == [("a", "A red disc.")]
    samples = read_fusion_dataset(tmp_path, options := StoreOptions(), "vqa", Stores.of(options, CountRule())).samples
    assert [(one.caption, one.details.answers[0][0]) for one in samples] == [
        ("What is shown?", "a red disc."),
        ("Is it large?", "no"),
    ]


def test_an_unknown_speaker_is_not_passed_over(tmp_path):
    items = [
        {"image": "a.jpg", "conversations": [{"from": asker, "value": "What is it?"}, {"from": "gpt", "value": answer}]}
        for asker, answer in (("human", "A bar."), (" Human ", "A disc."), ("customer", "A ring."))
    ]
    result = diptych.check(lay_out(tmp_path, {"a.jpg": None, "chat.json": items}) / "chat.json")
    assert (
        result["samples"] == 2 and "Left out 1 of the conversations, since each has a speaker" in result["warnings"][0]
    )


def test_a_conversation_about_several_images_is_counted(tmp_path):
    items = [{"image": ["a.jpg"] * count, "conversations": LLAVA[:2]} for count in (1, 2)]
    result = diptych.check(lay_out(tmp_path, {"a.jpg": None, "chat.json": items}) / "chat.json")
    assert (result["samples"], result["warnings"]) == (
        1,
        ["Left out 1 of the conversations, since each is about several images."],
    )


def test_nested_class_folders(tmp_path, capsys):
    names = ["Fruit/Apple/Gala/a.png", "Fruit/Apple/Fuji/b.png", "Fruit/Kiwi/c.png", "Milk/d.png"]
    folder = lay_out(tmp_path / "shop", dict.fromkeys(names))
    assert [label for _, label in rows_of(folder)] == ["Gala", "Fuji", "Kiwi", "Milk"]
    assert "read as 4 classes. --label-level 1 gives 2, 2 gives 3, 3 gives 4" in capsys.readouterr().err
    assert [label for _, label in rows_of(folder, label_level=2)] == ["Apple", "Apple", "Kiwi", "Milk"]
    with pytest.raises(InputError, match="at most 3"):
        rows_of(folder, label_level=4)
    years = lay_out(tmp_path / "pets", {f"{pet}/{year}/{pet}.png": None for pet in ("cat", "dog") for year in (1, 2)})
    assert {label for _, label in rows_of(years)} == {"cat", "dog"}
    moved = ["train/Veg/Cap/a.png", "test/Veg/Mushroom/Cap/b.png", "test/Veg/Leek/c.png"]
    assert [row[1] for row in rows_of(lay_out(tmp_path / "splits", dict.fromkeys(moved)))] == ["Cap", "Cap", "Leek"]


@pytest.mark.parametrize(
    ("suffix", "content", "is_caption"),
    [
        (".caption", "kite", True),
        (".jpg.md", "A red kite, high above a field.", True),
        (".en", "一只红色的风筝", True),
        (".json", {"caption": "a red kite", "width": 3}, True),
        (".json", {"title": "a.jpg", "views": 3}, False),
        (".txt", {"shapes": []}, False),
        (".txt", "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12", False),
        (".txt", "0.73", False),
        (".xmp", "<?xpacket?>\n<x:xmpmeta>a red kite</x:xmpmeta>", False),
        (".md5", "9e107d9d372bb6826bd81d3542a419d6  a.jpg", False),
        (".pp3", "[General]\nRank=0", False),
        (".yaml", "camera: some maker", False),
    ],
)
def test_a_side_file_is_a_caption_or_is_counted(tmp_path, suffix, content, is_caption):
    lay_out(tmp_path, {"a.jpg": None, f"a{suffix}": content})
    result = diptych.check(tmp_path)
    assert (result["captions"], [one["sources"] for one in result["unused"]]) == (
        (1, []) if is_caption else (0, [[f"a{suffix}"]])
    )


def test_every_file_is_used_or_counted_in_every_command(trained, tmp_path, capsys):
    files = {f"{number}.png": None for number in range(4)} | {"metadata.csv": "file_name,text\n0.png,a\n1.png,b"}
    folder = lay_out(tmp_path / "set", files | {"clip.mov": "", "a.xyz": "", "deep/b.XYZ": "", ".DS_Store": ""})
    expected = {"image": ["2.png", "3.png"], "video": ["clip.mov"], ".xyz file": ["a.xyz", "deep/b.XYZ"]}
    assert unused_in(folder) == expected
    assert len(diptych.index(trained["model"], folder, out=tmp_path / "index")["unused"]) == 3
    assert main(["embed", trained["model"], str(folder), "--out", str(tmp_path / "a.npy")]) == 0
    assert capsys.readouterr().err.count("2 images (2.png, ...), 1 video (clip.mov), 2 .xyz files") == 2


@pytest.mark.parametrize(
    ("header", "cells", "flag"),
    [
        ("text", ["0.5 0.5 0.1 0.1", "0.2 0.1 0.3 0.3", "17"], "text_column"),
        ("description", ['{"w": 1}', '{"w": 2}', "a cat"], "text_column"),
        ("label", ["cat", "dog", '{"w": 1}'], "label_column"),
        ("label", ["[0, 1]", "[1, 0]", "[0, 1]"], "label_column"),
        ("label", ["0.53", "0.71", "0.12"], "label_column"),
    ],
)
def test_numbers_and_json_become_texts_only_when_asked_for(tmp_path, header, cells, flag):
    lay_out(tmp_path, {"a.png": None})
    table = write_table(tmp_path / "t.csv", [("a.png", cell) for cell in cells], ("image", header))
    with pytest.raises(InputError, match=f"pass --{flag.replace('_', '-')} '{header}'"):
        rows_of(table)
    assert [text for _, text in rows_of(table, **{flag: header})] == sorted(cells)


def test_advice_never_points_training_at_held_out_rows(tmp_path):
    files = {"images/a.png": None, "a_test.csv": "image,label\na.png,x", "val.csv": "image,label\na.png,x"}
    with pytest.raises(InputError, match=r"has no captions or labels\. Put a \.txt"):
        rows_of(lay_out(tmp_path, files | {"about.json": {"tool": "x"}}))
    with pytest.raises(InputError, match=r"pass that: .*train\.csv"):
        rows_of(lay_out(tmp_path, dict.fromkeys(("train.csv", "all.csv"), "image,label\na.png,x")))


@pytest.mark.parametrize(
    ("pattern", "loose"),
    [("{split}/{name}", ["cover.png"]), ("seg_{split}/{name}", []), ("{split}2017/{name}", []), ("{name}/{split}", [])],
)
def test_folders_of_splits_are_never_classes(tmp_path, pattern, loose):
    rows = [(f"{name}-{split}", name, split) for name in ("cat", "dog") for split in ("test", "train")]
    files = [f"{pattern.format(split=split, name=name)}/{stem}.png" for stem, name, split in rows]
    assert rows_of(lay_out(tmp_path, dict.fromkeys(files + loose))) == rows


@pytest.mark.parametrize("classes", [["cap", "label"], ["text", "logo"], ["crack"]])
def test_roboflows_classes_may_have_any_name(tmp_path, classes):
    table = f"filename, {', '.join(classes)}\na.png, 1{', 0' * (len(classes) - 1)}\n"
    assert rows_of(lay_out(tmp_path, {"a.png": None, "_classes.csv": table})) == [("a", classes[0])]


def test_records_are_no_captions_however_they_are_printed(tmp_path):
    lay_out(tmp_path, {"a.png": None, "a.txt": '{"x": 1}\n{"x": 2}', "b.png": None, "c.png": None})
    with pytest.raises(InputError, match="no captions"):
        rows_of(tmp_path)
    rows = ["a.png,{'text': 'x'}", "b.png,a dog", "c.png,a cat"]
    lay_out(tmp_path, {"t.csv": "\n".join(["image,caption", *rows])})
    assert "JSON in place of 1 caption" in diptych.check(tmp_path / "t.csv")["warnings"][0]
