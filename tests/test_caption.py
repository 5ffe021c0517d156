"""`diptych train caption` and `diptych caption`, from the command to the text."""

import csv
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.data.media import images
from diptych.engine.loop import Loop
from diptych.methods.caption.vocabulary import text_of
from diptych.metrics.words import words_of
from diptych.models.encoder import Encoder
from diptych.models.importers.paired import pair_towers
from diptych.models.loading import load_tokenizer
from tests.pictures import COLOURS, SHAPES, draw, write_table
from tests.runs import EXACT, assert_same_weights, dying_after, metrics_of, weights_of
from tests.videos import write_video

GERMAN = dict(zip([*COLOURS, *SHAPES], "rote grüne blaue gelbe schwarze lila Scheibe Stange".split(), strict=True))
CHINESE = dict(zip([*COLOURS, *SHAPES], "红绿蓝黄黑紫盘条", strict=True))
KINDS = [(colour, shape) for colour in COLOURS for shape in SHAPES]


def train(trained, data, out, **options):
    usual = EXACT | ({} if options.keys() & {"epochs", "minutes"} else {"steps": 4})
    usual |= (
        {} if "from_" in options else {"encoder": trained["model"]} | ({} if "bert" in options else {"arch": "tiny"})
    )
    return diptych.train_caption(data, out=out, **usual | options)


def task_of(trained, data, out, **options):
    with mock.patch.object(Loop, "run", autospec=True, side_effect=SystemExit) as run, pytest.raises(SystemExit):
        train(trained, data, out, **options)
    return run.call_args.args[0].task


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    rows = [
        (english, f"Eine {GERMAN[colour]} {GERMAN[shape]}.", f"一个{CHINESE[colour]}色的{CHINESE[shape]}。")
        for colour, shape in KINDS
        for english in (f"a {colour} {shape}", f"a photo of a {shape} that is {colour} .")
    ]
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "sentences.txt").write_text("\n".join(row[0] for row in rows))
    write_table(folder / "parallel.csv", rows, ("en", "German", "caption_zh"))
    return folder


