import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from diptych import InputError
from diptych.data.media import memory
from diptych.data.media.images import inspect_image, open_image
from diptych.data.media.preprocess import Augmentation, Preprocess
from tests.pictures import noise


def reopened(image, path, **settings):
    image.save(path, **settings)
    return np.asarray(open_image(path)).astype(int)


@pytest.mark.parametrize("suffix", ["png", "webp", "tiff"])
def test_exif_rotation(tmp_path, suffix):
    upright, exif = noise(0, (6, 4)), Image.Exif()
    exif[0x0112] = 6
    sideways = upright.transpose(Image.Transpose.ROTATE_90)
    np.testing.assert_array_equal(reopened(sideways, tmp_path / f"a.{suffix}", exif=exif, lossless=True), upright)
    np.testing.assert_array_equal(open_image(Image.open(tmp_path / f"a.{suffix}")), upright)


def test_transparency_lies_on_white(tmp_path):
    assert reopened(Image.new("RGBA", (2, 2), (0, 0, 200, 128)), tmp_path / "a.png")[0, 0].tolist() == [127, 127, 227]
    assert reopened(Image.new("LA", (2, 2), (0, 0)), tmp_path / "b.png").min() == 255
    palette = Image.fromarray(np.array([[0, 1]], dtype=np.uint8)).convert("P")
    palette.putpalette([0, 0, 0, 200, 10, 10])
    for name in ("c.png", "c.gif"):
        assert reopened(palette, tmp_path / name, transparency=0).tolist() == [[[255, 255, 255], [200, 10, 10]]]


def test_cmyk(tmp_path):
    cyan = reopened(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), tmp_path / "a.jpg")
    np.testing.assert_allclose(cyan[0, 0], [0, 255, 255], atol=3)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("a.png", np.uint16, 65535),
        ("a.png", np.uint16, 4095),
        ("a.tiff", np.uint16, 65535),
        ("a.tiff", np.int32, 65535),
        ("a.tiff", np.float32, 1),
    ],
)
def test_deep_grey_is_rescaled_not_clipped(tmp_path, name, dtype, white):
    grey = np.array([[0, 51, 153, 255]])
    deep = Image.fromarray((grey * white / 255).astype(dtype))
    np.testing.assert_array_equal(reopened(deep, tmp_path / name)[..., 0], grey)


def test_unusable_files_name_their_cause(tmp_path, monkeypatch):
    noise(0, (64, 64)).save(tmp_path / "whole.jpg")
    whole = (tmp_path / "whole.jpg").read_bytes()
    for content, cause in (
        (whole[: len(whole) // 2], "truncated"),
        (b"", "empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not a JPEG"),
    ):
        (tmp_path / "bad.jpg").write_bytes(content)
        with pytest.raises(InputError, match=cause):
            inspect_image("bad.jpg", tmp_path / "bad.jpg")
    monkeypatch.setattr(memory, "MAX_PIXELS", 1000)
    with pytest.raises(InputError, match="limit of 1,000 pixels"):
        open_image(tmp_path / "whole.jpg")


def test_a_file_that_changes_after_its_check_is_noticed(tmp_path):
    noise(0).save(tmp_path / "a.png")
    image = inspect_image("a.png", tmp_path / "a.png")
    noise(1).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="changed"):
        open_image(image)


def test_crop_pad_and_squash():
    thirds = Image.fromarray(np.repeat([[0, 100, 200]], 8, axis=1).repeat(8, axis=0).astype(np.uint8))
    crop, pad, squash = (
        Preprocess(size=6, fit=fit, resample="nearest").pixels(thirds)[..., 0] for fit in ("crop", "pad", "squash")
    )
    assert (crop == 100).all()
    assert (squash == [0, 0, 100, 100, 200, 200]).all()
    assert (pad[2:4] == squash[:2]).all()
    assert (pad[[0, 1, 4, 5]] == 255).all()


def test_reduced_jpeg_decoding_is_close_to_a_full_one(tmp_path):
    noise(0, (40, 30)).resize((1600, 1200), Image.Resampling.BICUBIC).save(tmp_path / "large.jpg", quality=95)
    rules = Preprocess(size=64)
    reduced, full = rules.pixels(tmp_path / "large.jpg"), rules.pixels(Image.open(tmp_path / "large.jpg"))
    assert np.abs(reduced.astype(int) - full).mean() < 2


@given(
    size=st.tuples(st.integers(1, 400), st.integers(1, 400)),
    fit=st.sampled_from(["crop", "pad", "squash"]),
    area=st.sampled_from([0.01, 0.6, 1.0]),
)
def test_any_shape_becomes_the_models_square(size, fit, area):
    rules, image = Preprocess(size=16, fit=fit, crop_share=0.9), noise(0, size)
    augmented = rules.augmented_pixels(image, Augmentation(area, flip=True), np.random.default_rng(0))
    assert rules.pixels(image).shape == augmented.shape == (16, 16, 3)


def test_flipping_mirrors_about_half_of_the_time():
    rules, image, random = Preprocess(size=32), noise(0), np.random.default_rng(0)
    drawn = [rules.augmented_pixels(image, Augmentation(flip=True), random) for _ in range(100)]
    mirrored = sum(np.array_equal(pixels, np.asarray(image)[:, ::-1]) for pixels in drawn)
    assert mirrored + sum(np.array_equal(pixels, image) for pixels in drawn) == 100
    assert 35 < mirrored < 65
