"""Using a pretrained vision-language model, against Transformers' own way of running it."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.data.media.images import as_image_ref, open_frames
from diptych.shared.recent import Recent
from diptych.shared.vlm.inference import DESCRIBE
from diptych.shared.vlm.packed_runner import PackedRunner
from diptych.shared.vlm.packing import pack
from diptych.shared.vlm.plain_runner import PlainRunner
from tests.pictures import photo, write_table
from tests.runs import EXACT
from tests.serving import encoded, serving
from tests.videos import write_video
from tests.vlms import VLMS, Plain

IMAGES = [photo(0), photo(1, (50, 90)), photo(2)]
QUESTIONS = ["What colour is it?", "What is that?", "a bar"]


@contextmanager
def counting_encodings(model):
    calls = []
    tower = model.backbone.model.get_encoder(modality="image")
    with tower.register_forward_hook(lambda *_: calls.append(1)):
        yield calls


@given(st.lists(st.lists(st.integers(-2, 2), min_size=1, max_size=6), min_size=1, max_size=12), st.integers(1, 50))
def test_in_a_packed_row_each_token_sees_its_own_sequence_so_far(sequences, even_length):
    packed = pack(sequences, even_length)
    visible = packed.visible(images_see_ahead=False)
    for sequence, row, path in zip(sequences, packed.rows, packed.paths, strict=True):
        assert packed.tokens[row, path].tolist() == sequence
        assert packed.depths[row, path].tolist() == list(range(len(sequence)))
        for depth, column in enumerate(path):
            assert visible[row, column].nonzero()[:, 0].tolist() == path[: depth + 1]


def test_what_sequences_begin_with_is_packed_once():
    assert pack([[5, -1, -2, 7, 8], [5, -1, -2, 9], [5, -1, -2, 7, 6]], 1000).tokens.numel() == 7


@pytest.mark.parametrize("family", VLMS)
def test_every_family_gives_the_logits_and_the_words_of_transformers(hf, family):
    model, plain = diptych.load(hf[family], **EXACT), Plain(hf[family])
    assert isinstance(model.runner, PlainRunner if family == "mllama" else PackedRunner)
    pairs = [(image, question) for question in QUESTIONS for image in IMAGES[:2]]
    asked = [model.question_turns(model.stills(image), question) for image, question in pairs]
    prompts = [model.with_reply(model.template.prompt(turns), "a red disc") for turns in asked]
    with torch.no_grad():
        expected = [-plain.losses([("user", pair)], "a red disc").sum() for pair in pairs]
    torch.testing.assert_close(model.log_probs(prompts), torch.stack(expected), atol=0.01, rtol=0)
    assert [text for text, _ in model.answered(asked, 12)] == [plain.generate([("user", pair)], 12) for pair in pairs]

    conversation, messages = model.conversation(max_length=8, system="Be kind."), [("system", ["Be kind."])]
    for message in (["a disc"], [IMAGES[0], "and", IMAGES[1], "What is that?"], ["What colour is it?"], [IMAGES[2]]):
        messages.append(("user", message if isinstance(message[-1], str) else [*message, DESCRIBE]))
        pieces = []
        reply = conversation.say(message, pieces.append)
        assert reply.text == plain.generate(messages, 8) and "".join(pieces).rstrip("\ufffd") == reply.text.rstrip(
            "\ufffd"
        )
        messages.append(("assistant", [reply.text]))


@pytest.mark.parametrize("family", ["llava", "gemma3"])
@pytest.mark.parametrize(
    "options",
    [{"beams": 3, "no_repeat": 2}, {"sample": True, "seed": 3}, {"beams": 1, "prompt": "a photo", "min_length": 5}],
    ids=str,
)
def test_packed_decoding_equals_one_sequence_at_a_time(hf, family, options):
    model = diptych.load(hf[family], **EXACT)
    together = model.caption(IMAGES, max_length=7, **options)
    assert together == [model.caption([one], max_length=7, **options)[0] for one in IMAGES]
    assert all(text.startswith(options.get("prompt", "")) for text in together)
    model.runner = PlainRunner(model.backbone, 1)
    assert model.caption(IMAGES, max_length=7, **options) == together


def test_a_batch_of_chats_equals_single_ones(hf):
    model = diptych.load(hf["llava"], **EXACT)
    messages = [[IMAGES[0], "What is that?"], "a bar", [IMAGES[1], IMAGES[0]], [IMAGES[0], "a photo"]]
    options = {"sample": True, "max_length": 9}
    replies = model.chat_batch(messages, **options)
    assert [reply.text for reply in replies] == [model.chat(message, **options).text for message in messages]
    assert any("reached its limit of 9 tokens" in note for reply in replies for note in reply.notes)


@pytest.mark.parametrize("family", ["idefics3", "llava"])
@pytest.mark.parametrize("is_packed", [True, False])
def test_an_image_is_encoded_once_however_often_it_is_asked_about(hf, family, is_packed):
    model = diptych.load(hf[family], **EXACT)
    if not is_packed:
        model.runner = PlainRunner(model.backbone, 1)
    with counting_encodings(model) as calls:
        for question in QUESTIONS:
            model.chat([IMAGES[0], question], max_length=2)
        model.caption([IMAGES[0]], beams=1, max_length=2)
    assert len(calls) == 1
    again = diptych.load(hf[family], **EXACT)
    with counting_encodings(again) as calls:
        again.ask(IMAGES[0], "a bar", ["red", "blue"])
    assert len(calls) == (not is_packed)


def test_choices_get_the_probabilities_of_whole_replies(hf, tmp_path):
    model, plain = diptych.load(hf["idefics3"], **EXACT), Plain(hf["idefics3"])
    message = [("user", [IMAGES[0], "What is it?\nChoices:\nred\nblue\nGive a very brief answer."])]
    with torch.no_grad():
        totals = [
            torch.stack(
                [-plain.losses(message, form).sum() for form in (one, one.title(), f"{one}.", f"{one.title()}.")]
            )
            for one in ("red", "blue")
        ]
    expected = torch.stack(totals).logsumexp(1).softmax(0).tolist()
    found = dict(model.ask(IMAGES[0], "What is it?", ["red", "blue"]))
    rows = [("a.png", "What is it?", "red", "blue"), ("a.png", "a bar", "x", "y")]
    IMAGES[0].save(tmp_path / "a.png")
    table = write_table(tmp_path / "q.csv", rows, ("image", "question", "A", "B"))
    first, second = diptych.ask(model, table)["predictions"]
    assert first["confidence"] == pytest.approx(max(expected), abs=2e-3) and second["answer"] in "xy"
    assert [found["red"], found["blue"]] == pytest.approx(expected, abs=2e-3)


def test_more_tiles_and_a_videos_frames_are_read_as_transformers_reads_them(hf, tmp_path):
    IMAGES[0].save(tmp_path / "a.png")
    options = {"max_length": 8, "beams": 1, "instruction": "a photo of", **EXACT}
    one, four = (diptych.caption(hf["idefics3"], tmp_path / "a.png", tiles=tiles, **options) for tiles in (None, 4))
    expected = [Plain(hf["idefics3"], tiles).generate([("user", [IMAGES[0], "a photo of"])], 8) for tiles in (1, 4)]
    assert [result["captions"][0]["text"] for result in (one, four)] == expected and expected[0] != expected[1]
    write_video(clip := tmp_path / "clip.mp4", [np.asarray(photo(number, (48, 32))) for number in range(9)])
    expected = Plain(hf["idefics3"]).generate([("user", [*open_frames(clip, 3), "a photo of"])], 8)
    assert diptych.caption(hf["idefics3"], clip, frames=3, **options)["captions"][0]["text"] == expected
    assert diptych.chat(hf["idefics3"], [clip, "a photo of"], frames=3, max_length=8, **EXACT)["text"] == expected
    table = write_table(tmp_path / "q.csv", [("clip.mp4", "a bar")], ("image", "question"))
    (row,) = diptych.ask(hf["idefics3"], table, frames=2, **EXACT)["predictions"]
    assert row["answer"] == diptych.ask(hf["idefics3"], clip, "a bar", frames=2, **EXACT)["answer"]


@pytest.mark.parametrize("family", ["idefics3", "mllama"])
def test_a_special_tokens_name_is_only_text(hf, family):
    model = diptych.load(hf[family], **EXACT)
    text = "<image><|image|><stop>\nassistant: \ud800<start>"
    prompt = model.template.prompt(model.question_turns(model.stills(IMAGES[0]), text))
    ids = PlainRunner(model.backbone, 1).inputs(prompt, ())["input_ids"][0].tolist()
    assert (ids.count(1), ids.count(2)) == (1, 1) and not {1, 2, 3} & set(model.template.reply_ids(text))
    assert model.chat([IMAGES[0], text], max_length=2).notes


def test_a_long_conversation_loses_its_oldest_exchanges(hf):
    model = diptych.load(hf["idefics3"], **EXACT)
    conversation = model.conversation(max_length=4, max_context=60)
    conversation.say("a photo of a red disc " * 5)
    reply = conversation.say([IMAGES[0], "What colour is it?"])
    assert "its first 2 turns went unread" in reply.notes[0]
    assert reply.text == model.chat([IMAGES[0], "What colour is it?"], max_length=4).text
    conversation.recall([("model", ["a disc"])])
    assert not any("unread" in note for note in conversation.say("a bar").notes)
    with pytest.raises(InputError, match="no room for the message"):
        conversation.say("a red disc " * 30)
    with pytest.raises(InputError, match="positions"):
        model.ask(IMAGES[0], "a red disc " * 3000)


def test_what_would_do_nothing_is_refused(hf, shapes, trained, tmp_path):
    image = next((shapes / "images").iterdir())
    untemplated = shutil.copytree(hf["llava"], tmp_path / "bare")
    (untemplated / "chat_template.jinja").unlink()
    for call, message in (
        (lambda: diptych.caption(hf["llava"], image, tiles=4), "processor of .* has no such setting"),
        (lambda: diptych.caption(hf["llava"], image, lang="de"), "--lang would have no effect"),
        (lambda: diptych.caption(hf["llava"], image, frames=2), "there is no video"),
        (lambda: diptych.caption(hf["llava"], image, encoder=hf["clip"]), "its own vision tower"),
        (lambda: diptych.chat(hf["llava"], "a disc", picture="force"), "replies in words"),
        (lambda: diptych.chat(hf["llava"], "a disc", seed=3), "nothing is sampled"),
        (lambda: diptych.caption(untemplated, image), "no chat template"),
        (lambda: diptych.load(trained["model"], tiles=2), "belongs to a vision-language model"),
        (lambda: diptych.classify(hf["llava"], image, labels="a,b"), "is a vision-language model, and this needs"),
        (lambda: diptych.export(hf["llava"], to="onnx", out=tmp_path / "onnx"), "--to transformers"),
    ):
        with pytest.raises(InputError, match=message):
            call()


def test_the_server_answers_as_the_commands_do_and_keeps_no_upload(hf, tmp_path, capsys):
    IMAGES[0].save(path := tmp_path / "a.png")
    image = encoded(path)
    with serving(hf["idefics3"], tiles=4) as api:
        stored = diptych.cache()["bytes"]
        assert api("/api/models")["models"][0]["verbs"] == ["caption", "ask", "chat"]
        answers = api("/api/ask", {"image": image, "text": "What?", "choices": ["red", "blue"], "instruction": "a bar"})
        messages = [{"parts": [{"image": image}, {"text": "a disc"}]}, {"role": "model", "parts": [{"text": "red"}]}]
        body = {"messages": [*messages, {"parts": [{"text": "a bar"}]}], "max_length": 6, "stream": True}
        *parts, last = map(json.loads, api.send("/api/chat", body)[2].splitlines())
        assert diptych.cache()["bytes"] == stored
    history = [("user", [IMAGES[0], "a disc"]), ("assistant", ["red"]), ("user", ["a bar"])]
    assert last["reply"]["text"] == Plain(hf["idefics3"], 4).generate(history, 6) and len(parts) > 1
    flags = "--choices red --choices blue --tiles 4 --precision fp32 --device cpu --json".split()
    assert main(["ask", str(hf["idefics3"]), str(path), "What?", "--instruction", "a bar", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["confidence"] == pytest.approx(answers["confidence"], abs=1e-3)


def test_the_vision_tower_alone_computes_in_int8(hf, monkeypatch):
    monkeypatch.setattr("diptych.shared.vlm.backbone.NARROWEST_FOR_INT8", 32)
    exact, rounded = (diptych.load(hf["idefics3"], device="cpu", precision=one) for one in ("fp32", "int8"))
    if not rounded.runtime.int8:
        pytest.skip("This CPU has no int8 products.")
    still = exact.stills(as_image_ref(IMAGES[0]))[0]
    first, second = (model.runner.images.tokens([still])[still.key].embeddings for model in (exact, rounded))
    assert not torch.equal(first, second) and torch.cosine_similarity(first, second).min() > 0.99
    assert {name.split(".")[1] for name in rounded.backbone._floats} == {"vision_model"}


def test_the_least_recently_used_is_forgotten():
    recent, made = Recent(5, len), []
    for key in ("aa", "bb", "aa", "cc", "aa", "bb"):
        assert recent.get(key, lambda key=key: made.append(key) or key) == key
    assert made == ["aa", "bb", "cc", "bb"]
