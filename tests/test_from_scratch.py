"""The defaults of a dual encoder that starts from random weights."""

import tomllib

import numpy as np
import pytest
from PIL import Image

import diptych
from diptych import InputError
from diptych.methods.clip.base_model import base_model
from diptych.methods.clip.config import ClipOptions
from diptych.methods.clip.defaults import choose_defaults, default_epochs
from diptych.models.runtime import choose_runtime
from tests.pictures import write_table
from tests.runs import EXACT, assert_same_weights, dying_after

CHOICES = "optimizer", "captions_per_image", "batch_size", "lr", "schedule", "mask"
PLAIN = "adamw", 1, 64, 4.2e-4, "cosine", 0


@pytest.mark.parametrize(
    ("rows", "images", "given", "expected"),
    [
        (30_000, 6000, {}, ("muon", 5, 640, 3e-3, "linear", 0.5)),
        (60_000, 600, {}, ("muon", 5, 640, 3e-3, "linear", 0.5)),
        (512, 512, {}, ("muon", 1, 128, 3e-3, "linear", 0.5)),
        (6000, 6000, {"image_width": 384}, ("muon", 1, 256, 1.5e-3, "linear", 0.5)),
        (6000, 6000, {"patch_size": 24}, ("muon", 1, 128, 3e-3, "linear", 0)),
        (30_000, 6000, {"batch_size": 320, "mask": 0, "schedule": "step"}, ("muon", 5, 320, 2.1e-3, "step", 0)),
        (6000, 6000, {"image_width": 384, "batch_size": 64}, ("adamw", 1, 64, 2.1e-4, "cosine", 0)),
        (2555, 511, {}, PLAIN),
        (30_000, 6000, {"batch_size": 64}, PLAIN),
        (30_000, 6000, {"optimizer": "adamw"}, PLAIN),
        (30_000, 6000, {"lock": "text"}, PLAIN),
    ],
)
def test_the_defaults_follow_the_data_and_what_is_given(rows, images, given, expected):
    requested = ClipOptions(arch="small", image_depth=1, text_depth=1, **given)
    model = base_model(requested, ["a red disc"], None).model
    options = choose_defaults(requested, model, rows, images, choose_runtime("cpu", "fp32"))
    assert tuple(getattr(options, name) for name in CHOICES) == expected
    assert options.unmasked_share == (0 if options.mask else 0.1)
    assert default_epochs(options, model, rows) * rows / options.batch_size >= 380


def test_a_run_with_them_resumes_and_its_recipe_repeats_it(tmp_path):
    random = np.random.default_rng(0)
    for number in range(512):
        Image.fromarray(random.integers(256, size=(14, 14, 3), dtype=np.uint8)).save(tmp_path / f"{number}.png")
    rows = [(f"{number}.png", f"{word} {number}") for number in range(512) for word in ("noise", "number")]
    data = write_table(tmp_path / "pairs.csv", rows)
    options = EXACT | {"arch": "tiny", "image_size": 14, "patch_size": 2, "holdout": 0, "steps": 4, "save_every": 1}
    options |= {"unmasked_share": 0.25}
    diptych.train_clip(data, out=tmp_path / "whole", **options)
    recipe = tomllib.loads((tmp_path / "whole/recipe.toml").read_text())
    assert [recipe[name] for name in CHOICES] == ["muon", 2, 256, 3e-3, "linear", 0.5]
    with dying_after(2):
        diptych.train_clip(data, out=tmp_path / "cut", **options)
    with pytest.raises(InputError, match="--optimizer was not given and is now adamw"):
        diptych.train_clip(data, out=tmp_path / "cut", **options, optimizer="adamw")
    diptych.train_clip(data, out=tmp_path / "cut", **options)
    diptych.train_clip(recipe=tmp_path / "whole/recipe.toml", out=tmp_path / "again")
    for other in ("cut", "again"):
        assert_same_weights(tmp_path / "whole", tmp_path / other)
    sources = [write_table(tmp_path / f"{part}.csv", rows[part::2]) for part in (0, 1)]
    diptych.train_clip(sources, out=tmp_path / "apart", **options | {"steps": 2})
    assert tomllib.loads((tmp_path / "apart/recipe.toml").read_text())["captions_per_image"] == 1
    with pytest.raises(InputError, match="--unmasked-share would have no effect"):
        diptych.train_clip(data, out=tmp_path / "plain", **options, optimizer="adamw")
