"""`diptych ask`."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from PIL.Image import Image

from diptych.data.cases.reading import Stores
from diptych.data.cases.submissions import SUFFIXES, submitted
from diptych.data.config import DataOptions
from diptych.data.dataset import Sample
from diptych.data.images import MEDIA_SUFFIXES, ImageLike, Picture
from diptych.data.sources import Source
from diptych.data.table_files import check_target, path_from, write_table
from diptych.errors import InputError
from diptych.evaluation.answers import Prediction
from diptych.methods.fusion.model import Fusion, picture_of
from diptych.workflows.config import AskOptions
from diptych.workflows.fusion_use import material_for, read_for, stores_for
from diptych.workflows.loading import open_loaded


def ask(
    model: str | os.PathLike[str] | Fusion, data: ImageLike | Source, text: str | None = None, **options: Any
) -> dict[str, Any]:
    """Answer a `text` about one picture, or every row of a table. Returns what `diptych ask --json` prints."""
    settings = AskOptions.parse(options)
    settings.require(
        "it belongs to a table", text is None, "out", *sorted(DataOptions.model_fields.keys() - {"workers"})
    )
    settings.require("a table has its own columns", text is not None, "choices", "boxes", "knowledge", "graph")
    settings.require("asking uses no labels or groups", False, "class_names", "group")
    settings.require("a file has each row's best answer", settings.out is None, "top")
    if text is None and (isinstance(data, Image) or str(data).lower().endswith(MEDIA_SUFFIXES)):
        raise InputError("Give a question or a text after the picture.")
    if settings.out is not None:
        check_target(settings.out)
    fusion = open_loaded(Fusion, model, settings, [])
    stores = stores_for(fusion, settings)
    if text is not None:
        return _described(fusion.answer(_one_picture(data, stores), text, settings, stores))
    dataset = read_for(fusion, data, settings, stores, needs_truth=False)
    material = material_for(fusion, dataset, stores)
    predictions = fusion.predict(material, settings.top, every_rationale=True)
    result: dict[str, Any] = {"rows": len(predictions), "skipped": [asdict(entry) for entry in dataset.skipped]}
    if settings.out is not None:
        return result | {
            "written": str(settings.out),
            "submission": _write(settings.out, fusion, dataset.samples, predictions),
        }
    rows = zip(dataset.samples, predictions, strict=True)
    return result | {
        "predictions": [
            {"source": one.picture.name, "text": fusion.shown(one)} | _described(said) for one, said in rows
        ]
    }


def _one_picture(image: ImageLike, stores: Stores) -> Picture:
    found = stores.picture(str(image)) if stores else picture_of(image)
    if isinstance(found, str):
        raise InputError(f"Cannot ask about {image}: {found}.")
    return found


def _described(prediction: Prediction) -> dict[str, Any]:
    best = [{"answer": answer, "confidence": round(confidence, 4)} for answer, confidence in prediction.best]
    return best[0] | {"answers": best}


def _write(path: Path, model: Fusion, samples: Sequence[Sample], predictions: Sequence[Prediction]) -> bool:
    """Whether it is a benchmark's submission."""
    layout, rows = samples[0].details.layout, list[dict[str, object]]()
    fits = {"vqa": model.task == "vqa", "vcr": model.task == "choice", "memes": len(model.answers) == 2}.get(
        layout, False
    )
    is_submission = fits and SUFFIXES[layout] == path.suffix.lower()
    for sample, said in zip(samples, predictions, strict=True):
        details, (answer, confidence) = sample.details, said.best[0]
        if is_submission:
            rationales = {choice: own.tolist() for choice, own in said.rationales.items()}
            rows.append(submitted(details, answer, said.chances.tolist(), rationales))
            continue
        rows.append({"id": details.id} if details.id else {})
        rows[-1] |= {"image": path_from(path.parent, sample.picture), "text": model.shown(sample)}
        rows[-1] |= {"answer": answer, "confidence": round(confidence, 4)}
        if details.rationales and said.rationales:
            rows[-1]["rationale"] = model.vocabulary.shown(
                details.rationales[int(said.rationales[said.choice].argmax())]
            )
    write_table(path, rows, for_people=not is_submission)
    return is_submission
