"""Reading, streaming, mixing and writing shards."""

import io
import json
import tarfile
from collections import Counter
from fractions import Fraction
from types import SimpleNamespace

import fsspec
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import diptych
from diptych import DiptychError, InputError
from diptych.cli.main import main
from diptych.data import reading
from diptych.data.config import DataOptions
from diptych.data.reading import read_dataset
from diptych.data.sampling.mixture import Mixture
from diptych.data.sampling.order import apportion
from diptych.data.shards import archive, lanes
from diptych.data.sources import remote
from diptych.distributed import World
from diptych.engine.checkpoints import Checkpoints
from diptych.shared.contrastive.task import DualTask
from tests.pictures import noise, write_noise_pairs, write_table
from tests.runs import EXACT, assert_same_weights, dying_after, scores_of, train
from tests.shards import members_of, png, serving, write_shards, write_tar


@pytest.fixture(autouse=True)
def mostly_streamed(monkeypatch):
    monkeypatch.setattr(reading, "HELD_SAMPLES", 12)
    monkeypatch.setattr(lanes, "_SHUFFLED_SAMPLES", 16)
    monkeypatch.setattr(remote, "PAUSES", (0, 0, 0, 0))


def captions_of(source, **options):
    return [sample.caption for sample in read_dataset(source, DataOptions(**options)).samples]


def mixture_of(*sources, batch_size=8, weights=()):
    return Mixture([read_dataset(source, DataOptions(), streams=True) for source in sources], weights, batch_size, 0)


def seat(rank, size):
    world = World()
    world.rank, world.size = rank, size
    return world


def drawn_at(mixture, step, world=None, workers=0):
    return [sample.caption for sample in mixture.draw(step, world or World(), workers).samples]


def numbered(count):
    return [f"number {number}" for number in range(count)]


def test_patterns_folders_and_other_file_systems_name_the_same_shards(tmp_path):
    folder = write_shards(tmp_path / "s", [3, 2, 4])
    for shard in folder.iterdir():
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{shard.name}", shard.read_bytes())
    packed = write_tar(tmp_path / "all.tar.gz", members_of(range(9)), "w:gz")
    patterns = [f"{folder}/{pattern}.tar" for pattern in ("{00..02}", "{00,01,02}", "*")]
    for source in (folder, packed, f"memory://{tmp_path.name}/*.tar", *patterns):
        assert captions_of(source) == numbered(9)
    assert diptych.check(sorted(folder.iterdir()))["read_as"] == "WebDataset, 3 shards"


@given(
    sizes=st.lists(st.integers(1, 25), min_size=1, max_size=6).filter(lambda sizes: sum(sizes) > 1),
    batch_size=st.integers(2, 20),
    ranks=st.integers(1, 5),
    workers=st.integers(0, 2),
)
def test_each_sample_is_seen_once_in_an_epoch_by_any_team(tmp_path_factory, sizes, batch_size, ranks, workers):
    folder = write_shards(tmp_path_factory.mktemp("shards"), sizes)
    alone, *members = (mixture_of(folder, batch_size=batch_size) for _ in range(ranks + 1))
    for epoch in range(2):
        seen = []
        for step in range(epoch * alone.steps_per_epoch, (epoch + 1) * alone.steps_per_epoch):
            parts = [drawn_at(member, step, seat(rank, ranks), workers) for rank, member in enumerate(members)]
            batch = drawn_at(alone, step)
            assert [caption for part in parts for caption in part] == batch
            seen += batch
        assert sorted(seen) == sorted(numbered(sum(sizes)))


