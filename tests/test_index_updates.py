"""An index adds and updates, and loses nothing unless it is told to."""

import json
import os
import shutil
import warnings
from pathlib import Path
from unittest import mock

import lancedb
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.indexing.manifest import MANIFEST_FILE
from diptych.indexing.writing import IndexWriter
from tests.pictures import noise, write_table
from tests.runs import EXACT


@pytest.fixture(scope="module")
def model(trained):
    return diptych.load(trained["model"], **EXACT)


class Shop:
    """Twelve images, tables about them, and one index."""

    def __init__(self, model, folder):
        self.model, self.folder, self.out = model, folder, folder / "index"
        for number in range(12):
            noise(number).save(folder / f"{number}.png")

    def index(self, name, prices, **options):
        rows = [(f"{number}.png", price) for number, price in prices.items()]
        table = write_table(self.folder / name, rows, ("image", "price"))
        return diptych.index(self.model, table, out=self.out, **options)

    def hits(self, **options):
        return diptych.search(self.out, "a thing", model=self.model, top=99, **options)["hits"]

    def prices(self, **options):
        return {int(Path(hit["image"]).stem): hit["columns"].get("price") for hit in self.hits(**options)}

    def bytes_on_disk(self):
        return b"".join(file.read_bytes() for file in self.out.rglob("*") if file.is_file())


@pytest.fixture
def shop(model, tmp_path):
    return Shop(model, tmp_path)


def counted(result):
    kinds = ("added", "changed", "updated", "restored", "hidden", "removed", "embedded")
    return {kind: result[kind] for kind in kinds if result[kind]}


def test_a_new_source_adds_and_leaves_the_others_alone(shop):
    shop.index("all.csv", dict.fromkeys(range(6), "5"))
    result = shop.index("new.csv", {5: "7", 6: "8", 7: "9"})
    assert (result["images"], counted(result)) == (8, {"added": 2, "updated": 1, "embedded": 2})
    assert shop.prices() == dict.fromkeys(range(5), "5") | {5: "7", 6: "8", 7: "9"}
    assert shop.prices(where="price=5") == dict.fromkeys(range(6), "5")
    assert counted(shop.index("new.csv", {6: "8"}, prune=True)) == {"removed": 2}
    assert shop.prices() == dict.fromkeys(range(6), "5") | {6: "8"}


def test_a_file_of_changes_updates_its_columns_and_hides_nothing(shop):
    rows = [(f"{number}.png", "5", f"thing {number}") for number in range(3)]
    diptych.index(shop.model, write_table(shop.folder / "all.csv", rows, ("image", "price", "title")), out=shop.out)
    assert counted(shop.index("today.csv", {2: "7", 3: "8"}, add=True)) == {"added": 1, "updated": 1, "embedded": 1}
    assert counted(shop.index("today.csv", {3: "9", 4: "1"}, add=True)) == {"added": 1, "updated": 1, "embedded": 1}
    assert shop.prices() == {0: "5", 1: "5", 2: "7", 3: "9", 4: "1"}
    assert shop.prices(where="price=5") == {0: "5", 1: "5"}
    assert shop.prices(where="title='thing 2'") == {2: "7"}


def test_an_unmounted_share_is_hidden_and_comes_back_at_no_cost(shop, tmp_path, capsys):
    (share := tmp_path / "photos/share").mkdir(parents=True)
    for number in range(12):
        (tmp_path / f"{number}.png").rename((share if number > 1 else share.parent) / f"{number}.png")
    diptych.index(shop.model, share.parent, out=shop.out)
    searcher, key = diptych.Searcher(shop.out, shop.model), shop.hits()[0]["id"]
    away = share.rename(tmp_path / "away")
    share.mkdir()
    assert counted(diptych.index(shop.model, share.parent, out=shop.out)) == {"hidden": 10}
    assert sorted(shop.prices()) == [0, 1] and len(searcher.index) == 2
    assert main(["index", shop.model.origin, str(share.parent), "--out", str(shop.out), "--precision", "fp32"]) == 0
    assert "Hidden but kept: 10 images" in capsys.readouterr().out
    away.replace(share)
    assert counted(diptych.index(shop.model, share.parent, out=shop.out)) == {"restored": 10}
    assert len(shop.hits()) == 12 and searcher.index.lookup(key)


