"""`diptych ask`."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from PIL.Image import Image

from diptych import console
from diptych.commands.config import AskOptions
from diptych.commands.torch_models import MODELS, WRITERS, Model, fields_in, open_writer
from diptych.data.config import DataOptions
from diptych.data.dataset import Sample
from diptych.data.details import plain
from diptych.data.media.images import MEDIA_SUFFIXES, ImageLike, ImageRef
from diptych.data.questions.reading import Stores, read_fusion_dataset
from diptych.data.questions.region_stores import CountRule
from diptych.data.questions.submissions import SUFFIXES, submitted
from diptych.data.sources.names import Source
from diptych.data.writers.tables import check_target, path_from, write_table
from diptych.errors import InputError
from diptych.evaluation.answers import Prediction
from diptych.methods.fusion.model import Fusion, image_ref_of
from diptych.methods.fusion.tables import dataset_for, read_for, stores_for
from diptych.methods.ground.model import Grounded
from diptych.training.lineage import Name


class _TableOptions(AskOptions):
    TAKES_VIDEOS: ClassVar[bool] = True


def ask(
    model: str | os.PathLike[str] | Model, data: ImageLike | Source, text: str | None = None, **options: Any
) -> dict[str, Any]:
    """Answer a `text` about one image, or every row of a table. Returns what `diptych ask --json` prints."""
    requested = AskOptions.parse(options)
    requested.require(
        "it belongs to a table", text is None, "out", *sorted(DataOptions.model_fields.keys() - {"workers"})
    )
    requested.require("a table has its own columns", text is not None, "choices", "boxes", "knowledge", "graph")
    requested.require("asking uses no labels or groups", False, "class_names", "group")
    requested.require("a file has each row's best answer", requested.out is None, "top")
    if text is None and (isinstance(data, Image) or str(data).lower().endswith(MEDIA_SUFFIXES)):
        raise InputError("Give a question or a text after the image.")
    if requested.out is not None:
        check_target(requested.out)
    if MODELS.kind_of(model) in WRITERS:
        return _ask_writer(model, data, text, requested)
    requested.require("a fusion model takes no videos", False, "frames")
    fusion = MODELS.open(Fusion, model, requested, [])
    stores = stores_for(fusion, requested)
    if text is not None:
        return _described(fusion.answer(_single_image(data, stores), text, requested, stores))
    dataset = read_for(fusion, data, requested, stores, needs_truth=False)
    fusion_dataset = dataset_for(fusion, dataset, stores)
    predictions = fusion.predict(fusion_dataset, requested.top, every_rationale=True)
    result: dict[str, Any] = {"rows": len(predictions), "skipped": [asdict(entry) for entry in dataset.skipped]}
    if requested.out is not None:
        return result | {
            "written": str(requested.out),
            "submission": _write(requested.out, fusion, dataset.samples, predictions),
        }
    rows = zip(dataset.samples, predictions, strict=True)
    return result | {
        "predictions": [
            sample.image.names | {"text": fusion.shown(sample)} | _described(prediction) for sample, prediction in rows
        ]
    }


def _ask_writer(model: Name | Model, data: Any, text: str | None, options: AskOptions) -> dict[str, Any]:
    options.require("it belongs to a fusion model", False, "boxes", "knowledge", "graph", "regions", "given_regions")
    options.require("this model gives one answer, unless it has --choices", options.choices, "top")
    if text is not None:
        writer = open_writer(model, Grounded, options, [data])
        return _with_fields(writer, _described(Prediction(writer.ask(data, text, options.choices)[: options.top])))
    reading = _TableOptions.parse(options.given())
    read = partial(read_fusion_dataset, data, reading, stores=Stores.of(options, CountRule()), needs_truth=False)
    try:
        dataset = read(task="choice")
    except InputError:  # It has no choices, or a fault that the next reading names.
        dataset = read(task="vqa")
    writer = open_writer(model, Grounded, options, dataset.images)
    images = [sample.image for sample in dataset.samples]
    choices = [list(map(plain, sample.details.choices)) for sample in dataset.samples]
    if choices[0]:
        answers = writer.best_choices(images, dataset.captions, choices)
    else:
        answers = writer.answers(images, dataset.captions)
    described = [_with_fields(writer, _described(Prediction([answer]))) for answer in answers]
    answered = list(zip(dataset.samples, described, strict=True))
    result: dict[str, Any] = {"rows": len(answered), "skipped": [asdict(entry) for entry in dataset.skipped]}
    if (out := options.out) is None:
        predictions = [sample.image.names | {"text": sample.caption} | answer for sample, answer in answered]
        return result | {"predictions": predictions}
    rows = [
        {"image": path_from(out.parent, sample.image), "text": sample.caption} | answer["answers"][0]
        for sample, answer in answered
    ]
    write_table(out, rows)
    return result | {"written": str(out), "submission": False}


def _with_fields(model: Model, answer: dict[str, Any]) -> dict[str, Any]:
    return answer | fields_in(model, answer["answer"])


def _single_image(image: ImageLike, stores: Stores) -> ImageRef:
    image_or_reason = stores.image(str(image)) if stores else image_ref_of(image)
    if isinstance(image_or_reason, str):
        raise InputError(f"Cannot ask about {image}: {image_or_reason}.")
    return image_or_reason


def _described(prediction: Prediction) -> dict[str, Any]:
    best = [{"answer": answer, "confidence": round(confidence, 4)} for answer, confidence in prediction.best]
    return best[0] | {"answers": best}


def _write(path: Path, model: Fusion, samples: Sequence[Sample], predictions: Sequence[Prediction]) -> bool:
    """Write the answers. Returns whether the file is a benchmark's submission."""
    layout = samples[0].details.layout
    fits = {"vqa": model.task == "vqa", "vcr": model.task == "choice", "memes": model.answers == ["0", "1"]}
    is_submission = SUFFIXES.get(layout) == path.suffix.lower()
    if is_submission and not fits[layout]:
        needed = "a classifier with the labels 0 and 1" if layout == "memes" else "a model of the benchmark's task"
        console.warn(f"This writes a plain table. A submission takes {needed}.")
        is_submission = False
    has_ids = any(sample.details.id for sample in samples)
    rows: list[dict[str, object]] = []
    for sample, prediction in zip(samples, predictions, strict=True):
        details = sample.details
        answer, confidence = prediction.best[0]
        if is_submission:
            rationales = {choice: scores.tolist() for choice, scores in prediction.rationales.items()}
            rows.append(submitted(details, answer, prediction.chances.tolist(), rationales))
            continue
        row: dict[str, object] = {"id": details.id} if has_ids else {}
        row |= {"image": path_from(path.parent, sample.image), "text": model.shown(sample)}
        row |= {"answer": answer, "confidence": round(confidence, 4)}
        if model.task == "choice":
            row["answer_index"] = prediction.choice
        if details.rationales and prediction.rationales:
            best_rationale = int(prediction.rationales[prediction.choice].argmax())
            row["rationale"] = model.vocabulary.shown(details.rationales[best_rationale])
        rows.append(row)
    write_table(path, rows, for_people=not is_submission)
    return is_submission