@pytest.fixture(scope="module")
def writer(trained, corpus, shapes, tmp_path_factory):
    """Three languages, from text alone."""
    out = tmp_path_factory.mktemp("writer") / "run"
    settings = {
        "holdout": 0,
        "test": shapes / "test.csv",
        "steps": 250,
        "batch_size": 24,
        "noise": 0.3,
        "neighbours": 2,
        "concepts": 2,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DIPTYCH_CACHE", str(out.parent / "cache"))
        return train(trained, corpus / "parallel.csv", out, **settings)


@pytest.fixture
def photos(shapes):
    return [shapes / f"images/test-{colour}-{shape}-0.png" for colour, shape in KINDS]


def test_text_alone_teaches_captions_in_each_language(writer, photos, shapes):
    model = diptych.load(writer["model"], **EXACT)
    assert model.languages == writer["languages"] == ["en", "de", "zh"]
    expected = {
        "de": [f"Eine {GERMAN[colour]} {GERMAN[shape]}." for colour, shape in KINDS],
        "ZH": [f"一个{CHINESE[colour]}色的{CHINESE[shape]}。" for colour, shape in KINDS],
    }
    for language, captions in expected.items():
        assert sum(map(str.__eq__, model.caption(photos, lang=language), captions)) >= 10
    assert sum(set(kind) <= set(words_of(text)) for kind, text in zip(KINDS, model.caption(photos), strict=True)) >= 10
    with pytest.raises(InputError, match="It knows: en, de, zh"):
        model.caption(photos, lang="fr")
    scores = diptych.evaluate(model, shapes / "test.csv", part="all")
    assert writer["after"].items() <= scores.items() and scores["bleu4"] > 70 and 50 < scores["clip_score"] <= 250
    assert "nearest training sentence" in writer["baseline"] and not writer["chosen_on_pairs"]
    report = Path(writer["report"]).read_text()
    assert "Example captions" in report and report.count("data:image/jpeg") >= 8


@pytest.mark.parametrize(
    "options", [{}, {"beams": 1}, {"sample": True, "temperature": 3}, {"rerank_beams": True}, {"prompt": "a photo"}]
)
def test_a_batch_equals_single_calls(writer, photos, options):
    model = diptych.load(writer["model"], **EXACT)
    together = model.caption(photos[:5], **options)
    assert together == [model.caption([one], **options)[0] for one in photos[:5]]
    assert all(text.startswith(options.get("prompt", "")) for text in together)


def test_decoding_options_act(writer, photos):
    model = diptych.load(writer["model"], **EXACT)
    assert {len(words_of(text)) for text in model.caption(photos, max_length=2)} <= {1, 2}
    assert min(len(words_of(text)) for text in model.caption(photos, min_length=7)) >= 5
    assert model.caption(photos, sample=True, temperature=3) != model.caption(
        photos, sample=True, temperature=3, seed=1
    )
    images, embed = model.encoder.embed_images(photos), model.encoder.embed_texts
    plain, reranked = (
        (embed(model.caption(photos, beams=5, rerank_beams=one)) * images).sum(1) for one in (False, True)
    )
    assert (reranked >= plain - 1e-3).all() and reranked.sum() > plain.sum()
    for bad, message in (
        ({"top_p": 0.5}, "belongs to --sample"),
        ({"prompt": "ж"}, "lacks"),
        ({"max_length": 999}, "at most"),
    ):
        with pytest.raises(InputError, match=message):
            model.caption(photos, **bad)


def test_a_video_of_equal_frames_gets_the_images_caption(writer, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", [np.asarray(draw("red", "bar", np.random.default_rng(0)))] * 9)
    model, frame = diptych.load(writer["model"], **EXACT), images.open_image(clip)
    assert model.caption([clip, frame], lang="de") == ["Eine rote Stange."] * 2
    assert model.caption([clip, frame], lang="de", frames_as="memory") == ["Eine rote Stange."] * 2


def test_the_command_writes_tables_and_side_files_and_replaces_nothing(writer, photos, tmp_path, capsys):
    (folder := tmp_path / "photos").mkdir()
    for name, photo in (
        ("000000000012.png", photos[0]),
        ("=7.png", photos[1]),
        ("=7.jpg", photos[2]),
        ("mine.png", photos[3]),
    ):
        Image.open(photo).save(folder / name)
    (folder / "mine.txt").write_text("my own words")
    command = ["caption", writer["model"], str(folder), "--lang", "de", "--precision", "fp32"]
    assert main([*command, "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["captions"]
    assert (listed[0]["source"], listed[0]["text"]) == (str(folder / "000000000012.png"), "Eine rote Scheibe.")
    for suffix in ("csv", "tsv", "jsonl", "parquet"):
        assert main([*command, "--out", str(folder / f"captions.{suffix}")]) == 0
        assert diptych.check(folder / f"captions.{suffix}")["samples"] == 4
    assert [row[0] for row in csv.reader((folder / "captions.csv").read_text("utf-8-sig").splitlines())][
        2
    ] == "./=7.jpg"
    assert main([*command, "--out", str(folder / "captions.csv")]) == 2
    assert main([*command, "--side-files"]) == main([*command, "--side-files"]) == 0
    assert {path.name for path in folder.glob("*.txt")} == {"000000000012.txt", "=7.jpg.txt", "=7.png.txt", "mine.txt"}
    assert (folder / "mine.txt").read_text() == "my own words"
    assert (folder / "000000000012.txt").read_text("utf-8") == "Eine rote Scheibe.\n"
    coco = {"images": [{"id": 99, "file_name": "mine.png"}], "annotations": [{"image_id": 99, "caption": "a bar"}]}
    (folder / "coco.json").write_text(json.dumps(coco))
    diptych.evaluate(writer["model"], folder / "coco.json", out=tmp_path / "results.json", lang="de")
    assert json.loads((tmp_path / "results.json").read_text()) == [{"image_id": 99, "caption": listed[3]["text"]}]


def test_a_model_moves_and_each_kind_refuses_the_others_work(writer, trained, photos, shapes, tmp_path):
    moved = shutil.copytree(writer["model"], tmp_path / "moved")
    assert str(tmp_path.parent) not in (moved / "diptych.json").read_text()
    checkpoint = max((Path(writer["model"]).parent / "checkpoints").iterdir())
    assert diptych.load(moved, **EXACT).caption(photos) == diptych.load(checkpoint, **EXACT).caption(photos)
    for wrong in (moved, checkpoint):
        with pytest.raises(InputError, match="is a caption model, and this needs a dual encoder"):
            diptych.classify(wrong, photos, labels="a,b")
        with pytest.raises(InputError, match="is a caption model"):
            diptych.export(wrong, to="onnx", out=tmp_path / "onnx")
    with pytest.raises(InputError, match="is a dual encoder, and this needs a caption model"):
        diptych.caption(trained["model"], photos)
    with pytest.raises(InputError, match="--beams would have no effect"):
        diptych.evaluate(trained["model"], shapes / "val.csv", beams=2)


def test_text_only_training_opens_no_image_and_changes_nothing_frozen(trained, corpus, shapes, tmp_path):
    table = write_table(
        tmp_path / "t.csv", [(f"gone/{number // 2}.jpg", f"a red disc {number}") for number in range(200)]
    )
    with mock.patch.object(images, "_read", side_effect=AssertionError):
        result = train(trained, table, tmp_path / "run", text_only=True, sentences=150, steps=30)
    assert result["after"]["loss"] < result["before"]["loss"] and result["after"]["sentences"] == 16
    assert any("without pairs" in note for note in result["notes"])
    assert f"{150 - 16 - result['val'][0]['after']['sentences']} rows" in (tmp_path / "run/model/README.md").read_text()
    start = diptych.load(tmp_path / "run/stages/start", **EXACT)
    end = diptych.load(tmp_path / "run", **EXACT)
    torch.testing.assert_close(start.decoder.space.state_dict(), end.decoder.space.state_dict(), atol=0, rtol=0)
    assert start.encoder.fingerprint == end.encoder.fingerprint


def test_swaps_and_noise_change_the_feature_and_never_the_target(trained, corpus, tmp_path):
    def drawn(name, **options):
        task = task_of(trained, corpus / "sentences.txt", tmp_path / name, holdout=0, batch_size=24, **options)
        return task, *map(
            torch.cat, zip(*((one[0], torch.tensor(one[1])) for one in map(task.draw, range(20))), strict=True)
        )

    _, clean, targets = drawn("plain", noise=0, neighbours=1)
    model, texts = (
        diptych.load(tmp_path / "plain/stages/start", **EXACT),
        (corpus / "sentences.txt").read_text().split("\n"),
    )
    own = model.decoder.space.of_texts(torch.from_numpy(model.encoder.embed_texts(texts)))
    torch.testing.assert_close(clean[:, 0], own[targets], atol=2e-3, rtol=0)
    _, noised, same = drawn("noised", noise=2.26, neighbours=1)
    assert same.equal(targets) and (noised * clean).sum(2).mean().item() == pytest.approx(0.40, abs=0.03)
    torch.testing.assert_close(noised.norm(dim=2), torch.ones(len(noised), 1))
    task, swapped, same = drawn("swapped", noise=0, neighbours=3, swap_chance=0.5)
    is_near = (swapped * own[task.neighbours[targets]]).sum(2) > 0.9999
    assert (
        same.equal(targets)
        and is_near.any(1).all()
        and is_near[:, 0].float().mean().item() == pytest.approx(2 / 3, abs=0.1)
    )


def test_languages_and_sources_have_their_shares(trained, corpus, tmp_path):
    sources = [corpus / "parallel.csv", corpus / "sentences.txt"]
    task = task_of(trained, sources, tmp_path, holdout=0, source_share=0.2, weight=[3, 1], batch_size=48)
    languages = np.concatenate([task.targets.languages[task.draw(step)[1]] for step in range(50)])
    assert np.bincount(languages) / len(languages) == pytest.approx([0.4, 0.3, 0.3], abs=0.04)


@pytest.mark.parametrize(
    "options",
    [
        {"feature_as": "prefix", "gap": "none", "learned_prompts": 2, "dropout": 0.2, "ema": 0.5, "chunk_size": 4},
        {"concepts_in": "both", "precision": "bf16", "activation_checkpointing": True, "lock_projectors": True},
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(trained, corpus, tmp_path, options):
    options = options | {"steps": 8, "save_every": 3, "val_every": 4}
    train(trained, corpus / "parallel.csv", tmp_path / "whole", **options)
    with dying_after(5):
        train(trained, corpus / "parallel.csv", tmp_path / "cut", **options)
    with pytest.raises(InputError, match=r"--noise was not given and is now 0\.7"):
        train(trained, corpus / "parallel.csv", tmp_path / "cut", **options, noise=0.7)
    train(trained, corpus / "parallel.csv", tmp_path / "cut", **options)
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")
    diptych.train_caption(recipe=tmp_path / "whole/recipe.toml", out=tmp_path / "again")
    assert_same_weights(tmp_path / "whole", tmp_path / "again")
    assert train(trained, corpus / "parallel.csv", tmp_path / "cut", **options | {"steps": 10})["steps"] == 10


def test_chunks_and_processes_change_no_gradient(trained, corpus, shapes, tmp_path):
    options = {"val": shapes / "val.csv", "eps": 0.01, "batch_size": 7, "log_every": 1}
    others = {"chunks": {"chunk_size": 2}, "two": {"processes": 2, "strategy": "fsdp", "chunk_size": 1}}
    for name, own in ({"plain": {}} | others).items():
        assert train(trained, corpus / "parallel.csv", tmp_path / name, **options | own)["chosen_on_pairs"]
    for name in others:
        torch.testing.assert_close(weights_of(tmp_path / name), weights_of(tmp_path / "plain"), atol=1e-3, rtol=0)
        for key in ("loss", "gradient_norm", "batch_accuracy"):
            assert [row[key] for row in metrics_of(tmp_path / name)] == pytest.approx(
                [row[key] for row in metrics_of(tmp_path / "plain")], rel=1e-3
            )


def test_pairs_train_from_scratch_and_tune_a_text_trained_model(writer, trained, shapes, tmp_path):
    result = train(trained, shapes / "train.csv", tmp_path / "pairs", test=shapes / "test.csv", steps=150, concepts=0)
    assert result["after"]["bleu4"] > 70 and "nearest training image" in result["baseline"]
    mean = weights_of(tmp_path / "pairs")["space.image_mean"]
    assert mean.norm() > 0.01
    for gap in ("projection", "mean"):
        tuned = train(
            trained,
            shapes / "train.csv",
            tmp_path / gap,
            from_=writer["model"],
            val=shapes / "test.csv",
            image_share=0.25,
            gap=gap,
        )
        assert tuned["before"] == writer["after"] and tuned["languages"] == ["en", "de", "zh"]
        assert "36 rows of 18 images" in (tmp_path / gap / "model/README.md").read_text()
    with pytest.raises(InputError, match="--noise would have no effect"):
        train(trained, shapes / "train.csv", tmp_path / "no", noise=1)
    assert not (tmp_path / "no").exists()


def test_going_on_with_text_keeps_the_bank_and_names_what_cannot_be_spelled(writer, trained, shapes, tmp_path, capsys):
    (tmp_path / "more.fr.txt").write_text("\n".join(["un disc"] * 99 + ["un disc ë"]), "utf-8")
    result = train(trained, tmp_path / "more.fr.txt", tmp_path / "run", from_=writer["model"], holdout=0)
    assert result["languages"] == ["en", "de", "zh", "fr"] and any("lacks: ë" in note for note in result["notes"])
    assert len(weights_of(tmp_path / "run")["space.bank"]) == 24 + 2
    train(trained, shapes / "train.csv", tmp_path / "tuned", from_=tmp_path / "run")
    with pytest.raises(InputError, match="trained on all"):  # by its encoder
        diptych.evaluate(tmp_path / "tuned", shapes / "train.csv", part="val")
    warnings = capsys.readouterr().err
    assert "were in the training data" in warnings and "This is not the" not in warnings


def test_clips_tokenizer_leaves_no_marks(hf):
    tokenizer = load_tokenizer(str(hf["clip"]), 40)
    assert text_of(tokenizer.pieces(["a red disc."])[0], tokenizer) == "a red disc."


def test_pairs_of_videos_train_with_their_frames_in_the_memory(trained, tmp_path):
    random = np.random.default_rng(0)
    clips = [
        write_video(tmp_path / f"{one}.mp4", [np.asarray(draw(one, "bar", random)) for _ in range(4)])
        for one in COLOURS
    ]
    table = write_table(
        tmp_path / "clips.csv", [(clip.name, f"a {clip.stem} bar") for clip in clips], ("video", "caption")
    )
    train(trained, table, tmp_path / "run", frames=3, frames_as="memory", concepts=0, holdout=0)
    assert weights_of(tmp_path / "run")["transformer.blocks.0.cross.query.weight"].any()


def test_the_mean_may_come_from_images_without_captions(trained, corpus, shapes, tmp_path):
    (tmp_path / "concepts.txt").write_text("red\nblue disc\nred\n")
    options = {"pictures": shapes / "images", "concept_list": tmp_path / "concepts.txt", "concept_template": "a {}"}
    train(trained, corpus / "sentences.txt", tmp_path / "run", **options)
    space, encoder = diptych.load(tmp_path / "run", **EXACT).decoder.space, diptych.load(trained["model"], **EXACT)
    np.testing.assert_allclose(space.image_mean, encoder.embed_images((shapes / "images").iterdir()).mean(0), atol=1e-3)
    expected = space.of_texts(torch.from_numpy(encoder.embed_texts(["a red", "a blue disc"])))
    torch.testing.assert_close(space.concepts, expected, atol=2e-3, rtol=0)
    with pytest.raises(InputError, match="--pictures"):
        train(trained, corpus / "sentences.txt", tmp_path / "no", gap="mean")


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_decoder_starts_from_bert(trained, corpus, hf, photos, tmp_path, family):
    train(trained, corpus / "sentences.txt", tmp_path, bert=hf[family], depth=2, max_tokens=20, steps=20, lr=1e-3)
    start = diptych.load(tmp_path / "stages/start", **EXACT).decoder
    paired = pair_towers(str(hf["vit"]), str(hf[family]), 8).model.text
    assert start.words[:-1].equal(paired.words) and len(start.transformer.blocks) == 2
    assert start.transformer.blocks[1].mlp.up.weight.equal(paired.transformer.blocks[1].mlp.up.weight)
    assert all(
        text.replace(" ", "").replace(".", "").isalpha()
        for text in diptych.load(tmp_path).caption(photos, min_length=3)
    )
    with pytest.raises(InputError, match=r"cannot spell .* 'de'"):
        train(trained, corpus / "parallel.csv", tmp_path.parent / "unspelled", tokenizer=hf[family])


def test_an_encoder_without_an_importer_is_copied_into_the_folder(trained, corpus, hf, photos, tmp_path):
    encoder = shutil.copytree(hf["chinese-clip"], tmp_path / "encoder")
    train(trained, corpus / "sentences.txt", tmp_path / "run", encoder=encoder)
    shutil.rmtree(encoder)
    assert len(diptych.load(tmp_path / "run").caption(photos)) == len(photos)


def test_an_encoder_that_cannot_read_the_text_is_warned_of(trained, corpus, hf, tmp_path, capsys):
    result = train(trained, corpus / "parallel.csv", tmp_path, encoder=hf["siglip"], source_lang="zh", lang="de")
    assert result["languages"] == ["de"] and "train clip" in capsys.readouterr().err


def test_a_time_limit_caps_what_is_encoded_and_a_dry_run_writes_nothing(trained, tmp_path, capsys):
    (tmp_path / "many.txt").write_text("\n".join(f"a red disc {number}" for number in range(900)))
    dry = train(trained, tmp_path / "many.txt", tmp_path / "run", dry_run=True)
    assert dry["estimated_cache_bytes"] > 0 and not (tmp_path / "run").exists() and not diptych.cache()["bytes"]
    with mock.patch("diptych.engine.frozen_encoder.FrozenSide.seconds_each", return_value=1.0):
        dry = train(trained, tmp_path / "many.txt", tmp_path / "run", minutes=8, concepts=0, dry_run=True)
    assert re.search(r"rows of 2\d\d sentences", capsys.readouterr().err) and dry["steps"] > 1


@pytest.mark.parametrize("name", ["own.parquet", "own.npy"])
def test_embeddings_that_were_computed_beforehand_are_not_computed_again(trained, corpus, tmp_path, name):
    sentences, file = corpus / "sentences.txt", tmp_path / name
    diptych.embed(trained["model"], sentences, out=file, **EXACT)
    options = {"concepts": 0, "holdout": 0, "feature_cache": False}
    train(trained, sentences, tmp_path / "plain", **options)
    with mock.patch.object(Encoder, "embed_texts", autospec=True, side_effect=Encoder.embed_texts) as embed:
        train(trained, sentences, tmp_path / "given", text_embeddings=file, **options)
    assert sum(len(call.args[1]) for call in embed.call_args_list) <= 8  # of 24, to check them
    torch.testing.assert_close(weights_of(tmp_path / "given"), weights_of(tmp_path / "plain"), atol=2e-3, rtol=0)


def test_embeddings_of_another_model_or_corpus_are_refused(trained, corpus, tmp_path, capsys):
    sentences = (corpus / "sentences.txt").read_text().splitlines()
    true = diptych.load(trained["model"], **EXACT).embed_texts(sentences)

    def run(name, texts, embeddings):
        pq.write_table(pa.table({"text": texts, "embedding": list(embeddings)}), file := tmp_path / f"{name}.parquet")
        return train(trained, corpus / "sentences.txt", tmp_path / name, text_embeddings=file, holdout=0)

    for name, texts, embeddings, message in (
        ("reversed", sentences, true[:, ::-1], "does not hold this encoder's"),
        ("narrow", sentences, true[:, :9], "have width 9"),
        ("other", [f"{text}!" for text in sentences], true, "none of the training sentences"),
        ("nan", sentences, true * np.nan, "zero or not a number"),
        ("ragged", sentences[:2], [true[0], true[1, :9]], "Cannot read the embeddings"),
        ("blank", [None], true[:1], "not every row has a text"),
    ):
        with pytest.raises(InputError, match=message):
            run(name, texts, embeddings)
    run("scaled part", [f" {text}" for text in sentences[:20]], 1e6 * true[:20].astype(np.float64))
    assert "lacks 4 of the 24 sentences" in capsys.readouterr().err
    np.save(tmp_path / "bare.npy", true)
    with pytest.raises(InputError, match=r"its texts belong in bare\.sources\.json"):
        train(trained, corpus / "sentences.txt", tmp_path / "bare", text_embeddings=tmp_path / "bare.npy")
