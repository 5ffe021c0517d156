"""Every layout gives the same samples as a clean table."""

import gzip
import io
import json
import shutil
import zipfile

import datasets
import openpyxl
import pandas
import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import diptych
from diptych import InputError
from diptych.data.config import DataOptions
from diptych.data.media.images import open_image
from diptych.data.reading import read_dataset
from diptych.data.sources.listing import list_rows
from diptych.data.tables import workbooks
from diptych.data.text import files as text_files
from diptych.data.writers import tables as table_files
from diptych.files import digest
from tests.pictures import noise, write_noise_pairs, write_table
from tests.runs import assert_same_weights, scores_of, train

ROWS = [("0.png", "a café, at night"), ("0.png", "NA"), ("1.png", "007"), ("2.png", "two")]
RECORDS = [{"File Name": image, "Caption": caption} for image, caption in ROWS]
LISTS = {"0.png": ["a café, at night", "NA"], "1.png": ["007"], "2.png": ["two"]}
COCO = {
    "images": [{"id": 10 + number, "file_name": f"{number}.png"} for number in range(3)],
    "annotations": [{"image_id": 10 + int(image[0]), "caption": caption} for image, caption in ROWS],
}


@pytest.fixture
def folder(tmp_path):
    write_noise_pairs(tmp_path / "set", 3).unlink()
    return tmp_path / "set"


def pairs_of(source, **options):
    dataset = read_dataset(source, DataOptions(**options))
    assert dataset.skipped == []
    return [(sample.image.key, sample.caption) for sample in dataset.samples]


def expected(folder):
    return [(digest((folder / image).read_bytes()), caption) for image, caption in ROWS]


