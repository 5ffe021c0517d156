"""Images look as a viewer for their field shows them."""

import io
import json
import struct
import subprocess
import sys
import threading
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

import diptych
from diptych import InputError
from diptych.data.media import decoding, memory
from diptych.data.media.images import as_image_ref, open_image, size_of
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen_encoder import FrozenEncoder
from tests.pictures import noise, photo, write_table
from tests.runs import EXACT, train

DISC = np.hypot(*np.mgrid[-24:24, -24:24]) < 15
RED, PAPER = (220, 30, 30), (248, 248, 238)
COLOURED = np.where(DISC[..., None], RED, PAPER).astype(np.uint8)


def seen(path, **settings):
    return np.asarray(open_image(path, **settings)).astype(int)


def tiff(path, values, **settings):
    tifffile.imwrite(path, values, **{"photometric": "minisblack", "planarconfig": "contig"} | settings)
    return path


def grey(inside, outside, dtype):
    return np.where(DISC, inside, outside).astype(dtype)


@pytest.mark.parametrize(
    ("inside", "outside", "dtype", "expected"),
    [
        (1397, 3966, np.uint16, (87, 247)),
        (1397, 3966, np.int16, (87, 247)),
        (300, 1000, np.uint16, (75, 249)),
        (51561, 52151, np.uint16, (0, 255)),
        (2570, 5140, np.uint16, (10, 20)),
        (-1000, 40, np.int16, (0, 255)),
        (0.2, 1.02, np.float32, (51, 255)),
        (338.8, 778.0, np.float64, (0, 255)),
        (1e-6, 3e-6, np.float32, (0, 255)),
    ],
)
def test_deep_values_show_their_content_whatever_one_pixel_holds(tmp_path, inside, outside, dtype, expected):
    values = grey(inside, outside, dtype)
    plain = seen(tiff(tmp_path / "a.tif", values, planarconfig=None, compression="lzw"))
    np.testing.assert_array_equal(plain[..., 0], np.where(DISC, *expected))
    np.testing.assert_array_equal(
        seen(Image.fromarray(values.astype(np.float32 if dtype == np.float64 else dtype))), plain
    )
    limits = np.finfo(dtype) if values.dtype.kind == "f" else np.iinfo(dtype)
    for odd in (limits.min, limits.max, 4096, *([np.nan, np.inf] if values.dtype.kind == "f" else [])):
        values[0, 0] = odd
        np.testing.assert_array_equal(seen(tiff(tmp_path / "a.tif", values, planarconfig=None))[1:], plain[1:])


@pytest.mark.parametrize(("mark", "is_tagged"), [(-3.4028235e38, True), (12345, True), (-9999, False), (np.nan, False)])
def test_a_border_without_data_is_black_and_changes_no_scale(tmp_path, mark, is_tagged):
    values = grey(100, 200, np.float32)
    values[:8] = mark
    tags = [(42113, "s", 0, repr(mark))] if is_tagged else []
    shown = seen(tiff(tmp_path / "a.tif", values, planarconfig=None, extratags=tags))[..., 0]
    np.testing.assert_array_equal(shown[8:], np.where(DISC, 100, 200)[8:])
    assert not shown[:8].any()


