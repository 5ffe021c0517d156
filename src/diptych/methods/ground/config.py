"""Options of `train ground`, and of a chat. Imports no torch."""

from pathlib import Path
from typing import ClassVar, Literal, Self

from diptych.engine.config import TrainOptions
from diptych.errors import InputError
from diptych.models.config import DEFAULT_MODEL
from diptych.options import Name, Names, Options, section
from diptych.shared.chat.config import TextReplyOptions
from diptych.shared.vlm.config import DEFAULT_VLM
from diptych.training.config import CaptionFileOptions, EvalOptions, FrozenOptions

TEXT_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
HeadKind = Literal["linear", "mapper"]
OF_A_MAPPER = ("mapper_width", "mapper_depth", "mapper_heads")
OF_GENERATION = ("generation_head", "target_tokens", "generation_weight")
OF_RETRIEVAL = ("retrieval_head", "embed_width", "retrieval_weight", "extra_negatives")
OF_A_NEW_MODEL = (
    *"lm painter target_encoder visual_tokens img_tokens target_tokens embed_width retrieval_head".split(),
    *("generation_head", "prompt", "caption_end", "fit_rows", *OF_A_MAPPER),
)
OF_A_TEXT_LM = ("visual_tokens", "caption_weight", "join_chance", "prompt", "caption_end")
OF_PAINTING = ("candidates", "paint_steps", "guidance")

_start = section("Starting point")
_shape = section("What is trained")
_objective = section("Objective")
_images = section("Images in a reply")


class PaintingOptions(Options):
    paint_steps: int = _images(50, "Number of denoising steps for each generated image.", ge=1, le=999)
    guidance: float = _images(
        7.5, "Classifier-free guidance scale for generated images; 1 turns guidance off.", ge=1, le=100
    )


class ReplyOptions(PaintingOptions, TextReplyOptions):
    picture: Literal["auto", "force", "forbid"] = _images(
        "auto", "Whether the reply shows an image: as the model decides (auto), always (force) or never (forbid)."
    )
    boost: float = _images(1.0, "Factor that multiplies the odds of showing an image at each token.", gt=0, le=1e12)
    max_pictures: int = _images(
        1, "Maximum number of times that a reply calls for an image; it ends after the last.", ge=1, le=16
    )
    source: Literal["auto", "retrieve", "generate"] = _images(
        "auto", "Whether images are retrieved from the index or generated; auto lets the model choose."
    )
    top: int = _images(1, "Number of retrieved images shown each time the reply calls for an image.", ge=1, le=100)
    where: Names = _images(
        [], "Retrieve only images whose index columns meet this condition, such as year>=2020; may repeat."
    )
    candidates: int = _images(
        2, "Number of candidates generated for each image, of which the best match is shown.", ge=1, le=64
    )

    def check_reply(self) -> None:
        super().check_reply()
        of_images = "boost", "max_pictures", "source", "top", "where", *OF_PAINTING
        self.require("--picture forbid shows none", self.picture != "forbid", *of_images)
        self.require("--source generate finds none", self.source != "generate", "top", "where")
        self.require("--source retrieve generates none", self.source != "retrieve", *OF_PAINTING)


