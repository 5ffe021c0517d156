"""One config behind flags, recipes and Python."""

import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import diptych
from diptych import InputError
from diptych.data.text.tokenizer import train_tokenizer
from diptych.engine.recipes import build_options
from diptych.methods.clip.config import ClipOptions
from diptych.methods.clip.defaults import choose_defaults
from diptych.methods.ground.config import TEXT_LM, GroundOptions
from diptych.models.dual_encoder import DualEncoder
from diptych.models.presets import PRESETS
from tests.cases import fuse
from tests.grounding import MAPPER, ground
from tests.runs import train

RECIPES = sorted((Path(__file__).parents[1] / "recipes").glob("*.*ml"))


def build(recipe=None, **settings):
    return build_options(ClipOptions, {"data": "d.csv", "out": "run"} | settings, recipe)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.toml", 'from = "base"\nbatch-size = 8\nlr = 1e-4\nepochs = 2\nval = "v.csv"\nflip = true'),
        ("r.yaml", "\ufefffrom: base\r\nbatch_size: 8\r\nlr: 1e-4\r\nepochs: 2\r\nval: [v.csv]\r\nflip: true"),
    ],
)
def test_flags_override_a_recipe(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    (tmp_path / "v.csv").touch()
    options = build(tmp_path / name, steps=5, flip=False)
    assert (options.from_, options.batch_size, options.lr, options.val) == ("base", 8, 1e-4, [str(tmp_path / "v.csv")])
    assert (options.steps, options.epochs, options.flip) == (5, None, False)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("r.toml", "bach_size = 8", "Unknown option 'bach_size' in .*r.toml. Did you mean 'batch_size'"),
        ("r.toml", "mask = 50", "--mask in .*r.toml cannot be 50: it should be less than 1"),
        ("r.toml", "lr = ", "Cannot read the recipe"),
        ("r.toml", "format_version = 3", "Upgrade Diptych"),
        ("r.yaml", "lr: 1\nlr: 2", "given twice"),
        ("r.yaml", "steps: yes", "--steps .*cannot be True"),
        ("r.yaml", "val: &a [x]\nwatch: *a", "aliases"),
        ("r.yaml", "lr: !!python/object/apply:os.getpid []", "Cannot read the recipe"),
        ("r.yaml", "- a list", "should hold settings"),
        ("r.ini", "", ".toml or .yaml"),
    ],
)
def test_bad_recipes(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        build(tmp_path / name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 1}, "batch of one"),
        ({"steps": 1, "minutes": 1}, "one length"),
        ({"arch": "tiny", "from_": "x"}, "one starting point"),
        ({"image_tower": "x"}, "both --image-tower and --text-tower"),
        ({"lr": float("nan")}, "--lr cannot be nan"),
        ({"layers": "most"}, "--layers cannot be 'most'"),
        ({"out": None}, "--out"),
        ({"lora_alpha": 4}, "--lora-alpha would have no effect"),
        ({"decay_every": 4}, "--decay-every would have no effect"),
        ({"tokenizer": "x"}, "--tokenizer would have no effect"),
        ({"unmasked_share": 0.5}, "--unmasked-share would have no effect"),
        ({"val": "v.csv", "holdout": 0.1}, "--holdout would have no effect"),
        ({"arch": "tiny", "blend": 0.5}, "partly random"),
        ({"weight": 2}, "one source"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_loads(settings, message):
    with pytest.raises(InputError, match=message):
        build(**settings)


def test_defaults_follow_the_data_and_the_machine():
    with torch.device("meta"):
        model = DualEncoder(PRESETS["B/16"].config(train_tokenizer(["a"], 300, 77)))

    def chosen(device, rows, gigabytes=16, **settings):
        runtime = SimpleNamespace(device=torch.device(device), precision="fp32", memory=lambda: gigabytes * 1e9)
        return choose_defaults(ClipOptions(**settings), model, rows, rows, runtime)

    assert [chosen("cpu", rows).batch_size for rows in (4, 100, 10**5)] == [4, 32, 256]
    assert [chosen(device, rows).layers for device, rows in (("cpu", 10**5), ("cuda", 500), ("cuda", 10**5))] == [
        1,
        1,
        "all",
    ]
    assert (
        chosen("cuda", 10**5).lr
        < chosen("cuda", 100).lr
        < chosen("cuda", 5000).lr
        < chosen("cuda", 10**5, arch="B/16").lr
    )
    large = {"batch_size": 4096, "layers": "all"}
    sizes = [
        chosen("cuda", 10**5, gigabytes, **large, **more).chunk_size
        for gigabytes, more in ((8, {}), (80, {}), (80, {"mask": 0.5}))
    ]
    assert sizes[0] < sizes[1] < sizes[2] < 4096


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.name)
def test_every_recipe_trains_at_a_tiny_size(shapes, cases, hf, painter, tmp_path, recipe):
    if recipe.name.startswith("vlm"):
        tiny = {"from_": hf["idefics3"], "steps": 2, "test": f"{shapes / 'test.csv'}:2", "holdout": 0}
        assert diptych.train_vlm(shapes / "val.csv", out=tmp_path, recipe=recipe, **tiny)["skipped_steps"] == 0
        return
    if recipe.name.startswith(("gill", "ground")):
        tiny = MAPPER | {"lm": hf["llama"], "encoder": hf["clip"], "painter": painter, "steps": 2}
        assert ground(shapes, tmp_path / "run", recipe=recipe, **tiny)["skipped_steps"] == 0
        return
    if "task" in tomllib.loads(recipe.read_text()):
        assert fuse(cases, "vqa", tmp_path / "run", recipe=recipe, bert=hf["bert"], max_tokens=30)["skipped_steps"] == 0
        return
    if "keep" in tomllib.loads(recipe.read_text()):
        short = {"steps": 6, "device": "cpu", "out": tmp_path / "run"}
        short |= {"prune_step": 1, "ramp_steps": 1} if "paper" in recipe.name else {}
        assert diptych.shrink(hf["siglip"], shapes / "train.csv", recipe=recipe, **short)["skipped_steps"] == 0
        return
    if recipe.name.startswith(("caption", "multicapclip")):
        tiny = {"encoder": hf["clip"], "tokenizer": hf["bert"], "arch": "tiny", "steps": 2, "text_only": True}
        result = diptych.train_caption(shapes / "train.csv", recipe=recipe, out=tmp_path / "run", **tiny)
        assert result["skipped_steps"] == 0
        return
    start = {"arch": "flip-tiny"} if build(recipe).arch else {"from_": hf["siglip"]}
    assert train(shapes, tmp_path / "run", recipe=recipe, steps=2, **start)["skipped_steps"] == 0


@pytest.mark.parametrize("settings", [{"visual_tokens": 4}, {"visual_tokens": 6}, {"join_chance": 0.5}])
def test_an_option_of_a_text_model_takes_one_whatever_its_value(settings):
    assert GroundOptions.parse(settings).usual_lm == TEXT_LM != GroundOptions.parse({}).usual_lm


def test_the_recipes_were_found():
    assert [sum(kind in recipe.name for recipe in RECIPES) for kind in ("laptop", "paper")] == [6, 5]
