"""Options of the commands that use a model. Imports no torch."""

from pathlib import Path
from typing import Literal

from diptych.data.config import DataOptions
from diptych.engine.config import MachineOptions
from diptych.options import Name, Names, section

_scoring = section("Scoring")
_output = section("Output")
_TEMPLATES = "How a class name becomes text: short, long, a sentence with {} in it, or a file of them."


class CheckOptions(DataOptions):
    val: Path | None = _scoring(None, "Validation data, to look for pictures that it shares with the data.")
    model: Name | None = _scoring(
        None, "A model whose tokenizer counts the over-long captions and judges their language."
    )


class EvalOptions(MachineOptions, DataOptions):
    templates: Names = _scoring(["short"], _TEMPLATES)
    protocol: Literal["any-match", "own-image"] = _scoring(
        "any-match", "own-image is the papers' recall: each row's caption is true of its own picture alone."
    )
    part: Literal["all", "train", "val", "test"] = _scoring("all", "Score one part of the split that training makes.")
    holdout: float | None = _scoring(
        None, "The share that is held out. Default: the run's, as is --group.", gt=0, le=0.9
    )


class EmbedOptions(MachineOptions, DataOptions):
    text: bool = _output(False, "Embed the captions, or the lines of a .txt file.")
    image: bool = _output(False, "Embed the pictures. This is the default where the data has any.")


class ClassifyOptions(MachineOptions, DataOptions):
    multi_label: bool = _scoring(False, "Judge each label on its own, so that a picture can have several or none.")
    threshold: float | None = _scoring(None, "Least score for a label. Default: 0, or 0.5 if multi-label.", ge=0, le=1)
    calibrate: Path | None = _scoring(None, "Labelled pictures on which to fit each label's threshold (multi-label).")
    templates: Names = _scoring(["short"], _TEMPLATES)
