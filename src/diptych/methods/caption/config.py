"""Options of `train caption`. Imports no torch."""

from typing import Annotated, ClassVar, Literal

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
ABOUT_CONCEPTS = ("concepts_in", "concept_list", "concept_count", "concept_kind", "concept_template")
OF_A_NEW_MODEL = (
    *"arch depth bert tokenizer vocab_size max_tokens feature_as learned_prompts concepts".split(),
    *ABOUT_CONCEPTS,
)
FOR_TEXT = ("neighbours", "swap_chance", "noise", "pictures", "source_lang", "source_share", "text_only")

_start = section("Starting point")
_corpus = section("Corpus")
_method = section("From text to images")


class CaptionOptions(TrainOptions, MediaOptions):
    SOURCES: ClassVar[frozenset[str]] = TrainOptions.SOURCES | {
        *"from_ encoder bert tokenizer images concept_list".split()
    }
    PARENTS: ClassVar[tuple[str, ...]] = ("from_", "encoder")

    encoder: Name | None = _start(None, f"The frozen image-text model. Default: {DEFAULT_MODEL}.")
    from_: Name | None = _start(None, "A caption model to go on from, with its encoder, vocabulary and concepts.")
    arch: Literal["tiny", "small", "medium", "base", "large"] | None = _start(
        None, "2×64, 3×256, 4×384, the paper's 6×512, or 12×768. Default: by the machine and the corpus."
    )
    depth: int | None = _start(None, "Replaces the preset's layers, or takes BERT's first so many.", ge=1, le=200)
    bert: Name | None = _start(None, "Start the decoder from this BERT or XLM-R, with its tokenizer.")
    tokenizer: Name | None = _start(None, "A folder or hub name. Default: one trained on the corpus.")
    vocab_size: int | None = _start(None, "Most tokens of a trained tokenizer. Default: by the corpus.", ge=2, le=10**6)
    max_tokens: int | None = _start(None, "Longer texts are cut. Default: 96.", ge=2, le=4096)
    feature_as: Literal["cross-attention", "prefix"] | None = _start(
        None, "How the decoder reads the feature. Default: cross-attention."
    )
    learned_prompts: int = _start(0, "Learned embeddings before the text.", ge=0, le=256)

    text_only: bool = _corpus(False, "Use only the captions of data that has images, and open none of them.")
    lang: Annotated[Names, AfterValidator(lambda names: list(map(language_name, names)))] = _corpus(
        [], "The columns to write, or the language of each source; may repeat. Default: by their names."
    )
    source_lang: Language | None = _corpus(None, "The column that the encoder reads. Default: en, or the first.")
    source_share: float | None = _corpus(None, "Share of the targets in that language. Default: even.", gt=0, lt=1)
    sentences: int | None = _corpus(None, "Use only the first so many rows of each source.", ge=2)
    image_share: float | None = _corpus(None, "Train on this share of the images, drawn by --seed.", gt=0, le=1)
    max_encoded: int | None = _corpus(
        None, "Train on at most so many distinct sentences or images. Default: all that the time allows.", ge=2
    )
    frames_as: FramesAs | None = _corpus(None, f"{FRAMES_AS} Default: mean.")

    gap: Gap | None = _method(
        None,
        "Subtract each modality's mean, or project images onto the corpus. Default: projection; mean with images.",
    )
    pictures: Data | None = _method(None, "Images without captions, for --gap mean. Up to 1,000 are used.")
    gap_scale: float | None = _method(None, "Sharpness of the projection's softmax. Default: 100.", gt=0, le=10**4)
    noise: float | None = _method(None, "Length of the noise on a unit feature; 0 is off. Default: 1.5.", ge=0, le=100)
    neighbours: int | None = _method(
        None, "Swap a feature for that of one of so many nearest sentences; 1 is off. Default: 5.", ge=1, le=1000
    )
    swap_chance: float = _method(1.0, "Chance that a neighbour is drawn at all.", gt=0, le=1)
    concepts: int | None = _method(
        None, "Nearest concepts that the decoder reads; 0 is off. Default: 16.", ge=0, le=256
    )
    concepts_in: Literal["prefix", "memory", "both"] | None = _method(
        None, "Before the text, or for cross-attention. Default: memory; prefix under --feature-as prefix."
    )
    concept_list: Name | None = _method(None, "A file with a phrase on each line. Default: mined from the corpus.")
    concept_count: int | None = _method(None, "Phrases to mine. Default: 1,000.", ge=1, le=100_000)
    concept_kind: Literal["nouns", "verbs", "both"] = _method("both", "What is mined.")
    concept_template: str = _method("{}", "The sentence in which the encoder reads a concept.", max_length=1000)

    holdout: float | None = section("Evaluation")(
        None,
        "Share held out when there is no --val. Default: 0.2, up to 600 sentences or 2,000 images.",
        ge=0,
        le=0.9,
    )
    label_smoothing: float = section("Objective")(
        0.1, "Share of each target that is spread over all tokens.", ge=0, lt=1
    )
    head_lr_factor: float | None = section("What is trained")(
        None, "Rate of the weights that BERT lacks, over --lr. Default: 10.", gt=0
    )
    lock_projectors: bool = section("What is trained")(False, "Leave the layers that read features as they are.")
    accumulate: int = section("Optimiser")(1, "Batches joined into one step.", ge=1)
    dropout: float | None = section("Optimiser")(None, "Default: 0.1, or 0 for a small decoder.", ge=0, lt=1)  # type: ignore[assignment]

    @property
    def open_model_option(self) -> str | None:
        return None if self.from_ or self.encoder else "encoder"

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
        for name in ("concepts_in", "frames_as") if self.feature_as == "prefix" else ():
            if getattr(self, name) in ("memory", "both"):
                raise InputError(f"{flag(name)} {getattr(self, name)} needs cross-attention. Leave --feature-as out.")


class CaptionEvalOptions(EvalOptions, FrozenOptions, CaptionFileOptions):
    clip_score: bool = section("Scoring")(True, "Also compute CLIPScore, which takes a pass over the captions.")