def test_what_is_pruned_is_gone_from_the_disk(shop):
    shop.index("all.csv", {number: f"secret-{number}-" for number in range(12)}, approximate=True)
    embedding = shop.model.embed_images([shop.folder / "11.png"])[0]
    stored = lancedb.connect(shop.out).open_table("pictures").search(embedding).limit(1).to_list()[0]
    traces = b"secret-11-", b"/11.png", stored["key"].encode(), np.array(stored["vector"], np.float32).tobytes()
    assert all(trace in shop.bytes_on_disk() for trace in traces)
    searcher, kept = diptych.Searcher(shop.out, shop.model), {number: f"secret-{number}-" for number in range(11)}
    assert counted(shop.index("all.csv", kept)) == {"hidden": 1} and searcher.index.lookup(stored["key"]) is None
    with mock.patch.object(IndexWriter, "_rewrite", side_effect=SystemExit), pytest.raises(SystemExit):
        shop.index("all.csv", kept, prune=True)
    assert shop.index("all.csv", kept)["approximate"]  # It finishes what was begun.
    assert not any(trace in shop.bytes_on_disk() for trace in traces)
    assert shop.prices() == kept and len(searcher.search("a", top=99)) == 11


def test_python_adds_and_removes_entries(shop):
    shop.index("all.csv", {0: "5", 1: "6"})
    searcher = diptych.Searcher(shop.out, shop.model)
    result = searcher.add([shop.folder / "1.png", shop.folder / "2.png"], [{"price": 1.125}, {"price": 3, "new": True}])
    assert counted(result) == {"added": 1, "updated": 1, "embedded": 1}
    assert shop.prices(where="price<4") == {1: 1.125, 2: 3} and shop.prices(where="new=true") == {2: 3}
    assert counted(searcher.remove(shop.folder / "2.png")) == {"hidden": 1}
    assert len(searcher.search("a")) == 2
    assert counted(searcher.add(shop.folder / "2.png")) == {"restored": 1}
    assert counted(searcher.remove([shop.folder / "all.csv"], prune=True)) == {"removed": 2}
    for mistake in (lambda: searcher.remove(shop.folder / "9.png"), lambda: searcher.add(shop.folder / "gone.png")):
        with pytest.raises(InputError, match=r"no image, folder or source|file not found"):
            mistake()
    searcher.add(shop.folder / "3.png")
    with mock.patch.object(IndexWriter, "_rewrite", side_effect=SystemExit), pytest.raises(SystemExit):
        searcher.remove(shop.folder / "3.png", prune=True)
    searcher.remove(shop.folder / "3.png", prune=True)
    assert b"/3.png" not in shop.bytes_on_disk()
    assert counted(diptych.index(shop.model, out=shop.out, remove=shop.folder)) == {"hidden": 1}
    assert counted(diptych.index(shop.model, out=shop.out, prune=True)) == {"removed": 1}
    assert shop.hits() == []


@settings(max_examples=8)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["a.csv", "b.csv"]),
            st.dictionaries(st.integers(0, 4), st.sampled_from("123"), min_size=1),
            st.booleans(),
        ),
        min_size=2,
        max_size=5,
    )
)
def test_the_hits_are_those_of_each_source_as_it_was_last_given(model, tmp_path_factory, steps):
    shop, sources = Shop(model, tmp_path_factory.mktemp("shop")), {}
    for name, prices, prunes in steps:
        sources[name] = prices
        assert shop.index(name, prices, prune=prunes)["images"] == len(set().union(*sources.values()))
    expected = {number for prices in sources.values() for number, price in prices.items() if price != "3"}
    assert set(shop.prices(where="price<3")) == expected


def test_copies_products_and_a_least_score(shop):
    for name in ("copy 1.png", "copy 2.png"):
        shutil.copy(shop.folder / "0.png", shop.folder / name)
    names = ["0.png", "copy 1.png", "copy 2.png", *(f"{number}.png" for number in range(1, 7))]
    products = ["a", "a", "a", "a", "b", "b", "c", "", ""]
    table = write_table(shop.folder / "all.csv", zip(names, products, strict=True), ("image", "product"))
    diptych.index(shop.model, table, out=shop.out)
    searcher = diptych.Searcher(shop.out, shop.model)
    (hit,) = searcher.search(shop.folder / "0.png", top=1)
    assert [Path(one).name for one in (hit["image"], *hit["copies"])] == names[:3]
    every = shop.hits()
    assert (len(every), len(shop.hits(copies=True))) == (7, 9)
    firsts = {hit["columns"]["product"] or hit["image"]: hit for hit in reversed(every)}
    assert shop.hits(distinct="product") == sorted(firsts.values(), key=lambda hit: -hit["score"])
    assert shop.hits(min_score=(every[2]["score"] + every[3]["score"]) / 2) == every[:3]
    with pytest.raises(InputError, match="Did you mean 'product'"):
        shop.hits(distinct="prodct")


