"""Using a grounded model."""

import io
import json
import shutil
import sys
from contextlib import redirect_stderr
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import diptych
from diptych.cli.chat import Printer
from diptych.cli.main import main
from diptych.data.arguments import parts_of_line, text_or_image
from diptych.errors import InputError
from diptych.methods.ground.chat import _Answer
from diptych.methods.ground.turns import Turn, context_of, turn_of
from tests.pictures import write_table
from tests.runs import EXACT

QUICK = {"paint_steps": 2, "candidates": 2}


@pytest.fixture(scope="module")
def model(grounded):
    return diptych.load(grounded["model"], **EXACT)


@pytest.fixture(scope="module")
def index(model, shapes, tmp_path_factory):
    return diptych.index(model, shapes / "labels.csv", out=tmp_path_factory.mktemp("index"))["out"]


@pytest.fixture
def red(shapes):
    return shapes / "images/test-red-bar-0.png"


def summary(reply):
    return [
        part if isinstance(part, str) else part.source or part.open().resize((1, 1)).getpixel((0, 0))
        for part in reply.parts
    ]


@pytest.mark.parametrize("options", [{"min_length": 3}, {"sample": True, "temperature": 2.0, "boost": 20}])
def test_a_batch_equals_single_calls_with_and_without_the_cache(options, model, index, red, monkeypatch):
    messages = ["a red", [red, "that is", red], [red], "a photo of a disc that is blue.", "what is that?"]
    options = options | {"max_pictures": 2, "max_length": 8, "source": "retrieve"}
    batch = list(map(summary, model.chat_batch(messages, index, **options)))
    assert batch == [summary(model.chat(message, index, **options)) for message in messages]
    assert len({str(one) for one in batch}) > 2
    monkeypatch.setattr(model.script.lm, "caches", False)
    assert batch == list(map(summary, model.chat_batch(messages, index, **options)))


@pytest.mark.parametrize("options", [{}, {"beams": 1}, {"sample": True}, {"prompt": "a photo", "min_length": 4}])
def test_captions_do_not_depend_on_the_batch_or_the_cache(options, model, shapes, monkeypatch):
    images = sorted((shapes / "images").glob("val-*-0.png"))[:5]
    together = model.caption(images, **options)
    assert all(text.startswith(options.get("prompt", "")) for text in together) and any(together)
    monkeypatch.setattr(model.script.lm, "caches", False)
    assert together == [model.caption([one], **options)[0] for one in images]


def test_an_image_can_be_forced_forbidden_and_boosted(model, index):
    def count(**options):
        return len(model.chat("a photo of", index, **options).pictures)

    found = {"source": "retrieve"}
    assert count(picture="forbid") == count(boost=1e-30, **found) == 0
    assert count(picture="force", boost=1e-30, max_length=2, **found) == 1  # on the last step
    assert count(boost=1e12, max_pictures=3, top=2, **found) == 6
    assert model.chat("a photo of", index, boost=1e12, min_length=9, **found).text


def test_a_forced_image_is_the_best_of_a_search_and_none_comes_twice(model, index, shapes):
    conversation = model.conversation(index, picture="force", max_length=0, source="retrieve", where="label=red")
    hits = diptych.search(index, "a red bar", model=model, where="label=red")["hits"]
    (first,) = conversation.say("a red bar").pictures
    assert (first.source, first.columns) == (hits[0]["image"], {"label": "red"}) and "bar" in first.source
    assert first.score == pytest.approx(hits[0]["score"], abs=1e-4)
    own = Path(hits[1]["image"])
    later = [one.source for _ in range(6) for one in conversation.say([own, "a red bar"]).pictures]
    assert len({first.source, str(own), *later}) == 2 + len(later) == 6
    assert "no image left" in conversation.say("more").notes[0]


