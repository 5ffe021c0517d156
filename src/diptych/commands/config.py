"""Options of the commands that use a model. Imports no torch."""

from pathlib import Path
from typing import ClassVar

from diptych.data.config import DataOptions, FrameOptions, StoreOptions
from diptych.data.details import Task
from diptych.data.media.value_ranges import RangeText
from diptych.engine.config import Data, MachineOptions
from diptych.methods import METHODS
from diptych.methods.fusion.config import QuestionOptions
from diptych.methods.ground.config import ReplyOptions
from diptych.models.config import DEFAULT_MODEL
from diptych.models.decoding_options import DecodingOptions
from diptych.options import Name, Names, section
from diptych.shared.vlm.config import InstructionOptions, TileOptions
from diptych.training.config import HUBS_HELP, TEMPLATES_HELP, EvalOptions, FrozenOptions, InferenceOptions, Part

_scoring = section("Scoring")
_output = section("Output")
_search = section("Searching")
_arguments = section("Text or image")
_machine = section("Machine")


class CheckOptions(StoreOptions):
    TAKES_VIDEOS: ClassVar[bool] = True

    task: Task | None = _scoring(None, "Read the data as `train fusion` does for this task.")
    val: Data | None = _scoring(None, "Validation data to check for images that are also in the training data.")
    model: Name | None = _scoring(
        None, "Use this model's tokenizer to count truncated captions and to check their language."
    )


# `eval` has the flags of every kind of model.
AnyEvalOptions: type[EvalOptions] = type(
    "AnyEvalOptions",
    (*dict.fromkeys(entry.eval_options for entry in METHODS.values() if entry.eval_options is not EvalOptions),),
    {},
)


class CaptioningOptions(InferenceOptions, FrozenOptions, DecodingOptions, InstructionOptions):
    out: Path | None = _output(
        None, "Write the captions to a new .csv, .tsv, .jsonl or .parquet table, or to .json for COCO's scorers."
    )
    side_files: bool = _output(
        False, "Write each caption beside its image, as photo.txt for photo.jpg. Existing files are kept."
    )


class AskOptions(FrozenOptions, StoreOptions, QuestionOptions, InstructionOptions, FrameOptions):
    out: Path | None = _output(
        None,
        "Write every row's answer to this new table. A .json for VQA data, or a .csv for VCR or Hateful Memes, "
        "is written in the benchmark's submission format.",
    )


class PackOptions(DataOptions):
    size: int = _output(
        256, "Resize each image's shorter side to this many pixels. No image is enlarged.", ge=8, le=8192
    )
    quality: int = _output(90, "JPEG quality of the packed images, from 1 to 100.", ge=1, le=100)
    value_range: RangeText | None = _output(
        None,
        "Pixel values that become black and white in images of over 8 bits, such as 0,4095, or `each` to scale "
        "every image separately. Default: one range for them all.",
    )
    shard_size: int = _output(5000, "Number of samples per shard.", ge=1, le=10**6)
    seed: int = _output(0, "Random seed for shuffling the rows.", ge=0, lt=2**32)
    part: Part | None = _output(None, "The split to pack, if the data defines its own splits. Default: train.")


class DoctorOptions(MachineOptions):
    compile: bool = _machine(True, "Check that torch.compile works. This is the slowest check.")
    speed: bool = _machine(True, "Measure a full-size model's speed, which takes 3 GB of memory.")


class EmbedOptions(InferenceOptions):
    text: bool = _output(False, "Embed the captions, or the lines of a .txt file.")
    image: bool = _output(False, "Embed the images. This is the default where the data has any.")


class ClassifyOptions(InferenceOptions):
    multi_label: bool = _scoring(False, "Score each label independently, so that an image can have several or none.")
    threshold: float | None = _scoring(
        None, "Minimum score for a label to be assigned. Default: 0, or 0.5 if multi-label.", ge=0, le=1
    )
    calibrate: Data | None = _scoring(
        None, "Labelled images on which to fit each label's threshold for the best F1. Needs --multi-label."
    )
    templates: Names = _scoring([], TEMPLATES_HELP)
    reject: bool = _scoring(True, "With a trained classifier, give no label to an image that is unlike every class.")
    out: Path | None = _output(None, "Write the labels to a new .csv, .tsv, .jsonl, .json or .parquet table.")
    top: int | None = _output(
        None,
        "Number of highest scores to report per image. Its assigned labels' scores are always kept. Default: all, "
        "or the best alone in a table.",
        ge=1,
    )


class AuditOptions(MachineOptions, DataOptions):
    encoder: Name | None = section("Starting point")(
        None,
        f"The model that embeds the images. Default: {DEFAULT_MODEL}. For an index, give its model only to have "
        "captions and class names embedded too.",
    )
    val: Data | None = _scoring(None, "Validation data, to be audited too and searched for leaks.")
    test: Data | None = _scoring(None, "Test data, to be audited too and searched for leaks.")


class IndexOptions(InferenceOptions):
    approximate: bool | None = _search(
        None, "Cluster the embeddings for fast approximate search. Default: from 100,000 rows."
    )
    add: bool = _output(False, "Treat the data as changes only: add its new images, update known ones, and hide none.")
    remove: Names = _output(
        [], "Hide an image, a folder's images or an earlier source's images from searches. May be repeated."
    )
    prune: bool = _output(
        False, "Erase the given data's hidden entries from disk. Without data, erase all hidden entries."
    )


class ArgumentOptions(MachineOptions):
    text: bool = _arguments(False, "Treat the query or message as text, even if it looks like a file name.")
    image: bool = _arguments(False, "Treat the query or message as an image's path, whatever it looks like.")


class SearchOptions(ArgumentOptions):
    plus: Names = _search([], "A text or an image to add to the query. May be repeated.")
    minus: Names = _search([], "A text or an image to subtract from the query, at half the weight. May be repeated.")
    hubs: bool = _search(True, HUBS_HELP)
    top: int = _search(10, "Number of images to return.", ge=1, le=10**4)
    where: Names = _search(
        [], "Filter by a column of the index, such as price<10 or 'colour in (red, blue)'. May be repeated."
    )
    min_score: float | None = _search(None, "Minimum cosine similarity between the query and a hit.", ge=-1, le=1)
    distinct: str | None = _search(None, "Return only the best hit for each value of this column, such as product.")
    copies: bool = _search(False, "Return each duplicate of an image as a separate hit.")
    exact: bool = _search(False, "Scan all embeddings, even if the index is clustered for approximate search.")
    model: Name | None = _search(None, "The model that built the index, if it has moved, or an ONNX export of it.")
    rerank: Name | None = _search(None, "Rerank the top hits of a text query with this fusion model.")
    shortlist: int | None = _search(
        None,
        "Number of top hits that --rerank rescores. Default: as in the reranker's run, or --top if that is larger.",
        ge=2,
        le=10**4,
    )
    rerank_weight: float | None = _search(
        None,
        "Weight of the reranker's logit, which is added to the cosine similarity. Default: as fitted in training.",
        ge=0,
    )


class ChatOptions(ArgumentOptions, FrozenOptions, ReplyOptions, TileOptions, FrameOptions):
    index: Path | None = _search(None, "An index built with this model, from which its replies retrieve images.")
    score: bool = _output(False, "Instead of replying, print the mean log-likelihood of the message's tokens.")
    out: Path = _output(Path("generated"), "Save generated images in this folder, each named by its content hash.")
