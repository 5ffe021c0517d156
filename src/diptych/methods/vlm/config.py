"""Options of `train vlm`. Imports no torch."""

from typing import ClassVar, Literal

from diptych.data.config import MediaOptions
from diptych.engine.config import TrainOptions
from diptych.options import Name, Names, Options, section
from diptych.shared.vlm.config import DEFAULT_VLM, TILES_HELP, InstructionOptions
from diptych.training.config import CaptionFileOptions, EvalOptions

_start = section("Starting point")
_trained = section("What is trained")


class FieldOptions(Options):
    fields: Names = section("Reading data")(
        [], "A column that a vision-language model returns as a field of a JSON object. Repeat the flag for each."
    )


class VlmOptions(TrainOptions, MediaOptions, FieldOptions):
    SOURCES: ClassVar[frozenset[str]] = TrainOptions.SOURCES | {"from_"}
    COMMON: ClassVar[tuple[str, ...]] = ("from_", *TrainOptions.COMMON)
    PARENTS: ClassVar[tuple[str, ...]] = ("from_",)

    from_: Name | None = _start(
        None,
        f"The vision-language model to start from: a hub name, a folder or an earlier run. Default: {DEFAULT_VLM}.",
    )
    tiles: int | None = _start(
        None, f"{TILES_HELP} Default: that of --from's training; else 1 on a CPU, and its own on a GPU.", ge=1, le=36
    )
    max_encoded: int | None = _start(
        None,
        "Maximum number of images to encode and train on. Default: all that --minutes allows; on a CPU with no "
        "length given, 800.",
        ge=2,
    )
    train: Literal["lora", "connector", "all"] = _trained(
        "lora", "Train LoRA on the language model; that and the connector from the vision tower; or every weight."
    )
    lora_rank: int | None = _trained(
        None, "Rank of LoRA, on every matrix of the language model's blocks. Default: 16.", ge=1, le=1024
    )
    instruction: str | None = section("Objective")(
        None,
        "What the model is told with each image or question, in training and in use. Default: by the data.",
        max_length=10_000,
    )
    dropout: float = section("Optimiser")(0.0, "Dropout probability on LoRA's inputs.", ge=0, lt=1)
    accumulate: int = section("Optimiser")(1, "Number of batches accumulated into one step.", ge=1)
    compile: bool | None = section("Machine")(None, "Transformers' models are not compiled, so --compile is refused.")
    optimizer: Literal["adamw"] = section("Optimiser")("adamw", "Transformers' models are trained with AdamW.")
    holdout: float | None = section("Evaluation")(
        None,
        "Fraction of the images held out when there is no --val. Default: 0.2, up to 2,000 images; on a CPU up to 240, "
        "or 60 beside a test set.",
        ge=0,
        le=0.9,
    )

    def check(self) -> None:
        super().check()
        self.require("--train all has no LoRA", self.train != "all", "lora_rank", "dropout")
        self.require("Transformers' models are not compiled", not self.compile, "compile")
        self.require("--fields names the answers", not self.fields, "label_column", "class_names")
        self.require("--train all leaves no layer frozen", self.train != "all" or self.precision != "int8", "precision")


class VlmEvalOptions(EvalOptions, InstructionOptions, CaptionFileOptions, FieldOptions):
    pass
