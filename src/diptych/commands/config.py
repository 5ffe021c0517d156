"""Options of the commands that use a model. Imports no torch."""

from pathlib import Path
from typing import ClassVar, Literal

from diptych.data.config import DataOptions, MediaOptions, StoreOptions
from diptych.data.details import Task
from diptych.data.media.value_ranges import RangeText
from diptych.engine.config import Data, MachineOptions, ProcessOptions
from diptych.methods.fusion.config import QuestionOptions
from diptych.methods.ground.config import PaintingOptions, ReplyOptions
from diptych.models.decoding_options import DecodingOptions
from diptych.options import Name, Names, section

_scoring = section("Scoring")
_output = section("Output")
_search, _arguments = section("Searching"), section("Text or picture")
Part = Literal["all", "train", "val", "test"]
_TEMPLATES = "How a class name becomes text: short, long, a sentence with {} in it, or a file. Default: the model's."


class UsingOptions(MachineOptions, MediaOptions):
    """Of the commands that run a model on pictures and videos."""


class FrozenOptions(MachineOptions):
    """Of the commands that run a caption, fusion or grounded model."""

    encoder: Name | None = section("Machine")(
        None, "A copy of the model's frozen encoder, if the one it names is gone."
    )


class CheckOptions(StoreOptions):
    TAKES_VIDEOS: ClassVar[bool] = True

    task: Task | None = _scoring(None, "Read the data as `train fusion` does for this task.")
    val: Data | None = _scoring(None, "Validation data, to look for pictures that it shares with the data.")
    model: Name | None = _scoring(
        None, "A model whose tokenizer counts the over-long captions and judges their language."
    )


class EvalOptions(ProcessOptions, UsingOptions, FrozenOptions, StoreOptions, DecodingOptions, PaintingOptions):
    templates: Names = _scoring([], _TEMPLATES)
    protocol: Literal["any-match", "own-image", "rerank", "quick", "full"] = _scoring(
        "any-match",
        "own-image is the papers' recall: each row's caption is true of its own picture alone. "
        "A fusion model ranks its encoder's best with rerank, a few others with quick, and all with full.",
    )
    rerank: Name | None = _scoring(None, "A fusion model that reorders this dual encoder's best.")
    shortlist: int | None = _scoring(None, "How many a fusion model ranks. Default: as in its run.", ge=2, le=10**4)
    rerank_weight: float | None = _scoring(
        None, "Of its logit, beside the cosine. Default: as fitted in training.", ge=0
    )
    val: Data | None = _scoring(None, "Pairs on which to fit that weight anew.")
    part: Part | None = _scoring(
        None,
        "A part of the data's own split, or of the one that training makes; all and train include rows that the model "
        "was trained on. Default: its own test split, or else every row that the model has not seen.",
    )
    holdout: float | None = _scoring(
        None, "The share that is held out. Default: the run's, as is --group.", gt=0, le=0.9
    )
    stories: str | None = _scoring(None, "For a grounded model: the column whose rows form a story or a dialogue.")
    painted: int = _scoring(0, "Pictures that a grounded model generates, to compare with the real ones.", ge=0)
    clip_score: bool = _scoring(True, "Also score captions by the encoder, which takes a pass over them.")
    out: Path | None = _output(None, "Write the captions to a new file: .json for COCO's scorers, or a table.")


class CaptioningOptions(UsingOptions, FrozenOptions, DecodingOptions):
    out: Path | None = _output(None, "A new .csv, .tsv, .jsonl or .parquet table, or .json for COCO's scorers.")
    side_files: bool = _output(False, "Write photo.txt beside each photo.jpg that has none.")


class AskOptions(FrozenOptions, StoreOptions, QuestionOptions):
    out: Path | None = _output(
        None, "A new table for all rows' answers; for VQA .json, for VCR and memes .csv, the submission."
    )


class PackOptions(DataOptions):
    size: int = _output(256, "The short side in pixels. No picture is enlarged.", ge=8, le=8192)
    quality: int = _output(90, "Of the JPEG compression.", ge=1, le=100)
    value_range: RangeText | None = _output(
        None, "The values for black and white in pictures of over 8 bits, or each. Default: one range for them all."
    )
    shard_size: int = _output(5000, "Samples in a shard.", ge=1, le=10**6)
    seed: int = _output(0, "Seed of the rows' order.", ge=0, lt=2**32)
    part: Part | None = _output(None, "For data with a split of its own. Default: train.")


class DoctorOptions(MachineOptions):
    compile: bool = section("Machine")(True, "Check torch.compile, which takes longest.")
    speed: bool = section("Machine")(True, "Measure a full-size model's speed, which takes 3 GB of memory.")


class EmbedOptions(UsingOptions):
    text: bool = _output(False, "Embed the captions, or the lines of a .txt file.")
    image: bool = _output(False, "Embed the pictures. This is the default where the data has any.")


class ClassifyOptions(UsingOptions):
    multi_label: bool = _scoring(False, "Judge each label on its own, so that a picture can have several or none.")
    threshold: float | None = _scoring(None, "Least score for a label. Default: 0, or 0.5 if multi-label.", ge=0, le=1)
    calibrate: Data | None = _scoring(None, "Labelled pictures on which to fit each label's threshold (multi-label).")
    templates: Names = _scoring([], _TEMPLATES)
    top: int | None = _output(
        None, "Keep so many of each picture's best scores, and those of its labels. Default: all.", ge=1
    )


class IndexOptions(UsingOptions):
    approximate: bool | None = _search(None, "Cluster the vectors for fast search. Default: from 100,000 rows.")
    add: bool = _output(False, "The data holds changes only: add its new pictures, update known ones, and hide none.")
    remove: Names = _output([], "Hide a picture, those in a folder, or those of an earlier source; may repeat.")
    prune: bool = _output(False, "Erase this data's hidden entries from the disk. Without data, erase all hidden ones.")


class ArgumentOptions(MachineOptions):
    text: bool = _arguments(False, "What is given is text, even if it looks like a file's name.")
    image: bool = _arguments(False, "What is given names a picture, whatever it looks like.")


class SearchOptions(ArgumentOptions):
    top: int = _search(10, "How many pictures.", ge=1, le=10**4)
    where: Names = _search([], "A condition on your columns, such as price<10 or 'colour in (red, blue)'; may repeat.")
    min_score: float | None = _search(None, "Least cosine of a hit.", ge=-1, le=1)
    distinct: str | None = _search(None, "A column, such as product, each of whose values gets one hit.")
    copies: bool = _search(False, "Give each copy of a picture a hit of its own.")
    exact: bool = _search(False, "Scan all vectors, also of a large index.")
    model: Name | None = _search(None, "Where the index's model is, if it has moved.")
    rerank: Name | None = _search(None, "A fusion model that reorders the best.")
    shortlist: int | None = _search(None, "How many it ranks. Default: as in its run, or --top.", ge=2, le=10**4)
    rerank_weight: float | None = _search(
        None, "Of its logit, beside the cosine. Default: as fitted in training.", ge=0
    )


class ChatOptions(ArgumentOptions, FrozenOptions, ReplyOptions):
    index: Path | None = _search(None, "An index of this model, in which it finds pictures.")
    score: bool = _output(False, "In place of a reply, give the mean log-likelihood of the message's tokens.")
    out: Path = _output(Path("generated"), "The folder for generated pictures. Each gets a new name.")