class GroundOptions(TrainOptions, PaintingOptions):
    SOURCES: ClassVar[frozenset[str]] = TrainOptions.SOURCES | {
        *"from_ lm encoder painter target_encoder decisions".split()
    }
    COMMON: ClassVar[tuple[str, ...]] = ("lm", "encoder", *TrainOptions.COMMON)
    PARENTS: ClassVar[tuple[str, ...]] = ("from_", "encoder", "lm")

    from_: Name | None = _start(None, "A grounded model to continue training from.")
    lm: Name | None = _start(
        None,
        f"The frozen vision-language model, or causal language model. Default: {DEFAULT_VLM}; or {TEXT_LM} with an "
        "option that only a text-only model has.",
    )
    encoder: Name | None = _start(None, f"The frozen image encoder. Default: {DEFAULT_MODEL}.")
    painter: Name | None = _start(
        None, "A Stable Diffusion 1.x or 2.x pipeline that generates images. Without one, the model only retrieves."
    )
    target_encoder: Name | None = _start(
        None, "The text encoder whose output the generation head learns to predict. Default: the painter's."
    )
    max_encoded: int | None = _start(
        None,
        "Maximum number of images to encode and train on. Default: all that --minutes allows; on a CPU with no "
        "length given, 4,000.",
        ge=2,
    )

    visual_tokens: int = _shape(
        6, "Number of input embeddings that represent each image to a text-only language model.", ge=1, le=256
    )
    img_tokens: int | None = _shape(
        None,
        "Number of learned IMG tokens; 0 gives a plain captioner. Default: 8, or 1 if only the first is read.",
        ge=0,
        le=256,
    )
    retrieval_head: HeadKind = _shape(
        "linear", "Type of the head that maps the IMG tokens' hidden states to a retrieval query."
    )
    embed_width: int = _shape(256, "Dimension of the image and text embeddings used for retrieval.", ge=2, le=8192)
    generation_head: HeadKind = _shape(
        "mapper", "Type of the head that maps the IMG tokens' hidden states to the painter's conditioning."
    )
    target_tokens: int | None = _shape(
        None,
        "Sequence length of the conditioning that the generation head predicts. Default: the target encoder's, or "
        "for a linear head --img-tokens.",
        ge=1,
        le=512,
    )
    mapper_width: int = _shape(
        512, "Hidden size of a mapper head, which is an encoder-decoder transformer.", ge=4, le=8192
    )
    mapper_depth: int = _shape(4, "Number of layers in a mapper head's encoder, and in its decoder.", ge=1, le=100)
    mapper_heads: int = _shape(4, "Number of attention heads in each layer of a mapper head.", ge=1, le=256)
    fit_rows: int | None = _shape(
        None,
        "Number of rows to which the retrieval heads are fitted in closed form before training; 0 initialises all "
        "weights at random. Default: up to 6,000, or 12,000 for a vision-language model.",
        ge=0,
        le=10**6,
    )

    caption_weight: float = _objective(1.0, "Weight of the captioning loss.", ge=0)
    retrieval_weight: float = _objective(
        1.0, "Weight of the retrieval loss. Half of it is added to the weight of the IMG-token loss.", ge=0
    )
    generation_weight: float = _objective(
        1.0, "Weight of the generation loss. Half of it is added to the weight of the IMG-token loss.", ge=0
    )
    extra_negatives: int = _objective(
        1024,
        "Number of random training images added to each batch as negatives for the retrieval loss.",
        ge=0,
        le=10**6,
    )
    join_chance: float = _objective(
        0.5, "Fraction of the batches whose rows are concatenated in pairs, to teach interleaved input.", ge=0, le=1
    )
    prompt: str = _objective(
        "", "Text placed between an image and its caption, in training and at inference.", max_length=1000
    )
    caption_end: bool = _objective(
        True, "Train the model to end its captions. Without this, a caption is cut at its first full stop."
    )
    max_tokens: int = _objective(
        64, "Maximum length of a training caption in tokens; longer ones are cut.", ge=1, le=4096
    )
    decisions: Path | None = _objective(
        None, "A table of prompts labelled retrieve or generate, on which the head that makes this choice is fitted."
    )

    painted: int = section("Evaluation")(
        0,
        "Number of test images to generate and score (at most 4 in a validation). This loads the whole painter.",
        ge=0,
    )
    dropout: float = section("Optimiser")(0.0, "Dropout probability in the mapper heads.", ge=0, lt=1)
    activation_checkpointing: bool = section("Machine")(
        False, "Recompute the mapper heads' activations in the backward pass, to save memory."
    )

    def unused(self) -> frozenset[str]:
        return super().unused() | set(OF_A_NEW_MODEL if self.from_ else ())

    @property
    def usual_lm(self) -> str:
        is_for_text = not self.model_fields_set.isdisjoint(OF_A_TEXT_LM)
        return TEXT_LM if is_for_text or self.img_tokens == 0 else DEFAULT_VLM

    @property
    def open_model_option(self) -> str | None:
        return None if self.from_ or self.encoder else "encoder"

    def as_in_version_1(self) -> Self:
        options = super().as_in_version_1()
        return options if self.from_ else options.with_defaults(lm=TEXT_LM)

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
        None, "Score a grounded model on stories or dialogues: rows with one value in this column form one."
    )
    painted: int = section("Scoring")(
        0, "Number of images that a grounded model generates, to compare with the real ones.", ge=0
    )
