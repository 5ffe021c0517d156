"""`diptych audit`."""

import csv
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from torch.nn import functional as F

import diptych
from diptych import InputError
from diptych.auditing.alignment import SIDE, align
from diptych.auditing.neighbours import nearest_neighbours
from diptych.auditing.suspects import find_outliers
from diptych.cli.main import main
from diptych.models.base_encoder import BaseEncoder
from tests.pictures import photo, write_table
from tests.runs import EXACT
from tests.test_classifier import write_labelled

ALTERATIONS = {
    "cropped": lambda image: image.crop((45, 10, 115, 65)),
    "turned": lambda image: image.rotate(9, Image.Resampling.BILINEAR),
    "turned on a larger canvas": lambda image: image.rotate(-12, Image.Resampling.BILINEAR, expand=True),
    "mirrored and cropped": lambda image: ImageOps.mirror(image).crop((5, 20, 90, 85)),
}


def rows_of(path):
    with open(path, encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def names(entries):
    return [Path(entry["source"]).name for entry in entries]


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    table = write_labelled(tmp_path_factory.mktemp("flawed"), 6, labels=lambda colour, _: [colour])
    folder = table.parent
    rows = {row["image"]: [row["image"], row["label"], "train"] for row in rows_of(table)}
    rows["red-disc-1.png"][1] = "green"
    for row in rows.values():
        row[1] = row[1].replace("green", "=green")  # as a spreadsheet would take for a formula
    rows["blue-bar-2.png"][2] = "test"
    shutil.copy(folder / "blue-bar-2.png", folder / "leak.png")
    Image.open(folder / "black-disc-0.png").resize((44, 37)).save(folder / "smaller.jpg", quality=95)
    Image.new("RGB", (48, 40), "white").save(folder / "blank.png")
    Image.open(folder / "yellow-disc-0.png").rotate(90).resize((12, 10)).save(folder / "tiny.png")
    photo(1, (224, 224)).filter(ImageFilter.GaussianBlur(6)).save(folder / "blurred.png")
    added = {
        "leak.png": "blue",
        "smaller.jpg": "black",
        "blank.png": "red",
        "tiny.png": "yellow",
        "blurred.png": "other",
    }
    return write_table(
        table, [*rows.values(), *([*pair, "train"] for pair in added.items())], ("image", "label", "split")
    )


@pytest.mark.parametrize("alter", ALTERATIONS.values(), ids=ALTERATIONS)
def test_a_copy_lines_up_and_another_photo_does_not(alter):
    def stacked(images):
        return torch.from_numpy(np.stack([image.resize((SIDE, SIDE)) for image in images])).permute(0, 3, 1, 2) / 255

    originals = stacked(map(photo, range(12)))
    copies = stacked(alter(photo(seed)) for seed in range(12))

    def is_copy(first, second):
        return align(first, second).is_copy | align(second, first).is_copy

    assert is_copy(originals, copies).sum() >= 11
    assert not is_copy(originals, copies.roll(1, 0)).any()
    assert not is_copy(originals, copies.roll(1, 1)).any()  # in other colours


def test_approximate_neighbours_are_nearly_the_exact_ones():
    centres = torch.randn(200, 32)
    embeddings = F.normalize(centres.repeat(20, 1) + 0.5 * torch.randn(4000, 32), dim=1)
    exact, approximate = (nearest_neighbours(embeddings, 5, is_exact) for is_exact in (True, False))
    assert exact.places.equal((embeddings @ embeddings.T).fill_diagonal_(-2).topk(5).indices)
    assert (approximate.places == exact.places).float().mean() > 0.97


def test_an_outlier_is_found_though_it_has_copies():
    embeddings = F.normalize(torch.cat([3 + torch.randn(100, 32), -torch.ones(4, 32)]), dim=1)
    outliers = find_outliers(nearest_neighbours(embeddings, 12, True), torch.arange(104).clamp(max=100))
    assert sorted(outlier.place for outlier in outliers) == [100, 101, 102, 103]


def test_it_finds_each_flaw_changes_nothing_and_writes_a_table_that_trains(flawed, trained, tmp_path, capsys):
    before = {path: path.read_bytes() for path in flawed.parent.iterdir()}
    command = ["audit", str(flawed), "--encoder", trained["model"], "--out", str(tmp_path / "audit")]
    assert main(command) == 0 and "not checked: the data has no captions" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in flawed.parent.iterdir()} == before
    result = json.loads((tmp_path / "audit/audit.json").read_text())
    groups = [[Path(source).name for source in group] for group in result["near_duplicates"]]
    assert ["black-disc-0.png", "smaller.jpg"] in groups and ["blue-bar-2.png", "leak.png"] in groups
    assert names(result["leaks"]) == ["leak.png"]
    (wrong,) = (entry for entry in result["suspect_labels"][:3] if entry["source"].endswith("red-disc-1.png"))
    assert (wrong["label"], wrong["suggested"]) == ("=green", "red")
    problems = {Path(entry["source"]).name: entry["problem"] for entry in result["poor_images"]}
    assert problems == {"blank.png": "blank", "tiny.png": "tiny", "blurred.png": "blurred"}
    cleaned = rows_of(tmp_path / "audit/cleaned.csv")
    kept = {Path(row["image"]).name for row in cleaned}
    assert not kept & {"leak.png", "smaller.jpg", "blank.png"} and {"blue-bar-2.png", "black-disc-0.png"} <= kept
    assert len(cleaned) + len(rows_of(tmp_path / "audit/removed.csv")) == 77
    assert not any(row["label"].startswith("=") for row in cleaned)
    checked = diptych.check(tmp_path / "audit/cleaned.csv")
    assert (checked["samples"], checked["shared_with_val"]) == (len(cleaned), 0) and "=green" in checked["labels"]
    assert (tmp_path / "audit/audit.html").read_text().count("data:image/jpeg") >= 10
    with pytest.raises(InputError, match="in use"):
        diptych.audit(flawed, out=tmp_path / "audit")