def bands(*more, dtype=np.uint8, white=255):
    return (np.dstack([COLOURED, *more]) * (white / 255)).round(0 if white > 1 else 6).astype(dtype)


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        (bands(dtype=np.uint16, white=4095), {"photometric": "rgb"}),
        (bands(dtype=np.uint16, white=65535), {"photometric": "rgb", "compression": "zlib", "byteorder": ">"}),
        (bands(dtype=np.float32, white=1), {"photometric": "rgb", "tile": (16, 16)}),
        (bands(dtype=np.uint16), {}),
        (bands(DISC * 70, DISC, dtype=np.uint16, white=4095), {}),
        (np.moveaxis(bands(DISC * 70, DISC, dtype=np.uint16, white=4095), 2, 0), {"planarconfig": "separate"}),
        (bands(70 + DISC), {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
        (bands(70 + DISC), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
    ],
)
def test_several_bands_are_read_by_the_first_three(tmp_path, values, settings):
    np.testing.assert_allclose(seen(tiff(tmp_path / "a.tif", values, **settings)), COLOURED, atol=1)


def test_true_alpha_inverted_grey_orientation_and_deep_png(tmp_path):
    on_white = np.where(DISC[..., None], RED, 255)
    cut_out = bands(DISC * 255, dtype=np.uint16, white=65535)
    np.testing.assert_array_equal(
        seen(tiff(tmp_path / "a.tif", cut_out, photometric="rgb", extrasamples=[2])), on_white
    )
    for values, expected in ((cut_out, on_white), (bands(dtype=np.uint16, white=4095), COLOURED)):
        (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values))
        np.testing.assert_allclose(seen(tmp_path / "a.png"), expected, atol=1)
    ramp, turned = np.arange(0, 4096, 64, dtype=np.uint16).reshape(4, 16), [(274, "H", 1, 6)]
    path = tiff(tmp_path / "b.tif", ramp, photometric="miniswhite", planarconfig=None, extratags=turned)
    np.testing.assert_allclose(seen(path)[..., 0], np.rot90(255 - ramp * (255 / 4095), -1), atol=1)