@pytest.mark.parametrize("step", ["create_table", "add", "optimize"])
def test_a_full_disk_never_wedges_an_index(shop, step, capsys):
    def fail(*_, **__):
        (shop.out / "pictures.lance/_versions").mkdir(parents=True, exist_ok=True)
        raise RuntimeError("lance error: LanceError(IO): No space left on device (os error 28)")

    owner = lancedb.db.LanceDBConnection if step == "create_table" else lancedb.table.LanceTable
    with mock.patch.object(owner, step, fail):
        assert main(["index", shop.model.origin, str(shop.folder / "*.png"), "--out", str(shop.out)]) == 1
    assert "The disk is full" in capsys.readouterr().err
    assert diptych.index(shop.model, shop.folder / "*.png", out=shop.out)["images"] == len(shop.hits()) == 12


def as_format_1(folder, sources):
    """Its embeddings become wrong, which shows the ones that are made anew."""
    database = lancedb.connect(folder)
    rows = database.open_table("pictures").to_arrow()
    rows = rows.drop_columns([name for name in rows.schema.names if name.startswith("form_")])
    rows = rows.drop_columns(["source", "run", "decoding", "hidden"])
    wrong = [[0.25] * len(rows["vector"][0])] * len(rows)
    rows = rows.set_column(0, rows.schema.field(0), pa.array(wrong, rows.schema.field(0).type))
    rows = rows.set_column(rows.schema.get_field_index("id"), "id", [[os.urandom(16).hex() for _ in range(len(rows))]])
    database.create_table("pictures", rows, mode="overwrite")
    manifest = json.loads((folder / MANIFEST_FILE).read_text())
    manifest = {
        name: one for name, one in manifest.items() if name not in ("forms", "runs", "has_hidden", "is_erasing")
    }
    (folder / MANIFEST_FILE).write_text(
        json.dumps(manifest | {"format_version": 1, "sources": list(map(str, sources))})
    )


def test_an_index_in_format_1_keeps_its_rows_and_embeds_only_what_decodes_otherwise(shop):
    Image.fromarray(np.arange(51000, 52024, dtype=np.uint16).reshape(32, 32)).save(shop.folder / "0.png")
    first, second = {0: "9,50", 1: "1250,75", 2: "3"}, {3: "15,00", 4: "2,00"}
    shop.index("a.csv", first)
    shop.index("b.csv", second)
    as_format_1(shop.out, [shop.folder / "a.csv", shop.folder / "b.csv"])
    stored = shop.bytes_on_disk()
    assert (shop.prices(), sorted(shop.prices(where="price<10"))) == (first | second, [0, 2, 4])
    assert shop.bytes_on_disk() == stored
    assert counted(shop.index("new.csv", {5: "1"})) == {"added": 1, "embedded": 1}
    assert counted(shop.index("a.csv", first)) == {"embedded": 1}
    assert shop.prices() == first | second | {5: "1"}
    hits = diptych.search(shop.out, shop.folder / "0.png", model=shop.model, top=99)["hits"]
    assert {Path(hit["image"]).name: hit["score"] for hit in hits}["0.png"] == pytest.approx(1, abs=1e-5)
    result = shop.index("b.csv", {3: "15,00"})
    assert (counted(result), result["rows"]) == ({"hidden": 1}, 5)


def test_pruning_erases_cells_that_were_replaced_earlier(shop):
    shop.index("main.csv", {0: "top-secret-value", 1: "2"})
    shop.index("main.csv", {0: "1", 1: "2"})
    assert b"top-secret-value" in shop.bytes_on_disk()
    with warnings.catch_warnings(action="error", category=UserWarning):
        shop.index("main.csv", {0: "1", 1: "2"}, prune=True)
    assert b"top-secret-value" not in shop.bytes_on_disk()


def test_a_class_keeps_its_label_while_the_others_are_unmounted(shop):
    for number, name in enumerate("aabb"):
        (folder := shop.folder / "classes" / name).mkdir(parents=True, exist_ok=True)
        noise(number).save(folder / f"{number}.png")
    diptych.index(shop.model, shop.folder / "classes", out=shop.out)
    shutil.rmtree(shop.folder / "classes" / "a")
    assert diptych.index(shop.model, shop.folder / "classes", out=shop.out)["updated"] == 0
    assert len(shop.hits(where="label=b")) == 2


def test_products_that_share_a_photo_are_distinct(shop):
    shutil.copy(shop.folder / "0.png", shop.folder / "copy.png")
    rows = [("0.png", "A"), ("copy.png", "B"), ("0.png", "C"), ("1.png", "A"), ("2.png", '{"choices": ["x", "y"]}')]
    diptych.index(shop.model, write_table(shop.folder / "t.csv", rows, ("image", "product")), out=shop.out)
    products = [hit["columns"]["product"] for hit in shop.hits(distinct="product")]
    assert sorted(products, key=str) == ["A", "B", "C", ["x", "y"]]
