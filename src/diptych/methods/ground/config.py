"""Options of `train ground`, and of a chat. Imports no torch."""

from pathlib import Path
from typing import ClassVar, Literal

from diptych.engine.config import TrainOptions
from diptych.errors import InputError
from diptych.models.config import DEFAULT_MODEL
from diptych.options import Name, Names, Options, section
from diptych.training.config import CaptionFileOptions, EvalOptions, FrozenOptions

DEFAULT_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
HeadKind = Literal["linear", "mapper"]
OF_A_MAPPER = ("mapper_width", "mapper_depth", "mapper_heads")
OF_GENERATION = ("generation_head", "target_tokens", "generation_weight")
OF_RETRIEVAL = ("retrieval_head", "embed_width", "retrieval_weight", "extra_negatives")
OF_A_NEW_MODEL = (
    *"lm painter target_encoder visual_tokens img_tokens target_tokens embed_width retrieval_head".split(),
    *("generation_head", "prompt", "caption_end", "fit_rows", *OF_A_MAPPER),
)
OF_PAINTING = ("candidates", "paint_steps", "guidance")

_start, _shape, _objective = section("Starting point"), section("What is trained"), section("Objective")
_decoding, _images = section("Decoding"), section("Images in a reply")


class PaintingOptions(Options):
    paint_steps: int = _images(50, "Denoising steps for a generated image.", ge=1, le=999)
    guidance: float = _images(7.5, "Scale of classifier-free guidance; 1 is none.", ge=1, le=100)


class ReplyOptions(PaintingOptions):
    sample: bool = _decoding(False, "Draw each token at random, in place of the likeliest.")
    temperature: float = _decoding(1.0, "Of sampling; lower is safer.", ge=0.01, le=100)
    top_p: float = _decoding(0.9, "Sample from the likeliest tokens that have this much of the chance.", gt=0, le=1)
    seed: int = _decoding(0, "Of sampling and painting, which also depend on the conversation.", ge=0, lt=2**32)
    min_length: int = _decoding(0, "Fewest tokens before the reply ends or shows an image.", ge=0, le=4096)
    max_length: int = _decoding(48, "Most tokens of text in a reply.", ge=0, le=4096)
    no_repeat: int = _decoding(4, "No run of this many tokens comes twice; 0 is off.", ge=0, le=100)
    max_context: int = _decoding(2048, "Most tokens of history and reply, if the model has as many.", ge=8, le=10**6)

    picture: Literal["auto", "force", "forbid"] = _images("auto", "Whether the reply has one.")
    boost: float = _images(1.0, "Multiplies the odds of an image at each token.", gt=0, le=1e12)
    max_pictures: int = _images(1, "The reply ends after asking for an image so many times.", ge=1, le=16)
    source: Literal["auto", "retrieve", "generate"] = _images("auto", "Where an image comes from.")
    top: int = _images(1, "Found images to show each time.", ge=1, le=100)
    where: Names = _images([], "A condition on the index's columns, such as year>=2020; may repeat.")
    candidates: int = _images(2, "Images that are generated, of which the best is shown.", ge=1, le=64)

    def check_reply(self) -> None:
        self.require("it belongs to --sample", self.sample, "temperature", "top_p")
        of_images = "boost", "max_pictures", "source", "top", "where", *OF_PAINTING
        self.require("--picture forbid shows none", self.picture != "forbid", *of_images)
        self.require("--source generate finds none", self.source != "generate", "top", "where")
        self.require("--source retrieve generates none", self.source != "retrieve", *OF_PAINTING)
        if self.min_length > self.max_length:
            raise InputError("--min-length is above --max-length.")


