"""Serving plain data, and looking through an index without a query."""

import io
import shutil
import threading
from unittest import mock

import numpy as np
import pillow_heif
import pytest
from PIL import Image

import diptych
from diptych.data.media.camera import camera_date
from diptych.models.encoder import Encoder
from diptych.workbench.layout import lay_out
from tests.pictures import noise, write_table
from tests.runs import EXACT
from tests.serving import encoded, serving
from tests.workbench import contents, indexed, taken_at, until, write_photos


def test_a_folder_is_searched_as_it_fills_and_its_index_lies_in_the_cache(shelf, tmp_path):
    photos = write_photos(tmp_path / "photos")
    (photos / "broken.jpg").write_bytes(b"no image")
    before = contents(photos)
    gate = threading.Event()
    embedded = []
    plain = Encoder.embed_images

    def counted(model, images):
        embedded.extend(images)
        return plain(model, images)

    def held(progress, count=1, detail=""):
        advance(progress, count, detail)
        if progress._title == "Indexing" and count:
            gate.wait(60)

    advance = diptych.console.Meter.advance
    with mock.patch.object(Encoder, "embed_images", counted), mock.patch("diptych.console.Meter.advance", held):
        with serving(photos, encoder=shelf / "shapes") as api:
            until(lambda: api("/api/models")["indexes"][0]["indexing"]["done"] == 16 == api("/api/browse", {})["total"])
            (index,) = api("/api/models")["indexes"]
            assert (index["name"], index["indexing"]["is_running"], index["indexing"]["total"]) == ("photos", True, 61)
            assert len(api("/api/search", {"text": "a bar", "top": 50})["hits"]) == 16
            gate.set()
            assert indexed(api)("/api/browse", {})["total"] == 60
            assert "broken.jpg" in api("/api/models")["indexes"][0]["indexing"]["notes"][0]
            assert api("/api/labels", status=404) and api("/api/models")["labelling"] is None
        assert contents(photos) == before and len(embedded) == 60
        noise(0).save(photos / "new.png")
        with serving(photos, encoder=shelf / "shapes") as api:
            assert indexed(api)("/api/browse", {})["total"] == 61 == len(embedded)
    assert diptych.cache()["index_bytes"] > 0 == diptych.cache(clear=True)["index_bytes"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("empty", {}, "no image"),
        ("photos", {"out": "photos/work"}, "among the images"),
        ("photos", {"out": "used"}, "in use"),
        ("photos", {"encoder": "writer"}, "no embeddings"),
        ("shapes", {"out": "work", "encoder": None}, "no images to label"),
        ("shapes", {}, "--encoder would have no effect"),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start(shelf, tmp_path, monkeypatch, name, options, message):
    monkeypatch.chdir(tmp_path)
    for folder in ("photos", "used"):
        write_photos(tmp_path / folder, 1)
    for model in ("shapes", "writer"):
        (tmp_path / model).symlink_to(shelf / model)
    (tmp_path / "empty").mkdir()
    with pytest.raises(diptych.InputError, match=message), serving(name, **{"encoder": "shapes"} | options):
        pass


def test_pages_fit_together_and_filters_come_from_the_columns(shelf, tmp_path):
    photos = write_photos(tmp_path / "photos")
    files = sorted(photos.iterdir())
    rows = [(path, price, "yes" if price % 2 else "no", path.name.split("-")[0]) for price, path in enumerate(files)]
    table = write_table(tmp_path / "stock.csv", rows, ("image", "price", "in stock", "colour"))
    with serving(table, shelf / "match", encoder=shelf / "shapes") as api:
        indexed(api)

        def paged(route, **body):
            pages = (api(route, body | {"top": 7, "offset": offset})["hits"] for offset in range(0, 63, 7))
            return [hit["image"] for page in pages for hit in page]

        assert paged("/api/browse") == list(map(str, files))
        assert paged("/api/search", text="a bar") == [
            hit["image"] for hit in api("/api/search", {"text": "a bar", "top": 60})["hits"]
        ]
        assert sorted(paged("/api/search", text="a bar", rerank="match", rerank_weight=1.0)) == list(map(str, files))
        assert paged("/api/browse", where=["price>10 price<20"]) == list(map(str, files[11:20]))
        assert paged("/api/browse", where=["camera_date>=2023-06-30", "in stock=true", "colour='black'"]) == [
            str(files[place]) for place in (3, 9)
        ]
        names = ("price", "in%20stock", "colour", "camera_date")
        price, stock, colour, date = (api(f"/api/column?name={name}") for name in names)
        assert (price["kind"], price["least"], price["greatest"], stock["kind"]) == ("number", "0", "59", "boolean")
        assert (colour["kind"], len(colour["values"])) == ("text", 6)
        assert (date["kind"], date["least"], date["greatest"]) == ("date", "2020-06-30", "2024-06-30")

        drawn = api("/api/map")
        left = {key for key, (x, _) in zip(drawn["ids"], drawn["points"], strict=True) if x <= 0.5}
        assert {hit["id"] for hit in api("/api/browse", {"region": [0, 0, 0.5, 1]})["hits"]} == left != set()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "heic"])
