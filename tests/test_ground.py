"""Grounding: its step against the plain one, and its runs."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F

import diptych
from diptych.data.config import DataOptions
from diptych.data.reading import read_dataset
from diptych.engine.optimizer import Optimizer
from diptych.errors import InputError
from diptych.evaluation.scores import Searches
from diptych.losses.contrastive import Matches
from diptych.methods.ground.decision_head import (
    calibrated_threshold,
    fitted_head,
    head_for,
    macro_f1,
    retrieves_by,
    threshold_accuracy,
)
from diptych.methods.ground.diagnostics import retrieval_accuracies
from diptych.methods.ground.language import Reading
from diptych.methods.ground.losses import generation_losses
from diptych.methods.ground.opening import open_language_model
from diptych.methods.ground.packing import packed
from diptych.methods.ground.sequences import Rows
from diptych.methods.ground.tokenizer import Words
from diptych.models.runtime import choose_runtime
from tests.checkpoints import LANGUAGE_MODELS, from_hub
from tests.grounding import MAPPER, ground, step_of, task_of, three_passes
from tests.pictures import COLOURS, SHAPES, write_table
from tests.runs import EXACT, assert_same_weights, dying_after, metrics_of, scores_of, weights_of


@pytest.fixture
def start(hf):
    return {"lm": hf["llama"], "encoder": hf["clip"]}


@pytest.fixture
def distinct(shapes, tmp_path):
    """Seven pairs of different lengths, so that joining leaves one over."""
    rows = [(shapes / f"images/val-{one}-bar-0.png", f"a {one} bar" + " that is" * n) for n, one in enumerate(COLOURS)]
    return write_table(tmp_path / "distinct.csv", [*rows, (shapes / "images/val-red-disc-0.png", "disc")])


@pytest.mark.parametrize("family", LANGUAGE_MODELS)
def test_every_way_to_read_equals_each_sequence_alone(family, hf):
    lm, lengths = open_language_model(str(hf[family]), choose_runtime(**EXACT), False), np.array([9, 2, 30, 5])
    assert (lm.packs, lm.caches) == {"bloom": (False, True), "mamba": (False, False)}.get(family, (True, True))
    rows = [torch.randint(2, 200, (length,)) for length in lengths]
    expected = [lm.model(row[None]).logits[0] for row in rows]
    hidden = lm.read(lm.embed(torch.cat(rows)).requires_grad_(), lengths, np.array([4, 0, 29, 5]))
    nothing = torch.zeros(0, lm.width)
    torch.testing.assert_close(lm.logits(hidden, nothing), torch.cat(expected), atol=1e-4, rtol=1e-4)
    reading = Reading(lm, [lm.embed(row[:-1]) for row in rows])
    reading.select(order := torch.tensor([2, 2, 1]))
    reading.extend(lm.embed(torch.stack([rows[one][-1] for one in order])))
    last = torch.stack([expected[one][-1] for one in order])
    torch.testing.assert_close(lm.logits(reading.hidden, nothing), last, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_plain_attention_in_16_bits_gives_the_states_and_gradients_of_fp32(family, hf):
    lengths, frozen, found = np.array([9, 2, 30, 5]), np.array([4, 0, 20, 3]), []
    for precision in ("fp32", "bf16"):
        lm = open_language_model(str(hf[family]), choose_runtime("cpu", precision), False)
        inputs = lm.embed(torch.arange(46) + 2).float().requires_grad_()
        hidden = lm.read(inputs, lengths, frozen).float()
        (hidden * torch.arange(hidden.numel()).view_as(hidden).sin()).sum().backward()
        found.append((hidden, inputs.grad))
    for exact, rounded in zip(*found, strict=True):
        assert (rounded - exact).norm() < 0.1 * exact.norm()
    assert not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 40)), min_size=1, max_size=30), st.sampled_from([1, 16]))
def test_packing_places_each_token_once_and_a_sequence_in_one_row(sizes, multiple):
    frozen, lengths = np.array(sizes)[:, 0], np.array(sizes).sum(1)
    stages = packed(lengths, frozen, multiple)
    places, owners, positions = (
        torch.cat([getattr(one, name) for one in stages], 1) for name in ("places", "owners", "positions")
    )
    assert sorted(places[owners >= 0].tolist()) == list(range(lengths.sum()))
    for owner, length in enumerate(lengths):
        assert (owners == owner).any(1).sum() == 1 and positions[owners == owner].tolist() == list(range(length))


@pytest.mark.parametrize(
    ("family", "joins", "more"),
    [
        ("llama", 0, {}),
        ("llama", 1, {"chunk_size": 2, "prompt": "a photo of"}),
        ("qwen3", 1, {"retrieval_head": "mapper"}),
        ("opt", 0, {"generation_head": "linear", "chunk_size": 3}),
        ("bloom", 1, {}),
    ],
)
def test_two_passes_give_the_loss_and_gradients_of_three(family, joins, more, shapes, distinct, hf):
    options = {"lm": hf[family], "encoder": hf["clip"], "target_encoder": hf["clip"], "extra_negatives": 0}
    mapper = {"img_tokens": 3, "target_tokens": 2} if "generation_head" in more else MAPPER
    task = task_of(shapes, data=distinct, batch_size=7, join_chance=joins, fit_rows=0, **options, **mapper, **more)
    task.target.of = lambda texts, stores=False, whole=task.target.of: whole(texts)[:, : len(task.network.usual_target)]
    calls = []
    task.script.lm.model.base_model.register_forward_hook(lambda *_: calls.append(1))
    ours = step_of(task)
    assert len(calls) <= 2 or "chunk_size" in more
    samples = read_dataset(distinct, DataOptions()).samples
    rows = [samples[row] for row in task.order.rows_at(0)]
    plain = three_passes(task, rows, diptych.load(hf["clip"], **EXACT), 1 + joins)
    torch.testing.assert_close(ours, plain, atol=3e-4, rtol=2e-3)


def test_only_the_new_weights_move_and_the_rows_keep_their_norm(shapes, hf):
    task = task_of(shapes, lm=hf["qwen3"], encoder=hf["clip"], target_encoder=hf["bert"], **MAPPER)
    lm, network = task.script.lm, task.network
    frozen = {name: one.clone() for name, one in lm.model.state_dict().items()}
    before = {name: one.clone() for name, one in network.named_parameters()}
    Optimizer(task, task.options, task.runtime).step(task.batch(0, None), 1e-2)
    torch.testing.assert_close(dict(lm.model.state_dict()), frozen, rtol=0, atol=0)
    assert [name for name, one in network.named_parameters() if torch.equal(one, before[name])] == []
    for name, table in zip(("inputs", "outputs"), lm.rows(), strict=True):
        torch.testing.assert_close(network.table(name).norm(dim=1), table.norm(dim=1).mean().expand(3))


def test_the_heads_read_the_tokens_that_they_should(shapes, start, hf):
    task = task_of(shapes, **start, target_encoder=hf["clip"], **MAPPER)
    network, script, states = task.network, task.script, torch.randn(2, 3, 32, requires_grad=True)
    for head, used in ((network.queries, [True, False, False]), (network.conditions, [True] * 3)):
        assert torch.autograd.grad(head(states).sin().sum(), states)[0].any(2)[0].tolist() == used
    rows, first = Rows(), [5, 6, 7]
    script.add_texts(rows, {0: first})
    script.add_texts(rows, {1: first, 2: [8]})
    assert rows.ids[: rows.lengths[0]] == [0, *first, -1, -2, -3] and rows.ids[-4:] == [8, -1, -2, -3]
    alone, joined, _ = script.states(rows, script.read(rows, network.table("inputs")), range(3))
    torch.testing.assert_close(alone, joined)


def test_the_losses_have_their_known_values(shapes, start, distinct):
    error = torch.zeros(1, 77, 768, requires_grad=True)
    assert generation_losses(error - 0.5, torch.zeros(1, 77, 768)).item() == pytest.approx(0.5 * math.sqrt(768))
    assert not torch.autograd.grad(generation_losses(error, error.detach()), error)[0].any()
    task = task_of(shapes, **start, data=distinct, batch_size=7)
    task.network.log_scale.data.fill_(-50)
    assert step_of(task)[0]["retrieval"].item() == pytest.approx(math.log(7))


def test_a_true_pair_is_no_negative(shapes, start):
    task, samples = task_of(shapes, **start), read_dataset(shapes / "train.csv", DataOptions()).samples
    batch = task.batch(0, None)
    assert len(batch.images) == len(samples) // 2  # The extra negatives are all the other images.
    assert batch.matches.known[:, 1].bincount().tolist() == [6] * 12


def test_a_run_learns_every_job_and_shows_it(grounded, shapes):
    before, after, run = grounded["before"], grounded["after"], Path(grounded["model"]).parent
    assert after["text_to_image_r1"] > 85 > 25 > before["text_to_image_r1"] and grounded["outcome"] == "helped"
    steps = metrics_of(run)  # A random language model's logits are too flat to write well.
    assert (
        steps[-1]["loss_caption"] < steps[0]["loss_caption"] - 0.2
        and after["generation_loss"] < before["generation_loss"]
    )
    assert after["target_r1"] > 60 > before["target_r1"] and -1 < grounded["threshold"] < 1
    again = scores_of(run, shapes / "test.csv", painted=2, paint_steps=2)
    assert {name: again[name] for name in after} == pytest.approx(after, abs=1e-3)
    report = Path(grounded["report"]).read_text()
    assert all(heading in report for heading in ("Generated images", "Example searches", "Example captions"))
    assert [one.step for one in EventAccumulator(str(run / "tensorboard")).Reload().Images("examples")] == [100, 200]


def test_a_tiny_set_is_learned_whole(shapes, start, distinct, tmp_path):
    result = ground(
        shapes, tmp_path / "run", **start, data=distinct, val=None, holdout=0, steps=30, fit_rows=0, lr=0.01
    )
    assert result["after"]["text_to_image_r1"] == result["after"]["image_to_text_r1"] == 100


def test_fitted_heads_find_images_before_any_step(shapes, hf, trained, tmp_path):
    options = {"lm": hf["llama"], "encoder": trained["model"], "steps": 1, "lr": 1e-9}
    fitted, random = (ground(shapes, tmp_path / str(rows), **options, fit_rows=rows)["after"] for rows in (144, 0))
    assert fitted["text_to_image_r1"] > random["text_to_image_r1"] + 25


@pytest.mark.parametrize(("family", "tokens"), [("llama", 6), ("qwen3", 4), ("gemma2", 1)])
def test_the_prefix_starts_as_a_guess_of_the_caption_and_img0_as_its_end(shapes, hf, trained, family, tokens):
    options = {"lm": hf[family], "encoder": trained["model"], "visual_tokens": tokens, "join_chance": 0}
    fitted, random = (task_of(shapes, **options, fit_rows=rows) for rows in (144, 0))
    assert step_of(fitted)[0]["img_token"] < step_of(random)[0]["img_token"]
    lm, colours = fitted.script.lm, list(COLOURS)
    images = [shapes / f"images/test-{colour}-bar-0.png" for colour in colours]
    embeddings = torch.from_numpy(diptych.load(trained["model"]).embed_images(images))
    prefixes = fitted.network.inputs(embeddings)[1:].view(len(colours), tokens, -1).detach() * lm.input_scale
    if tokens > 1:
        torch.testing.assert_close(prefixes[0, 0], lm.embed(torch.tensor(lm.words.line_break)))
    words = lm.embed(torch.tensor([ids[0] for ids in lm.words.ids([f" {colour}" for colour in colours])]))
    guessed = ((prefixes - prefixes.mean(0)).sum(1) @ torch.linalg.pinv(words - words.mean(0))).argmax(1)
    assert (guessed == torch.arange(len(colours))).sum() >= len(colours) - 1


def test_a_start_token_that_the_tokenizer_never_adds_gives_way_to_a_line_break(hf):
    assert Words(hf["llama"], 1000).start == [0]
    words = Words(Path(__file__).parent / "formats/language-model", 1000)
    assert words.text(words.start) == "\n"


def test_a_resumed_run_equals_an_unbroken_one_and_two_processes_one(shapes, start, hf, tmp_path):
    options = start | MAPPER | {"target_encoder": hf["clip"], "save_every": 2, "batch_size": 5, "eps": 1e-2}
    ground(shapes, tmp_path / "whole", **options)
    with dying_after(3):
        ground(shapes, tmp_path / "cut", **options)
    assert diptych.load(tmp_path / "cut/checkpoints/step-00000002").embed_texts(["a"]).shape == (1, 256)
    ground(shapes, tmp_path / "cut", **options)
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")
    ground(shapes, tmp_path / "two", **options, processes=2, strategy="fsdp", chunk_size=2)
    torch.testing.assert_close(weights_of(tmp_path / "two"), weights_of(tmp_path / "whole"), atol=1e-4, rtol=1e-3)


def test_the_model_folder_is_complete_and_can_be_gone_on_from(grounded, shapes, tmp_path):
    moved = shutil.copytree(grounded["model"], tmp_path / "moved")
    assert json.loads((moved / "diptych.json").read_text())["config"]["frozen"] == dict.fromkeys(
        ["lm", "encoder", "painter"]
    )
    images = [shapes / f"images/val-red-{shape}-0.png" for shape in SHAPES]
    assert diptych.load(moved, **EXACT).caption(images) == diptych.load(grounded["model"], **EXACT).caption(images)
    prompts = [
        (f"a {colour} {shape}", "retrieve" if shape == "bar" else "generate") for colour in COLOURS for shape in SHAPES
    ]
    decisions = write_table(tmp_path / "decisions.csv", prompts, ("prompt", "decision"))
    result = ground(shapes, tmp_path / "on", from_=moved, steps=1, decisions=decisions)
    assert result["before"]["text_to_image_r1"] > 85 and result["decision_f1"] == 100
    ground(shapes, tmp_path / "again", recipe=tmp_path / "on/recipe.toml", steps=None, batch_size=None)
    assert_same_weights(tmp_path / "on", tmp_path / "again")
    diptych.index(result["model"], shapes / "val.csv", out=tmp_path / "index")
    settings = {"picture": "force", "max_length": 0, "paint_steps": 1, "candidates": 1}
    replies = diptych.load(result["model"]).chat_batch(["a red bar", "a red disc"], tmp_path / "index", **settings)
    assert [reply.pictures[0].source is None for reply in replies] == [False, True]


def test_no_img_tokens_give_a_plain_captioner(shapes, start, tmp_path):
    result = ground(shapes, tmp_path / "run", **start, img_tokens=0, precision="bf16")
    assert "cider" in result["after"] and "mean_recall" not in result["after"]
    assert all(one.dtype == torch.float32 for one in weights_of(tmp_path / "run").values())
    with pytest.raises(InputError, match="without IMG tokens"):
        diptych.index(result["model"], shapes / "val.csv", out=tmp_path / "index")
    assert not (tmp_path / "index").exists()
    assert ground(shapes, None, **start, dry_run=True)["estimated_cache_bytes"] > 0


def test_the_threshold_parts_present_from_absent_images():
    texts, images = np.eye(3, dtype=np.float32), np.eye(3, dtype=np.float32) * 0.6 + 0.2
    searches = Searches([], images, [], texts, np.array([[0, 0], [1, 1], [2, 2]]), np.ones(3, int))
    assert calibrated_threshold(searches) == 0.5
    assert [threshold_accuracy(searches, threshold) for threshold in (0.5, 0.9)] == [100, 50]


def test_stories_and_dialogues_of_growing_length(grounded, shapes, tmp_path):
    rows = []
    for colour in COLOURS:
        last = shapes / f"images/test-{colour}-bar-0.png"
        rows += [(shapes / "images/val-red-disc-0.png", "a photo", colour), (last, f"a {colour} bar", colour)]
    table = write_table(tmp_path / "stories.csv", rows, ("image", "caption", "story"))
    scores = diptych.evaluate(grounded["model"], table, stories="story", painted=1, paint_steps=1)
    assert scores["stories"] == 6 and scores["1_turns/text_to_image_r1"] > 80
    assert {"2_turns/text_to_image_r5", "2_turns_with_pictures/painted_cosine"} <= scores.keys()
    write_table(
        table, [(rows[2 * (n // 2) + 1][0], *row[1:]) for n, row in enumerate(rows)], ("image", "caption", "story")
    )
    scores = diptych.evaluate(grounded["model"], table, stories="story", painted=0)
    assert scores["1_turns/text_to_image_r1"] == pytest.approx(
        100 / 6, abs=0.01
    )  # A dialogue starts with its first turn.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lm": "bert"}, "--lm takes a language model, and .* is a text encoder"),
        ({"painter": "clip"}, "not a diffusers pipeline"),
        ({"target_encoder": "clip", "generation_head": "linear", "target_tokens": 9}, "at most 8"),
        ({"mapper_depth": 2}, "neither head is a mapper"),
        ({"generation_weight": 2}, "no --painter"),
        ({"img_tokens": 0, "caption_weight": 0}, "nothing would be learned"),
        ({"max_tokens": 500}, "256 positions"),
    ],
)
def test_what_cannot_work_is_refused(options, message, shapes, start, hf, tmp_path):
    named = {name: hf[value] for name, value in options.items() if name in ("lm", "painter", "target_encoder")}
    with pytest.raises(InputError, match=message):
        ground(shapes, tmp_path / "run", **start | options | named)


@pytest.mark.hub
def test_a_language_model_from_the_hub_is_named_and_not_copied(shapes, hf, distinct, tmp_path):
    revision = from_hub(name := "distilbert/distilgpt2").name
    ground(shapes, tmp_path / "run", lm=name, encoder=hf["clip"], data=distinct, val=None, holdout=0, steps=1)
    assert (
        json.loads((tmp_path / "run/model/diptych.json").read_text())["config"]["frozen"]["lm"] == f"{name}@{revision}"
    )
    assert not (tmp_path / "run/model/lm").exists()


def test_the_logs_have_both_directions_the_top_five_and_the_norms(shapes, start, tmp_path):
    ground(shapes, tmp_path / "run", **start, val=None, holdout=0, steps=1)
    (row,) = metrics_of(tmp_path / "run")
    assert row["image_to_text_top1"] == pytest.approx(row["batch_accuracy"])
    assert row["token_accuracy"] <= row["token_top5"] and row["prefix_norm"] > 0
    assert row["img_token_norm"] == pytest.approx(row["token_norm"], rel=1e-3)


def test_accuracies_count_no_true_match_against_a_pair():
    images = torch.eye(7)
    texts = torch.tensor([[2.0, 3, 0, 0, 0, 0, 0], [1, 0.5, 1, 1, 1, 1, 0]])  # The first is true of two images.
    matches = Matches(torch.tensor([[0, 0], [1, 1]]), torch.tensor([[0, 0], [1, 0], [1, 1]]))
    found = {name: value.item() for name, value in retrieval_accuracies(images, texts, matches).items()}
    assert found == {
        "image_to_text_top1": 100,
        "image_to_text_top5": 100,
        "text_to_image_top1": 50,
        "text_to_image_top5": 50,
    }


def test_of_heads_that_sort_a_few_prompts_alike_the_closest_fit_is_taken():
    retrieves = torch.arange(8) % 2 == 0
    states = torch.randn(8, 32, generator=torch.Generator().manual_seed(0)) + 3 * retrieves[:, None]
    head = head_for(states, retrieves)
    scores = F.linear(states, head[:, :-1], head[:, -1])[:, 1]
    torch.testing.assert_close(scores, retrieves.float() - 0.5, atol=0.05, rtol=0)


def test_the_decision_head_finds_a_faint_sign_of_the_rarer_choice():
    retrieves = torch.arange(900) % 4 == 0
    states = 5 + torch.randn(900, 400) * torch.logspace(-2, 2, 400)
    states[:, :40] += 0.4 * states[:, :40].std(0) * retrieves[:, None]
    head, f1, of_majority = fitted_head(states, retrieves)
    assert f1 > 70 and of_majority == pytest.approx(100 * 0.75 / 1.75, abs=0.1)
    predicted = retrieves_by(head, states)
    assert macro_f1(predicted, retrieves) == pytest.approx(
        100 * f1_score(retrieves, predicted, average="macro"), abs=0.01
    )