def test_the_best_of_several_generated_images_is_shown(model, index):
    options = {"picture": "force", "max_length": 0, "paint_steps": 2}
    scores = [model.chat("a red bar", candidates=count, **options).pictures[0].score for count in (1, 6)]
    (shown,) = model.chat("a red bar", index, source="generate", candidates=6, **options).pictures
    assert shown.source is None and shown.score == scores[1] > scores[0]
    assert shown.score == pytest.approx(
        (model.embed_images([shown.open()]) @ model.embed_texts(["a red bar"]).T).item(), abs=1e-4
    )


def test_a_blacked_out_image_is_never_shown_without_a_word(model, monkeypatch):
    pipeline, options = model.painter._pipeline, {"picture": "force", "max_length": 0, "paint_steps": 2}

    def checking(flags):
        monkeypatch.setattr(pipeline, "run_safety_checker", lambda images, *_: (images, flags))

    checking([True, False])
    assert len(model.chat("a red bar", candidates=2, **options).pictures) == 1
    checking([True])
    reply = model.chat("a red bar", candidates=1, **options)
    assert not reply.pictures and ["safety checker" in note for note in reply.notes] == [True]


def test_the_threshold_decides(model, index, monkeypatch):
    for threshold, is_found in ((-1, True), (1, False)):
        monkeypatch.setattr(model.network, "config", model.network.config.model_copy(update={"threshold": threshold}))
        assert bool(model.chat("a red bar", index, picture="force", **QUICK).pictures[0].source) == is_found


def test_streamed_pieces_add_up_to_the_reply(model, index):
    for seed in range(5):
        pieces, options = [], {"sample": True, "temperature": 5.0, "top_p": 1, "min_length": 20, "seed": seed}
        reply = model.chat("a", index, pieces.append, picture="force", source="retrieve", **options)
        assert "".join(pieces[:-1]) == reply.text and pieces[-1] == reply.pictures[0] and len(pieces) > 5
        assert "<s>" not in reply.text and "\n" not in reply.text


def test_the_history_is_laid_out_as_in_training_and_cut_with_a_notice(model, red):
    script, image = model.script, turn_of([red], model.look)
    assert context_of(script, [image], 99).ids == script.opening(0)
    words = script.lm.words.ids(["a bar", " that is", "\nQ: is?\nA:", "<s>"])
    turns = [turn_of([red, "a  bar"], model.look), Turn(["that is"], "model"), turn_of("is?", model.look)]
    assert context_of(script, turns, 99).ids == [*script.image(0), 0, *words[0], *words[1], *words[2]]
    assert context_of(script, turns, len(words[2]) + 1).ids == [0, *words[2]] and 0 not in words[3]
    assert "left out" in model.chat("a red bar " * 200, picture="forbid").notes[0]
    with pytest.raises(InputError, match="no room"):
        model.chat(red, max_length=252, picture="forbid")


def test_likelihood_is_the_language_models_own(model, red):
    lm = model.script.lm
    ids = torch.tensor([0, *lm.words.ids(["a red bar"])[0]])
    logits = torch.cat(
        [lm.model(ids[None]).logits[0], lm.run(lm.embed(ids)[None])[0] @ model.network.table("outputs").T], 1
    )
    expected = logits.log_softmax(1)[torch.arange(len(ids) - 1), ids[1:]].mean().item()
    assert model.log_likelihood("a red bar") == pytest.approx(expected, abs=1e-4)
    assert model.log_likelihood([red, "a red bar"]) > max(expected, model.log_likelihood([red, "a blue disc"]))


def test_caption_ask_and_embed_take_a_grounded_model(model, red, tmp_path):
    assert diptych.caption(model, red)["captions"][0]["text"] == model.caption([red])[0]
    answer = diptych.ask(model, red, "what is that")
    table = write_table(tmp_path / "questions.csv", [(red, "is"), (red, "what is that")], ("image", "question"))
    other, same = diptych.ask(model, table)["predictions"]  # A random model's answer may be blank.
    assert (same["answer"], same["confidence"]) == (answer["answer"], pytest.approx(answer["confidence"], abs=2e-4))
    assert same["confidence"] > 0 and other["text"] == "is"
    chosen = diptych.ask(model, red, "what is that", choices=["bar", "disc"])["answers"]
    assert sum(one["confidence"] for one in chosen) == pytest.approx(1, abs=1e-3) and len(chosen) == 2
    diptych.embed(model, red, out=tmp_path / "one.npy")
    np.testing.assert_allclose(np.load(tmp_path / "one.npy"), model.embed_images([red]), atol=1e-6)
    with pytest.raises(InputError, match="--lang would have no effect"):
        model.caption([red], lang="de")