def with_swapped_primaries():
    """sRGB's profile, in which the first channel is green and the second red."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.heic"])
def test_a_colour_profile_is_followed_once(tmp_path, name):
    stored, path = Image.new("RGB", (64, 64), (30, 220, 30)), tmp_path / name
    stored.info["icc_profile"] = with_swapped_primaries()
    pillow_heif.from_pillow(stored).save(path) if "heic" in name else stored.save(path, **stored.info)
    for image in (open_image(path), open_image(open_image(path)), open_image(stored)):
        assert image.getpixel((9, 9)) == pytest.approx(RED, abs=4)
    assert stored.getpixel((9, 9)) == (30, 220, 30) and "icc_profile" in stored.info


def test_only_affected_images_miss_the_cache(trained, tmp_path):
    profiles = {"none": None, "srgb": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()}
    for name, profile in (profiles | {"damaged": b"junk" * 50, "wide": with_swapped_primaries()}).items():
        photo(0).save(tmp_path / f"{name}.png", icc_profile=profile)
    Image.fromarray(grey(51561, 52151, np.uint16)).save(tmp_path / "deep.png")
    images = [as_image_ref(tmp_path / f"{name}.png") for name in ("none", "srgb", "damaged", "wide", "deep")]
    encoder = FrozenEncoder(diptych.load(trained["model"], **EXACT), FeatureCache())
    stale = np.eye(encoder.width, dtype=np.float16)[:1]
    encoder.images.store.add({image.key: stale for image in images})
    assert (encoder.embed_images(images)[:, 0] == 1).tolist() == [True, True, True, False, False]


def encoded(image, kind, **settings):
    image.save(content := io.BytesIO(), kind, **settings)
    return content.getvalue()


def exif_with(*entries):
    """Beside an orientation that turns the image. Each entry is a tag, a type, a count and four bytes."""
    entries = [(274, 3, 1, b"\6\0\0\0"), *entries]
    listed = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + listed + bytes(4)


def test_odd_metadata_loses_no_image_and_no_orientation(tmp_path):
    upright, history = photo(0), PngImagePlugin.PngInfo()
    sideways = upright.transpose(Image.Transpose.ROTATE_90)
    history.add_itxt("XML:com.adobe.xmp", "<history/>" * 300_000, zip=True)
    for content in (
        encoded(sideways, "JPEG", exif=exif_with((282, 2, 3, b"72\0\0")), quality=95),
        encoded(sideways, "JPEG", exif=exif_with((305, 3, 1, b"\7\0\0\0")), quality=95),
        encoded(sideways, "PNG", exif=exif_with(), pnginfo=history),
        encoded(upright, "JPEG", exif=b"Exif\0\0http://not.tiff", dpi=(72, 72), quality=95),
        encoded(upright, "WEBP", exif=b"Exif\0\0http://not.tiff", lossless=True),
    ):
        (tmp_path / "a").write_bytes(content)
        assert np.abs(seen(tmp_path / "a") - upright).mean() < 4


@pytest.mark.parametrize("settings", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_nothing_else(tmp_path, settings):
    whole, path = encoded(noise(0, (64, 64)), "JPEG", **settings), tmp_path / "a.jpg"
    path.write_bytes(whole[:-2])
    np.testing.assert_array_equal(seen(path), Image.open(io.BytesIO(whole)))
    for end in (
        len(whole) - 40,
        len(whole) // 2,
        *([whole.index(b"\xff\xd1")] if "restart_marker_rows" in settings else []),
    ):
        path.write_bytes(whole[:end])
        with pytest.raises(InputError, match="truncated"):
            as_image_ref(path)


def write_dng(path):
    """A red disc on a Bayer sensor, behind a grey thumbnail."""
    scene = np.kron(COLOURED / 255, np.ones((4, 4, 1))) ** 2.2 * 4000
    mosaic = scene[..., 1].copy()
    mosaic[::2, ::2], mosaic[1::2, 1::2] = scene[::2, ::2, 0], scene[1::2, 1::2, 2]
    camera = [(271, "s", 0, "Maker"), (272, "s", 0, "Model"), (50706, "B", 4, (1, 4, 0, 0))]
    identity, neutral = (1, 1, 0, 1, 0, 1, 0, 1, 1, 1, 0, 1, 0, 1, 0, 1, 1, 1), (1, 1, 1, 1, 1, 1)
    camera += [(50721, "2i", 9, identity), (50728, "2I", 3, neutral)]
    sensor = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2)), (50717, "I", 1, 4095)]
    with tifffile.TiffWriter(path) as file:
        file.write(np.full((12, 16, 3), 128, np.uint8), subfiletype=1, subifds=1, extratags=camera)
        file.write(mosaic.astype(np.uint16), photometric="cfa", extratags=sensor)


def test_a_raw_photo_is_developed_and_its_thumbnail_never_passes_for_it(tmp_path, monkeypatch):
    write_dng(tmp_path / "a.DNG")
    red, green, blue = (shown := seen(tmp_path / "a.DNG"))[48, 48]
    assert shown.shape == (96, 96, 3) and red > 2 * max(green, blue)
    thumbnail = np.zeros((30, 40, 3), np.uint8)
    tifffile.imwrite(tmp_path / "b.NEF", thumbnail)
    tifffile.imwrite(tmp_path / "c.tif", thumbnail, subfiletype=1, extratags=[(271, "s", 0, "NIKON")])
    (tmp_path / "d.CR3").write_bytes(b"\0\0\0\x18ftypcrx " + bytes(200))
    reasons = {one["source"]: one["reason"][:11] for one in diptych.check(tmp_path)["skipped"]}
    assert reasons == dict.fromkeys(["b.NEF", "c.tif", "d.CR3"], "a RAW photo")
    monkeypatch.setitem(sys.modules, "rawpy", None)
    assert 'pip install ".[raw]"' in diptych.check(tmp_path)["skipped"][0]["reason"]


def test_check_decodes_a_heic_itself(tmp_path):
    pillow_heif.from_pillow(photo(0, (512, 512))).save(tmp_path / "a.HIF", thumbnails=[64])
    assert open_image(tmp_path / "a.HIF", smallest_side=32).size == (512, 512)


@given(
    size=st.tuples(st.integers(41, 150), st.integers(41, 150)),
    mode=st.sampled_from(["RGB", "RGBA", "P", "1", "LA"]),
)
def test_reducing_in_strips_equals_reducing_the_whole(size, mode):
    image = noise(0, size).convert(mode)
    if "A" in mode:
        image.putalpha(noise(1, size).convert("L"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_PIXELS_KEPT", 400)
        patch.setattr(decoding, "_PIXELS_IN_A_STRIP", 900)
        small = decoding.decode(encoded(image, "PNG"), "a.png")
    assert small.size == size
    np.testing.assert_array_equal(small.image, open_image(image).reduce(int(np.ceil((size[0] * size[1] / 400) ** 0.5))))


def blank_png(width, height):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header, rows = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0), bytes((1 + -(-width // 8)) * height)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows, 9)) + chunk(b"IEND", b"")


def test_a_200_megapixel_photo_is_taken_and_a_larger_claim_is_refused(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "phone.jpg")
    image = as_image_ref(tmp_path / "phone.jpg")
    assert size_of(image) == (16320, 12240)
    assert open_image(image).size == (4080, 3060) and open_image(image, 448).getpixel((5, 5)) == (90, 90, 90)
    (tmp_path / "bomb.png").write_bytes(blank_png(17000, 17000))
    with pytest.raises(InputError, match="over the limit of 260,000,000 pixels"):
        as_image_ref(tmp_path / "bomb.png")


def test_large_images_take_turns():
    entered = threading.Event()

    def other():
        with memory.reserved((1, 1), 600_000_000, 10**9):
            entered.set()

    with memory.reserved((1, 1), 600_000_000, 10**9), memory.reserved((1, 1), 1000, 10**9):
        (thread := threading.Thread(target=other)).start()
        assert not entered.wait(0.1)
    thread.join()
    assert entered.is_set()


def write_thermal(folder, gap):
    """Alike but for their temperature."""
    random, rows = np.random.default_rng(0), []
    for number in range(40):
        scene = 29000 + gap * (number % 2) + 2 * np.asarray(photo(number, (32, 32)).convert("L"), np.uint16)
        Image.fromarray((scene + random.integers(0, 9)).astype(np.uint16)).save(folder / f"{number}.png")
        rows.append((f"{number}.png", ("cold", "hot")[number % 2]))
    return write_table(folder / "labels.csv", rows, ("image", "label"))


def range_of(run):
    return json.loads((run / "model/diptych.json").read_text())["config"]["image"]["preprocess"]["value_range"]


def test_training_fits_one_scale_and_every_use_follows_it(shapes, tmp_path, capsys):
    table, run = write_thermal(tmp_path, 600), tmp_path / "run"
    assert train(shapes, run, data=table, val=[], steps=40)["after"]["top1"] == 100
    low, high = range_of(run)
    assert 29000 <= low < 29200 and 29900 < high < 30130 and f"from {low:g} for black" in capsys.readouterr().err
    model, hot = diptych.load(run, **EXACT), tmp_path / "1.png"
    by_hand = np.rint((np.asarray(Image.open(hot)).clip(low, high) - low) * (255 / (high - low))).astype(np.uint8)
    (expected,) = model.embed_images([Image.fromarray(by_hand)])
    for form in (hot, Image.open(hot), as_image_ref(Image.open(hot))):
        np.testing.assert_allclose(model.embed_images([form])[0], expected, atol=1e-5)
    assert diptych.load(run / "checkpoints/step-00000040").model.config.image.preprocess.value_range == (low, high)
    train(shapes, run, data=table, val=[], steps=41)
    train(shapes, tmp_path / "child", from_=run, steps=1)
    assert range_of(run) == range_of(tmp_path / "child") == [low, high]

    diptych.export(model, to="transformers", out=tmp_path / "hf")
    np.testing.assert_allclose(diptych.load(tmp_path / "hf", **EXACT).embed_images([hot])[0], expected, atol=1e-4)
    diptych.export(model, to="onnx", out=tmp_path / "onnx")
    program = "from onnx_encoder import *; print(OnnxEncoder('.').embed_images([Image.open('../1.png')])[0].tolist())"
    printed = subprocess.run([sys.executable, "-c", program], cwd=tmp_path / "onnx", capture_output=True, check=True)
    np.testing.assert_allclose(json.loads(printed.stdout), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("gap", "given", "expected"), [(30000, None, None), (600, "each", None), (600, "29000,3e4", [29000, 30000])]
)
def test_values_far_apart_get_no_shared_scale_and_the_user_can_choose(shapes, tmp_path, gap, given, expected):
    train(shapes, tmp_path / "run", data=write_thermal(tmp_path, gap), val=[], steps=1, value_range=given)
    assert range_of(tmp_path / "run") == expected
    with pytest.raises(InputError, match=r"--value-range cannot be '9,1': the first value"):
        train(shapes, tmp_path / "other", value_range="9,1")


@pytest.mark.parametrize(
    ("mode", "size", "settings", "message"),
    [
        ("P", (5700, 5700), {"transparency": 0}, "would take"),
        ("1", (300_000, 1), {}, "a side"),
        ("1", (1, 300_000), {}, "a side"),
    ],
)
def test_a_small_file_is_charged_for_its_conversion(mode, size, settings, message):
    Image.new(mode, size).save(content := io.BytesIO(), "PNG", **settings)
    with pytest.raises(ValueError, match=message):
        decoding.decode(content.getvalue(), "a.png", most_bytes=150_000_000)


def test_conversion_in_strips_changes_no_pixel(tmp_path, monkeypatch):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 40, 4), dtype=np.uint8)).save(
        path := tmp_path / "a.png"
    )
    whole = seen(path)
    monkeypatch.setattr(decoding, "_PIXELS_IN_A_STRIP", 300)
    assert (seen(path) == whole).all()


RAMP = np.linspace(0, 1, 48 * 48).reshape(48, 48)


@pytest.mark.parametrize(
    ("low", "high", "fill", "dtype"),
    [(0, 4095, 65535, "u2"), (280, 320, 0, "f4"), (5, 40, -999, "f4"), (0, 900, -32767, "i2"), (0, 900, -32768, "f4")],
)
def test_an_undeclared_fill_does_not_blank_the_image(tmp_path, low, high, fill, dtype):
    pixels = seen(tiff(tmp_path / "a.tif", np.where(DISC, low + (high - low) * RAMP, fill).astype(dtype)))
    assert np.ptp(pixels[DISC]) > 120


def test_deep_ppm_and_a_transparent_value(tmp_path):
    values = (4095 * RAMP).astype(np.uint16)
    (tmp_path / "a.ppm").write_bytes(b"P6 48 48 65535\n" + np.repeat(values, 3).astype(">u2").tobytes())
    assert np.abs(seen(tmp_path / "a.ppm")[..., 0] - 255 * RAMP).max() <= 1
    Image.fromarray(np.where(DISC, values, 50_000).astype(np.uint16)).save(tmp_path / "a.png", transparency=50_000)
    assert np.abs(seen(tmp_path / "a.png")[..., 0] - 255 * RAMP * DISC).max() <= 1


@pytest.mark.parametrize(
    "settings", [{"compression": "lerc"}, {"compression": "webp"}, {"bigtiff": True, "byteorder": ">"}], ids=str
)
def test_ordinary_tiffs_that_pillow_cannot_read(tmp_path, settings):
    assert np.abs(seen(tiff(tmp_path / "a.tif", COLOURED, photometric="rgb", **settings)) - COLOURED).max() <= 2


def test_a_tiff_with_a_deep_palette(tmp_path):
    colours = np.zeros((3, 65536), np.uint16)
    colours[:, [700, 9]] = 257 * np.array([RED, PAPER]).T
    path = tiff(tmp_path / "a.tif", np.where(DISC, 700, 9).astype("u2"), photometric="palette", colormap=colours)
    assert (seen(path) == COLOURED).all()


def test_a_shared_range_ignores_a_stray_image_and_survives_pack(tmp_path):
    for number in range(12):
        values = (29_000 + 40 * number + 300 * np.random.default_rng(number).random((48, 48))).astype(np.uint16)
        values[:3, :3] = values[:3, :3] if number else 50_000
        Image.fromarray(values).save(tmp_path / f"{number}.png")
    table = write_table(tmp_path / "t.csv", [(f"{number}.png", f"heat {number}") for number in range(12)])
    diptych.pack(table, out=tmp_path / "shards")
    ranges = []
    for name, data in (("files", table), ("packed", tmp_path / "shards")):
        diptych.train_clip(data, arch="tiny", steps=1, holdout=0, out=tmp_path / name, **EXACT)
        ranges.append(diptych.load(tmp_path / name).model.config.image.preprocess.value_range)
    assert ranges[0] == ranges[1] == pytest.approx((29_040, 29_740), abs=3)
