"""Benchmarks' files, stores, detectors and others' checkpoints. All are our own, made to their descriptions."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import diptych
from diptych.data.config import StoreOptions
from diptych.data.questions.reading import Stores, read_fusion_dataset
from diptych.data.questions.region_stores import CountRule, RegionStore, RegionStores
from diptych.errors import InputError
from diptych.methods.fusion.sequences import pack
from tests.cases import fuse, images_of, task_of, write_image_store, write_lines, write_text_store, write_vcr
from tests.checkpoints import WORDS
from tests.pictures import COLOURS, write_table
from tests.runs import EXACT, weights_of

NO_STORES = Stores(RegionStores([], CountRule()), RegionStores([], CountRule()))


@pytest.fixture
def folder(cases, tmp_path):
    shutil.copytree(cases / "images", tmp_path / "images")
    return tmp_path


def rows_of(path):
    with open(path, encoding="utf-8") as file:
        return list(csv.DictReader(file))


def ids_of(text):
    return [6 + WORDS.index(word) for word in text.split()]


def test_vqa_files_in_and_a_submission_out(folder, hf):
    images = images_of(folder, "test")
    for number, (image, _, _) in enumerate(images):
        shutil.copy(folder / image, folder / f"COCO_val2014_{number:012}.jpg")
    questions = [{"question_id": 1000 - n, "image_id": n, "question": "What is that?"} for n in range(len(images))]
    votes = [[colour.upper() + "."] * 5 + [f"a {shape}"] * 3 + ["Two", "2"] for _, colour, shape in images]
    annotations = [
        one | {"answers": [{"answer": vote} for vote in own]} for one, own in zip(questions, votes, strict=True)
    ]
    (path := folder / "v2_OpenEnded_mscoco_val2014_questions.json").write_text(json.dumps({"questions": questions}))
    (folder / "v2_mscoco_val2014_annotations.json").write_text(json.dumps({"annotations": annotations}))
    assert read_fusion_dataset(path, StoreOptions(), "vqa", NO_STORES).samples[0].details.answers == (
        ("black", 1),
        ("bar", 0.9),
        ("2", 0.6),
    )
    result = fuse(folder, "vqa", folder / "run", data=path, val=path, encoder=hf["clip"])
    assert result["before"]["accuracy"] == 60  # Everybody's "2" has the highest total.
    (folder / "v2_mscoco_val2014_annotations.json").unlink()
    assert diptych.ask(result["model"], path, out=folder / "submission.json")["submission"]
    submitted = json.loads((folder / "submission.json").read_text())
    assert [one["question_id"] for one in submitted] == [one["question_id"] for one in questions]
    assert submitted[0].keys() == {"question_id", "answer"}


def test_memes_in_and_their_csv_out_in_the_files_order(folder, trained):
    def write(part, labelled):
        rows = [
            {"id": 900 - number, "img": image, "text": "a photo" * (number > 0)}
            | ({"label": int(colour == "red")} if labelled else {})
            for number, (image, colour, _) in enumerate(images_of(folder, part))
        ]
        return write_lines(folder / f"{part}.jsonl", rows)

    sets = {"data": write("train", True), "val": write("val", True)}
    result = fuse(folder, "classify", folder / "run", encoder=trained["model"], steps=30, lr=3e-3, **sets)
    assert result["before"]["auroc"] == 50 and result["after"]["auroc"] > 95
    diptych.ask(result["model"], write("test", False), out=folder / "memes.csv")
    rows = rows_of(folder / "memes.csv")
    assert list(rows[0]) == ["id", "proba", "label"] and [int(row["id"]) for row in rows] == list(range(900, 864, -1))
    assert all((float(row["proba"]) > 0.5) == (row["label"] == "1") for row in rows)
    assert (
        np.mean(
            [
                (row["label"] == "1") == (one[1] == "red")
                for row, one in zip(rows, images_of(folder, "test"), strict=True)
            ]
        )
        > 0.9
    )
    (folder / "names.txt").write_text("1 hateful\n0 not hateful\n")
    named = fuse(
        folder, "classify", folder / "named", encoder=trained["model"], class_names=folder / "names.txt", **sets
    )
    assert not diptych.ask(named["model"], folder / "test.jsonl", out=folder / "named.csv")["submission"]


def test_vcr_from_second_stage_pretraining_to_its_submission(folder, trained, hf):
    sets = {"data": write_vcr(folder, "train"), "val": write_vcr(folder, "val"), "regions": None}
    second = fuse(
        folder, "pretrain", folder / "second", bert=hf["bert"], encoder=trained["model"], objective="mlm:2,mrfr", **sets
    )
    weights = weights_of(folder / "second")
    assert len(weights["words"]) == len(weights["heads.words.bias"]) == 19 + 81
    task = task_of(folder, "choice", from_=second["model"], **sets | {"val": None})
    sequences = task.batch(0, None)().chunks[0].drafts[0].sequences
    assert len(sequences) == 8 and sequences[4].words.types.tolist() == [0] * 10 + [2] * 5 + [3] * 4
    assert sequences[0].words.ids[3] == 19 and pack(sequences[:1]).references.tolist() == [-1, 0, 1]
    result = fuse(folder, "choice", folder / "run", from_=second["model"], steps=10, **sets)
    after = result["after"]
    assert after["joint_accuracy"] <= min(after["accuracy"], after["rationale_accuracy"])
    diptych.ask(result["model"], write_vcr(folder, "val", labelled=False), out=folder / "vcr.csv", **EXACT)
    rows = rows_of(folder / "vcr.csv")
    reasons = [f"rationale_conditioned_on_a{choice}_{reason}" for choice in range(4) for reason in range(4)]
    assert list(rows[0]) == ["annot_id", *(f"answer_{choice}" for choice in range(4)), *reasons]
    scores = np.array([list(row.values())[1:] for row in rows], float).reshape(-1, 5, 4).argmax(2)
    numbers = np.arange(len(rows))
    assert 100 * np.mean(scores[:, 0] == numbers % 4) == pytest.approx(after["accuracy"], abs=0.01)
    assert 100 * np.mean(scores[numbers, 1 + numbers % 4] == numbers % 3) == pytest.approx(
        after["rationale_accuracy"], abs=0.01
    )


@pytest.mark.parametrize(
    ("header", "answers", "expected"),
    [
        ("a,b,answer", ("Bar", "disc"), [1, 0]),
        ("option1,option2,answer", ("B", "a"), [1, 0]),
        ("choice1,choice2,label", ("2", "1"), [1, 0]),
        ("ending0,ending1,label", ("1", "1"), [1, 1]),
        ("a,b,answer", ("1", "1"), "from 0 or from 1"),
        ("a,b,answer", ("disc", "ring"), "none of its choices"),
        ("a,b,answer", ("(B)", "a."), [1, 0]),
        ("a,b,answer", ("1.0", "0.0", "-1"), [1, 0]),
        ("a,b,answer", ("A", "B", "B?"), "line 4 has the answer 'B\\?'"),
    ],
)
def test_a_choice_is_named_by_text_letter_or_number(header, answers, expected, cases, tmp_path):
    rows = [(cases / "images/val-red-bar-0.png", "which", "disc", "bar", answer) for answer in answers]
    table = write_table(tmp_path / "choices.csv", rows, ("image", "question", *header.split(",")))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_fusion_dataset(table, StoreOptions(), "choice", NO_STORES)
    else:
        assert [
            one.details.choice for one in read_fusion_dataset(table, StoreOptions(), "choice", NO_STORES).samples
        ] == expected


def read_one(cases, tmp_path, task, needs_truth=True, **cells):
    table = write_table(
        tmp_path / "one.csv", [(cases / "images/val-red-bar-0.png", *cells.values())], ("image", *cells)
    )
    return read_fusion_dataset(table, StoreOptions(), task, NO_STORES, needs_truth=needs_truth).samples[0]


def test_choices_that_are_numbers_are_not_mistaken_for_places(cases, tmp_path):
    row = {"question": "how many", "choices": "[3, 2, 1, 0]"}
    assert read_one(cases, tmp_path, "choice", **row, answer_index=0).details.choice == 0
    with pytest.raises(InputError, match="texts or their places"):
        read_one(cases, tmp_path, "choice", **row, answer=0)
    assert read_one(cases, tmp_path, "choice", needs_truth=False, **row, answer=0).details.choice is None
    assert read_one(cases, tmp_path, "choice", question="q", A="x", B="y", h=480, answer="B").details.choices == (
        ("x",),
        ("y",),
    )


@pytest.mark.parametrize("cell", ["[2, 2, 3]", "[2. 2. 3.]", "[{'answer': '2'}\n {'answer': '2.0'} {'answer': '3'}]"])
def test_answers_as_pandas_saves_them(cell, cases, tmp_path):
    assert read_one(cases, tmp_path, "vqa", question="q", answers=cell).details.answers == (("2", 1), ("3", 0.5))


def test_columns_are_taken_for_what_they_are(cases, tmp_path):
    assert read_one(cases, tmp_path, "pretrain", question="why", answer="so").caption == "why"
    assert read_one(cases, tmp_path, "classify", question="q", answer="1.0", category="counting").label == "1"
    with pytest.raises(InputError, match="several questions"):
        read_one(cases, tmp_path, "vqa", question="['colour', 'shape']", answers="['red', 'disc']")
    row = {"question_id": 1, "image_id": 1, "image": str(cases / "images/val-red-bar-0.png"), "question": "q"}
    (tmp_path / "own.json").write_text(json.dumps({"data": [row | {"answer": "red"}, row]}))
    checked = diptych.check(tmp_path / "own.json", task="vqa")
    assert checked["samples"] == 1 and checked["skipped"][0]["reason"].startswith("no answer")


@pytest.mark.parametrize("images", ["coco", "coco/train2014"])
def test_vqa_finds_its_part_of_coco(images, cases, tmp_path):
    for part in ("train2014", "val2014"):
        (tmp_path / "coco" / part).mkdir(parents=True)
    shutil.copy(cases / "images/val-red-bar-0.png", tmp_path / f"coco/val2014/COCO_val2014_{7:012}.jpg")
    (path := tmp_path / "a/b/c/v2_val2014_questions.json").parent.mkdir(parents=True)
    path.write_text(json.dumps({"questions": [{"question_id": 1, "image_id": 7, "question": "q"}]}))
    assert (
        len(
            read_fusion_dataset(
                path, StoreOptions(images=tmp_path / images), "vqa", NO_STORES, needs_truth=False
            ).samples
        )
        == 1
    )


def test_two_images_do_not_share_stored_regions(cases, tmp_path):
    (tmp_path / "store/cats").mkdir(parents=True)
    shutil.copy(cases / "regions/val-red-bar-0.npz", tmp_path / "store/cats/001.npz")
    table = write_table(tmp_path / "pairs.csv", [("cats/001.jpg", "a cat"), ("dogs/001.jpg", "a dog")])
    with pytest.raises(InputError, match="the same regions are found"):
        diptych.check(table, task="match", regions=tmp_path / "store")


def test_an_imported_answer_head_needs_its_answers(cases, hf, tmp_path, capsys):
    stored = transformers.AutoModel.from_pretrained(hf["bert"]).state_dict(prefix="uniter.")
    shapes = {"img_linear": (32, 12), "pos_linear": (32, 7), "img_layer_norm": (32,), "pos_layer_norm": (32,)}
    shapes = {f"uniter.img_embeddings.{name}": shape for name, shape in (shapes | {"LayerNorm": (32,)}).items()}
    shapes |= {"vqa_output.0": (64, 32), "vqa_output.2": (64,), "vqa_output.3": (8, 64)}
    for name, shape in shapes.items():
        stored |= {f"{name}.weight": torch.randn(shape), f"{name}.bias": torch.randn(shape[0])}
    torch.save(stored, tmp_path / "vqa.pt")
    (tmp_path / "answers.txt").write_text("\n".join([*COLOURS, "disc", "bar"]))
    for answers in (None, tmp_path / "answers.txt"):
        head = task_of(cases, "vqa", from_=tmp_path / "vqa.pt", bert=hf["bert"], answers=answers).network.heads[
            "answer"
        ]
        assert torch.equal(head.hidden.linear.weight, stored["vqa_output.0.weight"])
        assert torch.equal(head.out.weight, stored["vqa_output.3.weight"]) == bool(answers)
        assert ("list its 8 answers" in capsys.readouterr().err) == (not answers)


@pytest.mark.parametrize("variant", ["feat_th0.2_max100_min10", "feat_numbb36_compressed", "all"])
def test_image_stores_round_trip(variant, cases, tmp_path):
    store, key = write_image_store(tmp_path / "store", cases / "regions", variant), "val-red-bar-0.npz"
    arrays = np.load(cases / "regions" / key)
    regions = RegionStore(store, CountRule()).read(key)
    for found, expected in ((regions.features, "features"), (regions.classes, "soft_labels")):
        np.testing.assert_array_equal(found, arrays[expected])
    np.testing.assert_array_equal(regions.boxes, arrays["norm_bb"][:, :4])
    rules = (
        CountRule(confidence=0.85, fewest=1),
        CountRule(confidence=0.95, fewest=2),
        CountRule(fewest=1, most=1),
        CountRule(fixed=2),
    )
    assert [RegionStore(store, rule).count(key) for rule in rules] == [1, 2, 1, 2]


def test_damaged_stores_are_named(cases, tmp_path):
    store = write_image_store(tmp_path / "store", cases / "regions")
    file = next(store.glob("*/data.mdb"))
    file.write_bytes(file.read_bytes()[:9000])
    with pytest.raises(InputError, match="cut short"):
        RegionStore(store, CountRule())
    np.savez(tmp_path / "one.npz", features=np.array([{}]), norm_bb=np.zeros((1, 6)))
    with pytest.raises(InputError, match="other than numbers"):
        RegionStore(tmp_path, CountRule()).read("one.npz")


def test_text_stores_equal_their_table(cases, hf, tmp_path):
    images, colours = images_of(cases, "val"), list(COLOURS)
    records = {
        str(number): {
            "input_ids": ids_of("that is"),
            "img_fname": f"{image[7:-4]}.npz",
            "target": {"labels": [colours.index(colour)], "scores": [1.0]},
        }
        for number, (image, colour, _) in enumerate(images)
    }
    store, regions = (
        write_text_store(tmp_path / "text", records, hf["bert"]),
        write_image_store(tmp_path / "image", cases / "regions"),
    )
    (store / "ans2label.json").write_text(json.dumps({name: place for place, name in enumerate(colours)}))
    table = write_table(
        tmp_path / "same.csv",
        [(image, "that is", colour) for image, colour, _ in images],
        ("image", "question", "answer"),
    )
    stored = fuse(cases, "vqa", tmp_path / "stored", data=store, val=store, regions=regions, bert=None)
    fuse(cases, "vqa", tmp_path / "table", data=table, val=table, bert=hf["bert"])
    torch.testing.assert_close(weights_of(tmp_path / "stored"), weights_of(tmp_path / "table"), rtol=0, atol=0)
    assert diptych.ask(stored["model"], store, regions=regions)["predictions"][0]["text"] == "that is"
    with pytest.raises(InputError, match="holds the tokens of"):
        fuse(cases, "vqa", tmp_path / "other", data=store, val=store, regions=regions, bert=hf["xlm-roberta"])


def test_stores_of_vcr_translations_and_soft_labels(cases, hf, tmp_path):
    vcr, translated, given, soft = {}, {}, shutil.copytree(cases / "regions", tmp_path / "given"), tmp_path / "soft"
    soft.mkdir()
    for image, colour, shape in images_of(cases, "val"):
        name, both = f"{image[7:-4]}.npz", ids_of(f"{colour} {shape}")
        options = [ids_of("disc"), [*ids_of("bar"), 20]]
        vcr[name] = {
            "input_ids": [19],
            "img_fname": [name, name],
            "input_ids_as": options,
            "input_ids_rs": options,
            "qa_target": 0,
            "qar_target": 1,
        }
        translated[name] = {
            "input_ids": both,
            "img_fname": name,
            "input_ids_lang1": both,
            "input_ids_lang2": both[::-1],
        }
        translated[name] |= {
            "word2ids_lang1": [[0], [1]],
            "word2ids_lang2": [[0], [1]],
            "lang1_lang2_walign": {0: [1], 1: [0]},
        }
        np.savez(soft / name, img_soft_label=np.eye(3)[[2] * 4])
    start = {"bert": hf["bert"], "given_regions": given, "data": write_text_store(tmp_path / "vcr", vcr, hf["bert"])}
    draft = task_of(cases, "choice", **start).batch(0, None)().chunks[0].drafts[0]
    assert draft.labels == [1, 0, 0, 1] and len(draft.regions) == 2 * len(draft.regions.given)
    (tmp_path / "names.txt").write_text("disc\nred bar\n")
    start = {
        "bert": hf["bert"],
        "data": write_text_store(tmp_path / "tlm", translated, hf["bert"]),
        "soft_labels": soft,
    }
    task = task_of(
        cases,
        "pretrain",
        objective="tlm,vmlm-soft",
        co_masking="random",
        region_classes=tmp_path / "names.txt",
        **start,
    )
    batches = {one.objective: one.chunks[0].drafts[0] for one in (task.batch(step, None)() for step in range(2))}
    assert len(batches["tlm"].picks["words"].truths) == 2 * len(set(batches["tlm"].picks["words"].truths))
    np.testing.assert_allclose(
        batches["vmlm-soft"].picks["regions"].truths[0], [0.5, 0, 0.5], atol=1e-6
    )  # red, disc, bar


def test_own_boxes_and_classes_found_zero_shot(folder, trained):
    rows = [(image, f"a {colour} {shape}", "[[6, 2, 42, 38]]") for image, colour, shape in images_of(folder, "val")]
    (folder / "names.txt").write_text("\n".join(f"{colour} {shape}" for colour in COLOURS for shape in ("disc", "bar")))
    options = {
        "data": write_table(folder / "boxes.csv", rows, ("image", "caption", "boxes")),
        "encoder": trained["model"],
    }
    material = task_of(
        folder, "pretrain", objective="mrc", region_classes=folder / "names.txt", **options
    ).batcher.dataset
    regions, names = material.regions(range(len(rows))), (folder / "names.txt").read_text().splitlines()
    np.testing.assert_allclose(regions[0].boxes, [[0, 0, 1, 1], [6 / 48, 2 / 40, 42 / 48, 38 / 40]], atol=1e-3)
    assert (
        np.mean([f"a {names[one.classes[0].argmax() - 1]}" == row[1] for one, row in zip(regions, rows, strict=True)])
        > 0.8
    )
    write_table(folder / "boxes.csv", [(*row[:2], "[[6, 2, 420, 380]]") for row in rows], ("image", "caption", "boxes"))
    with pytest.raises(InputError, match="lies outside"):
        fuse(folder, "match", folder / "run", val=None, **options)


def test_a_detector_gives_boxes_and_classes_and_moves_with_the_model(cases, hf, tmp_path):
    shape = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "patch_size": 16,
    }
    config = transformers.YolosConfig(
        **shape, image_size=[32, 32], num_detection_tokens=6, id2label={0: "disc", 1: "bar"}
    )
    transformers.YolosForObjectDetection(config).save_pretrained(tmp_path / "detector")
    transformers.YolosImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "detector")
    options = {"data": cases / "pretrain.val.csv", "encoder": hf["chinese-clip"], "detector": tmp_path / "detector"}
    for rule, count in (
        ({"confidence": 0.9, "min_regions": 2}, 2),
        ({"confidence": 0, "min_regions": 1, "max_regions": 5}, 5),
        ({"region_count": 3}, 3),
    ):
        (regions,) = task_of(cases, "pretrain", objective="mrc-kl", **options, **rule).batcher.dataset.regions([0])
        np.testing.assert_allclose(regions.classes.sum(1), [0] + [1] * count, atol=2e-3)
    result = fuse(cases, "pretrain", tmp_path / "run", objective="itm,vmlm", region_count=2, steps=2, **options)
    shutil.rmtree(tmp_path / "detector")
    assert diptych.load(result["model"]).match([cases / "images/val-red-bar-0.png"], ["a bar"]).shape == (1, 1)


@pytest.mark.parametrize(("family", "prefix"), [("bert", "uniter"), ("bert", "bert"), ("xlm-roberta", "roberta")])
def test_checkpoints_are_imported_by_their_key_names(family, prefix, cases, hf, tmp_path, capsys):
    theirs = transformers.AutoModel.from_pretrained(hf[family], layer_norm_eps=1e-12).eval()
    nn, eps = torch.nn, 1e-5 if prefix == "roberta" else 1e-12
    layers = {"img_linear": nn.Linear(12, 32), "pos_linear": nn.Linear(7, 32), "mask_embedding": nn.Embedding(2, 12)}
    image = nn.ModuleDict(
        layers | {name: nn.LayerNorm(32, eps) for name in ("img_layer_norm", "pos_layer_norm", "LayerNorm")}
    )
    for parameter in image.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    match, theirs.embeddings.LayerNorm.eps = nn.Linear(32, 2), eps
    stored = {
        f"{prefix}.{name}": one
        for name, one in (theirs.state_dict() | image.state_dict(prefix="img_embeddings.")).items()
    }
    stored |= match.state_dict(prefix="itm_output.") | {"nlvr2_output.weight": torch.zeros(1)}
    if prefix == "roberta":
        stored["roberta.embeddings.new_token_type_embeddings.weight"] = stored.pop(
            "roberta.embeddings.token_type_embeddings.weight"
        )
    if prefix == "bert":
        stored = {
            "model_state": {name.replace("LayerNorm.weight", "LayerNorm.gamma"): one for name, one in stored.items()}
        }
    torch.save(stored, tmp_path / "uniter.pt")
    task = task_of(cases, "match", from_=tmp_path / "uniter.pt", bert=hf[family])
    assert "such as nlvr2_output.weight" in capsys.readouterr().err
    packed = pack(task.batcher.dataset.pairs([0], [0]))
    regions = image.img_layer_norm(image.img_linear(packed.features)) + image.pos_layer_norm(
        image.pos_linear(packed.geometry)
    )
    regions = image.LayerNorm(regions + theirs.embeddings.token_type_embeddings.weight[1])
    hidden = theirs.encoder(torch.cat([theirs.embeddings(packed.words[:1]), regions[None]], dim=1)).last_hidden_state
    torch.testing.assert_close(
        task.network.head("rank", task.network(packed, True)), match(theirs.pooler(hidden))[:, 1:]
    )
    torch.testing.assert_close(task.network.regions.mask, image.mask_embedding.weight[1])
    theirs = torch.load(tmp_path / "uniter.pt")
    torch.save({f"net.{name}": one for name, one in theirs.get("model_state", theirs).items()}, tmp_path / "wrapped.pt")
    wrapped = {"from_": tmp_path / "wrapped.pt", "bert": hf[family]}
    renamed = task_of(cases, "match", **wrapped, rename_key="net.=")
    torch.testing.assert_close(renamed.network.state_dict(), task.network.state_dict())
    for renamings, message in ((["nett.="], "No key of"), (["net.itm_output.bias=net.itm_output.weight"], "two keys")):
        with pytest.raises(InputError, match=message):
            fuse(cases, "match", tmp_path / "misnamed", **wrapped, rename_key=renamings)
    with pytest.raises(InputError, match="Name the model of its tokenizer"):
        fuse(cases, "match", tmp_path / "unnamed", from_=tmp_path / "uniter.pt")
    torch.save(load_file(hf["bert"] / "model.safetensors"), tmp_path / "bert.pt")
    with pytest.raises(InputError, match=r"img_linear\.weight' is missing"):
        fuse(cases, "match", tmp_path / "plain", from_=tmp_path / "bert.pt", bert=hf["bert"])
