"""`diptych ask`."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from PIL.Image import Image

from diptych import console
from diptych.commands.config import AskOptions
from diptych.commands.loading import MODELS, Model
from diptych.data.config import DataOptions
from diptych.data.dataset import Sample
from diptych.data.media.images import MEDIA_SUFFIXES, ImageLike, ImageRef
from diptych.data.sources.names import Source
from diptych.data.writers.tables import check_target, path_from, write_table
from diptych.errors import InputError
from diptych.evaluation.answers import Prediction
from diptych.methods.fusion.model import Fusion, image_ref_of
from diptych.methods.fusion.readers.reading import Stores, read_cases
from diptych.methods.fusion.readers.region_stores import CountRule
from diptych.methods.fusion.readers.submissions import SUFFIXES, submitted
from diptych.methods.fusion.tables import dataset_for, read_for, stores_for
from diptych.methods.ground.model import Grounded
from diptych.methods.ground.shape import GROUNDED
from diptych.training.lineage import Name


def ask(
    model: str | os.PathLike[str] | Fusion | Grounded, data: ImageLike | Source, text: str | None = None, **options: Any
) -> dict[str, Any]:
    """Answer a `text` about one image, or every row of a table. Returns what `diptych ask --json` prints."""
    settings = AskOptions.parse(options)
    settings.require(
        "it belongs to a table", text is None, "out", *sorted(DataOptions.model_fields.keys() - {"workers"})
    )
    settings.require("a table has its own columns", text is not None, "choices", "boxes", "knowledge", "graph")
    settings.require("asking uses no labels or groups", False, "class_names", "group")
    settings.require("a file has each row's best answer", settings.out is None, "top")
    if text is None and (isinstance(data, Image) or str(data).lower().endswith(MEDIA_SUFFIXES)):
        raise InputError("Give a question or a text after the image.")
    if settings.out is not None:
        check_target(settings.out)
    if MODELS.kind_of(model) == GROUNDED:
        return _ask_grounded(model, data, text, settings)
    fusion = MODELS.open(Fusion, model, settings, [])
    stores = stores_for(fusion, settings)
    if text is not None:
        return _described(fusion.answer(_one_image(data, stores), text, settings, stores))
    dataset = read_for(fusion, data, settings, stores, needs_truth=False)
    material = dataset_for(fusion, dataset, stores)
    predictions = fusion.predict(material, settings.top, every_rationale=True)
    result: dict[str, Any] = {"rows": len(predictions), "skipped": [asdict(entry) for entry in dataset.skipped]}
    if settings.out is not None:
        return result | {
            "written": str(settings.out),
            "submission": _write(settings.out, fusion, dataset.samples, predictions),
        }
    rows = zip(dataset.samples, predictions, strict=True)
    return result | {
        "predictions": [one.image.names | {"text": fusion.shown(one)} | _described(said) for one, said in rows]
    }


def _ask_grounded(model: Name | Model, data: Any, text: str | None, settings: AskOptions) -> dict[str, Any]:
    settings.require("it belongs to a fusion model", False, "boxes", "knowledge", "graph", "regions", "given_regions")
    settings.require("a grounded model gives one answer, unless it has --choices", settings.choices, "top")
    grounded = MODELS.open(Grounded, model, settings, [])
    if text is not None:
        return _described(Prediction(grounded.ask(data, text, settings.choices)[: settings.top]))
    read = partial(read_cases, data, settings, stores=Stores.of(settings, CountRule()), needs_truth=False)
    try:
        dataset = read(task="choice")
    except InputError:  # It has no choices, or a fault that the next reading names.
        dataset = read(task="vqa")
        answers = grounded.answers([one.image for one in dataset.samples], dataset.captions)
    else:
        choices = ([" ".join(map(str, own)) for own in one.details.choices] for one in dataset.samples)
        answers = [
            grounded.ask(one.image, one.caption, own)[0] for one, own in zip(dataset.samples, choices, strict=True)
        ]
    said = list(zip(dataset.samples, (_described(Prediction([one])) for one in answers), strict=True))
    result: dict[str, Any] = {"rows": len(said), "skipped": [asdict(entry) for entry in dataset.skipped]}
    if (out := settings.out) is None:
        return result | {"predictions": [row.image.names | {"text": row.caption} | one for row, one in said]}
    rows = [{"image": path_from(out.parent, row.image), "text": row.caption} | one["answers"][0] for row, one in said]
    write_table(out, rows)
    return result | {"written": str(out), "submission": False}


def _one_image(image: ImageLike, stores: Stores) -> ImageRef:
    found = stores.image(str(image)) if stores else image_ref_of(image)
    if isinstance(found, str):
        raise InputError(f"Cannot ask about {image}: {found}.")
    return found


def _described(prediction: Prediction) -> dict[str, Any]:
    best = [{"answer": answer, "confidence": round(confidence, 4)} for answer, confidence in prediction.best]
    return best[0] | {"answers": best}


def _write(path: Path, model: Fusion, samples: Sequence[Sample], predictions: Sequence[Prediction]) -> bool:
    """Whether it is a benchmark's submission."""
    layout, rows = samples[0].details.layout, list[dict[str, object]]()
    fits = {"vqa": model.task == "vqa", "vcr": model.task == "choice", "memes": model.answers == ["0", "1"]}
    is_submission = SUFFIXES.get(layout) == path.suffix.lower()
    if is_submission and not fits[layout]:
        needed = "a classifier with the labels 0 and 1" if layout == "memes" else "a model of the benchmark's task"
        console.warn(f"This writes a plain table. A submission takes {needed}.")
        is_submission = False
    has_ids = any(sample.details.id for sample in samples)
    for sample, said in zip(samples, predictions, strict=True):
        details, (answer, confidence) = sample.details, said.best[0]
        if is_submission:
            rationales = {choice: own.tolist() for choice, own in said.rationales.items()}
            rows.append(submitted(details, answer, said.chances.tolist(), rationales))
            continue
        rows.append({"id": details.id} if has_ids else {})
        rows[-1] |= {"image": path_from(path.parent, sample.image), "text": model.shown(sample)}
        rows[-1] |= {"answer": answer, "confidence": round(confidence, 4)}
        rows[-1] |= {"answer_index": said.choice} if model.task == "choice" else {}
        if details.rationales and said.rationales:
            rows[-1]["rationale"] = model.vocabulary.shown(
                details.rationales[int(said.rationales[said.choice].argmax())]
            )
    write_table(path, rows, for_people=not is_submission)
    return is_submission
