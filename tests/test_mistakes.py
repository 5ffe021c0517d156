"""Where a model fails: each class, the confusion matrix, and `eval --by`."""

import csv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import diptych
from diptych import InputError
from diptych.cli.main import main
from diptych.data.dataset import Dataset, Sample
from diptych.data.media.images import ImageRef
from diptych.evaluation.labels import score_labels
from diptych.evaluation.mistakes import describe_mistakes
from diptych.evaluation.scores import Searches, tally_hits
from diptych.metrics.bootstrap import estimate
from diptych.metrics.classes import calibration_error
from diptych.training.report.confusion import lay_out
from diptych.training.report.examples import best_and_worst
from tests.pictures import write_table
from tests.runs import EXACT


def images(count):
    return [ImageRef(str(number), b"", str(number)) for number in range(count)]


def with_column(table, out, value):
    with open(table, encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    cells = [[*(row | {"image": table.parent / row["image"]}).values(), value(row)] for row in rows]
    return write_table(out, cells, [*rows[0], "kind"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.sampled_from("abcde"), min_size=2, max_size=40), st.integers(0, 99))
def test_class_scores_agree_with_scikit_learn(truths, seed):
    logits = np.random.default_rng(seed).normal(size=(len(truths), 4))  # The model lacks the class e.
    predicted = ["abcd"[place] for place in logits.argmax(1)]
    dataset = Dataset(
        "data", [Sample(image, label=label) for image, label in zip(images(len(truths)), truths, strict=True)]
    )
    scores = score_labels(dataset, list("abcd"), logits.__getitem__, "softmax")
    found = describe_mistakes(scores.labelled)
    assert scores.values["top1"] == pytest.approx(100 * metrics.accuracy_score(truths, predicted), abs=0.01)
    assert scores.values["balanced_accuracy"] == pytest.approx(
        100 * metrics.balanced_accuracy_score(truths, predicted), abs=0.01
    )
    names = sorted({*truths, *predicted})
    precisions, recalls, _, counts = metrics.precision_recall_fscore_support(truths, predicted, zero_division=0)
    rows = [found["per_class"][name] for name in names]
    assert [[row["precision"] or 0, row["recall"] or 0, row["count"]] for row in rows] == pytest.approx(
        np.stack([100 * precisions, 100 * recalls, counts], 1), abs=0.01
    )
    matrix = [[found["confusion"].get(truth, {}).get(other, 0) for other in names] for truth in names]
    assert matrix == metrics.confusion_matrix(truths, predicted).tolist()
    confidences = [error["confidence"] for error in found["errors"]]
    assert confidences == sorted(confidences, reverse=True)
    assert all(error["label"] != error["predicted"] for error in found["errors"])


def test_calibration_error():
    assert calibration_error(np.array([0.9] * 10 + [0.5] * 10), np.arange(20) % 2 == 0) == pytest.approx(20)


def test_a_matrix_of_many_classes_shows_the_confused_ones_side_by_side():
    confusion = {f"c{n}": {f"c{n}": 5, f"c{(n + 50) % 100}": n % 50 + 1} for n in range(100)}
    matrix = lay_out(confusion)
    assert matrix.classes[:4] == ["c49", "c99", "c48", "c98"] and (len(matrix.classes), matrix.left_out) == (48, 52)
    assert lay_out({"a": {"a": 3}, "b": {"b": 1}}).classes == []


def test_the_worst_searches_are_only_those_that_fail():
    def searches(ranks):
        embeddings = np.eye(6, dtype=np.float32)
        return Searches(
            images(6), embeddings, list("abcdef"), embeddings, np.arange(6).repeat(2).reshape(6, 2), np.array(ranks)
        )

    _, worst = best_and_worst(searches([5, 5, 5, 1, 1, 1]), searches([1, 1, 1, 1, 1, 3]))
    assert [example.text for example in worst] == ["f"]


def test_an_interval_of_a_part_is_of_its_own_images_and_never_certain():
    tally = tally_hits(np.array([1] * 8 + [0, 1] * 50), np.arange(108), 108)
    perfect, mixed = (estimate(tally, np.arange(108), members) for members in (np.arange(8), np.arange(8, 108)))
    assert (perfect.value, perfect.low, perfect.high) == pytest.approx((100, 63.06, 100))
    assert (mixed.value, mixed.low, mixed.high) == pytest.approx((50, 40, 60), abs=1.5)


def test_eval_shows_classes_writes_a_page_and_splits_by_a_column(hf, shapes, tmp_path, capsys):
    table = with_column(shapes / "labels.csv", tmp_path / "kinds.csv", lambda row: "<b>" * ("bar" in row["image"]))
    command = ["eval", str(hf["clip"]), str(table), "--by", "kind", "--report", str(tmp_path / "scores.html")]
    assert main(command) == 0
    assert "most often taken for" in capsys.readouterr().out
    page = (tmp_path / "scores.html").read_text()
    assert "The most confident errors" in page and "data:image/jpeg" in page
    assert main(command) == 2  # The page is not replaced.
    result = diptych.evaluate(hf["clip"], table, by="kind", **EXACT)
    assert {name: part["images"] for name, part in result["by"].items()} == {"(blank)": 18, "<b>": 18}
    assert np.mean([part["top1"]["value"] for part in result["by"].values()]) == pytest.approx(result["top1"], abs=0.01)
    for data, column in ((table, "nothing"), (shapes / "images", "kind")):
        with pytest.raises(InputError):
            diptych.evaluate(hf["clip"], data, by=column)


def test_a_column_that_differs_among_an_images_captions_splits_the_searches(hf, shapes, tmp_path):
    table = with_column(shapes / "test.csv", tmp_path / "kinds.csv", lambda row: len(row["caption"]) > 20)
    result = diptych.evaluate(hf["clip"], table, by="kind", protocol="own-image", **EXACT)
    recalls = [part["text_to_image_r10"]["value"] for part in result["by"].values()]
    assert np.mean(recalls) == pytest.approx(result["text_to_image_r10"], abs=0.01)
    assert "image_to_text_r1" not in result["by"]["True"]


def test_every_kind_of_model_is_split(shelf, shapes, cases, tmp_path):
    pairs = with_column(shapes / "test.csv", tmp_path / "pairs.csv", lambda row: "bar" in row["image"])
    for model, metric, options in (
        ("writer", "cider", {"lang": "en"}),
        ("talker", "cider", {}),
        ("match", "mean_r1", {}),
    ):
        result = diptych.evaluate(shelf / model, pairs, by="kind", part="all", **EXACT | options)
        assert np.mean([part[metric]["value"] for part in result["by"].values()]) == pytest.approx(
            result[metric], abs=3
        )
    rows = [
        (image, question, answer)
        for image in sorted(Path(shapes).glob("images/test-red*"))
        for question, answer in (("what colour is it", "red"), ("who", "nobody"))
    ]
    questions = write_table(tmp_path / "questions.csv", rows, ("image", "question", "answer"))
    result = diptych.evaluate(shelf / "vqa", questions, by="question", part="all", **EXACT)
    assert result["by"]["who"]["accuracy"]["value"] == result["by"]["who"]["accuracy_without_images"]["value"] == 0
    assert result["by"]["what colour is it"]["accuracy"]["value"] == pytest.approx(2 * result["accuracy"], abs=0.02)
