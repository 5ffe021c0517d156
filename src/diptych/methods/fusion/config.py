"""Options of `train fusion`. Imports no torch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator

from diptych.data.config import StoreOptions
from diptych.data.details import MOST_BOXES, Task
from diptych.engine.config import Data, TrainOptions
from diptych.errors import InputError, suggest
from diptych.methods.fusion.readers.region_stores import CountRule
from diptych.models.config import DEFAULT_MODEL
from diptych.options import Name, Names, Options, section
from diptych.training.config import EvalOptions, FrozenOptions, RankingOptions

DEFAULT_BERT = "sentence-transformers/all-MiniLM-L6-v2"
USUAL_SHORTLIST, USUAL_QUICK_LIST = 10, 50
OBJECTIVE_NAMES = tuple(
    """mlm blind-mlm mrfr mrc mrc-kl mrm-nce image-mrfr image-mrc image-mrc-kl image-mrm-nce itm tlm tlm-ni blind-tlm
    tlm-itm vmlm vmlm-soft mmxlm mmxlm-soft itkm mkm""".split()
)
Protocol = Literal["rerank", "quick", "full"]
_COUNTING = ("confidence", "min_regions", "max_regions", "region_count")
_OF_IMAGES = ("encoder", "grid", "detector", "given_boxes", "evidence")
_OF_A_NEW_MODEL = ("bert_layers", "arch", "width", "depth", "tokenizer", "vocab_size")
_PRETRAINING = "objective word_mask region_mask mismatch_share ot_weight ot_matched_only nce_negatives nce_temperature"
_HARD = "hard_negatives hard_count hard_from hard_among hard_pool mine_every"
_MATCHING = f"rank_loss margin negatives {_HARD} protocol shortlist"
_BY_TASK = {
    "pretrain": (*_PRETRAINING.split(), "co_masking", "region_classes", "soft_labels"),
    "match": tuple(_MATCHING.split()),
    "vqa": ("answers", "answer_count", "answer_loss"),
    "classify": ("balance", "class_names"),
}
_MOVES = ("adv_lr", "adv_norm", "adv_max")
_MIX = re.compile(r"([\w-]+)(?::([1-9]\d{0,5}))?(?:@([1-9]\d{0,5}))?")

_start, _regions, _pretraining = section("Starting point"), section("Regions"), section("Pre-training")
_question = section("One question")
_matching, _answers, _adversarial = section("Matching"), section("Answers and labels"), section("Adversarial training")


@dataclass(frozen=True)
class Mix:
    name: str
    ratio: int
    source: int | None  # from 1

    @classmethod
    def parse(cls, text: str) -> "Mix":
        found = _MIX.fullmatch(text.lower())
        if found is None or found[1] not in OBJECTIVE_NAMES:
            known = f"{', '.join(OBJECTIVE_NAMES)}.{suggest(found[1] if found else text, OBJECTIVE_NAMES)}"
            raise InputError(f"--objective is like mlm, mlm:2 or mlm:2@1, not '{text[:80]}'. The names are: {known}")
        return cls(found[1], int(found[2] or 1), int(found[3]) if found[3] else None)


def _split(texts: list[str]) -> list[str]:
    return [part for text in texts for part in text.replace(",", " ").split()]


class QuestionOptions(Options):
    top: int = _question(5, "How many of the best answers to give.", ge=1, le=10**6)
    choices: Names = _question([], "An answer that a multiple-choice model may pick; repeat it for each.")
    boxes: Annotated[str, BeforeValidator(str)] | None = _question(
        None, "The image's own boxes, as [[left, top, right, bottom], ...]."
    )
    knowledge: str = _question("", "A text that helps to answer.")
    graph: Path | None = _question(None, "The same as a .npz file of nodes and their adjacency.")


class FusionOptions(TrainOptions, StoreOptions):
    SOURCES: ClassVar[frozenset[str]] = TrainOptions.SOURCES | {
        *"from_ encoder bert tokenizer detector regions given_regions region_classes soft_labels answers".split()
    }
    PARENTS: ClassVar[tuple[str, ...]] = ("from_", "encoder")
    RIVALS: ClassVar[tuple[tuple[str, ...], ...]] = (*TrainOptions.RIVALS, ("batch_size", "batch_tokens"))

    task: Task | None = section("Run")(None, "What the model learns.")

    from_: Name | None = _start(None, "A fusion model to go on from, or a UNITER or UC2 checkpoint file.")
    bert: Name | None = _start(None, f"The BERT, MiniLM or XLM-R to start from. Default: {DEFAULT_BERT}.")
    bert_layers: int | None = _start(None, "Take only its first so many layers; 0 takes the embeddings.", ge=0)
    arch: Literal["tiny", "small", "base", "large"] | None = _start(
        None, "From scratch: 2×64, 4×256, 12×768 or 24×1024."
    )
    width: int | None = _start(None, "Replaces the width of --arch.", ge=8, le=8192, multiple_of=8)
    depth: int | None = _start(None, "Layers in all. Those that --bert does not give are new.", ge=1, le=200)
    pooling: Literal["words", "first"] | None = _start(
        None, "A head reads the words' mean or, as UNITER's do, the first token. Default: words, or as in --from."
    )
    tokenizer: Name | None = _start(None, "For --arch: a folder or hub name. Default: one trained on the data.")
    vocab_size: int | None = _start(None, "Most tokens of a trained tokenizer. Default: 8,000.", ge=260, le=10**6)
    max_tokens: int | None = _start(None, "A row's texts are cut to so many together. Default: 220.", ge=8, le=4096)

    encoder: Name | None = _regions(None, f"The frozen model that gives the regions. Default: {DEFAULT_MODEL}.")
    grid: int | None = _regions(None, "Cells along each side. Default: 3, or 0 with boxes or a detector.", ge=0, le=32)
    given_boxes: bool | None = _regions(None, "Use the rows' own boxes. Default: if there are any.")
    detector: Name | None = _regions(None, "A Transformers object detector, whose boxes are regions too.")
    confidence: float | None = _regions(None, "Keep detections above this. Default: 0.2.", ge=0, le=1)
    min_regions: int | None = _regions(None, "But at least so many. Default: 10.", ge=1, le=MOST_BOXES)
    max_regions: int | None = _regions(None, "And at most so many. Default: 100.", ge=1, le=MOST_BOXES)
    region_count: int | None = _regions(None, "Keep exactly so many, if there are as many.", ge=1, le=MOST_BOXES)
    region_classes: Name | None = _regions(
        None, "Names of the regions' classes: lines, or a column for each language. Alone, they are found zero-shot."
    )
    soft_labels: Name | None = _regions(None, "A store whose img_soft_label replaces the classes of --regions.")
    max_encoded: int | None = _regions(
        None, "Train on at most so many images. Default: all that the time allows.", ge=2
    )
    evidence: bool | None = _regions(
        None,
        "Tell the model how well the encoder finds each answer, or the text, to fit. Default: if it can read them.",
    )
    blind: bool = _regions(False, "Train on the text alone, to see what the images add.")

    objective: Annotated[Names, AfterValidator(_split)] = _pretraining(
        [], "Such as itm:2,mlm:2,mrfr. After : comes the ratio, after @ the one source to use. Default: UNITER's mix."
    )
    word_mask: float = _pretraining(0.15, "Share of the words, or nodes, that are masked.", gt=0, le=1)
    region_mask: float = _pretraining(0.15, "Share of the regions that are masked.", gt=0, le=1)
    mismatch_share: float = _pretraining(0.5, "Share of mismatched rows in itm, tlm-itm and itkm.", gt=0, lt=1)
    ot_weight: float = _pretraining(0.1, "Of the optimal-transport alignment in itm and itkm.", ge=0)
    ot_matched_only: bool = _pretraining(False, "Align only the rows that match.")
    nce_negatives: int = _pretraining(128, "Other images whose regions mrm-nce must reject.", ge=0, le=10**5)
    nce_temperature: float = _pretraining(1.0, "Of mrm-nce.", gt=0)
    co_masking: Literal["mix", "random", "full", "none"] | None = _pretraining(
        None, "tlm masks aligned tokens (random), words (full), or either or neither. Default: mix, if aligned."
    )

    rank_loss: Literal["margin", "softmax"] | None = _matching(
        None, "Over a pair and its negatives. Default: margin; softmax with --evidence."
    )
    margin: float = _matching(0.2, "Between the sigmoids of a pair and of a negative.", gt=0, lt=1)
    negatives: int = _matching(1, "Random wrong images for each pair, and as many wrong texts.", ge=0, le=1000)
    hard_negatives: Literal["none", "encoder", "mined", "online"] | None = _matching(
        None, "Ranked by --encoder, or by the model at intervals or in each step. Default: encoder, if there is one."
    )
    hard_count: int | None = _matching(None, "Hard ones of each kind for a pair. Default: 1; 3 online.", ge=1, le=1000)
    hard_from: Literal["text", "image", "both"] = _matching("both", "Seek them for the text, for the image, or both.")
    hard_among: int | None = _matching(None, "Random ones that the model ranks for each. Default: 32.", ge=1, le=10**5)
    hard_pool: int | None = _matching(
        None, "The hardest, from which they are drawn. Default: 20; 5 mined.", ge=1, le=10**4
    )
    mine_every: int | None = _matching(None, "Steps between two minings. Default: an epoch.", ge=1)
    protocol: Protocol | None = _matching(
        None, "Rank the encoder's best, the next few images, or all. Default: rerank; quick without an encoder."
    )
    shortlist: int | None = _matching(None, "How many are ranked, unless all. Default: 10; quick 50.", ge=2, le=10**4)

    answers: Path | None = _answers(None, "The answers to choose from: lines or JSON. Default: those of the rows.")
    answer_count: int | None = _answers(None, "Keep the commonest so many. Default: 3,129.", ge=2, le=10**6)
    answer_loss: Literal["sigmoid", "softmax"] | None = _answers(None, "Against the soft scores. Default: softmax.")
    balance: bool | None = _answers(
        None, "Draw all classes equally often. Default: if of two, one has over 1.5 times the rows."
    )

    adversarial: Literal["text", "image", "both", "alternating"] | None = _adversarial(None, "What VILLA perturbs.")
    adv_steps: int = _adversarial(3, "Passes in each step; all but the last move the perturbation.", ge=1, le=100)
    adv_lr: float = _adversarial(1e-2, "Norm of each move.", gt=0, le=1e4)
    adv_norm: Literal["l2", "linf"] = _adversarial("l2", "Over all of a row's words, or all of its regions.")
    adv_max: float = _adversarial(0.0, "Largest norm of the perturbation; 0 is no limit.", ge=0)
    adv_kl: float = _adversarial(1.5, "Weight of the divergence from the clean output.", ge=0)

    head_lr_factor: float | None = section("What is trained")(
        None, "Rate of the weights that the starting point lacks, heads among them, over --lr. Default: 10.", gt=0
    )
    lock_words: bool | None = section("What is trained")(
        None, "Leave the word table as it is. Default: when fine-tuning a pretrained one on a CPU."
    )
    batch_size: int | None = section("Optimiser")(None, "Rows in a step, in place of --batch-tokens.", ge=1)
    batch_tokens: int | None = section("Optimiser")(
        None, "Most words and regions in a step. Default: 32 rows' worth.", ge=1
    )
    accumulate: int = section("Optimiser")(1, "Batches joined into one step.", ge=1)
    dropout: float = section("Optimiser")(0.1, "Of the embeddings, the layers and a classifier.", ge=0, lt=1)

    @property
    def mixes(self) -> list[Mix]:
        return list(map(Mix.parse, self.objective))

    @property
    def is_stored(self) -> bool:
        return bool(self.regions or self.given_regions)

    @property
    def is_imported(self) -> bool:
        return self.from_ is not None and Path(self.from_).is_file()

    def count_rule(self, usual: CountRule) -> CountRule:
        given = {"confidence": self.confidence, "fewest": self.min_regions, "most": self.max_regions}
        if not (given := {name: value for name, value in given.items() if value is not None}):
            return CountRule(fixed=self.region_count) if self.region_count else usual
        rule = usual.model_copy(update={"fixed": None, **given})
        if self.min_regions and rule.fewest > rule.most:
            raise InputError(f"--min-regions is above --max-regions, which is {rule.most}.")
        return rule

    @property
    def open_model_option(self) -> str | None:
        return (
            None if self.encoder or self.blind or self.is_stored or (self.from_ and not self.is_imported) else "encoder"
        )

    def check(self) -> None:
        super().check()
        if self.task is None:
            raise InputError("Give a --task: pretrain, match, vqa, choice or classify.")
        for task, names in _BY_TASK.items():
            self.require(f"it belongs to --task {task}", self.task == task, *names)
        self.require("this task has no labels", self.task not in ("pretrain", "match"), "label_column")
        self.require("it belongs to vqa, classify and match", self.task not in ("pretrain", "choice"), "evidence")
        self.require("--batch-size is given", self.batch_size is None, "batch_tokens")
        self.require("--answers lists them", self.answers is None, "answer_count")
        self.require("it belongs to --adversarial", self.adversarial, "adv_steps", "adv_kl")
        self.require("it takes --adversarial, and two --adv-steps", self.adversarial and self.adv_steps > 1, *_MOVES)
        self._check_start()
        self._check_regions()
        self.check_weights(len(self.data))
        if beyond := [mix for mix in self.mixes if (mix.source or 0) > len(self.data)]:
            raise InputError(f"--objective {beyond[0].name}@{beyond[0].source} names a source that is not there.")

    def _check_start(self) -> None:
        self.require("--from has its own", self.from_ is None, *_OF_A_NEW_MODEL)
        self.require("the model of --from has its own", self.from_ is None or self.is_imported, "bert")
        self.require("--arch starts from scratch", self.arch is None, "bert", "bert_layers", "head_lr_factor")
        self.require("it belongs to --arch", self.arch, "width", "tokenizer", "vocab_size")
        self.require("--tokenizer has its own", self.tokenizer is None, "vocab_size")

    def _check_regions(self) -> None:
        self.require("--blind uses no regions", not self.blind, *_OF_IMAGES, *_COUNTING)
        self.require("the regions are precomputed", not self.is_stored, *_OF_IMAGES, "images")
        self.require("it belongs to --regions", self.regions, "soft_labels")
        self.require("it belongs to --detector or --regions", self.detector or self.regions or self.from_, *_COUNTING)
        self.require("--region-count is fixed", self.region_count is None, *_COUNTING[:3])
        if self.blind and (self.task == "match" or self.adversarial not in (None, "text")):
            raise InputError("--blind leaves no image to match or to perturb.")


class FusionEvalOptions(EvalOptions, FrozenOptions, StoreOptions, RankingOptions):
    rerank: Name | None = section("Scoring")(
        None, "A fusion model that reorders the given dual encoder's best matches."
    )
    shortlist: int | None = section("Scoring")(
        None, "Number of candidates that a fusion model ranks. Default: as in its run.", ge=2, le=10**4
    )
    rerank_weight: float | None = section("Scoring")(
        None, "Weight of the reranker's logit beside the encoder's cosine. Default: as fitted in training.", ge=0
    )
    val: Data | None = section("Scoring")(None, "Image-text pairs on which to fit the reranker's weight anew.")