def test_the_command_once_and_interactively(grounded, index, red, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(red, "my photo.png")
    command = ["chat", grounded["model"], "--picture", "force", "--paint-steps", "2"]
    assert main([*command, "my photo.png", "a blue disc", "--json"]) == 0
    (shown,) = json.loads(capsys.readouterr().out)["images"]
    assert shown["generated"] and Path(shown["image"]).parent == Path("generated") and Path(shown["image"]).is_file()
    monkeypatch.setattr("sys.stdin", io.StringIO("a red bar\n\n'my photo.png' a bar\n/reset\na red bar\n/quit\nno\n"))
    assert main([*command[:4], "--index", index, "--source", "retrieve"]) == 0
    found = [line for line in capsys.readouterr().out.splitlines() if line.startswith("[found")]
    assert len(found) == 3 and found[0] == found[2] != found[1]
    assert main([*command, "missing.jpg"]) == 2 and "--text" in capsys.readouterr().err


def test_arguments_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a b.jpg", "dog"):
        Path(name).touch()
    assert [text_or_image(one) for one in ("a b.jpg", "dog", "black/white")] == [
        Path("a b.jpg"),
        "dog",
        "black/white",
    ]
    assert text_or_image("a b.jpg", is_text=True) == "a b.jpg" and text_or_image("dog", is_image=True) == Path("dog")
    assert parts_of_line("it's a\\ b.jpg, no: a\\ b.jpg isn't") == [
        "it's",
        Path("a b.jpg"),
        ", no:",
        Path("a b.jpg"),
        "isn't",
    ]
    assert parts_of_line("what is ('a b.jpg')?") == ["what is (", Path("a b.jpg"), ")?"]
    for missing in ("b.jpg", "./photos/b"):
        with pytest.raises(InputError, match="no image at"):
            text_or_image(missing)


def test_a_long_message_keeps_its_image_and_fills_the_room(model, red):
    long = "a red bar " * 100
    for message in ([red, long], [long, red], [long, "what?"]):
        context = context_of(model.script, [turn_of(message, model.look)], 40)
        assert (len(context), len(context.keys)) == (40, red in message) and context.dropped > 200


def test_choices_come_from_a_table_too_and_survive_a_long_question(model, red, tmp_path):
    assert {answer for answer, _ in model.ask(red, "a red bar " * 2000, ["red", "blue"])} == {"red", "blue"}
    for wrong in ("cat", ["cat", ""], ["cat", "cat"]):
        with pytest.raises(InputError, match="list of different texts"):
            model.ask(red, "what?", wrong)
    table = write_table(tmp_path / "t.csv", [(red, "what?", "one", "two")], ("image", "question", "choice1", "choice2"))
    assert diptych.ask(model, table)["predictions"][0]["answer"] == model.ask(red, "what?", ["one", "two"])[0][0]


def test_a_question_gets_a_word_before_its_image(model, index):
    with mock.patch.object(_Answer, "finish", lambda _, draft: draft):
        told, requested = model.chat_batch(["a red bar", "a red bar?"], index, boost=1e12, source="retrieve")
    assert [(len(one.texts[0]), len(one.blocks)) for one in (told, requested)] == [(0, 1), (1, 1)]


def test_a_warning_begins_on_a_line_of_its_own(capsys):
    printer = Printer()
    with redirect_stderr(sys.stdout):
        printer("A dog.")
        printer.finish({"parts": [{"text": "A dog."}], "notes": ["It has no index."]})
    assert capsys.readouterr().out == "A dog.\nWarning: It has no index.\n"
