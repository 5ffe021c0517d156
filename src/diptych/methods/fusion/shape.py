"""The shape of a fusion model, as stored in its folder."""

from typing import Literal

from pydantic import Field

from diptych.data.details import Task
from diptych.data.questions.region_stores import CountRule
from diptych.data.text.tokenizer import TextRules
from diptych.models.config import Shape, TransformerConfig

FUSION = "fusion"  # the kind that a model folder names
PRESETS = {"tiny": (2, 64), "small": (4, 256), "base": (12, 768), "large": (24, 1024)}
TEXT, REGION, ANSWER, RATIONALE, KNOWLEDGE = TYPES = range(5)
REFERENCES = 81  # tokens that point at boxes
Head = Literal["words", "features", "classes", "nodes", "match", "rank", "answer", "choice", "label"]


class RegionConfig(Shape):
    source: Literal["encoder", "stored", "none"]
    width: int = Field(gt=0)
    encoder: str | None = None  # a hub name with its revision; None if it is in the folder
    encoder_fingerprint: str = ""
    grid: int = Field(default=0, ge=0)
    given_boxes: bool = False
    has_detector: bool = False
    detector: str | None = None  # like `encoder`
    rule: CountRule = CountRule()
    classes: int = Field(default=0, ge=0)  # with the background


class WordConfig(Shape):
    rules: TextRules  # `max_length` is for all of a row's texts
    size: int = Field(gt=0)
    mask_id: int = Field(ge=0)
    first_reference: int = Field(ge=0)  # The model has none if this is `size`.
    positions: int = Field(gt=0)
    norm_eps: float = Field(gt=0)


class FusionConfig(Shape):
    task: Task
    transformer: TransformerConfig
    words: WordConfig
    regions: RegionConfig
    heads: tuple[Head, ...]
    answers: tuple[str, ...] = ()  # or labels
    answer_loss: Literal["sigmoid", "softmax"] = "softmax"
    pooling: Literal["first", "words"] = "first"  # what a head for whole sequences reads
    has_evidence: bool = False
    node_width: int = Field(default=0, ge=0)
    new_weights: tuple[str, ...] = ()  # which its run did not start from
    rerank_weight: float | None = Field(default=None, ge=0)  # of its logit, beside the cosine of its encoder
    protocol: Literal["rerank", "quick", "full"] | None = None  # by which its run scored a ranking
    shortlist: int | None = Field(default=None, ge=2)

    @property
    def compares_texts(self) -> bool:
        """Whether the encoder has to embed each row's text."""
        return self.has_evidence and self.task != "vqa"