def write_workbook(path, sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def karpathy(splits):
    images = [
        {"filepath": "", "filename": image, "split": split, "sentences": [{"raw": text} for text in LISTS[image]]}
        for image, split in zip(LISTS, splits, strict=True)
    ]
    return {"images": images, "dataset": "three"}


TEXTS = {
    "list.json": json.dumps(RECORDS, indent=2),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "by-picture.json": json.dumps(LISTS),
    "columns.json": pandas.DataFrame(RECORDS).to_json(),
    "index.json": pandas.DataFrame(RECORDS).to_json(orient="index"),
    "split.json": pandas.DataFrame(RECORDS).to_json(orient="split"),
    "lists.json": json.dumps(pandas.DataFrame(RECORDS).to_dict("list")),
    "coco.json": json.dumps(COCO),
    "karpathy.json": json.dumps(karpathy(["train", "restval", "test"])),
    "flickr.token.txt": "".join(f"{image}#{number}\t{text}\n" for number, (image, text) in enumerate(ROWS)),
    "no-header.tsv": "".join(f"{text}\t{image}\n" for image, text in ROWS),
    "no-suffixes.csv": "image_id;comment\n" + "".join(f"{image[0]};{text}\n" for image, text in ROWS),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gzip"])
def test_text_layouts(folder, name, encoding):
    text = TEXTS[name].replace("\n", "\r\n")
    path = folder / (f"{name}.gz" if encoding == "gzip" else name)
    path.write_bytes(gzip.compress(text.encode()) if encoding == "gzip" else text.encode(encoding))
    assert pairs_of(path) == expected(folder)


@given(
    captions=st.lists(st.text('a ,]["{}\\\n\u00e9', min_size=1).filter(str.strip), min_size=1, max_size=6),
    piece=st.integers(3, 60),
)
def test_a_json_list_is_read_across_any_cut(tmp_path_factory, captions, piece):
    path = tmp_path_factory.mktemp("list") / "t.json"
    path.write_text(json.dumps([{"image": "0.png", "caption": f"-{text}-"} for text in captions], indent=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_PIECE", piece)
        assert [row.caption for row in list_rows(path, DataOptions())[0].rows] == [f"-{text}-" for text in captions]


@pytest.mark.parametrize("kind", ["path", "bytes", "struct", "list"])
def test_parquet(folder, kind):
    cell = {"bytes": lambda name: (folder / name).read_bytes()}
    cell["struct"] = lambda name: {"bytes": cell["bytes"](name), "path": "all the same.png"}
    rows = LISTS.items() if kind == "list" else ROWS
    table = pa.Table.from_pylist([{"jpg": cell.get(kind, str)(image), "text": text} for image, text in rows])
    pq.write_table(table, folder / "t.parquet", row_group_size=3)
    assert pairs_of(folder / "t.parquet") == expected(folder)


def test_a_workbook_with_a_title_a_number_format_and_other_sheets(folder):
    rows = [["Our images"], [], ["Image", "Caption"], *ROWS[:2], [], ["1.png", 7], ROWS[3]]
    book = write_workbook(folder / "t.xlsx", {"Notes": [["by us"]], "Data": rows})
    book["Data"]["B7"].number_format = "000"
    book.save(folder / "t.xlsx")
    assert pairs_of(folder / "t.xlsx") == expected(folder)
    write_workbook(folder / "two.xlsx", {"A": rows[:4], "B": [rows[2], *ROWS]})
    with pytest.raises(InputError, match=r"'A', 'B'. Choose one with --sheet"):
        pairs_of(folder / "two.xlsx")
    assert pairs_of(folder / "two.xlsx", sheet="B") == expected(folder)


def test_a_workbook_that_unpacks_to_too_much_is_refused(folder, monkeypatch):
    write_workbook(folder / "t.xlsx", {"Data": [["image", "caption"], *ROWS]})
    with zipfile.ZipFile(folder / "t.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("../xl/padding.xml", bytes(2_000_000))
    monkeypatch.setattr(workbooks, "MAX_UNPACKED_BYTES", 1_000_000)
    with pytest.raises(InputError, match="over the limit"):
        pairs_of(folder / "t.xlsx")


def hub_dataset(folder):
    images = [{"bytes": (folder / image).read_bytes(), "path": None} for image, _ in ROWS]
    features = {"image x": datasets.Image(), "text": datasets.Value("string")}
    features["label"] = datasets.ClassLabel(names=["cat", "dog"])
    columns = {"image x": images, "text": [text for _, text in ROWS], "label": [1, 1, 0, -1]}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def test_a_hub_dataset_in_each_of_its_forms(folder):
    dataset = hub_dataset(folder)
    dataset.to_parquet(folder / "saved.parquet")
    for source in (dataset, dataset.to_iterable_dataset(), folder / "saved.parquet"):
        assert pairs_of(source) == expected(folder)
        assert [sample.label for sample in read_dataset(source, DataOptions()).samples] == ["dog", "dog", "cat", ""]
    assert pairs_of(dataset.select([3, 1])) == [expected(folder)[3], expected(folder)[1]]
    both = datasets.DatasetDict(train=dataset.select([0, 1, 2]), validation=dataset.select([3]))
    assert diptych.check(both)["splits"] == {"train": 3, "val": 1}


def test_training_on_a_hub_dataset_equals_training_on_its_table(shapes, tmp_path):
    frame = pandas.read_csv(shapes / "train.csv")
    frame["image"] = [str(shapes / image) for image in frame["image"]]
    dataset = datasets.Dataset.from_dict(frame.to_dict("list")).cast_column("image", datasets.Image())
    train(shapes, tmp_path / "table")
    result = train(shapes, tmp_path / "object", data=dataset)
    assert_same_weights(tmp_path / "table", tmp_path / "object")
    assert train(shapes, tmp_path / "object", data=dataset) == result
    assert scores_of(tmp_path / "object", dataset) == scores_of(tmp_path / "table", shapes / "train.csv")
    with pytest.raises(InputError, match="Pass it again from Python"):
        diptych.train_clip(recipe=tmp_path / "object/recipe.toml", out=tmp_path / "again")


def test_a_folder_of_the_hubs_parquet_files_keeps_its_splits(folder, tmp_path):
    dataset = hub_dataset(folder)
    for name, rows in (("train-00000-of-00002", [0, 1]), ("train-00001-of-00002", [2]), ("test-00000-of-00001", [3])):
        dataset.select(rows).to_parquet(tmp_path / f"repo/data/{name}.parquet")
    assert diptych.check(tmp_path / "repo")["splits"] == {"train": 3, "test": 1}


@pytest.mark.parametrize(
    ("table", "images", "written"),
    [
        ("t.csv", "images", "{}"),
        ("annotations/captions_train2017.csv", "train2017", "{}"),
        ("annotations/t.csv", "JPEGImages", "{}"),
        ("annotations/t.csv", "raw", "raw/{}"),
        ("lists/val.csv", "images/val", "{}"),
        ("t.csv", "photos", "C:\\Users\\me\\photos\\{}"),
    ],
)
def test_images_in_an_obvious_place_are_found(folder, tmp_path, table, images, written):
    root = tmp_path / "elsewhere"
    shutil.copytree(folder, root / images)
    (root / table).parent.mkdir(exist_ok=True)
    write_table(root / table, [(written.format(image), caption) for image, caption in ROWS])
    assert pairs_of(root / table) == expected(folder)
    assert "images in" in diptych.check(root / table)["read_as"]


def test_images_of_the_same_name_elsewhere_are_not_taken_for_them(folder, tmp_path):
    for name in ("train", "val", "small", "large"):
        write_noise_pairs(folder / name, 3).unlink()
    noise(99).save(folder / "val/0.png")
    for image in LISTS:
        (folder / image).unlink()
    assert pairs_of(write_table(folder / "val.csv", ROWS)) == expected(folder / "val")
    with pytest.raises(InputError, match=r"are in .*large, .*small.*--images"):
        pairs_of(write_table(folder / "pairs.csv", ROWS))
    (folder / "val/2.png").unlink()
    assert [entry["source"] for entry in diptych.check(folder / "val.csv")["skipped"]] == ["2.png"]
    (folder / "tables").mkdir()
    with pytest.raises(InputError, match="file not found"):
        pairs_of(write_table(folder / "tables/pairs.csv", ROWS))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIC"])
def test_every_kind_of_image_in_a_folder(tmp_path, kind):
    image, path = Image.new("RGB", (64, 48), (200, 40, 40)), tmp_path / f"a.{kind}"
    pillow_heif.from_pillow(image).save(path) if kind == "HEIC" else image.save(path, kind)
    (tmp_path / f"a.{kind}.TXT").write_text("red")
    (sample,) = read_dataset(tmp_path, DataOptions()).samples
    decoded = open_image(sample.image, smallest_side=100)
    assert (sample.caption, decoded.size) == ("red", (64, 48))
    assert decoded.getpixel((9, 9)) == pytest.approx((200, 40, 40), abs=4)


def test_heic_without_its_extra_says_what_to_install(tmp_path, monkeypatch):
    content = io.BytesIO()
    pillow_heif.from_pillow(noise(0)).save(content)
    (tmp_path / "a.heic").write_bytes(content.getvalue())
    monkeypatch.setitem(__import__("sys").modules, "pillow_heif", None)
    assert 'pip install ".[heic]"' in diptych.check(tmp_path)["skipped"][0]["reason"]


def test_coco_names_what_has_no_partner(folder):
    document = {"images": COCO["images"], "annotations": [*COCO["annotations"][:3], {"image_id": 7, "caption": "x"}]}
    (folder / "coco.json").write_text(json.dumps(document))
    reasons = [entry["reason"] for entry in diptych.check(folder / "coco.json")["skipped"]]
    assert reasons == ["no image is named (item 4)", "no caption (item 5)"]


def test_a_sources_own_split_decides_what_trains_chooses_and_proves(shapes, tmp_path, capsys):
    frames = {part: pandas.read_csv(shapes / f"{part}.csv") for part in ("train", "val", "test")}
    images = [
        {"filename": str(shapes / image), "split": part, "sentences": [{"raw": text} for text in rows["caption"]]}
        for part, frame in frames.items()
        for image, rows in frame.groupby("image", sort=False)
    ]
    whole = tmp_path / "karpathy.json"
    whole.write_text(json.dumps({"images": images}))
    by_files = train(shapes, tmp_path / "files", test=shapes / "test.csv")
    by_split = train(shapes, tmp_path / "split", data=whole, val=[])
    assert_same_weights(tmp_path / "files", tmp_path / "split")
    assert (by_split["after"], by_split["val"][0]["after"]) == (by_files["after"], by_files["val"][0]["after"])
    assert scores_of(tmp_path / "split", whole, part=None) == by_files["unseen"]["after"]
    assert "Scoring the test split" in capsys.readouterr().err
    val = diptych.evaluate(tmp_path / "split", whole, part="val")
    assert val["images"] + val["left_out"] == 24
    assert diptych.pack(whole, out=tmp_path / "packed")["samples"] == len(frames["train"])


def test_check_names_copies_repeats_and_leaks(folder):
    shutil.copy(folder / "0.png", folder / "copy.png")
    table = write_table(folder / "t.csv", [*ROWS, ("copy.png", "NA"), ("1.png", "two")])
    result = diptych.check(table, val=write_table(folder / "v.csv", [("1.png", "x")]))
    assert (result["samples"], result["images"], result["captions"], result["shared_captions"]) == (6, 3, 4, 1)
    assert result["copies"] == [{"source": str(folder / "copy.png"), "same_as": str(folder / "0.png")}]
    assert (result["duplicate_images"], result["duplicate_rows"], result["leaks"]) == (1, 1, ["1.png"])
    assert result["caption_words"] == {"min": 1, "median": 1, "max": 4}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.tsv", "a dog\thttp://example.org/1.jpg\na cat\thttps://example.org/2\n", "img2dataset"),
        ("t.csv", "0.png,a,b\n1.png,c,d\n", "columns are: 'image', '2', '3'.*--text-column"),
        ("t.json", '[{"image": "0.png", "caption": "a"}, {"image": ', "item 2 is not valid JSON"),
        ("t.json", '[{"image": "0.png", "caption": "a"}] [{"image": "1.png"}]', "goes on after"),
        ("t.json", '["0.png"]', "item 1 is not an object"),
        ("t.json", "[" * 100_000, "nested too deeply"),
        ("t.json", '{"a": [{"image": "0.png"}], "b": [{"image": "1.png"}]}', "several lists: 'a', 'b'"),
        ("t.json", json.dumps(COCO | {"images": COCO["images"] * 2}), "the same id"),
        ("t.txt", "0.png#0\ta\nsomething else\n", "line 2 is not like the others"),
        ("t.csv", "image,caption\n" + "x" * 10_000_001, "10,000,000 characters"),
        ("t.parquet", "PAR1 cut short", "as Parquet"),
        ("t.xlsx", "PK\x03\x04 cut short", "as an Excel workbook"),
        ("t.zip", "PK\x03\x04", "Unpack it"),
        ("t.pkl", "cos\nsystem\n", "loads no pickles"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_name_the_cause(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(InputError, match=message):
        pairs_of(folder / name)


def test_a_written_table_keeps_a_column_that_its_first_row_lacks(tmp_path):
    table_files.write_table(tmp_path / "t.parquet", [{"a": 1}, {"a": 2, "b": "x"}])
    assert pq.read_table(tmp_path / "t.parquet").to_pylist() == [{"a": 1, "b": None}, {"a": 2, "b": "x"}]


def test_json_lists_are_named_like_any_other_splits(tmp_path):
    write_noise_pairs(tmp_path, 2)
    lists = {"training": [{"image": "0.png", "caption": "a"}], "Testing": [{"image": "1.png", "caption": "b"}]}
    (tmp_path / "t.json").write_text(json.dumps(lists))
    assert [one.split for one in read_dataset(tmp_path / "t.json", DataOptions()).samples] == ["train", "test"]
