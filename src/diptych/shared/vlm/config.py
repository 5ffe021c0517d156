"""A vision-language model's options, and its shape as stored in its folder. Imports no torch."""

from pydantic import Field

from diptych.models.config import Shape
from diptych.options import Options, section

DEFAULT_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILES_HELP = "Maximum number of tiles that a vision-language model cuts an image into; more let it read small text."


class Prompts(Shape):
    """The instructions that a model was trained with. None for what it was not trained on."""

    caption: str | None = None
    question: str | None = None  # It stands before the question, so that an image's rows share it.
    fields: tuple[str, ...] = ()  # of the JSON object that it answers with


class VlmConfig(Shape):
    base: str | None = None  # a hub name with its revision, or None if its weights are in the folder
    has_adapter: bool = False
    tiles: int | None = Field(default=None, gt=0)  # None leaves them to the processor.
    int8: bool = False  # whether its vision tower computed in int8 during training
    prompts: Prompts = Prompts()
    longest_reply: int = Field(default=0, ge=0)  # of those that it was trained on, in tokens


class TileOptions(Options):
    tiles: int | None = section("Machine")(
        None, f"{TILES_HELP} Default: as in training; else 1 on a CPU, and the model's own on a GPU.", ge=1, le=36
    )


class InstructionOptions(TileOptions):
    instruction: str | None = section("Decoding")(
        None,
        "What a vision-language model is told with each image or question, such as 'Answer in one word.' "
        "Default: as in training.",
        max_length=10_000,
    )
