"""The shape of a grounded model, as stored in its folder."""

from pydantic import Field

from diptych.methods.ground.config import HeadKind
from diptych.models.config import Shape

GROUNDED = "grounded"  # the kind that a model folder names
# The frozen models. One that is copied lies in a folder of its role's name.
LM, ENCODER, PAINTER, TARGET_ENCODER = ROLES = ("lm", "encoder", "painter", "target_encoder")


class MapperConfig(Shape):
    width: int = Field(gt=0)
    depth: int = Field(gt=0)
    heads: int = Field(gt=0)


class HeadConfig(Shape):
    kind: HeadKind
    tokens: int = Field(gt=0)
    width: int = Field(gt=0)


class GroundConfig(Shape):
    frozen: dict[str, str | None]  # by role: a hub name with its revision, or None if it is in the folder
    encoder_fingerprint: str = ""
    lm_width: int = Field(gt=0)
    is_tied: bool
    picture_width: int = Field(gt=0)
    visual_tokens: int = Field(ge=0)  # 0 for a vision-language model, which has its own eyes
    pooled_layers: tuple[int, ...] = ()  # whose mean states over a text the heads read too
    img_tokens: int = Field(ge=0)
    retrieval: HeadConfig | None = None
    generation: HeadConfig | None = None
    painter_tokens: int = Field(default=0, ge=0)  # that the painter reads
    mapper: MapperConfig | None = None
    prompt: str = ""
    caption_end: bool = True
    max_tokens: int = Field(gt=0)
    longest_text: int = Field(gt=0)  # of the training captions, in tokens
    threshold: float | None = None  # A best match below this calls for a generated image.
    has_decision_head: bool = False

    @property
    def is_sighted(self) -> bool:
        return self.visual_tokens == 0

    @property
    def state_width(self) -> int:
        return self.lm_width * (1 + len(self.pooled_layers))

    @property
    def tokens_read(self) -> int:
        """Of an IMG block, how many the heads need."""
        heads = filter(None, (self.retrieval, self.generation))
        return max((self.img_tokens if head.kind == "mapper" else head.tokens for head in heads), default=0)
