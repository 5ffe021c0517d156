"""Labelling, reviewing and training through the API."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import diptych
from diptych.files import digest
from diptych.indexing.store import Hit
from diptych.models.encoder import Encoder
from diptych.workbench.sheets import Sheet
from diptych.workbench.suggesting import Suggester
from diptych.workbench.workspace import MARK_FILE, Workspace
from tests.pictures import photo, write_table
from tests.runs import EXACT
from tests.serving import encoded, serving
from tests.workbench import colour_of, contents, finished, indexed, rows_of, write_photos

HITS = [Hit(f"/photos/{number}.jpg", 1.0, digest(str(number)), {}, None) for number in range(4)]


def test_from_a_folder_of_photos_to_a_classifier(shelf, tmp_path):
    photos = write_photos(tmp_path / "photos")
    before = contents(photos)
    out = tmp_path / "work"
    with serving(photos, encoder=shelf / "shapes", out=out) as api:
        assert "two classes" in indexed(api)("/api/train", {}, 400)
        first = api("/api/labels/queue", {"top": 6})["hits"]
        assert len(set(map(colour_of, first))) >= 5 and first[0]["suggested"] is None
        for _ in range(4):
            batch = api("/api/labels/queue", {"top": 12})["hits"]
            assert [hit["label"] for hit in batch] == [None] * 12
            state = api("/api/labels", {"labels": {hit["id"]: colour_of(hit) for hit in batch}})
            assert sum(count for _, count in state["classes"]) == len(rows_of(out / "labels.csv"))
        rest = api("/api/labels/queue", {})["hits"]
        assert len(rest) == 12 and [hit["suggested"] for hit in rest] == list(map(colour_of, rest))
        name = colour_of(rest[0])
        suggested = api("/api/labels/queue", {"show": "suggested", "label": name, "skip": [rest[0]["id"]]})["hits"]
        assert {hit["id"] for hit in suggested} == {hit["id"] for hit in rest[1:] if colour_of(hit) == name}
        assert set(map(colour_of, api("/api/labels/queue", {"show": "labelled", "label": "red"})["hits"])) == {"red"}

        with mock.patch.object(Encoder, "embed_images", side_effect=AssertionError):
            api("/api/train", {})
            finished(api, "training")
        result = api("/api/train")["result"]
        scores = api("/api/classify", {"model": "classifier", "image": encoded(rest[0]["image"])})["scores"]
        assert api("/api/embed", {"texts": ["a"]})
    plain = {"encoder": shelf / "shapes", "views": False, "tune_pooling": False}
    expected = diptych.train_classifier(out / "labels.csv", out=tmp_path / "run", **plain, **EXACT)
    assert (result["after"]["top1"], result["confusion"]) == (expected["after"]["top1"], expected["confusion"])
    assert diptych.load(out / "runs/1", **EXACT).classify([rest[0]["image"]])[0] == pytest.approx(scores, abs=1e-3)
    assert next(iter(scores)) == name and contents(photos) == before

    moved = photos.rename(tmp_path / "moved")
    with serving(moved, encoder=shelf / "shapes", out=out) as api:
        assert indexed(api)("/api/models")["models"][0]["labels"] == expected["labels"]
        api("/api/train", {})
        finished(api, "training")
        assert api("/api/train")["folder"] == str(out / "runs/2")
        assert api("/api/train")["result"]["after"] == result["after"]


def test_labels_survive_two_clients_and_obey_the_guards(shelf, tmp_path):
    out = tmp_path / "work"
    own = {"authorization": "Bearer sesame"}
    with serving(shelf / "shapes.index", out=out, token="sesame") as api:
        keys = [hit["id"] for hit in api("/api/browse", {}, **own)["hits"]]
        request = {"labels": {keys[0]: "a"}}
        assert api("/api/labels", request, 401) and api("/api/labels", status=401)
        assert api("/api/labels", request, 403, origin="http://pictures.example", **own)
        assert "no longer" in api("/api/labels", {"labels": {keys[0]: "a", "0" * 32: "b"}}, 400, **own)
        assert "needs a name" in api("/api/labels", {"labels": {keys[0]: " "}}, 400, **own)
        assert "brackets" in api("/api/labels", {"labels": {keys[0]: '["q"]'}}, 400, **own)
        assert not (out / "labels.csv").exists()
        with ThreadPoolExecutor(8) as pool:
            states = list(pool.map(lambda key: api("/api/labels", {"labels": {key: "a"}}, **own), keys))
        assert {row["id"] for row in rows_of(out / "labels.csv")} == set(keys)
        api("/api/labels", {"labels": {keys[0]: "b"}}, **own)
        assert "1 row" in api("/api/undo", {"change": states[0]["change"]["id"]}, **own)["notes"][0]
        assert dict(api("/api/undo", {"change": states[1]["change"]["id"]}, **own)["classes"]) == {"a": 34, "b": 1}
        assert "undone already" in api("/api/undo", {"change": "../diptych-workbench"}, 400, **own)
        with pytest.raises(diptych.InputError, match="Another server"):
            Workspace(out)
    (out / MARK_FILE).write_text(json.dumps({"format_version": 2}))
    with pytest.raises(diptych.InputError, match="Upgrade"):
        Workspace(out)


names = st.sampled_from(["a", "=1+1", 'say "b", twice', "-1", "猫", "007", "NA", "label"])
steps = st.one_of(
    st.tuples(st.just("label"), st.lists(st.tuples(st.sampled_from(HITS), st.none() | names), max_size=3)),
    st.tuples(st.just("add_classes"), st.lists(names, max_size=2)),
    st.tuples(st.just("rename_class"), names, st.none() | names),
)


@given(st.lists(steps, max_size=6))
def test_every_state_is_on_disk_and_every_change_can_be_undone(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("work")
    workspace = Workspace(folder)
    states = []
    for method, *arguments in steps:
        state = workspace.labels(), workspace.classes()
        if (method != "rename_class" or arguments[0] in state[1]) and getattr(workspace, method)(*arguments):
            states.append(state)
        state = workspace.labels(), workspace.classes()
        workspace.close()
        workspace = Workspace(folder)
        assert (workspace.labels(), workspace.classes()) == state
    for state in reversed(states):
        assert workspace.undo(workspace.last_change().id).stayed == 0
        assert (workspace.labels(), workspace.classes()) == state
    assert workspace.last_change() is None
    workspace.close()


def test_a_change_that_a_kill_cuts_short_can_be_undone(tmp_path):
    workspace = Workspace(tmp_path)
    workspace.label([(HITS[0], "a")])
    plain = Sheet.change

    def killed(sheet, changes):
        if sheet.path.name == "labels.csv":
            raise SystemExit
        plain(sheet, changes)

    with mock.patch.object(Sheet, "change", killed), pytest.raises(SystemExit):
        workspace.rename_class("a", "b")
    assert workspace.labels() == {HITS[0].key: "a"}
    assert workspace.undo(workspace.last_change().id).stayed == 0 and workspace.classes() == ["a"]


def test_what_a_user_edits_in_the_table_is_kept(tmp_path):
    workspace = Workspace(tmp_path / "work")
    workspace.label([(HITS[0], "a")])
    photo(0).save(tmp_path / "own.png")
    lines = ["image;label;id;note", f"0.jpg;Größe;{HITS[0].key};später prüfen", "../own.png;b;;"]
    workspace.labels_file.write_text("\r\n".join(lines), "utf-16")
    workspace.label([(HITS[1], "c")])
    rows = rows_of(workspace.labels_file)
    assert [(row["label"], row["note"]) for row in rows] == [("Größe", "später prüfen"), ("b", ""), ("c", "")]
    assert workspace.labels()[digest((tmp_path / "own.png").read_bytes())] == "b"
    for wrong, message in (
        ([*lines, lines[1]], "Line 4"),
        ([*lines, "typo.png;a;;"], "line 4.*typo.png"),
        (["image,class", "a.jpg,a"], "column 'label'"),
    ):
        workspace.labels_file.write_text(text := "\n".join(wrong), "utf-8")
        with pytest.raises(diptych.InputError, match=message):
            workspace.label([(HITS[2], "d")])
        assert workspace.labels_file.read_text("utf-8") == text


def test_a_stored_workspace_opens(tmp_path):
    workspace = Workspace(shutil.copytree(Path(__file__).parent / "formats/workbench-v1", tmp_path / "work"))
    assert (workspace.labels(), workspace.left_out()) == ({HITS[0].key: "cat"}, {HITS[1].key})
    workspace.undo(workspace.last_change().id)
    assert (workspace.labels(), workspace.classes()) == ({HITS[0].key: "cat", HITS[1].key: "dog"}, ["cat", "dog"])


def test_findings_are_decided_in_a_table_and_no_image_is_touched(shelf, tmp_path):
    photos = write_photos(tmp_path / "photos")
    photo(1, (200, 150)).save(photos / "large.png")
    Image.open(photos / "large.png").resize((120, 90)).save(photos / "small.jpg", quality=90)
    shutil.copy(photos / "large.png", photos / "same.png")
    labels = {path.name: path.name.split("-")[0] if "-" in path.name else "" for path in photos.iterdir()}
    labels |= {"red-bar-0.jpg": "blue", "small.jpg": "green"}
    table = write_table(
        tmp_path / "all.csv", [(f"photos/{name}", label) for name, label in labels.items()], ("image", "label")
    )
    before = contents(photos)
    out = tmp_path / "work"

    def labelled():
        return {Path(row["image"]).name: row["label"] for row in rows_of(out / "labels.csv")}

    def names(finding):
        return [Path(image["image"]).name for image in finding["images"]]

    with serving(table, encoder=shelf / "shapes", out=out) as api:
        assert not indexed(api)("/api/findings")["is_audited"]
        api("/api/labels/import", {"column": "label"})
        assert labelled() == {name: label for name, label in labels.items() if label}
        api("/api/audit", {})
        finished(api, "auditing")
    with serving(table, encoder=shelf / "shapes", out=out) as api:
        found = indexed(api)("/api/findings?top=200")
        (copies,) = (finding for finding in found["findings"] if "small.jpg" in names(finding))
        assert sorted(names(copies)) == ["large.png", "same.png", "small.jpg"]
        chosen = ["keep" if name == "large.png" else "leave out" for name in names(copies)]
        assert "each of" in api("/api/decisions", {"finding": copies["id"], "decisions": ["keep"]}, 400)
        api("/api/decisions", {"finding": copies["id"], "decisions": chosen})
        assert api("/api/findings")["counts"]["duplicates"][0] == found["counts"]["duplicates"][0] - 1
        assert "small.jpg" not in labelled() and labelled()["large.png"] == "green"
        assert api("/api/labels/queue", {})["hits"] == []

        (wrong,) = (own for own in api("/api/findings?kind=label")["findings"] if names(own) == ["red-bar-0.jpg"])
        change = api("/api/decisions", {"finding": wrong["id"], "decisions": ["relabel"]})["change"]
        assert labelled()["red-bar-0.jpg"] == "red"
        decisions = [row["decision"] for row in rows_of(out / "decisions.csv")]
        assert decisions == [*chosen, "relabel"]
        assert api("/api/findings?kind=label&decided=true")["findings"][0]["decisions"] == ["relabel"]
        api("/api/undo", {"change": change["id"]})
        assert labelled()["red-bar-0.jpg"] == "blue" and len(rows_of(out / "decisions.csv")) == 3
        earlier = [name for name, _ in api("/api/labels")["classes"]]
        for name in ("red", "blue"):
            classes = api("/api/classes/rename", {"name": name, "to": name.upper()})["classes"]
        assert [name.lower() for name, _ in classes] == earlier
        assert "Audit again" in api("/api/decisions", {"finding": wrong["id"], "decisions": ["relabel"]}, 400)
        assert api("/api/decisions", {"finding": wrong["id"], "decisions": ["keep"]})["classes"] == classes
    assert contents(photos) == before


def test_a_file_that_is_written_anew_is_not_trained_under_its_old_label(shelf, tmp_path):
    photos = write_photos(tmp_path / "photos", 2)
    out = tmp_path / "work"
    with serving(photos, encoder=shelf / "shapes", out=out) as api:
        hits = indexed(api)("/api/browse", {})["hits"]
        api("/api/labels", {"labels": {hit["id"]: colour_of(hit) for hit in hits}})
    for number in (0, 1):
        photo(number).save(photos / f"red-bar-{number}.jpg")
    with serving(photos, encoder=shelf / "shapes", out=out) as api:
        new = sorted(indexed(api)("/api/labels/queue", {})["hits"], key=lambda hit: hit["image"])
        api("/api/labels", {"labels": {new[0]["id"]: "blue"}})
        api("/api/train", {})
        finished(api, "training")
        assert "red-bar-1.jpg (it has changed" in api("/api/labels")["training"]["notes"][0]
        counts = {name: row["count"] for name, row in api("/api/train")["result"]["per_class"].items()}
    assert (counts["red"], counts["blue"]) == (2, 5)


def test_images_inside_a_table_become_files_that_training_reads(shelf, tmp_path):
    files = sorted(write_photos(tmp_path / "photos", 2).iterdir())
    columns = {"image": [path.read_bytes() for path in files], "colour": [path.name.split("-")[0] for path in files]}
    pq.write_table(pa.table(columns), tmp_path / "all.parquet")
    with serving(tmp_path / "all.parquet", encoder=shelf / "shapes", out=tmp_path / "work") as api:
        indexed(api)("/api/labels/import", {"column": "colour"})
        api("/api/train", {})
        finished(api, "training")
        assert api("/api/train")["result"]["skipped_rows"] == 0
    assert len(list((tmp_path / "work/images").iterdir())) == len(rows_of(tmp_path / "work/labels.csv")) == 24


@pytest.mark.parametrize("names_mean_something", [True, False])
def test_the_suggested_order_finds_rare_classes_sooner_than_a_random_one(names_mean_something):
    random = np.random.default_rng(0)
    truths = random.permutation(np.repeat(np.arange(12), [150, 150] + [10] * 10))
    centres = np.eye(48, dtype=np.float32)[:12]
    images = centres[truths] + 0.1 * random.standard_normal((400, 48), np.float32)
    names = centres if names_mean_something else np.roll(centres, 1, axis=0)
    everything = np.arange(400)

    def accuracy(examples):
        return (Suggester(images, names, examples, truths[examples]).scores(everything).argmax(1) == truths).mean()

    chosen = np.zeros(0, np.int64)
    for _ in range(4):
        suggester = Suggester(images, names, chosen, truths[chosen])
        chosen = np.append(chosen, suggester.most_useful(np.setdiff1d(everything, chosen), 6))
    assert len(set(truths[chosen])) == 12 > len(set(truths[:24])) and accuracy(chosen) > 0.97
    assert (accuracy(chosen[:0]) > 0.9) == names_mean_something


def test_classes_that_their_names_make_plain_get_an_example_too():
    truths = np.arange(240) % 12
    names = np.eye(48, dtype=np.float32)[:12]
    images = names[truths] + 0.05 * np.random.default_rng(0).standard_normal((240, 48), np.float32)
    names[:4] = names[:4].mean(0)  # Only these are in doubt.
    nothing = np.zeros(0, np.int64)
    assert set(truths[Suggester(images, names, nothing, nothing).most_useful(np.arange(240), 12)]) == set(range(12))
