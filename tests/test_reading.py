"""Tables and folders as people save them."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import diptych
from diptych import InputError
from diptych.data.config import DataOptions
from diptych.data.reading import read_dataset
from diptych.data.sources.listing import list_rows
from diptych.data.text.class_names import read_class_names
from diptych.data.text.templates import LONG, SHORT, fill, resolve_templates
from tests.pictures import noise, write_noise_pairs, write_table

PAIRS = [("0.png", "a café, at night"), ("1.png", "NA"), ("2.png", "007")]
CLEAN = 'image,caption\n0.png,"a café, at night"\n1.png,NA\n2.png,007\n'
JSON_LINES = "\n".join(json.dumps({"file_name": image, "text": text}) for image, text in PAIRS)


@pytest.fixture
def folder(tmp_path):
    write_noise_pairs(tmp_path, 3)
    return tmp_path


def read(folder, content, name="table.csv", **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_dataset(folder / name, DataOptions(**options))


def pairs_of(dataset):
    return [(sample.image.location.name, sample.caption) for sample in dataset.samples]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32", "windows-1252")),
        "image;caption\n0.png;a café, at night\n1.png;NA\n2.png;007",
        "sep=;\nImage;Caption;\n0.png;a café, at night;\n;;\n1.png;NA;\n2.png;007;\n",
        "File Name\tDescription\n0.png\ta café, at night\n1.png\tNA\n2.png\t007\n",
        "My images, 2026\n\n" + CLEAN + "\n\n",
        'id, caption , image\n1, "a cafe\u0301, at night", .\\0.png\n2, NA ,1.png \n3,007,./2.png',
        CLEAN.replace("2.png", "image,caption\n2.png"),
        JSON_LINES,
        "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    ],
)
def test_every_spelling_reads_the_same(folder, content):
    dataset = read(folder, content)
    assert (pairs_of(dataset), dataset.skipped) == (PAIRS, [])


@given(
    captions=st.lists(st.text("ab ,;|\"'\t\n\\é{}", min_size=1).filter(str.strip), min_size=1, max_size=5),
    separator=st.sampled_from(",;|"),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, captions, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("image", "caption"), *(("0.png", one) for one in captions)])
    path = tmp_path_factory.mktemp("table") / "t.csv"
    path.write_bytes(text.getvalue().encode())
    assert [row.caption for row in list_rows(path, DataOptions())[0].rows] == [one.strip() for one in captions]


def test_unescaped_quotes_in_a_tsv_are_text(folder):
    dataset = read(folder, 'image\tcaption\n0.png\t"Stop sign\n1.png\ta ruler of 12"\n2.png\t"Hi" he says\n')
    assert [caption for _, caption in pairs_of(dataset)] == ['"Stop sign', 'a ruler of 12"', '"Hi" he says']


def test_json_lines_hold_lists_and_numbers(folder):
    dataset = read(folder, '{"image": "0.png", "caption": ["one", "two"], "label": 1.10}', "t.jsonl")
    assert [(sample.caption, sample.label) for sample in dataset.samples] == [("one", "1.10"), ("two", "1.10")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("image,caption\n", "only a header"),
        ("pic,words\n0.png,a cat", "columns are: 'pic', 'words'.*--image-column"),
        ("image,words\n0.png,a cat", "no captions or labels.*--text-column"),
        ("image,title,description\n0.png,a,b", "several possible text columns"),
        ("image,caption,caption\n0.png,a,b", "Rename one"),
        ("image,caption\n0.png,a cat, asleep", "line 2: 3 cells"),
        ('image,caption\n0.png,"a cat\n1.png,a dog\n', "line 2"),
        ('image\tcaption\n0.png\t"a cat\n1.png\ta dog"\n', "line 2 opens a quote that closes on a later line"),
        ('image\tcaption\n0.png\t"a cat\n\n1.png\n2.png\ta dog"\n', "line 2 opens a quote"),
        ('image\tcaption\n0.png\t"a ""b"" c"\n1.png\t"Hi" he says\n', "quotes in line 2, but not in line 3"),
        ("image,caption\n0.png," + "x" * 200_000, "100,000 characters"),
        ("image,caption\n0.png,un café\n".encode() + b"1.png,un th\xe9 vert", "mixes UTF-8 .*1.png,un th"),
        ("image,caption\nelsewhere/0.png,a cat", "--images"),
        ("url,caption\nhttps://example.org/0.png,a cat", "img2dataset"),
        ('{"image": "0.png", "caption": "a"}\n{"image": ', "line 2 is not valid JSON"),
        ('{"image": "0.png", "caption": ' + "[" * 100_000, "nested too deeply"),
        ('{"image": "0.png", "caption": {"en": "a"}}', "nested value"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_tables_name_the_cause(folder, content, message):
    with pytest.raises(InputError, match=message):
        read(folder, content)


def test_columns_and_the_image_folder_can_be_named(folder):
    (folder / "tables").mkdir()
    dataset = read(
        folder, "pic,words\n0.png,a cat", "tables/t.csv", image_column="pic", text_column="Words", images=folder
    )
    assert pairs_of(dataset) == [("0.png", "a cat")]
    with pytest.raises(InputError, match="Did you mean 'words'"):
        read(folder, "pic,words\n0.png,a cat", text_column="word")


def test_a_broken_file_is_named_and_shifts_no_row(folder, capsys):
    (folder / "broken.png").write_bytes((folder / "0.png").read_bytes()[:200])
    rows = [
        ("0.png", "zero"),
        ("broken.png", "x"),
        ("1.png", "one"),
        ("gone.png", "y"),
        ("2.png", ""),
        ("2.png", "two"),
    ]
    dataset = read_dataset(write_table(folder / "t.csv", rows), DataOptions())
    assert pairs_of(dataset) == [("0.png", "zero"), ("1.png", "one"), ("2.png", "two")]
    assert [entry.source for entry in dataset.skipped] == ["broken.png", "gone.png", "2.png"]
    assert "skipped 3 rows" in (printed := capsys.readouterr().err)
    assert "gone.png: file not found (line 5)" in printed
    checked = diptych.check(folder / "t.csv", val=folder / "pairs.csv")
    assert (checked["samples"], checked["images"], len(checked["skipped"]), checked["shared_with_val"]) == (3, 3, 3, 3)


def test_class_folders_with_names_from_a_file(tmp_path):
    for number, name in enumerate(["n01/a.png", "n02/a.png", "n02/deeper/b.PNG", "n02/._a.png", "__MACOSX/n01/a.png"]):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        noise(number).save(tmp_path / "set" / name, "PNG")
    (tmp_path / "set/n02/loop").symlink_to(tmp_path / "set")
    (tmp_path / "names.txt").write_text("n01 tench, Tinca tinca\nn02 great white shark\nn03 hen\n")
    dataset = read_dataset(tmp_path / "set", DataOptions(class_names=tmp_path / "names.txt"))
    assert [sample.label for sample in dataset.samples] == ["tench", "great white shark", "great white shark"]
    assert dataset.classes == ["tench", "great white shark", "hen"]


def test_labels_that_differ_only_in_spelling_get_a_warning(folder, capsys):
    assert read(folder, "image,label\n0.png,sea_lion\n1.png,Sea lion.\n2.png,cat").classes == [
        "Sea lion.",
        "cat",
        "sea_lion",
    ]
    assert "'Sea lion.' and 'sea_lion' count as two classes" in capsys.readouterr().err


def test_captions_in_side_files(folder):
    (folder / "0.txt").write_text("first\r\nsecond\r\n")
    (folder / "1.txt").write_text("other", encoding="utf-16")
    dataset = read_dataset(folder, DataOptions())
    assert pairs_of(dataset) == [("0.png", "first"), ("0.png", "second"), ("1.png", "other")]
    assert [(entry.source, entry.reason) for entry in dataset.skipped] == [("2.png", "no caption")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("n.txt", "0 tench\n1 sea lion"),
        ("n.txt", "tench\nsea lion"),
        ("n.tsv", "0\ttench, Tinca tinca\n1\tsea lion"),
        ("n.csv", 'id,name\n0,"tench, Tinca tinca"\n1,sea lion'),
        ("n.csv", "sep=;\nOur classes\n\nClass name;ID\ntench;0\nsea lion;1"),
        ("n.txt", "0:\u00a0tench\n1\u00a0sea lion"),
        ("n.json", '["tench", "sea lion"]'),
        ("n.json", '{"0": "tench", "1": "sea lion"}'),
    ],
)
def test_class_name_files(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_class_names(tmp_path / name, {"0", "1"}) == {"0": "tench", "1": "sea lion"}
    with pytest.raises(InputError, match="no name for the label '7'"):
        read_class_names(tmp_path / name, {"0", "7"})


def test_templates(tmp_path):
    (tmp_path / "own.txt").write_text("an aerial view of {}\n\n{} from {above}\n")
    own = resolve_templates(str(tmp_path / "own.txt"))
    assert [fill(template, "sea_port {0}") for template in own] == [
        "an aerial view of sea port {0}",
        "sea port {0} from {above}",
    ]
    assert resolve_templates(["short", "my {}"]) == [*SHORT, "my {}"]
    assert len(set(LONG)) == len(LONG) > len(SHORT)
    with pytest.raises(InputError, match="a sentence with"):
        resolve_templates("no placeholder")


def test_a_second_table_uses_its_own_images_and_says_which_column(folder, capsys):
    table = write_noise_pairs(folder / "other", 2)
    dataset = read_dataset(table, DataOptions(images=folder, text_column="caption_de"), secondary=True)
    assert dataset.samples[0].image.location == folder / "other/0.png"
    assert "no column 'caption_de', so its 'caption' is used" in capsys.readouterr().err


def test_the_folders_of_a_split_are_no_classes(tmp_path):
    for number, name in enumerate(["train/cat", "train/dog", "val/cat"]):
        (tmp_path / name).mkdir(parents=True)
        noise(number).save(tmp_path / name / "a.png")
    found = [(row.image.source, row.label, row.split) for row in read_dataset(tmp_path, DataOptions()).samples]
    assert found == [
        ("train/cat/a.png", "cat", "train"),
        ("train/dog/a.png", "dog", "train"),
        ("val/cat/a.png", "cat", "val"),
    ]


def test_columns_that_are_not_needed_are_not_ambiguous(folder):
    dataset = read(folder, "file,title,description,kind\n0.png,photo,text,7\n1.png,a,b,8", label_column="kind")
    assert [(sample.caption, sample.label) for sample in dataset.samples] == [("", "7"), ("", "8")]
    assert len(read_dataset(folder / "table.csv", DataOptions(), need_text=False).images) == 2


@pytest.mark.parametrize(
    ("cell", "captions"),
    [
        ("['a dog', \"it's a pup\"]", ["a dog", "it's a pup"]),
        ("['a dog'\n 'a pup']", ["a dog", "a pup"]),
        ('["Stop" and "Go"]', ['["Stop" and "Go"]']),
    ],
)
def test_a_printed_list_in_a_cell(folder, cell, captions):
    dataset = read_dataset(write_table(folder / "t.csv", [("0.png", cell)]), DataOptions())
    assert [sample.caption for sample in dataset.samples] == captions


def test_labels_that_are_codes_get_a_hint(folder, capsys):
    read(folder, "image,label\n0.png,3\n1.png,4")
    assert "--class-names" in capsys.readouterr().err
