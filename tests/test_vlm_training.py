"""Tuning a vision-language model, against Transformers with PEFT."""

import csv
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

import diptych
from diptych import InputError
from diptych.data.config import DataOptions
from diptych.data.dataset import Dataset, Sample
from diptych.data.media.images import ImageRef
from diptych.data.questions.answers import free_name
from diptych.methods.vlm.data import kind_of, read_exchanges, reply_of
from diptych.methods.vlm.order import BundledRows
from diptych.methods.vlm.prompts import turns_of
from diptych.shared.vlm.adapter import Adapter
from diptych.shared.vlm.inference import BE_BRIEF
from diptych.shared.vlm.template import Still
from tests.grounding import step_of
from tests.pictures import write_table
from tests.runs import EXACT, dying_after
from tests.test_queueing import task_of
from tests.vlms import Plain

HEADER = "image", "question", "answer"


@pytest.fixture(scope="module")
def tables(shapes, tmp_path_factory):
    """Of each part of the shapes: questions, fields and conversations."""
    folder = tmp_path_factory.mktemp("tables")
    for part in ("train", "val", "test"):
        things = [(str(path), *path.name.split("-")[1:3]) for path in sorted(shapes.glob(f"images/{part}-*"))]
        rows = [
            row
            for path, colour, shape in things
            for row in ((path, "What colour is it?", colour), (path, "What is that?", shape))
        ]
        write_table(folder / f"questions-{part}.csv", rows, HEADER)
        write_table(folder / f"fields-{part}.csv", things, ("image", "colour", "shape"))
        chats = [
            {
                "image": path,
                "conversations": [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(turns)],
            }
            for path, colour, shape in things
            for turns in [["<image>\nWhat is that?", f"a photo of a {shape} that is {colour}.", "a bar?", "[1, 2]"]]
        ]
        (folder / f"chats-{part}.json").write_text(json.dumps(chats))
    return folder


def tune(hf, data, out, family="idefics3", **options):
    usual = {"from_": hf[family], "steps": 4, "batch_size": 8, "holdout": 0, "test": f"{data}:2"}
    return diptych.train_vlm(data, out=out, **EXACT | usual | options)


def adapter_of(run):
    return load_file(Path(run) / "model/adapter_model.safetensors")


@pytest.fixture(scope="module")
def tuned(hf, tables, tmp_path_factory):
    sets = {"val": tables / "questions-val.csv", "test": tables / "questions-test.csv", "holdout": None}
    out = tmp_path_factory.mktemp("tuned") / "run"
    length = {"steps": 200, "batch_size": 24, "lr": 0.01, "val_every": 100}
    return tune(hf, tables / "questions-train.csv", out, "llava", **sets, **length, train="connector")


def messages_of(model, row):
    def shown(part):
        return part.open() if isinstance(part, Still) else part

    return [(turn.role, list(map(shown, turn.parts))) for turn in turns_of(model, row)]


@pytest.mark.parametrize(
    ("family", "table", "options"),
    [
        ("idefics3", "questions-val.csv", {}),
        ("idefics3", "chats-val.json", {"chunk_size": 3, "activation_checkpointing": True}),
        ("idefics3", "questions-val.csv", {"train": "connector", "chunk_size": 3}),
        ("idefics3", "questions-val.csv", {"train": "all", "feature_cache": False}),
        ("llava", "questions-val.csv", {"train": "connector"}),
        ("gemma3", "chats-val.json", {"train": "connector"}),
        ("mllama", "questions-val.csv", {}),
    ],
    ids=str,
)
def test_a_step_has_the_loss_and_the_gradients_of_peft_row_by_row(hf, tables, tmp_path, family, table, options):
    task = task_of(diptych.train_vlm, tables / table, from_=hf[family], out=tmp_path / "run", batch_size=6, **options)
    for name, weight in task.module.named_parameters():
        if name.endswith(".up"):  # From zero, the other matrix would have no gradient.
            weight.data.normal_(std=0.05)
    plain = Plain(hf[family])
    if options.get("train") != "all":
        backbone = task.model.backbone
        Adapter.of(backbone, "train" in options).write(tmp_path, None, backbone.connector_name)
        plain.model = peft.PeftModel.from_pretrained(plain.model, tmp_path, is_trainable=True)
    rows = [row for bundle in task.order.bundles_at(0) for row in bundle]
    loss = torch.cat([plain.losses(messages_of(task.model, row), reply_of(row)) for row in rows]).mean()
    loss.backward()
    renamed = {"^base_model.model.": "", "lora_A.default.weight": "down", "lora_B.default.weight": "up"}
    expected = {}
    for name, weight in plain.model.named_parameters():
        for old, new in (renamed | {"modules_to_save.default.": ""}).items():
            name = re.sub(old, new, name)
        expected |= {} if weight.grad is None else {name: weight.grad}
    terms, gradients = step_of(task)
    assert len(rows) == 6 and float(terms["tokens"]) == pytest.approx(loss.item(), abs=2e-4)
    ours = {name: gradient for name, gradient in gradients.items() if gradient is not None}
    assert ours.keys() == expected.keys()
    error = torch.cat([(ours[name] - expected[name]).flatten() for name in ours]).norm()
    assert error < 3e-3 * torch.cat([one.flatten() for one in expected.values()]).norm()


