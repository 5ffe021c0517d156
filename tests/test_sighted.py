"""Grounding a vision-language model, which keeps its own eyes and words."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import diptych
from diptych import InputError
from diptych.methods.ground.config import TEXT_LM
from diptych.methods.ground.intents import intent_logits
from diptych.methods.ground.requests import labelled_messages
from diptych.shared.vlm.config import DEFAULT_VLM
from tests.grounding import MAPPER, ground
from tests.pictures import write_table
from tests.runs import EXACT, assert_same_weights, dying_after, weights_of
from tests.serving import serving
from tests.vlms import Plain


@pytest.fixture(scope="module")
def sighted(shapes, hf, trained, tmp_path_factory):
    """The run's result, its model and an index."""
    folder = tmp_path_factory.mktemp("sighted")
    result = ground(shapes, folder / "run", lm=hf["idefics3"], encoder=trained["model"], test=shapes / "test.csv")
    diptych.index(folder / "run", shapes / "test.csv", out=folder / "index", **EXACT)
    return result, diptych.load(folder / "run", **EXACT), folder / "index"


def test_it_learns_to_find_images_and_eval_agrees(sighted, shapes):
    result, _, _ = sighted
    assert result["outcome"] == "helped" and "cider" not in result["after"]
    scores = diptych.evaluate(result["model"], shapes / "test.csv", part="all", **EXACT)
    assert scores["mean_recall"] == result["after"]["mean_recall"]


def test_its_words_are_the_frozen_models(sighted, hf, shapes):
    _, model, index = sighted
    frozen, image = diptych.load(hf["idefics3"], **EXACT), shapes / "images/val-red-bar-0.png"
    ours, theirs = model.conversation(index, picture="forbid", max_length=8), frozen.conversation(max_length=8)
    for message in ([image], "Show me a red disc.", [image, "What colour is it?"]):
        assert ours.say(message).parts == theirs.say(message).parts
    assert model.chat([image], index, max_length=8).parts == frozen.chat([image], max_length=8).parts
    assert model.caption([image], max_length=5) == frozen.caption([image], max_length=5)
    assert model.ask(image, "What?", ["red", "blue"]) == frozen.ask(image, "What?", ["red", "blue"])
    tiled = {"tiles": 4, "max_length": 5, **EXACT}
    assert diptych.caption(model.origin, image, **tiled) == diptych.caption(hf["idefics3"], image, **tiled)


def test_the_heads_read_the_templates_states_and_the_texts_own_means(sighted, hf):
    _, model, _ = sighted
    plain, texts = Plain(hf["idefics3"]), ["a photo of a red disc", "a bar"]
    for text, states in zip(texts, model.first_states(texts), strict=True):
        ids = plain.inputs([("user", [text])])["input_ids"]
        inputs = torch.cat([plain.model.get_input_embeddings()(ids), model.network.table("inputs")[None]], dim=1)
        layers = plain.model.model(inputs_embeds=inputs, output_hidden_states=True).hidden_states
        start = len(plain.processor.tokenizer("<start>user:")["input_ids"])
        own = slice(start, start + len(plain.processor.tokenizer(f" {text}")["input_ids"]))
        means = [torch.nn.functional.normalize(layer[0, own], dim=1).mean(0) for layer in layers]
        torch.testing.assert_close(states, torch.cat([layers[-1][0, -1], *means]), atol=1e-4, rtol=1e-4)


