"""Options that the methods' own options for `eval` are made of. Imports no torch."""

from pathlib import Path
from typing import Literal

from diptych.data.config import MediaOptions
from diptych.engine.config import MachineOptions, ProcessOptions
from diptych.models.decoding_options import DecodingOptions
from diptych.options import Name, Options, section

Part = Literal["all", "train", "val", "test"]
TEMPLATES_HELP = (
    "Prompt templates that turn a class name into text: short, long, a sentence with {} in it, or a file. "
    "Default: the model's own."
)
HUBS_HELP = "Correct text searches for hubs, if the model was fitted with such a correction."
_scoring = section("Scoring")


class InferenceOptions(MachineOptions, MediaOptions):
    """Of the commands that run a model on images and videos."""


class FrozenOptions(MachineOptions):
    """Of the commands that run a model with a frozen encoder."""

    encoder: Name | None = section("Machine")(
        None, "A local copy of the model's frozen encoder, for when the one that it names is unavailable."
    )


class EvalOptions(ProcessOptions, InferenceOptions):
    part: Part | None = _scoring(
        None,
        "The split to score: the data's own, or the one that training makes. all and train include rows that the "
        "model was trained on. Default: the data's test split, or else every row that the model has not seen.",
    )
    holdout: float | None = _scoring(
        None, "Fraction of the images held out when --part repeats a run's split. Default: the run's.", gt=0, le=0.9
    )
    by: str | None = _scoring(None, "Also give the scores for each value of this column, with 95% intervals.")

    @property
    def by_column(self) -> str | None:
        return self.by


class RankingOptions(Options):
    protocol: Literal["any-match", "own-image", "rerank", "quick", "full"] = _scoring(
        "any-match",
        "Retrieval protocol. With own-image, as in the papers, a caption is true only of its own row's image. "
        "For a reranker, rerank reorders its encoder's top hits, quick ranks the true pair among a few others, and "
        "full scores every pair.",
    )


class CaptionFileOptions(DecodingOptions):
    out: Path | None = section("Output")(
        None, "Write the generated captions to a new file: .json for COCO's scorers, or a table."
    )