class GroundOptions(TrainOptions, PaintingOptions):
    SOURCES: ClassVar[frozenset[str]] = TrainOptions.SOURCES | {
        *"from_ lm encoder painter target_encoder decisions".split()
    }
    PARENTS: ClassVar[tuple[str, ...]] = ("from_", "encoder")

    from_: Name | None = _start(None, "A grounded model to go on from.")
    lm: Name | None = _start(None, f"The frozen causal language model. Default: {DEFAULT_LM}.")
    encoder: Name | None = _start(None, f"The frozen model that sees the images. Default: {DEFAULT_MODEL}.")
    painter: Name | None = _start(
        None, "A Stable Diffusion 1.x or 2.x pipeline. Without one, the model only retrieves."
    )
    target_encoder: Name | None = _start(None, "The text encoder whose output is learned. Default: the painter's.")
    max_encoded: int | None = _start(None, "Train on at most so many images. Default: all that the time allows.", ge=2)

    visual_tokens: int = _shape(6, "Input embeddings for each image.", ge=1, le=256)
    img_tokens: int | None = _shape(
        None, "IMG tokens; 0 gives a plain captioner. Default: 8, or 1 if only the first is read.", ge=0, le=256
    )
    retrieval_head: HeadKind = _shape("linear", "From the IMG tokens' states to a query.")
    embed_width: int = _shape(256, "Of the embeddings that are searched.", ge=2, le=8192)
    generation_head: HeadKind = _shape("mapper", "From the IMG tokens' states to the painter's conditioning.")
    target_tokens: int | None = _shape(
        None, "Positions of the conditioning. Default: the target's, or for a linear head --img-tokens.", ge=1, le=512
    )
    mapper_width: int = _shape(512, "Of a mapper.", ge=4, le=8192)
    mapper_depth: int = _shape(4, "Layers of a mapper's encoder, and of its decoder.", ge=1, le=100)
    mapper_heads: int = _shape(4, "Attention heads of a mapper.", ge=1, le=256)
    fit_rows: int | None = _shape(
        None,
        "Rows to which the retrieval heads are first fitted; 0 starts all at random. Default: up to 6,000.",
        ge=0,
        le=10**6,
    )

    caption_weight: float = _objective(1.0, "Of the caption loss.", ge=0)
    retrieval_weight: float = _objective(1.0, "Of the retrieval loss, and of half the IMG-token loss.", ge=0)
    generation_weight: float = _objective(1.0, "Of the generation loss, and of half the IMG-token loss.", ge=0)
    extra_negatives: int = _objective(1024, "Other training images that each text must reject.", ge=0, le=10**6)
    join_chance: float = _objective(0.5, "Share of the batches whose rows are joined in twos.", ge=0, le=1)
    prompt: str = _objective("", "Words before each description of an image, in training and in use.", max_length=1000)
    caption_end: bool = _objective(True, "Also learn where a caption ends. Otherwise `caption` cuts it at a full stop.")
    max_tokens: int = _objective(64, "A caption is cut to so many tokens.", ge=1, le=4096)
    decisions: Path | None = _objective(
        None, "A table of prompts labelled retrieve or generate, to fit that choice on."
    )

    painted: int = section("Evaluation")(
        0, "Images of each scored set to generate, which loads the whole painter.", ge=0
    )
    dropout: float = section("Optimiser")(0.0, "In a mapper.", ge=0, lt=1)
    activation_checkpointing: bool = section("Machine")(False, "Compute a mapper's activations again.")

    def unused(self) -> frozenset[str]:
        return super().unused() | set(OF_A_NEW_MODEL if self.from_ else ())

    @property
    def open_model_option(self) -> str | None:
        return None if self.from_ or self.encoder else "encoder"

    def check(self) -> None:
        super().check()
        self.require("the model of --from has its own", self.from_ is None, *OF_A_NEW_MODEL)
        self.require("this trains on captions, not labels", False, "label_column", "class_names")
        self.require("it belongs to --painted", self.painted, "paint_steps", "guidance")
        self.require("there are no IMG tokens", self.img_tokens != 0, "painter", "target_encoder")
        if self.mapper_width % self.mapper_heads:
            raise InputError("--mapper-width must be a multiple of --mapper-heads.")


class GroundEvalOptions(EvalOptions, FrozenOptions, CaptionFileOptions, PaintingOptions):
    stories: str | None = section("Scoring")(
        None, "For a grounded model: the column whose rows form a story or a dialogue."
    )
    painted: int = section("Scoring")(
        0, "Number of images that a grounded model generates, to compare with the real ones.", ge=0
    )