@given(st.lists(st.integers(1, 80), min_size=1, max_size=12), st.integers(1, 40))
def test_an_epoch_has_every_row_once_and_keeps_an_images_rows_together(counts, batch_size):
    rows = [Sample(ImageRef("", b"", str(key)), str(n)) for key, count in enumerate(counts) for n in range(count)]
    order = BundledRows([Dataset("rows", rows)], [], batch_size, 0)
    steps = [order.bundles_at(step) for step in range(order.steps_per_epoch)]
    bundles = [bundle for step in steps for bundle in step]
    assert all(steps) and sorted(id(row) for bundle in bundles for row in bundle) == sorted(map(id, rows))
    assert all(len({row.key for row in bundle}) == 1 for bundle in bundles)
    assert len(bundles) == sum(-(-count // max(32, batch_size)) for count in counts)


def test_it_learns_to_look_and_eval_agrees(tuned, hf, tables):
    assert tuned["outcome"] == "helped" and BE_BRIEF in tuned["baseline"]
    assert tuned["after"]["accuracy"] > 70 > 45 > tuned["without_images"]["accuracy"]
    for model, scores in ((tuned["model"], tuned["after"]), (hf["llava"], tuned["before"])):
        again = diptych.evaluate(model, tables / "questions-test.csv", part="all", by="question", **EXACT)
        assert {name: again[name] for name in scores} == scores and len(again["by"]) == 2
        if scores is tuned["after"]:
            assert again["accuracy_without_images"] == tuned["without_images"]["accuracy"]
    with pytest.raises(InputError, match="was trained on all"):
        diptych.evaluate(tuned["model"], tables / "questions-train.csv", **EXACT)
    assert "so the model uses them" in Path(tuned["report"]).read_text()


def test_peft_and_the_export_answer_as_the_model_does(tuned, hf, shapes, tmp_path, tmp_path_factory):
    paths = sorted(shapes.glob("images/test-*-0.png"))[::3]
    question = "What colour is it?"
    ours = [text for text, _ in diptych.load(tuned["model"], **EXACT).answers(paths, [question] * len(paths))]
    result = diptych.export(tuned["model"], to="transformers", out=tmp_path / "merged")
    adapted, merged = Plain(Path(tuned["model"]) / "base"), Plain(tmp_path / "merged")
    adapted.model = peft.PeftModel.from_pretrained(adapted.model, tuned["model"])
    for plain in (adapted, merged):
        assert [plain.generate([("user", [Image.open(path), f"{BE_BRIEF}\n{question}"])], 9) for path in paths] == ours
    assert len(set(ours)) > 1 and result["parity"]["logits"] > 0.9999
    program = re.search("```python\n(.*?)```", (tmp_path / "merged/README.md").read_text(), re.S)[1]
    exec(program.replace('"image.jpg"', repr(str(paths[0]))), {"FOLDER": tmp_path / "merged"})
    for file in filter(Path.is_file, [*Path(tuned["model"]).rglob("*"), *(tmp_path / "merged").iterdir()]):
        assert tmp_path_factory.getbasetemp().name.encode() not in file.read_bytes(), file
    with mock.patch.object(Adapter, "merge_into"), pytest.raises(InputError, match="nothing was written"):
        diptych.export(tuned["model"], to="transformers", out=tmp_path / "unmerged")
    assert not (tmp_path / "unmerged").exists()


def test_a_run_goes_on_from_a_moved_model_and_a_push_has_all_of_it(tuned, hf, tables, tmp_path):
    moved = shutil.copytree(tuned["model"], tmp_path / "moved")
    options = {"from_": moved, "test": tables / "questions-test.csv", "steps": 1, "lr": 1e-9}
    for train in ("lora", "all"):
        result = tune(hf, tables / "questions-train.csv", tmp_path / train, train=train, **options)
        assert result["before"] == result["after"] == tuned["after"]
        files = diptych.push(result["model"], "me/model", dry_run=True)["files"]
        for file in files:
            (tmp_path / "pushed" / train / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(result["model"]) / file, tmp_path / "pushed" / train / file)
        scores = diptych.evaluate(tmp_path / "pushed" / train, options["test"], **EXACT)
        assert scores["accuracy"] == tuned["after"]["accuracy"]
    with pytest.raises(InputError, match="has rank 16"):
        tune(hf, tables / "questions-train.csv", tmp_path / "other", from_=moved, lora_rank=4)
    with pytest.raises(InputError, match="word for word"):
        diptych.push(moved, "me/model", public=True)


@pytest.mark.parametrize(("train", "strategies"), [("connector", ["ddp", "fsdp"]), ("all", ["fsdp"])])
def test_a_resumed_run_equals_an_unbroken_one_and_two_processes_one(hf, tables, shapes, tmp_path, train, strategies):
    data = tables / "questions-val.csv"
    options = {"train": train, "save_every": 2, "batch_size": 6, "eps": 0.01, "lr": 0.01, "ema": 0.5}

    def weights(name):
        return load_file(next((tmp_path / name / "model").glob("*.safetensors")))

    tune(hf, data, tmp_path / "whole", **options)
    with dying_after(3):
        tune(hf, data, tmp_path / "cut", **options)
    tune(hf, data, tmp_path / "cut", **options)
    torch.testing.assert_close(weights("cut"), weights("whole"), atol=0, rtol=0)
    message = [shapes / "images/val-red-bar-0.png", "red"]
    places = tmp_path / "cut", *sorted((tmp_path / "cut/checkpoints").iterdir())
    whole, early, last = (diptych.load(place, **EXACT).log_likelihood(message) for place in places)
    assert last == pytest.approx(whole, abs=1e-5) != early
    for strategy in strategies:
        tune(hf, data, tmp_path / strategy, **options, processes=2, strategy=strategy, chunk_size=1)
        torch.testing.assert_close(weights(strategy), weights("whole"), atol=1e-4, rtol=1e-3)


def test_a_second_run_encodes_nothing_and_a_dry_run_writes_nothing(hf, tables, tmp_path):
    data = tables / "questions-val.csv"
    estimate = tune(hf, data, tmp_path / "first", dry_run=True)
    assert estimate["estimated_cache_bytes"] == 24 * 4 * 32 * 2 and list(tmp_path.iterdir()) == []
    tune(hf, data, tmp_path / "first")
    with mock.patch("diptych.shared.vlm.image_tokens.ImageEncoder._computed", side_effect=AssertionError):
        tune(hf, data, tmp_path / "second")
    tune(hf, data, tmp_path / "uncached", feature_cache=False)
    for other in ("second", "uncached"):
        torch.testing.assert_close(adapter_of(tmp_path / other), adapter_of(tmp_path / "first"), atol=0, rtol=0)


def test_several_columns_come_back_as_json_fields(hf, tables, shapes, tmp_path):
    options = {"fields": ["colour", "shape"], "test": tables / "fields-test.csv", "train": "all", "lr": 0.005}
    result = tune(hf, tables / "fields-train.csv", tmp_path, steps=100, **options)
    assert result["outcome"] == "helped" and "each field" in result["baseline"]
    rows = diptych.caption(tmp_path, sorted(shapes.glob("images/test-*")), beams=1, **EXACT)["captions"]
    assert all(list(row["fields"]) == ["colour", "shape"] and row["fields"] == json.loads(row["text"]) for row in rows)
    colour, shape = (
        100 * sum(f"-{row['fields'][field]}-" in Path(row["source"]).name for row in rows) / len(rows)
        for field in options["fields"]
    )
    expected = {"colour/accuracy": colour, "shape/accuracy": shape, "accuracy": (colour + shape) / 2}
    for scores in (result["after"], diptych.evaluate(tmp_path, options["test"], part="all", **EXACT)):
        assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=0.01)
    alone = diptych.evaluate(tmp_path, options["test"], part="all", fields="shape", **EXACT)
    assert (alone["accuracy"], alone["valid_json"]) == (pytest.approx(shape, abs=0.01), 100)
    assert "valid_json" not in result["before"]


def test_before_is_told_the_task_and_the_class_names_and_a_recipe_repeats_the_run(hf, shapes, tables, tmp_path):
    data = tables / "questions-val.csv"
    told = tune(hf, data, tmp_path / "told", "llava", instruction="a disc.", steps=1)
    assert told["baseline"] == f"the untuned model, told 'a disc. {BE_BRIEF}'"
    diptych.train_vlm(recipe=tmp_path / "told/recipe.toml", out=tmp_path / "again")
    torch.testing.assert_close(adapter_of(tmp_path / "again"), adapter_of(tmp_path / "told"), atol=0, rtol=0)
    labels = write_table(
        tmp_path / "l.csv", [(one, "red") for one in shapes.glob("images/val-red-*")], ("image", "label")
    )
    result = tune(hf, labels, tmp_path / "labels", steps=1)
    assert result["before"]["accuracy"] == 100 and "class names" in result["baseline"]


def test_an_answers_signs_count_and_its_wording_does_not():
    for first, second in (("Two.", "2"), ("The chair, a table", "chair table"), ("A", "a")):
        assert free_name(first) == free_name(second)
    for first, second in (
        ("-5", "5"),
        ("B+", "B-"),
        ("C++", "C"),
        ("3/4", "3-4"),
        ("1,5", "15"),
        ("vitamin A", "vitamin"),
    ):
        assert free_name(first) != free_name(second)


def test_captions_questions_and_conversations_mix(hf, tables, shapes, tmp_path):
    data = [shapes / "val.csv", tables / "questions-train.csv", tables / "chats-test.json"]
    result = diptych.train_vlm(data, out=tmp_path, from_=hf["llava"], steps=2, weight=[1, 1, 2], **EXACT)
    assert {"cider", "accuracy"} <= result["before"].keys() == result["after"].keys() == result["without_images"].keys()
    scores = diptych.evaluate(tmp_path, f"{tables / 'chats-val.json'}:3", part="all", out=tmp_path / "a.csv", **EXACT)
    assert scores["rows"] == 6 == len(list(csv.DictReader((tmp_path / "a.csv").open(encoding="utf-8-sig"))))


def test_each_kind_of_table_is_read_as_written(shapes, tables, tmp_path):
    def read(source, *fields, **options):
        rows = read_exchanges(source, DataOptions.parse(options), fields).samples
        return [(kind_of(row), row.caption, reply_of(row)) for row in rows]

    def table(header, *rows):
        image = shapes / "images/val-red-bar-0.png"
        return write_table(tmp_path / "table.csv", [(image, *row) for row in rows], ("image", *header))

    assert read(table(HEADER[1:], ("Who?", "New York"), ("Why?", ""))) == [("question", "Who?", "New York")]
    assert read(table(["question", "answers"], ("Who?", "['a', 'Bo', 'bo']"))) == [("question", "Who?", "Bo")]
    assert read(table(["question", "A", "B", "answer"], ("Who?", "Al", "Bo", "B"))) == [("question", "Who?", "Bo")]
    assert read(table(["caption", "label"], ("A dog .", "dog"))) == [("caption", "A dog .", "A dog.")]
    assert read(table(["text", "kind"], ("A dog", "true")), label_column="kind") == [("question", "A dog", "true")]
    assert read(table(HEADER[1:], ("Where?", "[10, 20]"))) == [("question", "Where?", "[10, 20]")]
    assert read(table(["question", "answers"], ("How many?", "[1, 2, 2]"))) == [("question", "How many?", "2")]
    listed = read(table(["tags"], ["['a']"], ["['a', 'b']"]), "tags")
    assert [reply for _, _, reply in listed] == ['{"tags": ["a"]}', '{"tags": ["a", "b"]}']
    assert read(table(["label"], ["Dog"])) == [("question", "What is this?", "Dog")]
    wanted = '{"size": null, "tags": ["ä", "b"], "n": "07"}'
    assert read(table(["N", "size", "tags"], ("07", "", "['ä', 'b']")), "size", "tags", "n") == [("fields", "", wanted)]
    first, second = read_exchanges(tables / "chats-val.json", DataOptions(), ()).samples[:2]
    assert (second.caption, reply_of(second)) == ("a bar?", "[1, 2]") and first.details.earlier == ()
    assert second.details.earlier == (("user", "What is that?"), ("assistant", reply_of(first)))
    for header, fields, message in (
        (["question"], (), "questions, but no answers"),
        (["other"], (), "no captions, questions with answers"),
        (["color"], ["colour"], "Did you mean 'color'"),
    ):
        with pytest.raises(InputError, match=message):
            read(table(header, ["x"]), *fields)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": "all", "lora_rank": 4}, "has no LoRA"),
        ({"frames": 2}, "there is no video"),
        ({"compile": True}, "not compiled"),
        ({"family": "llava", "tiles": 2}, "no such setting"),
        ({"family": "llama"}, "a language model"),
        ({"family": "clip"}, "is a dual encoder, and this needs a vision-language model"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused(hf, tables, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        tune(hf, tables / "questions-val.csv", tmp_path / "run", **options)
