"""Options of `train fusion`. Imports no torch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator

from diptych.data.config import StoreOptions
from diptych.data.details import MOST_BOXES, Task
from diptych.data.questions.region_stores import CountRule
from diptych.engine.config import Data, ScheduleShape, TrainOptions
from diptych.errors import InputError, suggest
from diptych.models.config import DEFAULT_MODEL
from diptych.options import Name, Names, Options, section
from diptych.training.config import EvalOptions, FrozenOptions, RankingOptions

DEFAULT_BERT = "sentence-transformers/all-MiniLM-L6-v2"
USUAL_SHORTLIST = 10
USUAL_QUICK_LIST = 50
OBJECTIVE_NAMES = tuple(
    """mlm blind-mlm mrfr mrc mrc-kl mrm-nce image-mrfr image-mrc image-mrc-kl image-mrm-nce itm tlm tlm-ni blind-tlm
    tlm-itm vmlm vmlm-soft mmxlm mmxlm-soft itkm mkm""".split()
)
Protocol = Literal["rerank", "quick", "full"]
_COUNTING = ("confidence", "min_regions", "max_regions", "region_count")
_OF_IMAGES = ("encoder", "grid", "detector", "given_boxes", "evidence")
_OF_A_NEW_MODEL = ("bert_layers", "arch", "width", "tokenizer", "vocab_size")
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

_start = section("Starting point")
_regions = section("Regions")
_pretraining = section("Pre-training")
_question = section("One question")
_matching = section("Matching")
_answers = section("Answers and labels")
_adversarial = section("Adversarial training")


@dataclass(frozen=True)
class Mix:
    name: str
    ratio: int
    source: int | None  # from 1

    @classmethod
    def parse(cls, text: str) -> "Mix":
        match = _MIX.fullmatch(text.lower())
        if match is None or match[1] not in OBJECTIVE_NAMES:
            known = f"{', '.join(OBJECTIVE_NAMES)}.{suggest(match[1] if match else text, OBJECTIVE_NAMES)}"
            raise InputError(f"--objective is like mlm, mlm:2 or mlm:2@1, not '{text[:80]}'. The names are: {known}")
        return cls(match[1], int(match[2] or 1), int(match[3]) if match[3] else None)


def _split(texts: list[str]) -> list[str]:
    return [part for text in texts for part in text.replace(",", " ").split()]


class QuestionOptions(Options):
    top: int = _question(5, "Number of answers to return, best first.", ge=1, le=10**6)
    choices: Names = _question([], "An answer that the model may pick. Repeat the flag for each answer.")
    boxes: Annotated[str, BeforeValidator(str)] | None = _question(
        None, "Bounding boxes in the image, as [[left, top, right, bottom], ...]."
    )
    knowledge: str = _question("", "Background text that the model reads together with the question.")
    graph: Path | None = _question(
        None, "A knowledge graph that the model reads with the question: a .npz file of nodes and their adjacency."
    )


class FusionOptions(TrainOptions, StoreOptions):
    SOURCES: ClassVar[frozenset[str]] = TrainOptions.SOURCES | {
        *"from_ encoder bert tokenizer detector regions given_regions region_classes soft_labels answers".split()
    }
    COMMON: ClassVar[tuple[str, ...]] = ("task", "encoder", *TrainOptions.COMMON)
    PARENTS: ClassVar[tuple[str, ...]] = ("from_", "encoder")
    RIVALS: ClassVar[tuple[tuple[str, ...], ...]] = (*TrainOptions.RIVALS, ("batch_size", "batch_tokens"))

    task: Task | None = section("Run")(None, "The task that the model is trained for.")

    from_: Name | None = _start(None, "A fusion model to continue from, or a UNITER or UC2 checkpoint file.")
    from_layers: int | None = _start(
        None,
        "Number of layers taken from --from, counted from the first. With 0, only its embeddings are taken. Its heads "
        "go with its last layer.",
        ge=0,
    )
    rename_key: Names = _start(
        [], "Rename the keys of a checkpoint file that begin with OLD, as OLD=NEW. Repeat the flag for each."
    )
    bert: Name | None = _start(None, f"The BERT, MiniLM or XLM-R model to start from. Default: {DEFAULT_BERT}.")
    bert_layers: int | None = _start(
        None, "Number of layers taken from --bert, counted from the first. With 0, only its embeddings are taken.", ge=0
    )
    arch: Literal["tiny", "small", "base", "large"] | None = _start(
        None, "Train from scratch at this size. In layers×width, the sizes are 2×64, 4×256, 12×768 and 24×1024."
    )
    width: int | None = _start(
        None,
        "Hidden width of a model trained from scratch, in place of the width of --arch.",
        ge=8,
        le=8192,
        multiple_of=8,
    )
    depth: int | None = _start(
        None,
        "Total number of transformer layers. Those beyond --bert-layers or --from-layers are initialised randomly.",
        ge=1,
        le=200,
    )
    pooling: Literal["words", "first"] | None = _start(
        None,
        "Whether heads read the mean of the text tokens (words) or, as in UNITER, the first token. Default: words, or"
        " as in --from.",
    )
    tokenizer: Name | None = _start(
        None, "Folder or hub name of the tokenizer for --arch. Default: one trained on the data."
    )
    vocab_size: int | None = _start(
        None, "Maximum vocabulary size of a tokenizer trained on the data. Default: 8,000.", ge=260, le=10**6
    )
    max_tokens: int | None = _start(
        None,
        "Maximum number of tokens in all of a row's texts together. Longer texts are cut. Default: 220.",
        ge=8,
        le=4096,
    )

    encoder: Name | None = _regions(
        None, f"The frozen dual encoder that computes the region features. Default: {DEFAULT_MODEL}."
    )
    grid: int | None = _regions(
        None,
        "Number of grid cells along each side of an image. Each cell is a region. Default: 3, or 0 with boxes or a "
        "detector.",
        ge=0,
        le=32,
    )
    given_boxes: bool | None = _regions(
        None, "Use the bounding boxes in the data as regions. Default: if there are any."
    )
    detector: Name | None = _regions(None, "A Transformers object detector, whose boxes are added to the regions.")
    confidence: float | None = _regions(
        None, "Confidence above which a detector box is kept. Default: 0.2.", ge=0, le=1
    )
    min_regions: int | None = _regions(
        None, "Minimum number of detector boxes kept per image. Default: 10.", ge=1, le=MOST_BOXES
    )
    max_regions: int | None = _regions(
        None, "Maximum number of detector boxes kept per image. Default: 100.", ge=1, le=MOST_BOXES
    )
    region_count: int | None = _regions(
        None, "Fixed number of detector boxes kept per image, or all of them if there are fewer.", ge=1, le=MOST_BOXES
    )
    region_classes: Name | None = _regions(
        None,
        "A file of region class names: one per line, or a column for each language. Without a detector or stored "
        "regions, the encoder assigns the classes zero-shot.",
    )
    soft_labels: Name | None = _regions(
        None, "A region store whose img_soft_label replaces the class probabilities of --regions."
    )
    max_encoded: int | None = _regions(
        None,
        "Maximum number of training images to encode and train on. Default: all that --minutes allows; on a CPU with "
        "no length given, 4,000, or 300 with a detector.",
        ge=2,
    )
    evidence: bool | None = _regions(
        None,
        "Give the model the encoder's similarity of the image to each answer, or to the text. Default: if the encoder"
        " can read their language.",
    )
    blind: bool = _regions(False, "Train on the text alone, as a baseline that shows what the images add.")

    objective: Annotated[Names, AfterValidator(_split)] = _pretraining(
        [],
        "Pre-training objectives, such as itm:2,mlm:2,mrfr. After : comes the sampling ratio, and after @ the number "
        "of the only source to use. Default: UNITER's mix.",
    )
    word_mask: float = _pretraining(0.15, "Fraction of the text tokens, or graph nodes, that are masked.", gt=0, le=1)
    region_mask: float = _pretraining(0.15, "Fraction of the regions that are masked.", gt=0, le=1)
    mismatch_share: float = _pretraining(
        0.5,
        "Fraction of the rows that are mismatched in the image-text matching objectives (itm, tlm-itm, itkm).",
        gt=0,
        lt=1,
    )
    ot_weight: float = _pretraining(
        0.1, "Weight of the optimal-transport loss that aligns words with regions in image-text matching.", ge=0
    )
    ot_matched_only: bool = _pretraining(
        False, "Apply the optimal-transport loss between words and regions only to true image-text pairs."
    )
    nce_negatives: int = _pretraining(
        128,
        "Number of extra images whose regions are negatives in contrastive masked region modelling (mrm-nce).",
        ge=0,
        le=10**5,
    )
    nce_temperature: float = _pretraining(
        1.0, "Softmax temperature of contrastive masked region modelling (mrm-nce).", gt=0
    )
    co_masking: Literal["mix", "random", "full", "none"] | None = _pretraining(
        None,
        "How translation language modelling (tlm) masks a word together with its translation: "
        "one token of each (random), all their tokens (full), "
        "independently (none), or random in half the rows and none in the rest (mix). Default: mix, if the rows have "
        "alignments.",
    )

    rank_loss: Literal["margin", "softmax"] | None = _matching(
        None, "The loss that ranks a true pair above its negatives. Default: margin; softmax with --evidence."
    )
    margin: float = _matching(
        0.2, "Margin of the ranking loss, between the sigmoid scores of a true pair and of a negative.", gt=0, lt=1
    )
    negatives: int = _matching(
        1, "Number of random negative images for each pair. It gets as many random negative texts.", ge=0, le=1000
    )
    hard_negatives: Literal["none", "encoder", "mined", "online"] | None = _matching(
        None,
        "What finds hard negatives: the frozen encoder, or the model itself at intervals (mined) or in each step "
        "(online). Default: encoder, if there is one.",
    )
    hard_count: int | None = _matching(
        None,
        "Number of hard negative images, and of hard negative texts, for each pair. Default: 1, or 3 with "
        "--hard-negatives online.",
        ge=1,
        le=1000,
    )
    hard_from: Literal["text", "image", "both"] = _matching(
        "both", "The anchor of hard negatives: text finds wrong images for a text, and image wrong texts for an image."
    )
    hard_among: int | None = _matching(
        None,
        "Number of random candidates that the model scores per anchor, for mined or online negatives. Default: 32.",
        ge=1,
        le=10**5,
    )
    hard_pool: int | None = _matching(
        None,
        "Number of hardest candidates kept per anchor, from which hard negatives are drawn. Default: 20, or 5 with "
        "--hard-negatives mined.",
        ge=1,
        le=10**4,
    )
    mine_every: int | None = _matching(
        None, "Number of steps between two rounds of mining hard negatives. Default: an epoch.", ge=1
    )
    protocol: Protocol | None = _matching(
        None,
        "Which candidates are ranked in evaluation: the encoder's best (rerank), the next few images (quick), or all "
        "(full). Default: rerank; quick without an encoder.",
    )
    shortlist: int | None = _matching(
        None,
        "Number of candidates ranked per query by --protocol rerank or quick. Default: 10 for rerank, 50 for quick.",
        ge=2,
        le=10**4,
    )

    answers: Path | None = _answers(
        None, "A file of the answers that the model can give: one per line, or JSON. Default: those of the rows."
    )
    answer_count: int | None = _answers(
        None, "Number of most frequent training answers that the model can give. Default: 3,129.", ge=2, le=10**6
    )
    answer_loss: Literal["sigmoid", "softmax"] | None = _answers(
        None, "The loss between the answer logits and the soft VQA scores. Default: softmax."
    )
    balance: bool | None = _answers(
        None,
        "Sample all classes equally often. Default: if there are two, and one has over 1.5 times the other's rows.",
    )

    adversarial: Literal["text", "image", "both", "alternating"] | None = _adversarial(
        None, "Train adversarially (VILLA), with perturbations of these input embeddings."
    )
    adv_steps: int = _adversarial(
        3, "Number of adversarial passes in each step. All but the last update the perturbation.", ge=1, le=100
    )
    adv_lr: float = _adversarial(
        1e-2, "Step size of the adversarial perturbation: the norm of each update.", gt=0, le=1e4
    )
    adv_norm: Literal["l2", "linf"] = _adversarial(
        "l2", "The norm that measures a perturbation, over all of a row's text tokens or all of its regions."
    )
    adv_max: float = _adversarial(0.0, "Maximum norm of the adversarial perturbation. 0 means no limit.", ge=0)
    adv_kl: float = _adversarial(1.5, "Weight of the KL divergence between the perturbed and the clean outputs.", ge=0)

    head_lr_factor: float | None = section("What is trained")(
        None,
        "Learning rate of the weights that the base model lacks, such as new heads, as a multiple of --lr. Default: "
        "10.",
        gt=0,
    )
    head_lr_for: Literal["new", "all"] = section("What is trained")(
        "new", "Whether --head-lr-factor is for new weights alone, or also for the heads that come with --from."
    )
    pretrained_schedule: ScheduleShape | None = section("Optimiser")(
        None, "Learning rate schedule of the weights that --head-lr-factor is not for. Default: as --schedule."
    )
    pretrained_warmup_steps: int | None = section("Optimiser")(
        None, "Number of warm-up steps of those weights. Default: as --warmup-steps.", ge=0
    )
    lock_words: bool | None = section("What is trained")(
        None, "Freeze the token embeddings. Default: when fine-tuning pretrained ones on a CPU."
    )
    batch_size: int | None = section("Optimiser")(None, "Number of rows in a batch, in place of --batch-tokens.", ge=1)
    batch_tokens: int | None = section("Optimiser")(
        None, "Maximum number of text tokens and regions in a batch. Default: 32 rows' worth.", ge=1
    )
    accumulate: int = section("Optimiser")(1, "Number of batches joined into one optimiser step.", ge=1)
    dropout: float = section("Optimiser")(
        0.1, "Dropout probability in the embeddings, the transformer layers and a classifier's head.", ge=0, lt=1
    )

    @property
    def mixes(self) -> list[Mix]:
        return list(map(Mix.parse, self.objective))

    @property
    def schedules(self) -> set[ScheduleShape]:
        return {self.schedule, self.pretrained_schedule or self.schedule}

    @property
    def is_stored(self) -> bool:
        return bool(self.regions or self.given_regions)

    @property
    def is_imported(self) -> bool:
        return self.from_ is not None and Path(self.from_).is_file()

    def count_rule(self, usual: CountRule) -> CountRule:
        given = {"confidence": self.confidence, "fewest": self.min_regions, "most": self.max_regions}
        given = {name: value for name, value in given.items() if value is not None}
        if not given:
            return CountRule(fixed=self.region_count) if self.region_count else usual
        rule = usual.model_copy(update={"fixed": None, **given})
        if self.min_regions and rule.fewest > rule.most:
            raise InputError(f"--min-regions is above --max-regions, which is {rule.most}.")
        return rule

    @property
    def open_model_option(self) -> str | None:
        inherits_encoder = self.from_ and not self.is_imported
        return None if self.encoder or self.blind or self.is_stored or inherits_encoder else "encoder"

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
        self._check_base()
        self._check_regions()
        self.check_weights(len(self.data))
        if beyond := [mix for mix in self.mixes if (mix.source or 0) > len(self.data)]:
            raise InputError(f"--objective {beyond[0].name}@{beyond[0].source} names a source that is not there.")

    def _check_base(self) -> None:
        self.require("--from has its own", self.from_ is None, *_OF_A_NEW_MODEL)
        self.require("--from has its own", self.from_ is None or self.from_layers is not None, "depth")
        self.require("it belongs to --from", self.from_, "from_layers", "head_lr_for")
        self.require("it belongs to a checkpoint file as --from", self.is_imported, "rename_key")
        self.require("--arch starts from scratch", self.arch is None, "pretrained_schedule", "pretrained_warmup_steps")
        if odd := [text for text in self.rename_key if "=" not in text]:
            raise InputError(f"--rename-key is like bert.=uniter., not '{odd[0][:80]}'.")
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
