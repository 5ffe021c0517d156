"""Options of `train caption`. Imports no torch."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator

from diptych.data.config import MediaOptions
from diptych.data.text.language_names import language_name
from diptych.engine.config import Data, TrainOptions
from diptych.errors import InputError
from diptych.models.config import DEFAULT_MODEL
from diptych.models.decoding_options import FRAMES_AS, FramesAs, Language
from diptych.options import Name, Names, flag, section
from diptych.training.config import CaptionFileOptions, EvalOptions, FrozenOptions

Gap = Literal["none", "mean", "projection"]
ABOUT_CONCEPTS = ("concepts_by", "concepts_in", "concept_list", "concept_count", "concept_kind", "concept_template")
OF_A_NEW_MODEL = (
    *"arch depth bert tokenizer vocab_size max_tokens feature_as learned_prompts concepts".split(),
    *ABOUT_CONCEPTS,
)
ROWS_FOR_MUON = 8000
FOR_TEXT = ("neighbours", "swap_chance", "noise", "pictures", "source_lang", "source_share", "text_only")

_start = section("Starting point")
_corpus = section("Corpus")
_method = section("From text to images")


class CaptionOptions(TrainOptions, MediaOptions):
    SOURCES: ClassVar[frozenset[str]] = TrainOptions.SOURCES | {
        *"from_ encoder bert tokenizer pictures concept_list text_embeddings".split()
    }
    COMMON: ClassVar[tuple[str, ...]] = ("encoder", "lang", *TrainOptions.COMMON)
    PARENTS: ClassVar[tuple[str, ...]] = ("from_", "encoder")

    encoder: Name | None = _start(None, f"The frozen image-text model. Default: {DEFAULT_MODEL}.")
    from_: Name | None = _start(
        None, "A caption model to continue training from, with its encoder, vocabulary and concepts."
    )
    arch: Literal["tiny", "small", "medium", "base", "large"] | None = _start(
        None,
        "Decoder size as layers × width: tiny 2×64, small 3×256, medium 4×384, base 6×512 (the paper's), large "
        "12×768. Default: by the machine and the corpus.",
    )
    depth: int | None = _start(
        None,
        "Number of decoder layers. It overrides that of --arch, or keeps the first layers of --bert.",
        ge=1,
        le=200,
    )
    bert: Name | None = _start(None, "Initialise the decoder from this BERT or XLM-R model, and use its tokenizer.")
    tokenizer: Name | None = _start(
        None, "The decoder's tokenizer, as a folder or hub name. Default: one trained on the corpus."
    )
    vocab_size: int | None = _start(
        None,
        "Maximum vocabulary size of the tokenizer that is trained on the corpus. Default: by the corpus.",
        ge=2,
        le=10**6,
    )
    max_tokens: int | None = _start(
        None, "Maximum length of a text in tokens; longer ones are cut. Default: 96.", ge=2, le=4096
    )
    feature_as: Literal["cross-attention", "prefix"] | None = _start(
        None, "How the decoder reads the encoder's embedding of the image or text. Default: cross-attention."
    )
    learned_prompts: int = _start(0, "Number of learned prompt embeddings placed before the text.", ge=0, le=256)

    text_only: bool = _corpus(False, "Use only the captions of data that has images, and open none of them.")
    lang: Annotated[Names, AfterValidator(lambda names: list(map(language_name, names)))] = _corpus(
        [],
        "The language columns to learn to write, or the language of each source; may repeat. Default: by their names.",
    )
    source_lang: Language | None = _corpus(
        None, "The language column that the frozen encoder reads. Default: en, or the first."
    )
    source_share: float | None = _corpus(
        None,
        "Fraction of the training targets that are in the language of --source-lang. Default: all languages equally.",
        gt=0,
        lt=1,
    )
    sentences: int | None = _corpus(None, "Use only this many rows from the start of each source.", ge=2)
    image_share: float | None = _corpus(None, "Fraction of the training images to use, drawn by --seed.", gt=0, le=1)
    max_encoded: int | None = _corpus(
        None,
        "Maximum number of distinct sentences or images to encode and train on. Default: all that --minutes allows; "
        "on a CPU with no length given, 20,000 sentences or 6,000 images.",
        ge=2,
    )
    text_embeddings: Path | None = _corpus(
        None,
        "The encoder's embeddings of the sentences, computed beforehand: a .parquet or .npy file as `embed` writes.",
    )
    frames_as: FramesAs | None = _corpus(None, f"{FRAMES_AS} Default: mean.")

    gap: Gap | None = _method(
        None,
        "How the gap between image and text embeddings is closed: subtract each modality's mean, or project images "
        "onto the corpus. Default: projection; mean with images.",
    )
    pictures: Data | None = _method(
        None, "Images without captions, from which --gap mean estimates the mean image embedding. Up to 1,000 are used."
    )
    gap_scale: float | None = _method(
        None,
        "Inverse temperature of the softmax over the corpus with which --gap projection replaces an image's "
        "embedding by a mix of sentence embeddings. Default: 100.",
        gt=0,
        le=10**4,
    )
    noise: float | None = _method(
        None,
        "Expected norm of the Gaussian noise added to each unit-length text embedding in training; 0 turns it off. "
        "Default: 0 under --gap projection with concepts by retrieval, otherwise 1.5.",
        ge=0,
        le=100,
    )
    neighbours: int | None = _method(
        None,
        "Replace a sentence's embedding with that of one of this many nearest sentences, itself included; 1 turns "
        "it off. Default: 5.",
        ge=1,
        le=1000,
    )
    swap_chance: float = _method(
        1.0,
        "Probability that training swaps a sentence's embedding for that of one of its nearest sentences.",
        gt=0,
        le=1,
    )
    concepts: int | None = _method(
        None,
        "Number of concept phrases that the decoder reads; 0 turns them off. Default: 8, or 16 by the encoder.",
        ge=0,
        le=256,
    )
    concepts_by: Literal["retrieval", "encoder"] | None = _method(
        None,
        "Which concepts the decoder reads: those that recur in the nearest training sentences (retrieval), or those "
        "nearest to the feature (encoder). Default: retrieval of mined concepts under --gap projection, otherwise "
        "encoder.",
    )
    concepts_in: Literal["prefix", "memory", "both"] | None = _method(
        None,
        "Where the decoder reads the concepts: before the text (prefix), by cross-attention (memory), or both. "
        "Default: memory; prefix under --feature-as prefix.",
    )
    concept_list: Name | None = _method(
        None, "A file of concept phrases, one on each line. Default: mined from the corpus."
    )
    concept_count: int | None = _method(
        None, "Number of concept phrases to mine from the corpus. Default: 1,000.", ge=1, le=100_000
    )
    concept_kind: Literal["nouns", "verbs", "both"] = _method(
        "both", "Whether noun phrases, verbs or both are mined from the corpus as concepts."
    )
    concept_template: str = _method(
        "{}", "The sentence in which the encoder reads a concept, with {} where the phrase goes.", max_length=1000
    )

    holdout: float | None = section("Evaluation")(
        None,
        "Fraction of the data held out when there is no --val. Default: 0.2, up to 600 sentences or 2,000 images.",
        ge=0,
        le=0.9,
    )
    label_smoothing: float = section("Objective")(
        0.1, "Fraction of each target's probability that is spread over all tokens.", ge=0, lt=1
    )
    head_lr_factor: float | None = section("What is trained")(
        None, "Learning rate of the weights that --bert lacks, as a multiple of --lr. Default: 10.", gt=0
    )
    lock_projectors: bool = section("What is trained")(
        False, "Freeze the layers that project the encoder's embeddings and the concepts into the decoder."
    )
    accumulate: int = section("Optimiser")(
        1, "Number of batches whose gradients are accumulated into one optimiser step.", ge=1
    )
    optimizer: Literal["adamw", "muon"] | None = section("Optimiser")(  # type: ignore[assignment]
        None,
        "With muon, Muon updates the blocks' matrices, and AdamW the rest. Default: muon for a new small decoder on "
        f"{ROWS_FOR_MUON:,} text rows or more in one language, unless --batch-size or --lr is given; otherwise adamw.",
    )
    dropout: float | None = section("Optimiser")(
        None,
        "Dropout probability in the decoder. Default: 0.1, or 0 for a tiny or small decoder on text alone.",
        ge=0,
        lt=1,
    )  # type: ignore[assignment]

    @property
    def open_model_option(self) -> str | None:
        return None if self.from_ or self.encoder else "encoder"

    def as_in_version_1(self) -> Self:
        options = super().as_in_version_1().with_defaults(optimizer="adamw")
        return options if self.from_ or self.concepts == 0 else options.with_defaults(concepts_by="encoder")

    def check(self) -> None:
        super().check()
        self.require("the model of --from has its own", self.from_ is None, *OF_A_NEW_MODEL)
        self.require("--bert has its own", self.bert is None, "arch", "tokenizer", "vocab_size")
        self.require("it belongs to --bert", self.bert, "head_lr_factor")
        self.require("--tokenizer has its own", self.tokenizer is None, "vocab_size")
        self.require("--concepts is 0", self.concepts != 0, *ABOUT_CONCEPTS)
        self.require("--concept-list gives them", self.concept_list is None, "concept_count", "concept_kind")
        self.require("--neighbours is 1", self.neighbours != 1, "swap_chance")
        self.require("it belongs to --gap mean", self.gap in (None, "mean"), "pictures")
        self.require("captions need no labels", False, "label_column", "class_names")
        if "{}" not in self.concept_template:
            raise InputError("--concept-template needs a {} where the phrase goes.")
        if self.feature_as == "prefix":
            for name in ("concepts_in", "frames_as"):
                if (value := getattr(self, name)) in ("memory", "both"):
                    raise InputError(f"{flag(name)} {value} needs cross-attention. Leave --feature-as out.")


class CaptionEvalOptions(EvalOptions, FrozenOptions, CaptionFileOptions):
    clip_score: bool = section("Scoring")(True, "Also compute CLIPScore, which takes a pass over the captions.")