def test_a_camera_date_is_read_from_any_format(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    for written, expected in (("2019:12:31 23:59:58", "2019-12-31 23:59:58"), ("0000:00:00 00:00:00", None)):
        exif = taken_at(written).tobytes()
        if suffix == "heic":
            pillow_heif.from_pillow(noise(0)).save(path, exif=exif)
        else:
            noise(0).save(path, exif=exif)
        assert camera_date(path) == expected
    path.write_bytes(b"\xff\xd8\xff")
    assert camera_date(path) is None


def test_camera_dates_stay_through_updates_and_no_known_file_is_opened(shelf, tmp_path):
    photos = write_photos(tmp_path / "photos", 1)
    diptych.index(shelf / "shapes", photos, out=tmp_path / "index", **EXACT)
    noise(0).save(photos / "new.jpg", exif=taken_at("1999:01:02 03:04:05"))
    with mock.patch("diptych.indexing.camera_dates.camera_date", wraps=camera_date) as opened:
        result = diptych.index(shelf / "shapes", photos, out=tmp_path / "index", **EXACT)
    assert (opened.call_count, result["added"], result["updated"]) == (1, 1, 0)
    found = diptych.search(tmp_path / "index", "a", where="camera_date<2000", **EXACT)["hits"]
    assert [hit["columns"] for hit in found] == [{"camera_date": "1999-01-02 03:04:05"}]


@pytest.mark.parametrize("count", [0, 1, 3, 90, 1300])
def test_the_map_keeps_clusters_together(count):
    random = np.random.default_rng(0)
    clusters = random.integers(6, size=count)
    embeddings = (np.eye(32)[clusters] + 0.1 * random.standard_normal((count, 32))).astype(np.float32)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    points = lay_out(embeddings)
    assert points.shape == (count, 2) and ((points > 0) & (points < 1)).all()
    if count > 3:
        distances = np.square(points[:, None] - points).sum(2) + np.eye(count)
        assert (clusters[distances.argmin(1)] == clusters).mean() > 0.98
    else:
        assert np.isfinite(lay_out(np.ones_like(embeddings) / np.float32(32**0.5))).all()


def test_an_index_that_is_moved_away_takes_nothing_with_it(shelf, shapes, tmp_path):
    moving = shutil.copytree(shelf / "shapes.index", tmp_path / "moving")
    with serving(moving, shelf / "shapes.index") as api:
        moving.rename(tmp_path / "away")
        assert [index["problem"] is None for index in api("/api/models")["indexes"]] == [False, True]
        assert "'moving' has been moved" in api("/api/browse", {"index": "moving"}, 404)
        assert api("/api/search", {"index": "shapes.index", "text": "a"})["hits"]
        (tmp_path / "away").rename(moving)
        assert api("/api/browse", {"index": "moving"})["total"] == 36
        noise(0, (400, 30)).save(tmp_path / "a.tif")
        preview = api.send("/api/preview", {"image": encoded(tmp_path / "a.tif"), "size": 40})[2]
        assert (Image.open(io.BytesIO(preview)).format, Image.open(io.BytesIO(preview)).size) == ("JPEG", (40, 3))


def test_a_chat_goes_on_in_words_when_its_index_is_moved_away(shelf, tmp_path):
    moving = shutil.copytree(shelf / "talker.index", tmp_path / "moving")
    with serving(moving) as api:
        moving.rename(tmp_path / "away")
        assert api("/api/chat", {"messages": [{"parts": [{"text": "a red"}]}], "max_length": 3})["parts"]