def test_a_request_gets_an_image_and_a_question_gets_words(sighted):
    _, model, index = sighted
    texts, intents = zip(*labelled_messages(["a red disc", "a blue bar"]), strict=True)
    assert (intent_logits(model, texts).argmax(1) == torch.tensor(intents)).float().mean() > 0.8
    conversation = model.conversation(index, max_length=4)
    first, second, third = map(conversation.say, ["Show me a red disc.", "Show me another one.", "What colour is it?"])
    assert [len(reply.pictures) for reply in (first, second, third)] == [1, 1, 0] and not first.text and third.text
    assert all("red" in reply.pictures[0].source for reply in (first, second))
    assert first.pictures[0].source != second.pictures[0].source
    forced = model.chat("What is this?", index, picture="force", max_length=4, max_pictures=2, top=2)
    assert isinstance(forced.parts[0], str) and len({shown.id for shown in forced.pictures}) == 4
    assert model.chat("What is this?", index, boost=1e12).pictures
    assert "needs an index" in model.chat("Show me a red disc.", max_length=4).notes[-1]
    batch = model.chat_batch(["What colour is it?", "Show me a red disc."], index, max_length=4)
    assert batch[1].pictures == first.pictures and batch[0].text == model.chat("What colour is it?", max_length=4).text
    with serving(index) as api:
        messages = [{"parts": [{"text": "Show me a red disc."}]}]
        reply = api("/api/chat", {"messages": messages, "index": "index"})
        messages += [{"role": "model", "parts": reply["parts"]}, {"parts": [{"text": "Show me another one."}]}]
        again = api("/api/chat", {"messages": messages, "index": "index"})
    assert [one["parts"][0]["image"]["id"] for one in (reply, again)] == [first.pictures[0].id, second.pictures[0].id]


def test_stories_with_images_are_scored(sighted, shapes, tmp_path):
    rows = [
        (path, path.stem, number // 2) for number, path in enumerate(sorted(shapes.glob("images/test-*-0.png"))[:6])
    ]
    table = write_table(tmp_path / "stories.csv", rows, ("image", "caption", "story"))
    scores = diptych.evaluate(sighted[1], table, stories="story", part="all")
    assert scores["2_turns_with_pictures/text_to_image_r5"] == 100


def test_on_a_tuned_model_with_a_painter_it_resumes_and_moves(shapes, hf, trained, painter, tmp_path):
    tuning = {"from_": hf["gemma3"], "steps": 2, "holdout": 0, "test": f"{shapes / 'val.csv'}:2", "lr": 0.05}
    vlm = diptych.train_vlm(shapes / "train.csv", out=tmp_path / "vlm", **tuning, **EXACT)["model"]
    options = MAPPER | {"lm": tmp_path / "vlm", "encoder": trained["model"], "painter": painter, "save_every": 2}
    ground(shapes, tmp_path / "whole", **options)
    with dying_after(3):
        ground(shapes, tmp_path / "cut", **options)
    ground(shapes, tmp_path / "cut", **options)
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")
    assert not any(name.startswith("prefix") for name in weights_of(tmp_path / "whole"))
    words = diptych.load(vlm, **EXACT).chat("a disc", max_length=6).text
    shutil.rmtree(tmp_path / "vlm")
    model = diptych.load(shutil.move(tmp_path / "whole/model", tmp_path / "moved"), **EXACT)
    reply = model.chat("a disc", picture="force", min_length=1, max_length=6, paint_steps=2)
    assert reply.text == words and reply.pictures[0].source is None


def test_the_default_sees_unless_an_option_or_a_stored_run_needs_the_text_only_model(
    shapes, hf, trained, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(hf["idefics3"], DEFAULT_VLM)  # A folder of that name comes before the hub.
    shutil.copytree(hf["llama"], TEXT_LM)

    def sees(name, **options):
        result = ground(shapes, name, encoder=trained["model"], **{"steps": 1} | options)
        return diptych.load(result["model"]).network.config.is_sighted

    assert sees("usual") and not sees("prefix", visual_tokens=4) and not sees("stored", lm=TEXT_LM)
    record = json.loads(Path("stored/run.json").read_text())
    record["asked"]["lm"] = record["resolved"]["lm"] = None  # as it was noted when that was the default
    Path("stored/run.json").write_text(json.dumps(record))
    assert not sees("stored", steps=2)
    with pytest.raises(InputError, match="--prompt would have no effect"):
        sees("refused", lm=DEFAULT_VLM, prompt="A photo of")
