"""Options of `train classifier`. Imports no torch."""

from typing import ClassVar

from diptych.engine.config import RunOptions
from diptych.models.config import DEFAULT_MODEL
from diptych.options import Name, Names, section
from diptych.shared.contrastive.config import DualEvalOptions
from diptych.training.config import TEMPLATES_HELP

_start = section("Starting point")
_labels = section("Answers and labels")
_trained = section("What is trained")


class ClassifierOptions(RunOptions):
    COMMON: ClassVar[tuple[str, ...]] = ("out", "encoder", "test", "group", "images", "device", "dry_run")
    SOURCES: ClassVar[frozenset[str]] = RunOptions.SOURCES | {"encoder", "templates"}
    PARENTS: ClassVar[tuple[str, ...]] = ("encoder",)

    encoder: Name | None = _start(None, f"The frozen image-text model. Default: {DEFAULT_MODEL}.")
    templates: Names = _labels([], TEMPLATES_HELP)
    multi_label: bool | None = _labels(
        None, "Judge each label on its own, so that an image can have several. Default: if over 15% of the images do."
    )
    false_rejections: float = _labels(
        0.01,
        "Fraction of the images of known classes that may be left without a label, so that foreign images are. "
        "0 labels every image.",
        ge=0,
        le=0.5,
    )
    views: bool | None = _trained(
        None,
        "Also learn from a mirrored and a cropped view of each image, which takes three times as long to embed. "
        "Default: for up to 1,000 images with at most 16 a class on average.",
    )
    tune_pooling: bool | None = _trained(
        None,
        "Try tuning the encoder's pooling head. Default: for up to 2,500 images with at least 4 a class on average.",
    )

    @property
    def open_model_option(self) -> str | None:
        return None if self.encoder else "encoder"


class ClassifierEvalOptions(DualEvalOptions):
    pass
