"""`diptych shrink`, from the command to the model."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.engine.pacing import ending_at
from diptych.methods.shrink.allocation import block_fraction, whole_sizes
from diptych.methods.shrink.config import ShrinkOptions
from diptych.methods.shrink.fusing import parts_of, with_towers
from diptych.methods.shrink.one_shot import Surgery
from diptych.methods.shrink.sizes import Budget, TowerSize
from diptych.methods.shrink.stages import Stage, phases_of, with_schedule
from diptych.methods.shrink.token_embeddings import compacted, usual_rank, with_compact_words
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.folder import save_model
from diptych.models.importers.source import Source
from diptych.models.runtime import choose_runtime
from diptych.models.transformers_encoder import TransformersEncoder
from tests.runs import EXACT, assert_same_weights, dying_after, metrics_of, scores_of, train, weights_of

STAGED = {"stages": 2, "steps": 10, "save_every": 1, "keep_checkpoints": 0, "keep": 0.6, "prune_step": 3}
OPEN_ENDED = {"steps": None, "batch_size": None}


@pytest.fixture
def large(monkeypatch):
    """On a CPU, a run without a length only prunes a large model."""
    monkeypatch.setattr("diptych.methods.shrink.data._SMALL_MODEL", 0)


def shrink(model, shapes, out, **options):
    usual = EXACT | {"data": shapes / "train.csv", "val": shapes / "val.csv", "batch_size": 16, "steps": 3}
    return diptych.shrink(
        model, out=out, **{name: value for name, value in (usual | options).items() if value is not None}
    )


def size_of(run, prefix=""):
    return sum(tensor.numel() for name, tensor in weights_of(run).items() if name.startswith(prefix))


def assert_same_tower(run, model, tower):
    theirs = {
        name: one for name, one in diptych.load(model, **EXACT).model.state_dict().items() if name.startswith(tower)
    }
    torch.testing.assert_close({name: weights_of(run)[name] for name in theirs}, theirs, atol=0, rtol=0)


@pytest.fixture
def images(shapes, tmp_path):
    (tmp_path / "images").mkdir()
    for number, path in enumerate(sorted(shapes.rglob("*.png"))):
        shutil.copy(path, tmp_path / f"images/{number}.png")
    return tmp_path / "images"


@pytest.mark.parametrize("pick", ["one-shot", "gates", "one-shot+gates", "manual"])
def test_each_way_gives_the_size_and_keeps_what_was_learned(trained, shapes, tmp_path, pick):
    result = shrink(trained["model"], shapes, tmp_path, pick=pick, keep=0.5, steps=40, lr=1e-3)
    assert result["parameters_after"] == size_of(tmp_path) == pytest.approx(trained["parameters"] / 2, rel=0.01)
    assert result["parameters_before"] == trained["parameters"]
    assert result["after"]["mean_recall"] > 0.85 * result["before"]["mean_recall"]
    assert scores_of(tmp_path, shapes / "val.csv") == result["after"]
    before, after = result["footprint"].values()
    assert after["image_flops"] + after["text_flops"] < 0.7 * (before["image_flops"] + before["text_flops"])


def test_the_command_prunes_without_a_step_and_the_result_is_a_model_like_any(trained, shapes, tmp_path, capsys):
    command = ["shrink", trained["model"], str(shapes / "train.csv"), "--out", str(tmp_path / "half"), "--steps", "0"]
    assert main([*command, "--image-keep", "0.4", "--text-keep", "0.8"]) == 0
    assert "GFLOP for an image" in capsys.readouterr().out
    whole = trained["model"].removesuffix("model")
    for tower, share in (("image", 0.4), ("text", 0.8)):
        assert size_of(tmp_path / "half", tower) == pytest.approx(share * size_of(whole, tower), rel=0.01)
    assert weights_of(tmp_path / "half")["text.words"].equal(weights_of(whole)["text.words"])
    assert "What survives" in (tmp_path / "half/report.html").read_text()
    shutil.move(tmp_path / "half/model", moved := tmp_path / "moved")
    tuned = train(shapes, tmp_path / "tuned", from_=moved, lora=2)
    again = shrink(tmp_path / "tuned", shapes, tmp_path / "again", keep=0.7, pick="gates", teacher=trained["model"])
    assert "loss_matching" in metrics_of(tmp_path / "again")[0]  # The two still have one space.
    assert again["parameters_after"] == pytest.approx(0.7 * tuned["parameters"], rel=0.01)
    assert min(diptych.export(tmp_path / "again", to="onnx", out=tmp_path / "onnx")["parity"].values()) > 0.9999


def test_manual_stages_go_to_the_given_shape(hf, shapes, tmp_path):
    result = shrink(hf["siglip"], shapes, tmp_path, image_width=16, image_depth=1, stages=2, steps=4)
    assert result["structure"]["image"] == {"width": 16, "heads": [2], "units": [24], "merging": [0.0]}
    halfway = diptych.load(tmp_path / "stages/stage-1").model.config.image.transformer
    assert (halfway.width, len(halfway.layers)) == (24, 2)
    assert_same_tower(tmp_path, hf["siglip"], "text")


@pytest.mark.parametrize(
    "options",
    [
        {"pick": "one-shot+gates", "mask": 0.5, "chunk_size": 6, "ema": 0.8, "alpha": 0.5, "random_crop": 0.6},
        {"pick": "gates", "lora": 2, "layers": 1, "gate": ["hidden", "heads", "units", "branches"], "dropout": 0.1},
    ],
)
def test_resuming_before_at_and_after_a_prune_step(hf, shapes, tmp_path, options):
    shrink(hf["siglip"], shapes, tmp_path / "unbroken", **STAGED | options)
    with mock.patch.object(Surgery, "prune", autospec=True, side_effect=Surgery.prune) as prune:
        for steps in (0, 2, 1, 1, 1, 4):  # Gates are fused after steps 3 and 8, and the second stage begins after 5.
            with dying_after(steps):
                shrink(hf["siglip"], shapes, tmp_path / "broken", **STAGED | options)
        shrink(hf["siglip"], shapes, tmp_path / "broken", **STAGED | options)
    assert prune.call_count == (4 if options["pick"] == "one-shot+gates" else 0)
    assert_same_weights(tmp_path / "broken", tmp_path / "unbroken")
    last = [
        load_file(tmp_path / f"{run}/checkpoints/step-00000010/weights-00000.safetensors")
        for run in ("broken", "unbroken")
    ]
    torch.testing.assert_close(*last, atol=0, rtol=0)
    opened = [diptych.load(tmp_path / f"broken/checkpoints/step-{step:08d}") for step in (1, 4, 7, 10)]
    sizes = [sum(one.numel() for one in encoder.model.parameters()) for encoder in opened]
    assert sizes[0] > sizes[1] > sizes[3] == size_of(tmp_path / "broken")
    assert shrink(hf["siglip"], shapes, tmp_path / "broken", **STAGED | options | {"steps": 12})["steps"] == 12


def test_chunks_replay_the_same_gates_and_add_the_size_loss_once(hf, shapes, tmp_path):
    options = {"pick": "gates", "prune_step": 4, "steps": 5, "eps": 0.01, "gate_lr": 1.0, "log_every": 1}
    shrink(hf["clip"], shapes, tmp_path / "whole", **options)
    shrink(hf["clip"], shapes, tmp_path / "chunked", chunk_size=5, activation_checkpointing=True, **options)
    for name in ("loss", "gradient_norm"):
        whole, chunked = ([row[name] for row in metrics_of(tmp_path / run)] for run in ("whole", "chunked"))
        assert chunked == pytest.approx(whole, rel=1e-3)


def test_gates_follow_the_ramp_and_the_log_shows_it(hf, shapes, tmp_path):
    options = {"pick": "gates", "steps": 42, "prune_step": 40, "ramp_steps": 10, "image_keep": 0.5, "text_keep": 0.7}
    shrink(hf["clip"], shapes, tmp_path, **options)
    rows = [row for row in metrics_of(tmp_path) if row["phase"] == "stage-1-gated"]
    assert rows[0]["loss_matching"] > 0.01  # The student is its teacher but for the drawn gates.
    assert [rows[step]["image_target_sparsity"] for step in (4, 9, 39)] == pytest.approx([0.25, 0.5, 0.5], abs=1e-3)
    assert rows[-1]["image_expected_sparsity"] > 0.48 and rows[-1]["text_expected_sparsity"] > 0.28
    multipliers = [row["image_multiplier_1"] for row in rows]
    assert multipliers == sorted(multipliers) and multipliers[-1] > multipliers[0] == 10
    assert len(EventAccumulator(str(tmp_path / "tensorboard")).Reload().Images("structure")) >= 3


def test_images_alone_shrink_the_image_tower(trained, shapes, images, tmp_path):
    result = shrink(trained["model"], shapes, tmp_path / "run", data=images, val=None, steps=20, pick="manual")
    assert result["before"]["teacher_cosine"] == 100 > result["after"]["teacher_cosine"]
    assert result["val"][0]["after"]["matching_loss"] < result["untrained"]["matching_loss"]
    before, after = result["footprint"].values()
    assert after["image_parameters"] == pytest.approx(before["image_parameters"] / 2, rel=0.01)
    assert_same_tower(tmp_path / "run", trained["model"], "text")


def test_the_teacher_is_asked_once_for_each_input_and_never_changes(hf, shapes, tmp_path, monkeypatch):
    requested, real = [], Encoder.embed_images

    def counting(self, images):
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            requested.extend(image.key for image in images if hasattr(image, "key"))
        return real(self, images)

    monkeypatch.setattr(Encoder, "embed_images", counting)
    options = {"pick": "manual", "steps": 20, "lock": "text", "val": None, "holdout": 0}
    shrink(hf["siglip"], shapes, tmp_path / "first", **options)
    assert len(requested) == len(set(requested)) == 72 + 32  # with the probe's
    shrink(hf["siglip"], shapes, tmp_path / "second", **options)
    assert len(requested) == 72 + 32
    assert_same_weights(tmp_path / "first", tmp_path / "second")
    shrink(hf["siglip"], shapes, tmp_path / "live", feature_cache=False, **options)
    torch.testing.assert_close(weights_of(tmp_path / "live"), weights_of(tmp_path / "first"), atol=2e-3, rtol=0)
    assert_same_tower(tmp_path / "first", hf["siglip"], "text")


def test_a_teacher_of_another_family_teaches_and_lends_a_tower(trained, hf, shapes, tmp_path):
    options = {"teacher": trained["model"], "keep": 0.9, "steps": 80, "lr": 3e-3, "learn_temperature": True}
    result = shrink(hf["siglip"], shapes, tmp_path / "taught", **options)
    assert result["teacher"]["mean_recall"] >= result["after"]["mean_recall"] > result["before"]["mean_recall"] + 10
    assert list(result["footprint"]) == ["before", "teacher", "after"]
    result = shrink(hf["siglip"], shapes, tmp_path / "lent", teacher_tower="text", **options)
    assert result["after"]["mean_recall"] > result["before"]["mean_recall"] + 10
    assert_same_tower(tmp_path / "lent", trained["model"], "text")


def test_each_tower_may_have_its_own_source_and_precision(hf, shapes, tmp_path):
    options = {"text_from": hf["clip"], "image_precision": "bf16", "pick": "manual", "keep": 0.8}
    seen, real = set(), torch.nn.functional.linear

    def recording(input, weight, bias=None):
        output = real(input, weight, bias)
        if weight.requires_grad and torch.is_grad_enabled():
            seen.add((input.shape[-1] == 192, output.dtype))  # 192 values in a patch
        return output

    with mock.patch.object(torch.nn.functional, "linear", recording):
        shrink(hf["siglip"], shapes, tmp_path, **options)
    assert {(True, torch.bfloat16), (False, torch.float32)} <= seen and (True, torch.float32) not in seen
    model = diptych.load(tmp_path)
    assert model.model.config.text.transformer.causal and model.embed_texts(["a red circle"]).shape == (1, 32)


def test_any_transformers_model_can_teach(hf, shapes, tmp_path):
    image, texts = [next(shapes.rglob("*.png"))], ["a red circle", "A blue square that is large"]
    theirs, ours = (
        TransformersEncoder(Source.open(str(hf["siglip"])), choose_runtime(**EXACT)),
        diptych.load(hf["siglip"], **EXACT),
    )
    np.testing.assert_allclose(theirs.embed_images(image), ours.embed_images(image), atol=1e-4)
    np.testing.assert_allclose(theirs.embed_texts(texts), ours.embed_texts(texts), atol=1e-4)
    result = shrink(hf["clip"], shapes, tmp_path / "run", teacher=hf["chinese-clip"], flip=True, steps=12, lr=1e-3)
    losses = [row["loss_affinity"] for row in metrics_of(tmp_path / "run")]
    assert losses[-1] < losses[0] and result["footprint"]["teacher"]["image_flops"] > 0


def test_a_dry_run_writes_nothing_and_every_stage_gets_its_steps(hf, shapes, tmp_path):
    result = shrink(hf["siglip"], shapes, tmp_path / "dry", dry_run=True, stages=2, pick="one-shot+gates", steps=8)
    assert (result["steps"], (tmp_path / "dry").exists()) == (8, False) and result["estimated_seconds"] > 0
    result = shrink(hf["siglip"], shapes, tmp_path / "run", steps=None, samples=2, pick="gates", stages=2)
    assert result["steps"] == json.loads((tmp_path / "run/run.json").read_text())["resolved"]["steps"] == 4


@pytest.mark.parametrize(
    ("stages", "stops"), [(1, [180, 360]), (2, [90, 180, 270, 360]), (3, [60, 120, 180, 240, 300, 360])]
)
def test_a_timed_run_that_loses_a_third_of_its_steps_still_trains_its_last_student(stages, stops):
    options = with_schedule(ShrinkOptions(pick="gates", stages=stages), 540, is_timed=True)
    phases = phases_of(options, [Stage(number + 1, [], {}) for number in range(stages)], 540, 0)
    assert [phase.stop for phase in ending_at(phases, 10, 360)] == stops


def test_a_large_model_is_only_pruned_and_its_recipe_repeats_that(large, hf, shapes, tmp_path):
    assert shrink(hf["siglip"], shapes, None, dry_run=True, **OPEN_ENDED)["steps"] == 0
    result = shrink(
        hf["siglip"],
        shapes,
        tmp_path / "run",
        keep=0.35,
        pick="one-shot",
        teacher=f"{hf['siglip']}/../siglip",
        **OPEN_ENDED,
    )
    assert result["steps"] == 0 and sum(result["structure"]["text"]["heads"]) > 0
    diptych.shrink(recipe=tmp_path / "run/recipe.toml", out=tmp_path / "again")
    assert_same_weights(tmp_path / "run", tmp_path / "again")
    assert (
        shrink(hf["siglip"], shapes, tmp_path / "run", keep=0.35, pick="one-shot", steps=2, batch_size=None)["steps"]
        == 2
    )
    with pytest.raises(InputError, match="none to train"):
        shrink(hf["siglip"], shapes, tmp_path / "gates", pick="gates", prune_step=3000, **OPEN_ENDED)


def test_another_teacher_is_learned_from_however_large_the_model(large, hf, shapes, images, tmp_path):
    options = {"teacher": hf["clip"], "teacher_tower": "text", "data": images, "val": None}
    assert shrink(hf["siglip"], shapes, tmp_path / "run", **options | OPEN_ENDED)["steps"] > 0


def test_a_student_that_learns_its_temperature_starts_at_its_teachers(hf, shapes, tmp_path):
    shrink(hf["siglip"], shapes, tmp_path, keep=1, match=0, learn_temperature=True, steps=1)
    assert metrics_of(tmp_path)[0]["temperature"] == pytest.approx(np.exp(-2.5))
    assert metrics_of(tmp_path)[0]["gradient_norm"] < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0.5, "image_width": 16}, "leave --keep out"),
        ({"image_width": 64}, "at most 32"),
        ({"keep": 0.1, "pick": "one-shot"}, "have to get narrower"),
        ({"gate_lr": 0.1}, "--gate-lr would have no effect"),
        ({"pick": "gates", "prune_step": 3}, "none to train"),
        ({"pick": "gates", "steps": 0, "batch_size": None}, "need steps"),
        ({"lock": "text", "text_keep": 0.5}, "--text-keep would have no effect"),
        ({"teacher": "clip", "match": 1}, "one width"),
        ({"teacher": "bert"}, "does not embed both"),
        ({"pick": "gates", "gate": "units"}, "% stays"),
        ({"pick": "gates", "prune_step": 2, "ramp_steps": 9}, "never be reached"),
        ({"keep": 1, "calibration": 8}, "--calibration would have no effect"),
        ({"distill_weight": 0, "alpha": 0.5}, "--alpha would have no effect"),
        ({"match": 0, "distill_weight": 0}, "nothing to learn"),
        ({"data": "pictures", "text_keep": 0.5}, "only the image tower"),
        ({"data": "pictures", "teacher": "clip"}, "--teacher-tower text"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(hf, shapes, images, tmp_path, options, message):
    named = {"teacher": hf[options["teacher"]]} if "teacher" in options else {}
    named |= {"data": images} if "data" in options else {}
    with pytest.raises(InputError, match=message):
        shrink(hf["siglip"], shapes, tmp_path / "run", **options | named)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("pick", ["one-shot", "gates", "manual"])
def test_a_compact_word_table_meets_the_size_and_trains(trained, shapes, tmp_path, pick):
    result = shrink(trained["model"], shapes, tmp_path, pick=pick, keep=0.5, word_rank=8, steps=4)
    assert result["parameters_after"] == size_of(tmp_path) == pytest.approx(trained["parameters"] / 2, rel=0.01)
    text = diptych.load(tmp_path, **EXACT).model.text
    assert len(text.words) + len(text.word_codes) == text.config.vocab_size
    with pytest.raises(InputError, match="would not make the token embeddings smaller"):
        shrink(tmp_path, shapes, tmp_path / "again", word_rank=4)


def test_a_large_word_table_spares_the_blocks_and_less_is_never_more(trained):
    config = diptych.load(trained["model"], **EXACT).model.config
    text = config.text.model_copy(update={"vocab_size": 5000})
    sizes = {"image": TowerSize(config.image, config.embed_width), "text": TowerSize(text, config.embed_width)}
    whole, shares = sum(whole_sizes(sizes).values()), []
    for keep in np.arange(0.95, 0.3, -0.01):
        budget = Budget(("image", "text"), round(keep * whole), whole)
        rank = usual_rank(text, sizes, budget, budget, is_general=True)
        shares.append(
            block_fraction(
                budget, sizes | {"text": TowerSize(compacted(text, rank) if rank else text, config.embed_width)}
            )
        )
    assert max(np.diff(shares)) < 0.1 and shares[40] > 0.5


def test_common_words_stay_exact_and_the_others_get_the_best_low_rank_rows(trained, tmp_path):
    model = diptych.load(trained["model"], **EXACT)
    table, texts = model.model.text.words.detach(), ["a red square", "a blue circle"]
    compact = with_towers(
        model.model, {"text": with_compact_words(parts_of(model.model.text), 8, model.tokenizer, texts)}
    )
    rows, exact = compact.text.look_up(torch.arange(len(table))), list(compact.config.text.compact_words.exact)
    assert {token for ids in model.tokenize(texts) for token in ids} <= set(exact)
    assert rows[exact].equal(table[exact])
    others = sorted(set(range(len(table))) - set(exact))
    lost = torch.linalg.svdvals(table[others])[compact.config.text.compact_words.rank :].square().sum()
    torch.testing.assert_close((rows - table).square().sum(), lost, rtol=1e-3, atol=0)
    save_model(tmp_path / "compact", Pretrained(compact, model.tokenizer), "")
    for target in ("onnx", "transformers"):  # Each checks its own parity.
        diptych.export(tmp_path / "compact", to=target, out=tmp_path / target)
    back, ours = (
        diptych.load(tmp_path / name, **EXACT).embed_texts(["Zebra!"]) for name in ("transformers", "compact")
    )
    np.testing.assert_allclose(back, ours, atol=1e-5)
