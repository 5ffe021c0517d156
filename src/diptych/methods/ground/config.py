"""Options of `train ground`, and of a chat. Imports no torch."""

from pathlib import Path
from typing import ClassVar, Literal

from diptych.engine.config import USUAL_MINUTES, TrainOptions, minutes_field
from diptych.errors import InputError
from diptych.models.config import DEFAULT_MODEL
from diptych.options import Name, Names, Options, section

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
_decoding, _pictures = section("Decoding"), section("Pictures in a reply")


class PaintingOptions(Options):
    paint_steps: int = _pictures(50, "Denoising steps for a generated picture.", ge=1, le=999)
    guidance: float = _pictures(7.5, "Scale of classifier-free guidance; 1 is none.", ge=1, le=100)


class ReplyOptions(PaintingOptions):
    sample: bool = _decoding(False, "Draw each token at random, in place of the likeliest.")
    temperature: float = _decoding(1.0, "Of sampling; lower is safer.", ge=0.01, le=100)
    top_p: float = _decoding(0.9, "Sample from the likeliest tokens that have this much of the chance.", gt=0, le=1)
    seed: int = _decoding(0, "Of sampling and painting, which also depend on the conversation.", ge=0, lt=2**32)
    min_length: int = _decoding(0, "Fewest tokens before the reply ends or shows a picture.", ge=0, le=4096)
    max_length: int = _decoding(48, "Most tokens of text in a reply.", ge=0, le=4096)
    no_repeat: int = _decoding(4, "No run of this many tokens comes twice; 0 is off.", ge=0, le=100)
    max_context: int = _decoding(2048, "Most tokens of history and reply, if the model has as many.", ge=8, le=10**6)

    picture: Literal["auto", "force", "forbid"] = _pictures("auto", "Whether the reply has one.")
    boost: float = _pictures(1.0, "Multiplies the odds of a picture at each token.", gt=0, le=1e12)
    max_pictures: int = _pictures(1, "The reply ends after asking for a picture so many times.", ge=1, le=16)
    source: Literal["auto", "retrieve", "generate"] = _pictures("auto", "Where a picture comes from.")
    top: int = _pictures(1, "Found pictures to show each time.", ge=1, le=100)
    where: Names = _pictures([], "A condition on the index's columns, such as year>=2020; may repeat.")
    candidates: int = _pictures(2, "Pictures that are generated, of which the best is shown.", ge=1, le=64)

    def check_reply(self) -> None:
        self.require("it belongs to --sample", self.sample, "temperature", "top_p")
        of_pictures = "boost", "max_pictures", "source", "top", "where", *OF_PAINTING
        self.require("--picture forbid shows none", self.picture != "forbid", *of_pictures)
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
    encoder: Name | None = _start(None, f"The frozen model that sees the pictures. Default: {DEFAULT_MODEL}.")
    painter: Name | None = _start(
        None, "A Stable Diffusion 1.x or 2.x pipeline. Without one, the model only retrieves."
    )
    target_encoder: Name | None = _start(None, "The text encoder whose output is learned. Default: the painter's.")
    max_encoded: int | None = _start(
        None, "Train on at most so many pictures. Default: all that the time allows.", ge=2
    )

    visual_tokens: int = _shape(6, "Input embeddings for each picture.", ge=1, le=256)
    img_tokens: int | None = _shape(
        None, "IMG tokens; 0 gives a plain captioner. Default: 8, or 1 if only the first is read.", ge=0, le=256
    )
    retrieval_head: HeadKind = _shape("linear", "From the IMG tokens' states to a query.")
    embed_width: int = _shape(256, "Of the vectors that are searched.", ge=2, le=8192)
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
    extra_negatives: int = _objective(1024, "Other training pictures that each text must reject.", ge=0, le=10**6)
    join_chance: float = _objective(0.5, "Share of the batches whose rows are joined in twos.", ge=0, le=1)
    prompt: str = _objective("", "Words before each description of a picture, in training and in use.", max_length=1000)
    caption_end: bool = _objective(True, "Also learn where a caption ends. Otherwise `caption` cuts it at a full stop.")
    max_tokens: int = _objective(64, "A caption is cut to so many tokens.", ge=1, le=4096)
    decisions: Path | None = _objective(
        None, "A table of prompts labelled retrieve or generate, to fit that choice on."
    )

    painted: int = section("Proof")(0, "Pictures of each scored set to generate, which loads the whole painter.", ge=0)
    minutes: float | None = minutes_field(USUAL_MINUTES)
    dropout: float = section("Optimiser")(0.0, "In a mapper.", ge=0, lt=1)
    activation_checkpointing: bool = section("Machine")(False, "Compute a mapper's activations again.")

    def unused(self) -> frozenset[str]:
        return super().unused() | set(OF_A_NEW_MODEL if self.from_ else ())

    def check(self) -> None:
        super().check()
        self.require("the model of --from has its own", self.from_ is None, *OF_A_NEW_MODEL)
        self.require("this trains on captions, not labels", False, "label_column", "class_names")
        self.require("it belongs to --painted", self.painted, "paint_steps", "guidance")
        self.require("there are no IMG tokens", self.img_tokens != 0, "painter", "target_encoder")
        if self.mapper_width % self.mapper_heads:
            raise InputError("--mapper-width must be a multiple of --mapper-heads.")
