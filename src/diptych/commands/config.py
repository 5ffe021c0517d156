"""Options of the commands that use a model. Imports no torch."""

from pathlib import Path
from typing import ClassVar

from diptych.data.config import DataOptions, StoreOptions
from diptych.data.details import Task
from diptych.data.media.value_ranges import RangeText
from diptych.engine.config import Data, MachineOptions
from diptych.methods import METHODS
from diptych.methods.fusion.config import QuestionOptions
from diptych.methods.ground.config import ReplyOptions
from diptych.models.decoding_options import DecodingOptions
from diptych.options import Name, Names, section
from diptych.training.config import TEMPLATES_HELP, EvalOptions, FrozenOptions, InferenceOptions, Part

_scoring = section("Scoring")
_output = section("Output")
_search, _arguments = section("Searching"), section("Text or image")


class CheckOptions(StoreOptions):
    TAKES_VIDEOS: ClassVar[bool] = True

    task: Task | None = _scoring(None, "Read the data as `train fusion` does for this task.")
    val: Data | None = _scoring(None, "Validation data, to look for images that it shares with the data.")
    model: Name | None = _scoring(
        None, "A model whose tokenizer counts the over-long captions and judges their language."
    )


# `eval` has the flags of every kind of model.
AnyEvalOptions: type[EvalOptions] = type(
    "AnyEvalOptions",
    (*dict.fromkeys(entry.eval_options for entry in METHODS.values() if entry.eval_options is not EvalOptions),),
    {},
)


class CaptioningOptions(InferenceOptions, FrozenOptions, DecodingOptions):
    out: Path | None = _output(None, "A new .csv, .tsv, .jsonl or .parquet table, or .json for COCO's scorers.")
    side_files: bool = _output(False, "Write photo.txt beside each photo.jpg that has none.")


class AskOptions(FrozenOptions, StoreOptions, QuestionOptions):
    out: Path | None = _output(
        None, "A new table for all rows' answers; for VQA .json, for VCR and memes .csv, the submission."
    )


class PackOptions(DataOptions):
    size: int = _output(256, "The short side in pixels. No image is enlarged.", ge=8, le=8192)
    quality: int = _output(90, "Of the JPEG compression.", ge=1, le=100)
    value_range: RangeText | None = _output(
        None, "The values for black and white in images of over 8 bits, or each. Default: one range for them all."
    )
    shard_size: int = _output(5000, "Samples in a shard.", ge=1, le=10**6)
    seed: int = _output(0, "Seed of the rows' order.", ge=0, lt=2**32)
    part: Part | None = _output(None, "For data with a split of its own. Default: train.")


class DoctorOptions(MachineOptions):
    compile: bool = section("Machine")(True, "Check torch.compile, which takes longest.")
    speed: bool = section("Machine")(True, "Measure a full-size model's speed, which takes 3 GB of memory.")


class EmbedOptions(InferenceOptions):
    text: bool = _output(False, "Embed the captions, or the lines of a .txt file.")
    image: bool = _output(False, "Embed the images. This is the default where the data has any.")


class ClassifyOptions(InferenceOptions):
    multi_label: bool = _scoring(False, "Judge each label on its own, so that an image can have several or none.")
    threshold: float | None = _scoring(None, "Least score for a label. Default: 0, or 0.5 if multi-label.", ge=0, le=1)
    calibrate: Data | None = _scoring(None, "Labelled images on which to fit each label's threshold (multi-label).")
    templates: Names = _scoring([], TEMPLATES_HELP)
    top: int | None = _output(
        None, "Keep so many of each image's best scores, and those of its labels. Default: all.", ge=1
    )


class IndexOptions(InferenceOptions):
    approximate: bool | None = _search(None, "Cluster the embeddings for fast search. Default: from 100,000 rows.")
    add: bool = _output(False, "The data holds changes only: add its new images, update known ones, and hide none.")
    remove: Names = _output([], "Hide an image, those in a folder, or those of an earlier source; may repeat.")
    prune: bool = _output(False, "Erase this data's hidden entries from the disk. Without data, erase all hidden ones.")


class ArgumentOptions(MachineOptions):
    text: bool = _arguments(False, "What is given is text, even if it looks like a file's name.")
    image: bool = _arguments(False, "What is given names an image, whatever it looks like.")


class SearchOptions(ArgumentOptions):
    top: int = _search(10, "How many images.", ge=1, le=10**4)
    where: Names = _search([], "A condition on your columns, such as price<10 or 'colour in (red, blue)'; may repeat.")
    min_score: float | None = _search(None, "Least cosine of a hit.", ge=-1, le=1)
    distinct: str | None = _search(None, "A column, such as product, each of whose values gets one hit.")
    copies: bool = _search(False, "Give each copy of an image a hit of its own.")
    exact: bool = _search(False, "Scan all embeddings, also of a large index.")
    model: Name | None = _search(None, "Where the index's model is, if it has moved.")
    rerank: Name | None = _search(None, "A fusion model that reorders the best.")
    shortlist: int | None = _search(None, "How many it ranks. Default: as in its run, or --top.", ge=2, le=10**4)
    rerank_weight: float | None = _search(
        None, "Of its logit, beside the cosine. Default: as fitted in training.", ge=0
    )


class ChatOptions(ArgumentOptions, FrozenOptions, ReplyOptions):
    index: Path | None = _search(None, "An index of this model, in which it finds images.")
    score: bool = _output(False, "In place of a reply, give the mean log-likelihood of the message's tokens.")
    out: Path = _output(Path("generated"), "The folder for generated images. Each gets a new name.")