def test_an_index_is_audited_without_embedding_anything(flawed, trained, tmp_path):
    diptych.index(trained["model"], flawed, out=tmp_path / "index", **EXACT)
    expected = diptych.audit(flawed, encoder=trained["model"], out=tmp_path / "data", **EXACT)
    with mock.patch.object(BaseEncoder, "__init__", side_effect=AssertionError):
        result = diptych.audit(tmp_path / "index", out=tmp_path / "audit")
    for finding in ("leaks", "poor_images"):
        assert sorted(names(result[finding])) == sorted(names(expected[finding]))
    assert sorted(map(sorted, result["near_duplicates"])) == sorted(map(sorted, expected["near_duplicates"]))
    assert "red-disc-1.png" in names(result["suspect_labels"][:3])


def test_a_wrong_caption_and_shards(shapes, trained, tmp_path):
    rows = [(shapes / row["image"], row["caption"]) for row in rows_of(shapes / "train.csv")]
    wrong = list(
        diptych.load(trained["model"]).classify([rows[0][0]], sorted({row[1] for row in rows}), templates="{}")[0]
    )[-1]
    rows[0] = rows[0][0], wrong
    diptych.pack(write_table(tmp_path / "pairs.csv", rows), out=tmp_path / "shards")
    result = diptych.audit(tmp_path / "shards", encoder=trained["model"], out=tmp_path / "audit", **EXACT)
    assert [entry["caption"] for entry in result["suspect_captions"]] == [wrong]
    assert diptych.check(result["cleaned"])["samples"] == len(rows) - result["removed"]


def test_forms_that_are_filled_in_differently_all_stay_with_their_columns(trained, tmp_path):
    random = np.random.default_rng(0)
    for number in range(12):
        form = Image.new("RGB", (320, 400), "white")
        pen = ImageDraw.Draw(form)
        pen.rectangle((10, 10, 310, 60), fill=(30, 60, 140))
        pen.rectangle((10, 80, 310, 380), outline="black", width=2)
        for top in range(90, 370, 20):
            pen.text((20, top), "".join(random.choice(list("abcdefghijk 0123456789"), 36)), fill="black")
        form.save(tmp_path / f"{number}.png")
    form.save(tmp_path / "12.png", "JPEG", quality=70)
    rows = [(f"{number}.png", "invoice", f"Rechnung {number}", -number) for number in range(13)]
    table = write_table(tmp_path / "forms.csv", rows, ("image", "class", "caption_de", "total"))
    cleaned = rows_of(diptych.audit(table, encoder=trained["model"], out=tmp_path / "audit")["cleaned"])
    assert len(cleaned) == 12
    assert cleaned[3] == {"image": "../3.png", "label": "invoice", "caption_de": "Rechnung 3", "total": " -3"}


def test_rare_labels_are_doubted_but_kept_and_hide_no_other(trained, tmp_path):
    table = write_labelled(tmp_path / "data", 4, labels=lambda colour, _: [colour])
    rows = {row["image"]: [row["image"], row["label"], row["image"][-5]] for row in rows_of(table)}
    rows["red-disc-0.png"][1] = "rde"
    rows["green-bar-0.png"][1] = "black"
    write_table(table, rows.values(), ("image", "label", "day"))
    result = diptych.audit(table, encoder=trained["model"], out=tmp_path / "audit", group="day", **EXACT)
    assert {(entry["label"], entry["suggested"]) for entry in result["suspect_labels"][:2]} == {
        ("rde", "red"),
        ("black", "green"),
    }
    assert "rde" in diptych.check(result["cleaned"], group="day")["labels"]
    leaks = diptych.audit(table, val=table, test=f"{table}:1", encoder=trained["model"], out=tmp_path / "leaks")[
        "leaks"
    ]
    assert len(leaks) == 48 and "test" in {leak["split"] for leak in leaks}


def test_the_original_is_the_best_copy(trained, tmp_path):
    (tmp_path / "photos").mkdir()
    for number, alter in enumerate([*ALTERATIONS.values(), lambda image: image]):
        alter(photo(0)).save(tmp_path / f"photos/{number}.png")
    result = diptych.audit(tmp_path / "photos", encoder=trained["model"], out=tmp_path / "audit")
    assert [len(group) for group in result["near_duplicates"]] == [5]
    assert [row["image"] for row in rows_of(result["cleaned"])] == ["../photos/4.png"]


def test_an_images_questions_are_no_duplicates_of_each_other(trained, tmp_path):
    photo(0).save(tmp_path / "0.png")
    table = write_table(tmp_path / "questions.csv", [("0.png", text) for text in "aba"], ("image", "question"))
    cleaned = rows_of(diptych.audit(table, encoder=trained["model"], out=tmp_path / "audit")["cleaned"])
    assert [row["question"] for row in cleaned] == ["a", "b"]


def test_a_few_plain_images_say_what_was_not_checked(trained, tmp_path):
    (tmp_path / "photos").mkdir()
    photo(0).save(tmp_path / "photos/only.png")
    result = diptych.audit(tmp_path / "photos", encoder=trained["model"], out=tmp_path / "audit")
    assert set(result["not_checked"]) == {"Leaks", "Suspect labels", "Suspect captions", "Outliers"}
    assert result["near_duplicates"] == [] and len(rows_of(result["cleaned"])) == 1
