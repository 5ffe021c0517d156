"""Videos: their frames, and the commands that take them."""

import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import diptych
from diptych import InputError
from diptych.data.media import video
from diptych.data.media.images import open_frames
from tests.pictures import COLOURS, draw, write_table
from tests.runs import EXACT, train
from tests.videos import numbers_of, write_video


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.mp4", {}),
        ("b.MOV", {"codec": "libx264", "max_b_frames": 2}),
        ("c.avi", {}),
        ("d.avi", {"codec": "libx264", "max_b_frames": 2}),
        ("e.mkv", {"codec": "libx264"}),
        ("f.webm", {"codec": "libvpx", "options": {"live": "1"}}),  # as a browser records: no length, no index
        ("g.mts", {"codec": "libx264"}),
    ],
)
@pytest.mark.parametrize("rate", [25, 2])
def test_frames_are_the_middles_of_equal_stretches(tmp_path, name, settings, rate):
    path = write_video(tmp_path / name, 44, rate, gop_size=6, **settings)
    slack = 2 if name == "d.avi" else 1  # AVI cannot say that a decoder is two frames behind.
    np.testing.assert_allclose(numbers_of(open_frames(path, 4), 44), [5, 16, 27, 38], atol=slack)


def test_a_short_clip_repeats_its_frames(tmp_path):
    assert numbers_of(open_frames(write_video(tmp_path / "a.mp4", 2), 8), 2) == [0] * 4 + [1] * 4
    assert numbers_of(open_frames(write_video(tmp_path / "b.mp4", 1), 3), 1) == [0] * 3


def test_a_long_video_is_not_decoded_whole(tmp_path):
    path, seen, real = write_video(tmp_path / "long.mp4", 3000, gop_size=10), set(), video._Player._time
    with mock.patch.object(video._Player, "_time", lambda self, frame: seen.add(frame.pts) or real(self, frame)):
        open_frames(path, 8)
    assert 8 <= len(seen) <= 8 * 12


@pytest.mark.parametrize("clockwise", [90, 180, 270])
def test_rotation_is_honoured(tmp_path, clockwise):
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:16, :24] = 255
    (shown,) = open_frames(write_video(tmp_path / "a.mp4", [stored] * 3, rotation=clockwise), 1)
    assert np.abs(np.asarray(shown, int) - np.rot90(stored, -clockwise // 90)).mean() < 5


def test_a_broken_file_is_named(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", 100, options={"movflags": "faststart"}).read_bytes()
    playlist = b"ffconcat version 1.0\nfile whole.mp4\n"
    for name, content in {
        "cut": whole[: len(whole) // 2],
        "junk": b"junk" * 99,
        "empty": b"",
        "list": playlist,
    }.items():
        (tmp_path / f"{name}.mp4").write_bytes(content)
        with pytest.raises(InputError, match=rf"Cannot read the video .*{name}\.mp4"):
            open_frames(tmp_path / f"{name}.mp4", 8)
    result = diptych.check(tmp_path)
    assert (result["samples"], len(result["skipped"])) == (1, 4)


def test_dual_encoders_take_videos_and_their_training_refuses_them(trained, shapes, tmp_path):
    random, model = np.random.default_rng(0), diptych.load(trained["model"], **EXACT)
    (tmp_path / "clips").mkdir()
    clips = [
        write_video(tmp_path / f"clips/{one}.mp4", [np.asarray(draw(one, "disc", random))] * 12) for one in COLOURS
    ]
    table = write_table(tmp_path / "t.csv", [(clip, f"a {clip.stem} disc") for clip in clips], ("video", "caption"))
    mean = model.embed_images(open_frames(clips[0], 8)).mean(0)
    mixed = model.embed_images([Image.new("RGB", (9, 9)), clips[0]])
    np.testing.assert_allclose(mixed[1], mean / np.linalg.norm(mean), atol=1e-6)
    assert diptych.evaluate(model, table, frames=2)["text_to_image_r1"] > 80
    labelled = diptych.classify(model, clips, labels=[f"{one} disc" for one in COLOURS], templates="a {}")
    assert sum(one["label"].split()[0] in one["source"] for one in labelled["predictions"]) >= 5
    assert diptych.embed(model, tmp_path / "clips", out=tmp_path / "v.npy")["count"] == len(COLOURS)
    with pytest.raises(InputError, match="--frames would have no effect"):
        diptych.evaluate(model, shapes / "val.csv", frames=2)
    with pytest.raises(InputError, match="takes images only"):
        train(shapes, tmp_path / "run", data=table)
    photos = shutil.copytree(shapes / "images", tmp_path / "photos")
    shutil.copy(clips[0], photos)
    assert diptych.pack(photos, out=tmp_path / "shards")["samples"] == len(list((shapes / "images").iterdir()))
