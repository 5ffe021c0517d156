"""Whole runs: what they learn, what they touch, and what they say."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import diptych
from diptych import InputError
from diptych.models.loading import load_pretrained
from tests.pictures import write_noise_pairs, write_table
from tests.runs import EXACT, assert_same_weights, make_task, metrics_of, scores_of, train, weights_of


def changed(run, base):
    start = load_pretrained(base).model.state_dict()
    return {name for name, tensor in weights_of(run).items() if not torch.equal(tensor, start[name])}


def test_a_tiny_model_learns_and_eval_agrees(trained, shapes):
    assert trained["outcome"] == "helped"
    assert trained["before"]["image_to_text_r1"] < 30 < 80 < trained["after"]["image_to_text_r1"]
    assert "ignores the images" in trained["baseline"]
    assert scores_of(trained["model"], shapes / "test.csv") == trained["after"]
    assert diptych.evaluate(trained["model"], shapes / "labels.csv", templates=["a {} disc", "a {} bar"])["top1"] > 80


def test_the_run_folder_and_its_logs(trained):
    run = Path(trained["model"]).parent
    assert {"model", "recipe.toml", "metrics.jsonl", "report.html", "checkpoints"} < {
        path.name for path in run.iterdir()
    }
    environment = json.loads((run / "run.json").read_text())["environment"]
    assert (environment["packages"]["torch"], "git" in environment) == (torch.__version__, True)
    logged = {"loss", "loss_contrastive", "lr", "gradient_norm", "temperature", "batch_accuracy"}
    logged |= {"samples_per_second", "data_wait_share", "peak_memory_gb"}
    steps = metrics_of(run)
    assert all(math.isfinite(row[name]) for row in steps for name in logged)
    assert steps[-1]["loss"] < steps[0]["loss"] / 4
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx([row["loss"] for row in steps])
    assert board.Scalars("val/mean_recall")[0].step == 0


@pytest.mark.parametrize(
    "options",
    [
        {"arch": "flip-tiny", "mask": 0.5, "text_mask": 0.5, "drop_path": 0.1},
        {"loss": "sigmoid", "image_pooling": "attention", "text_pooling": "mean", "ema": 0.9},
        {"precision": "bf16", "steps": 60},
        {"image_tower": "dinov2", "text_tower": "xlm-roberta", "embed_width": 32, "layers": 1},
    ],
    ids=str,
)
def test_each_way_to_train_learns(shapes, hf, tmp_path, options):
    options = {name: hf[value] if name.endswith("_tower") else value for name, value in options.items()}
    result = train(shapes, tmp_path / "run", **{"steps": 100, "val_every": 50, "test": shapes / "test.csv"} | options)
    assert result["outcome"] == "helped"
    assert all(tensor.dtype == torch.float32 for tensor in weights_of(tmp_path / "run").values())
    again = scores_of(tmp_path / "run", shapes / "test.csv", precision=options.get("precision", "fp32"))
    assert again["mean_recall"] == pytest.approx(result["after"]["mean_recall"], abs=2)


def test_labels_alone_are_enough_to_train(shapes, tmp_path):
    result = diptych.train_clip(shapes / "labels.csv", arch="tiny", out=tmp_path / "run", steps=60, **EXACT)
    assert result["after"]["top1"] > 80


def test_top_layers_and_a_locked_tower_leave_the_rest_bit_identical(shapes, hf, tmp_path):
    result = train(shapes, tmp_path / "run", from_=hf["clip"], layers=1, lock="text", dropout=0.1)
    names = changed(tmp_path / "run", hf["clip"]) - {"log_scale"}
    top = ("image.transformer.blocks.2.", "image.final_norm.", "image.projection.")
    expected = {name: tensor for name, tensor in weights_of(tmp_path / "run").items() if name.startswith(top)}
    assert names == set(expected)
    assert result["trainable_parameters"] == sum(tensor.numel() for tensor in expected.values())


def test_lora_reaches_attention_and_is_merged(shapes, hf, tmp_path):
    result = train(shapes, tmp_path / "run", from_=hf["siglip"], lora=2, steps=20, lr=1e-2)
    names = changed(tmp_path / "run", hf["siglip"])
    assert {"image.transformer.blocks.0.attention.qkv.weight", "image.pooler.mlp.up.weight"} < names
    assert not any("norm" in name or "words" in name for name in names)
    name = "text.transformer.blocks.1.attention.out.weight"
    update = weights_of(tmp_path / "run")[name] - load_pretrained(hf["siglip"]).model.state_dict()[name]
    assert torch.linalg.matrix_rank(update, atol=1e-5) == 2
    assert result["after"]["mean_recall"] == max(row["mean_recall"] for row in metrics_of(tmp_path / "run", "val")[1:])


def test_layer_decay_and_weight_decay_rules(shapes):
    task = make_task(shapes / "train.csv", arch="tiny", layer_decay=0.5, head_lr_factor=3)
    rules = {name: task.parameter_rule(name, parameter) for name, parameter in task.model.named_parameters()}
    layers = ["projection.weight", "transformer.blocks.1.mlp.up.weight", "transformer.blocks.0.mlp.up.weight", "words"]
    assert [rules[f"text.{name}"].lr_share for name in layers] == [3, 0.5, 0.25, 0.25]
    exempt = ("bias", "norm.weight", "positions", "class_token", "log_scale")
    assert all(rule.decays != name.endswith(exempt) for name, rule in rules.items())


def test_a_warm_start_takes_the_weights_and_can_change_the_image_size(trained, shapes, tmp_path):
    result = train(shapes, tmp_path / "same", from_=Path(trained["model"]).parent, test=shapes / "test.csv", steps=1)
    assert (result["before"], result["steps"]) == (trained["after"], 1)
    train(shapes, tmp_path / "larger", from_=trained["model"], image_size=48, fit="pad", max_tokens=6)
    config = diptych.load(tmp_path / "larger").model.config
    assert (config.image.grid, config.image.preprocess.fit, config.text.rules.max_length) == (6, "pad", 6)


def test_watching_shows_forgetting_and_blending_undoes_it(trained, shapes, tmp_path):
    swapped = (
        (shapes / "train.csv").read_text().replace("a red", "a RED").replace("a blue", "a red").replace("RED", "blue")
    )
    (tmp_path / "swapped.csv").write_text(swapped.replace("is red", "is green").replace("a black", "a yellow"))
    options = {
        "from_": trained["model"],
        "watch": shapes / "test.csv",
        "images": shapes,
        "steps": 40,
        "lr": 1e-3,
        "holdout": 0,
    }
    plain = diptych.train_clip(tmp_path / "swapped.csv", out=tmp_path / "plain", **EXACT, **options)
    assert plain["watch"][0]["before"] == trained["after"]
    assert plain["watch"][0]["outcome"] == "hurt"
    assert any("diptych blend" in note for note in plain["notes"])

    blended = diptych.train_clip(tmp_path / "swapped.csv", out=tmp_path / "blended", blend=0.75, **EXACT, **options)
    assert blended["watch"][0]["after"]["mean_recall"] > plain["watch"][0]["after"]["mean_recall"]
    name, base = "image.projection.weight", weights_of(Path(trained["model"]).parent)
    torch.testing.assert_close(
        weights_of(tmp_path / "blended")[name], 0.75 * base[name] + 0.25 * weights_of(tmp_path / "plain")[name]
    )
    diptych.blend(tmp_path / "plain", trained["model"], share=0.75, out=tmp_path / "later/model")
    assert_same_weights(tmp_path / "later", tmp_path / "blended")


def test_temperature_is_fixed_or_learned_within_its_limit(shapes, tmp_path):
    train(shapes, tmp_path / "fixed", temperature=0.05)
    assert [row["temperature"] for row in metrics_of(tmp_path / "fixed")] == pytest.approx([0.05] * 6)
    train(shapes, tmp_path / "learned")
    temperatures = [row["temperature"] for row in metrics_of(tmp_path / "learned")]
    assert temperatures[0] == pytest.approx(0.07)
    assert len(set(temperatures)) == 6
    task = make_task(shapes / "train.csv", arch="tiny")
    with torch.no_grad():
        task.model.log_scale.fill_(9)
        task.after_update()
    assert task.model()[0].item() == pytest.approx(100)


def test_the_closing_phase_is_unmasked_with_its_own_schedule(shapes, tmp_path, monkeypatch):
    from diptych.models.image_tower import ImageTower

    embed, tokens = ImageTower.embed, []

    def counting(tower, inputs):
        result = embed(tower, inputs)
        tokens.extend([result.layout.length] * tower.training)
        return result

    monkeypatch.setattr(ImageTower, "embed", counting)
    train(shapes, tmp_path / "run", steps=10, mask=0.75, unmasked_share=0.3, lr=1e-3, chunk_size=64)
    assert tokens == [5] * 7 + [17] * 3
    rows = metrics_of(tmp_path / "run")
    assert [row["phase"] for row in rows] == ["masked"] * 7 + ["unmasked"] * 3
    assert rows[7]["lr"] == pytest.approx(1e-4)


def test_a_named_tokenizer_and_a_changed_shape(shapes, hf, tmp_path):
    train(shapes, tmp_path / "run", tokenizer=hf["bert"], text_depth=1, image_width=32, patch_size=16, embed_width=8)
    model = diptych.load(tmp_path / "run")
    assert model.tokenizer.encode(["a photo"]).ids == [(2, 6, 7, 3)]
    assert (model.model.text.depth, model.model.config.image.grid, model.embed_texts(["a"]).shape) == (1, 2, (1, 8))


@pytest.mark.parametrize(
    ("pairs", "outcome", "words"), [(6, "too_few", "too few to judge by"), (2, "not_held_out", "prove nothing")]
)
def test_a_few_pairs_run_with_a_note(hf, tmp_path, pairs, outcome, words):
    result = diptych.train_clip(write_noise_pairs(tmp_path / "data", pairs), from_=hf["clip"], out=tmp_path / "run")
    assert result["outcome"] == outcome
    assert words in result["verdict"]
    assert words in (tmp_path / "run/report.html").read_text()


def test_data_with_nothing_to_tell_apart_is_refused(tmp_path):
    write_noise_pairs(tmp_path, 3)
    for rows in ([("0.png", "a cat")], [(f"{number}.png", "the same") for number in range(3)]):
        with pytest.raises(InputError, match="nothing to tell apart"):
            diptych.train_clip(write_table(tmp_path / "t.csv", rows), arch="tiny", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_held_out_parts_are_the_same_in_eval(tmp_path):
    table = write_noise_pairs(tmp_path / "data", 120)
    result = diptych.train_clip(table, arch="tiny", out=tmp_path / "run", steps=3, seed=5, **EXACT)
    assert (result["samples"], result["after"]["images"], result["notes"]) == (96, 12, [])
    for part, scores in (("test", result["after"]), ("val", result["val"][0]["after"])):
        assert scores_of(tmp_path / "run", table, part=part) == scores


def test_several_validation_sets_caps_and_leaks(shapes, tmp_path):
    result = train(shapes, tmp_path / "run", val=[f"{shapes / 'train.csv'}:10", shapes / "labels.csv"])
    first, second = (one["after"] for one in result["val"])
    assert (first["images"], second["images"], "top1" in second) == (10, 36, True)
    assert {row["set"] for row in metrics_of(tmp_path / "run", "val")} == {"val", "val2"}
    assert any("10 of the 10 images" in note for note in result["notes"])
    assert (result["outcome"], result["gain"]) == ("not_held_out", {})


def test_captions_that_the_encoder_cannot_read_get_a_warning(hf, tmp_path, capsys):
    write_noise_pairs(tmp_path, 4)
    table = write_table(tmp_path / "t.csv", [(f"{number}.png", f"собака бежит {number}") for number in range(4)])
    diptych.train_clip(table, from_=hf["siglip"], out=tmp_path / "tuned", steps=1)
    assert "does not read" in capsys.readouterr().err
    diptych.train_clip(table, arch="tiny", out=tmp_path / "new", steps=1)
    assert "does not read" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("length", "steps", "samples"), [({"epochs": 2}, 18, 288), ({"epochs": 0.5}, 5, 80), ({"samples": 33}, 3, 48)]
)
def test_lengths(shapes, tmp_path, length, steps, samples):
    result = train(shapes, tmp_path / "run", **length)
    assert (result["steps"], result["samples"]) == (steps, samples)


def test_a_dry_run_writes_nothing_and_foresees_the_disk(shapes, hf, tmp_path):
    options = {"from_": hf["siglip"], "layers": 1, "epochs": 2, "val_every": 18}
    estimate = train(shapes, tmp_path / "run", dry_run=True, **options)
    assert list(tmp_path.iterdir()) == []
    assert min(estimate["estimated_seconds"], estimate["estimated_memory_bytes"]) > 0
    train(shapes, tmp_path / "run", **options)
    stored = sum(file.stat().st_size for file in (tmp_path / "run").rglob("*.safetensors"))
    assert estimate["estimated_disk_bytes"] == pytest.approx(stored, rel=0.1)
    assert estimate["estimated_cache_bytes"] == pytest.approx(diptych.cache()["bytes"], rel=0.1)


def test_training_leaves_the_callers_random_numbers_alone(shapes, tmp_path):
    state = torch.get_rng_state(), np.random.get_state()[1].copy()
    train(shapes, tmp_path / "run", dropout=0.1, mask=0.5)
    assert torch.equal(torch.get_rng_state(), state[0])
    assert (np.random.get_state()[1] == state[1]).all()


@pytest.mark.parametrize("rules", [{"image_size": 16}, {"max_tokens": 4}, {"fit": "pad"}], ids=str)
def test_before_is_the_starting_model_under_its_own_rules(trained, shapes, tmp_path, rules):
    result = train(shapes, tmp_path / "run", from_=trained["model"], test=shapes / "test.csv", steps=1, **rules)
    assert result["before"] == trained["after"]
    assert result["outcome"] != "helped"


def test_eval_takes_the_split_from_the_run(shapes, tmp_path, capsys):
    write_noise_pairs(tmp_path, 60)
    rows = [(f"{number}.png", f"text {number}", number // 3) for number in range(60)]
    table = write_table(tmp_path / "t.csv", rows, ("image", "caption", "patient"))
    options = {"arch": "tiny", "steps": 2, **EXACT}
    result = diptych.train_clip(table, out=tmp_path / "run", group="patient", holdout=0.4, **options)
    assert scores_of(result["model"], table, part="test") == result["after"]
    assert "not the test part" not in capsys.readouterr().err
    diptych.train_clip(table, out=tmp_path / "whole", val=shapes / "val.csv", **options)
    with pytest.raises(InputError, match="trained on all"):
        diptych.evaluate(tmp_path / "whole", table, part="test")
    assert "not the test part" in capsys.readouterr().err


@pytest.mark.parametrize("proof", ["test.csv", "test.csv:4"])
def test_a_soft_training_temperature_leaves_label_scores_sure(trained, shapes, tmp_path, proof):
    train(shapes, tmp_path / "run", from_=trained["model"], test=str(shapes / proof), temperature=5, lr=1e-6)
    image = [shapes / "images/test-red-disc-0.png"]
    (scores,) = diptych.load(tmp_path / "run").classify(image, ["red", "green", "blue"], templates="a {} disc")
    assert scores["red"] > 0.9


def test_a_runs_tokenizer_keeps_its_rules(trained, shapes, tmp_path):
    train(shapes, tmp_path / "run", tokenizer=Path(trained["model"]).parent, steps=1)
    first, second = (diptych.load(model).tokenizer for model in (trained["model"], tmp_path / "run"))
    assert second.encode(["A Red Disc"]) == first.encode(["a red disc"])


@pytest.mark.parametrize(
    ("options", "warning"),
    [({"text_mask": 0.5}, "drops nothing"), ({"lock": "image"}, "stays random"), ({"warmup_steps": 9}, "cut to 6")],
)
def test_settings_that_will_not_do_what_is_meant_get_a_warning(shapes, tmp_path, capsys, options, warning):
    train(shapes, tmp_path / "run", **options)
    assert warning in capsys.readouterr().err
