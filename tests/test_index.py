"""Making, updating and searching an index."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import diptych
from diptych.cli.main import main
from diptych.data.config import DataOptions
from diptych.data.reading import read_images
from diptych.errors import InputError
from diptych.indexing.entries import Entry
from diptych.indexing.manifest import MANIFEST_FILE, Manifest
from diptych.indexing.schema import Embedded
from diptych.indexing.store import Index, Selection
from diptych.indexing.writing import IndexWriter
from tests.cases import fuse
from tests.pictures import noise, write_table
from tests.runs import EXACT

COLUMNS = ("image", "price.eur", "vector", "made", "code")
CELLS = [
    ("9.5", "it's red", "2020-01-05", "007"),
    ("10", "x' OR '1'='1", "2021-11-30", "7"),
    ("", "Blue kite", "", "7.0"),
]


@pytest.fixture(scope="module")
def model(trained):
    return diptych.load(trained["model"], **EXACT)


@pytest.fixture
def photos(shapes, tmp_path):
    (folder := tmp_path / "photos #1 100%").mkdir()
    for file in (shapes / "images").glob("val-*-0.png"):
        shutil.copy(file, folder)
    return folder


@pytest.fixture(scope="module")
def catalogue(model, shapes, tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("catalogue"), sorted((shapes / "images").glob("val-red*"))
    table = write_table(
        folder / "rows.csv", [(file, *cells) for file, cells in zip(files, CELLS, strict=False)], COLUMNS
    )
    return diptych.Searcher(diptych.index(model, table, out=folder / "index ?#%41")["out"], model)


def names(hits):
    return [Path(hit["image"]).name for hit in hits]


def counts(result):
    return [result[key] for key in ("images", "added", "changed", "hidden", "embedded")]


def test_a_search_is_the_models_own_ranking(model, trained, photos, tmp_path, capsys):
    assert main(["index", trained["model"], str(photos), "--out", str(tmp_path / "index"), "--precision", "fp32"]) == 0
    files = sorted(photos.iterdir())
    for query, embedding in (
        ("a red bar", model.embed_texts(["a red bar"])),
        (files[3], model.embed_images([files[3]])),
    ):
        capsys.readouterr()
        assert main(["search", str(tmp_path / "index"), str(query), "--top", "4", "--precision", "fp32", "--json"]) == 0
        hits, scores = json.loads(capsys.readouterr().out)["hits"], model.embed_images(files) @ embedding[0]
        assert [hit["image"] for hit in hits] == [str(files[place]) for place in np.argsort(-scores)[:4]]
        np.testing.assert_allclose([hit["score"] for hit in hits], np.sort(scores)[::-1][:4], atol=1e-5)


def test_running_again_costs_only_what_has_changed(model, photos, tmp_path):
    def again():
        return diptych.index(model, photos, out=tmp_path / "index")

    assert counts(again()) == [12, 12, 0, 0, 12] and counts(again()) == [12, 0, 0, 0, 0]
    files = sorted(photos.iterdir())
    files[0].unlink()
    files[1].rename(photos / os.fsdecode(b"moved \xff.png"))
    times = files[2].stat()
    noise(1).save(files[2])
    os.utime(files[2], ns=(times.st_atime_ns, times.st_mtime_ns))
    files[3].write_bytes(b"broken")
    noise(2).save(photos / "new.png")
    result = again()
    assert counts(result) == [11, 2, 1, 3, 2] and [one["source"] for one in result["skipped"]] == [str(files[3])]
    hits = diptych.search(tmp_path / "index", files[2], model=model, top=99)["hits"]
    assert hits[0]["score"] == pytest.approx(1, abs=1e-5) and result["rows"] == 11
    assert sorted(names(hits)) == sorted(file.name for file in photos.iterdir() if file != files[3])


def test_an_interrupted_run_goes_on(model, photos, tmp_path, capsys):
    real, calls = IndexWriter.add, iter(range(99))

    def add(self, rows):
        if next(calls) == 2:
            raise SystemExit
        real(self, rows)

    with (
        mock.patch("diptych.indexing.embedding._IMAGES_AT_ONCE", 4),
        mock.patch.object(IndexWriter, "add", add),
        pytest.raises(SystemExit),
    ):
        diptych.index(model, photos, out=tmp_path / "index")
    assert len(diptych.search(tmp_path / "index", "a bar")["hits"]) == 8 and "unfinished" in capsys.readouterr().err
    assert counts(diptych.index(model, photos, out=tmp_path / "index")) == [12, 4, 0, 0, 4]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("price.eur<10", [0]),
        ("price.eur >= 9.5", [0, 1]),
        ("price.eur=", [2]),
        ("price.eur!=10.0", [0, 2]),
        ("vector = 'it''s red'", [0]),
        ("vector=\"x' OR '1'='1\"", [1]),
        ("vector~KITE", [2]),
        ("made>2020-06", [1]),
        ("made<=2020-01", [0]),
        ("made=2021", [1]),
        ("code=007", [0]),
        (["code=7", "made>2020"], [1]),
    ],
)
def test_the_users_columns_are_kept_and_filtered_on(where, expected, catalogue):
    found = [tuple(hit["columns"].values()) for hit in catalogue.search("red", where=where)]
    assert sorted(map(CELLS.index, found)) == expected


@given(st.text(max_size=12), st.sampled_from(["=", "~", "!="]))
def test_a_value_is_never_read_as_a_query(catalogue, value, operator):
    quoted = "'" + (value := f"z{value}z").replace("'", "''") + "'"
    assert len(catalogue.search("red", where=f"vector{operator}{quoted}")) == 3 * (operator == "!=")


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("prise.eur=1", "Did you mean 'price.eur'"),
        ("made", "A condition is"),
        ("code=7 and maid<3", "Did you mean 'made'"),
        ("(code=7 or code=8)", "no brackets"),
        ("code=>5", "write >="),
        ("made<3", "holds dates, and '3' is none"),
        ("vector<m", "holds text, so < makes no sense"),
        ("code in ()", "write a list"),
        *((f"code<{one}", "Write it as in 1250.5") for one in ("1,0,0", "ten", "")),
    ],
)
def test_a_wrong_condition_is_explained(where, message, catalogue):
    with pytest.raises(InputError, match=message):
        catalogue.search("red", where=where)


def test_rows_of_one_image_are_one_hit_and_columns_can_change(model, shapes, tmp_path):
    table = shutil.copy(shapes / "test.csv", tmp_path / "table.csv")
    assert counts(diptych.index(model, table, out=tmp_path / "index", images=shapes)) == [36, 36, 0, 0, 36]
    hits = diptych.search(tmp_path / "index", "a red bar", model=model, where="caption~photo")["hits"]
    assert len(set(names(hits))) == 10 and hits[0]["columns"] == {"caption": "a photo of a bar that is red."}
    labels = shutil.copy(shapes / "labels.csv", table)
    result = diptych.index(model, labels, out=tmp_path / "index", images=shapes)
    assert counts(result) == [36, 0, 0, 0, 0] and (result["rows"], result["columns"]) == (36, ["label"])
    assert len(diptych.search(tmp_path / "index", "a", model=model, where="label=red")["hits"]) == 6


def test_another_model_and_foreign_folders_are_refused(model, trained, photos, shapes, tmp_path):
    own = shutil.copytree(trained["model"], tmp_path / "a/model")
    diptych.index(own, photos, out=tmp_path / "a/index")
    index = (tmp_path / "a").rename(tmp_path / "b") / "index"
    assert diptych.search(index, "a bar")["hits"]  # Both have moved.
    other = diptych.load(trained["model"], **EXACT)
    next(other.model.text.parameters()).data += 0.01
    for refused in (lambda: diptych.index(other, photos, out=index), lambda: diptych.search(index, "a", model=other)):
        with pytest.raises(InputError, match="other weights"):
            refused()
    assert diptych.index(model, [photos, shapes / "val.csv"], out=index)["images"] == 36
    with pytest.raises(InputError, match="is no index"):
        diptych.index(model, photos, out=photos)
    shutil.rmtree(next(index.glob("*.lance")) / "data")
    with pytest.raises(InputError, match="Cannot use the index"):
        diptych.search(index, "a bar")
    (index / MANIFEST_FILE).write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        diptych.search(index, "a bar")


def test_a_fusion_model_reranks_images_that_were_inside_a_table(model, trained, photos, cases, tmp_path):
    files = sorted(photos.iterdir())
    images = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    pq.write_table(
        pa.table({"image": images, "tags": [file.stem.split("-")[1:3] for file in files]}),
        table := tmp_path / "all.parquet",
    )
    diptych.index(model, table, out=tmp_path / "index")
    table.unlink()
    searcher, reranker = (
        diptych.Searcher(tmp_path / "index", model),
        fuse(cases, "match", tmp_path / "run", encoder=trained["model"])["model"],
    )
    plain = searcher.search("a red bar", where="tags=bar")
    hits = searcher.search("a red bar", where="tags=bar", rerank=reranker, rerank_weight=50, shortlist=4)
    assert len(hits) == 6 and hits[4:] == plain[4:] and set(names(hits[:4])) == set(names(plain[:4]))
    assert [one["score"] for one in hits[:4]] == pytest.approx(
        sorted((one["cosine"] + 50 * one["logit"] for one in hits[:4]), reverse=True), abs=1e-3
    )


def test_a_clustered_index_finds_the_exact_best_and_takes_new_rows(tmp_path):
    random = np.random.default_rng(0)
    embeddings = (
        random.standard_normal((40, 16))[random.integers(40, size=20_001)] + random.normal(0, 0.3, (20_001, 16))
    ).astype("f")
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    rows = [(Entry("all", str(n), b"", "", {}), Embedded(str(n), one)) for n, one in enumerate(embeddings)]
    index = IndexWriter(tmp_path, Manifest(model="m", fingerprint="f", width=16, frames=1))
    for part, approximate in ((rows[:-1], True), (rows[-1:], None)):
        index.add(part)
        index.finish(approximate)
    assert (index.manifest.clusters, index.manifest.clustered_at) == (20, 20_000)
    for query in embeddings[-5:]:
        assert [int(hit.image) for hit in Index(tmp_path).search(query, 10, Selection())] == np.argsort(
            -embeddings @ query
        )[:10].tolist()


def test_a_searcher_sees_updates_and_a_pattern_counts_as_a_source(model, shapes, tmp_path):
    diptych.index(model, str(shapes / "images/test-red-*.png"), out=tmp_path / "index", approximate=False)
    searcher = diptych.Searcher(tmp_path / "index", model)
    with mock.patch("diptych.indexing.store.FEWEST_FOR_CLUSTERS", 2):
        result = diptych.index(model, str(shapes / "images/test-*.png"), out=tmp_path / "index")
    assert (len(searcher.search("a", top=100)), result["approximate"]) == (36, False)


def test_a_tilde_is_the_home_folder(model, photos, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(photos.parent))
    first, *others = sorted(photos.rglob("*.png"))
    assert diptych.index(model, f"~/{photos.name}", out=tmp_path / "index")["rows"] == 1 + len(others)
    images, _ = read_images([f"~/{first.relative_to(photos.parent).as_posix()}"], DataOptions())
    assert [image.location for image in images] == [first]
    first.unlink()
    assert diptych.index(model, f"~/{photos.name}", out=tmp_path / "index")["rows"] == len(others)