def test_any_step_can_be_drawn_first_and_epochs_differ(tmp_path):
    folder = write_shards(tmp_path, [30, 17, 25, 8])
    mixture = mixture_of(folder)
    batches = [drawn_at(mixture, step) for step in range(20)]
    assert [drawn_at(mixture, step) for step in (13, 2, 19, 18)] == [batches[step] for step in (13, 2, 19, 18)]
    assert batches[:10] != batches[10:]
    assert len({int(caption.split()[1]) // 20 for caption in batches[0]}) > 2


@given(count=st.integers(0, 500), weights=st.lists(st.integers(1, 50), min_size=1, max_size=5))
def test_shares_add_up_and_never_shrink(count, weights):
    shares, later = (apportion(total, list(map(Fraction, weights))) for total in (count, count + 1))
    assert sorted(after - before for before, after in zip(shares, later, strict=True)) == [0] * (len(weights) - 1) + [1]
    assert apportion(count * sum(weights), list(map(Fraction, weights))) == [count * weight for weight in weights]


def test_sources_are_mixed_by_size_or_by_weight(tmp_path):
    shards, table = write_shards(tmp_path / "s", [40, 30]), write_noise_pairs(tmp_path / "t", 10)
    by_size = mixture_of(shards, table)
    assert set(Counter(caption for step in range(10) for caption in drawn_at(by_size, step)).values()) == {1}
    weighted = mixture_of(shards, table, weights=[1, 3])
    batches = [drawn_at(weighted, step) for step in range(5)]
    assert [sum(caption.startswith("image number") for caption in batch) for batch in batches] == [6] * 5
    assert {count for text, count in Counter(sum(batches, [])).items() if text.startswith("image number")} == {3}  # noqa: RUF017


def test_the_command_mixes_formats(shapes, tmp_path, capsys):
    shards = sorted(map(str, write_shards(tmp_path / "s", [20, 20]).iterdir()))
    command = ["train", "clip", str(shapes / "labels.csv"), *shards, "--arch", "tiny", "--steps", "3"]
    assert main([*command, "--weight", "1", "--weight", "3", "--out", str(tmp_path / "run")]) == 0
    assert "and 1 more (75% of each batch)" in capsys.readouterr().err
    assert main([*command, "--weight", "1", "--out", str(tmp_path / "other")]) == 2
    assert "a --weight for each of the 2 sources" in capsys.readouterr().err
    diptych.train_clip(recipe=tmp_path / "run/recipe.toml", out=tmp_path / "again")
    assert_same_weights(tmp_path / "run", tmp_path / "again")


def test_fields_come_from_members_or_from_json(tmp_path):
    facts = json.dumps({"caption": ["one", "two"], "de": "eins", "patient": 7, "label": "cat"}).encode()
    members = [("./a/x.JPG", png(0)), ("./a/._x.JPG", b"junk"), ("./a/x.seg.png", png(1)), ("./a/x.json", facts)]
    members += [("b/x.png", png(2)), ("b/x.txt", "café".encode("cp1252")), ("b/x.cls", b"3"), ("b/x.pkl", b"cos\n")]
    shard = write_tar(tmp_path / "0.tar", members)
    samples = read_dataset(shard, DataOptions(group="patient", encoding="cp1252")).samples
    found = [(row.image.source, row.caption, row.label, row.group) for row in samples]
    assert found[::2] == [("0.tar/a/x.jpg", "one", "cat", "7"), ("0.tar/b/x.png", "café", "3", "")]
    assert "its .txt, line 1 is not valid utf-8" in read_dataset(shard, DataOptions()).skipped[0].reason
    assert captions_of(shard, text_column="de")[0] == "eins"
    with pytest.raises(InputError, match=r"has a member '\.fr'"):
        captions_of(shard, text_column="fr")


def test_members_never_reach_the_disk_and_links_are_not_followed(tmp_path):
    (tmp_path / "in").mkdir()
    shard = write_tar(tmp_path / "in/0.tar", [("../out.png", png(0)), ("../out.txt", b"up"), *members_of([1])])
    with tarfile.open(shard, "a") as tar:
        link = tarfile.TarInfo("1.json")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "secret")
        tar.addfile(link)
    result = diptych.pack(shard, out=tmp_path / "in/packed")
    assert (result["samples"], result["skipped"][0]["reason"]) == (1, "its .json is a link or a special file")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in"]


def test_limits_of_archives_and_patterns(tmp_path, monkeypatch):
    huge = tarfile.TarInfo("0.png")
    huge.size = 2 << 30
    (tmp_path / "huge.tar").write_bytes(huge.tobuf() + bytes(2048))
    huge.type = tarfile.XHDTYPE
    (tmp_path / "header.tar").write_bytes(huge.tobuf() + bytes(2048))
    write_tar(tmp_path / "wide.tar", [(f"0.{number}", b"") for number in range(101)])
    write_tar(tmp_path / "long.tar", [(f"{number}.x", b"") for number in range(201)])
    (tmp_path / "text.tar").write_text("image,caption\n" * 100)
    monkeypatch.setattr(archive, "MAX_MEMBERS", 200)
    for name, message in {
        "huge.tar": "limit of 1 GiB",
        "header.tar": "limit of 4 MiB",
        "wide.tar": "over 100 members",
        "long.tar": "limit of 200 members",
        "text.tar": "not a tar file",
        "{0..99999999999}.tar": "limit of 1,000,000 files",
        "{huge,gone}.tar": "no file or folder at .*gone.tar",
    }.items():
        with pytest.raises(InputError, match=message):
            captions_of(f"{tmp_path}/{name}")
    with pytest.raises(InputError, match="runs no commands"):
        captions_of("pipe:cat 0.tar")


@pytest.mark.parametrize("cut", [0, 700, 2048 * 3, 2048 * 3 + 100, 2560 * 4])
@pytest.mark.parametrize("counted", [True, False])
def test_a_shard_that_is_cut_short_is_named_and_its_rest_is_used(tmp_path, cut, counted):
    folder = write_shards(tmp_path, [15, 10, 10])
    (folder / "01.tar").write_bytes((folder / "01.tar").read_bytes()[:cut])
    if counted:
        (folder / "sizes.json").write_text('{"00.tar": 15, "01.tar": 10, "02.tar": 10}')
    elif cut == 0:
        with pytest.raises(InputError, match=r"01\.tar is not a tar file"):
            diptych.check(folder)
        return
    result = diptych.check(folder)
    assert result["samples"] == 25 + max(0, (cut - 512) // 2560)
    assert "damaged" in result["skipped"][0]["reason"]
    assert all(entry["source"].startswith("01.tar/") for entry in result["skipped"])
    assert not counted or result["samples"] + len(result["skipped"]) == 35


def test_wrong_counts_are_noticed(tmp_path, capsys):
    folder = write_shards(tmp_path, [15, 10])
    (folder / "sizes.json").write_text('{"00.tar": 14, "01.tar": 3}')
    assert diptych.check(folder)["samples"] == 25
    assert "counted afresh" in capsys.readouterr().err
    (folder / "sizes.json").write_text('{"00.tar": 15, "01.tar": 3}')
    assert "it and 7 more are left out" in diptych.check(folder)["skipped"][0]["reason"]


@pytest.mark.parametrize(
    "files",
    [
        {"sizes.json": {"00.tar": 12, "01.tar": 9}},
        {"00_stats.json": {"successes": 12}, "01_stats.json": {"successes": 9}},
        {"_info.json": {"splits": {"train": {"filenames": ["00.tar", "01.tar"], "shard_lengths": [12, 9]}}}},
    ],
)
def test_stated_counts_save_reading_the_shards(tmp_path, files):
    write_shards(tmp_path, [12, 9])
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    with serving(tmp_path) as server:
        assert mixture_of(server.url + "/{00..01}.tar").rows == 21
    assert "01.tar" not in dict(server.requests)


@pytest.mark.parametrize("ranges", [True, False])
def test_dropped_connections_lose_and_repeat_nothing(tmp_path, ranges):
    big = io.BytesIO()
    noise(0, (700, 700)).save(big, "BMP")
    write_tar(tmp_path / "00.tar", [*members_of(range(5)), ("big.bmp", big.getvalue()), ("big.txt", b"big")])
    write_tar(tmp_path / "01.tar", members_of(range(5, 30)))
    with serving(tmp_path, ranges, drops=2) as server:
        fetched = read_dataset(server.url + "/{00..01}.tar?signature=secret", DataOptions())
    assert (fetched.fingerprint, fetched.skipped) == (read_dataset(tmp_path, DataOptions()).fingerprint, [])
    assert "secret" not in fetched.name
    assert (len(server.requests), any(start for _, start in server.requests)) == (6, ranges)


def test_a_server_that_fails_ends_the_run_saved_and_it_resumes_to_the_same_weights(shapes, tmp_path, monkeypatch):
    folder, options = write_shards(tmp_path / "s", [20, 20, 20]), {"steps": 10, "flip": True, "mask": 0.5}
    train(shapes, tmp_path / "local", data=folder, **options)
    with serving(folder, drops=1) as server:
        options["data"] = server.url + "/{00..02}.tar"
        with monkeypatch.context() as patch, pytest.raises(DiptychError, match=r"Cannot reach .* \(status 503\)"):
            patch.setattr(DualTask, "after_update", lambda _: setattr(server, "status", 503))
            train(shapes, tmp_path / "remote", workers=0, **options)
        assert Checkpoints(tmp_path / "remote", 0).steps() == [4]
        server.status = None
        train(shapes, tmp_path / "remote", **options)
        with pytest.raises(InputError, match="There is no file at"):
            captions_of(server.url + "/03.tar")
    assert_same_weights(tmp_path / "local", tmp_path / "remote")


def test_streaming_resumes_with_lora_and_the_cache(shapes, hf, tmp_path, monkeypatch):
    folder = write_shards(tmp_path / "s", [20, 20, 20])
    options = {"data": folder, "from_": hf["siglip"], "lora": 2, "layers": 1, "epochs": 2.5, "save_every": 2}
    train(shapes, tmp_path / "unbroken", **options)
    filled = diptych.cache()["bytes"]
    train(shapes, tmp_path / "one-epoch", **options | {"epochs": 1})
    assert diptych.cache()["bytes"] == filled
    monkeypatch.setenv("DIPTYCH_CACHE", str(tmp_path / "another-cache"))
    with dying_after(5):
        train(shapes, tmp_path / "broken", workers=0, **options)
    train(shapes, tmp_path / "broken", workers=3, **options)
    assert_same_weights(tmp_path / "unbroken", tmp_path / "broken")


def test_streamed_rows_that_are_broken_or_held_out_are_not_trained_on(tmp_path, monkeypatch):
    folder = write_shards(tmp_path / "s", [12, 12])
    copies = [(f"copy-{name}", content) for name, content in members_of(range(12))]
    write_tar(folder / "02.tar", [("bad.png", png(0)[:90]), ("bad.txt", b"x"), ("mute.png", png(99)), *copies])
    seen, losses = Counter(), DualTask.losses

    def watched(task, batch, passes):
        seen.update(image.key for image in batch.selection.images)
        return losses(task, batch, passes)

    monkeypatch.setattr(DualTask, "losses", watched)
    result = diptych.train_clip(folder, arch="tiny", epochs=2, batch_size=4, out=tmp_path / "run", **EXACT)
    assert sorted(entry["source"] for entry in result["skipped"]) == ["02.tar/bad.png", "02.tar/mute.png"]
    assert (result["after"]["images"], len(seen), result["samples"], result["skipped_rows"]) == (2, 22, 64, 2)
    assert scores_of(tmp_path / "run", folder, part="val") == result["after"]


def test_packed_shards_are_resized_counted_and_read_by_webdataset(tmp_path):
    sizes = {"wide.png": (300, 100), "small.png": (20, 30), "tall.png": (80, 160)}
    for number, (name, size) in enumerate(sizes.items()):
        noise(number, size).save(tmp_path / name)
    rows = [(name, f"café {name} {copy}", name[0], "p") for name in (*sizes, "gone.png") for copy in range(2)]
    table = write_table(tmp_path / "t.csv", rows, ("image", "caption", "label", "patient"))
    result = diptych.pack(table, out=tmp_path / "out", size=40, shard_size=4, group="patient")
    assert (result["samples"], result["shards"], len(result["skipped"])) == (6, 2, 2)
    assert json.loads((tmp_path / "out/sizes.json").read_text()) == {"000000.tar": 4, "000001.tar": 2}
    read = webdataset.WebDataset(f"{tmp_path}/out/{{000000..000001}}.tar", shardshuffle=False).decode("pil")
    classes = json.loads((tmp_path / "out/diptych-shards.json").read_text())["classes"]
    found = {one["txt"]: (one["jpg"].size, classes[one["cls"]]) for one in read}
    resized = {"wide.png": (120, 40), "small.png": (20, 30), "tall.png": (40, 80)}
    assert found == {caption: (resized[name], label) for name, caption, label, _ in rows[:6]}
    samples = read_dataset(tmp_path / "out", DataOptions(group="patient")).samples
    assert sorted((row.caption, row.label, row.group) for row in samples) == sorted(row[1:] for row in rows[:6])


def test_packing_streams_leaves_nothing_half_done_and_overwrites_nothing(tmp_path, monkeypatch):
    folder = write_shards(tmp_path / "s", [20, 20])
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.setattr("diptych.commands.pack.write_manifest", lambda *_: SimpleNamespace().crash)
        diptych.pack(folder, out=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["s"]
    diptych.pack(folder, out=tmp_path / "out")
    assert sorted(captions_of(tmp_path / "out")) == sorted(numbered(40))
    with pytest.raises(InputError, match="is in use"):
        diptych.pack(tmp_path / "out", out=folder)
    (tmp_path / "out/diptych-shards.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade Diptych"):
        captions_of(tmp_path / "out")


def test_packing_turns_an_image_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(0, (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    diptych.pack(tmp_path / "a.jpg", out=tmp_path / "out")
    with tarfile.open(tmp_path / "out/000000.tar") as tar:
        packed = Image.open(tar.extractfile("0000000000.jpg"))
        assert (packed.size, dict(packed.getexif())) == ((20, 40), {})


def test_http_shards_go_through_the_proxy(tmp_path, monkeypatch):
    folder = write_shards(tmp_path / "shards", [3])
    with serving(folder) as proxy, serving(folder) as origin:
        monkeypatch.setenv("http_proxy", proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert diptych.check(f"{origin.url}/00.tar")["samples"] == 3
    assert proxy.requests and not origin.requests
