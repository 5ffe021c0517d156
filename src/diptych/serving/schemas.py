"""The bodies of requests and responses. The OpenAPI description is made from them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from diptych.commands.served import Verb
from diptych.indexing.queries import MOST_TERMS
from diptych.serving.errors import withheld, without_paths

MOST_TEXTS = 2048
MOST_IMAGES = 256
MOST_CHARACTERS = 100_000
MOST_HITS = 200
DEEPEST_HIT = 10_000
ID_PATTERN = "^[0-9a-f]{32}$"
Text = Annotated[str, Field(min_length=1, max_length=MOST_CHARACTERS)]
Short = Annotated[str, Field(max_length=1000)]
ModelName = Annotated[
    Short | None, Field(description="Name of a served model. Optional if only one model can do this.")
]
IndexName = Annotated[Short | None, Field(description="Name of a served index. Optional if there is only one.")]
Notes = Annotated[
    list[Annotated[str, AfterValidator(without_paths)]], Field(description="Warnings, such as that a text was cut.")
]
Instruction = Annotated[
    str | None, Field(max_length=10_000, description="What a vision-language model is told, in place of its own.")
]
Where = Annotated[list[Short], Field(max_length=100, description="Conditions such as year>=2020.")]
Id = Annotated[str, Field(pattern=ID_PATTERN)]
Logged = Annotated[str, AfterValidator(withheld)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Indexed(Body):
    """An image that a search has found."""

    index: IndexName = None
    id: str = Field(pattern=ID_PATTERN)


Image = Annotated[str | Indexed, Field(description="A file in base64 or as a data URL, or an indexed image.")]


class EmbedRequest(Body):
    model: ModelName = None
    texts: list[Text] = Field([], max_length=MOST_TEXTS)
    images: list[Image] = Field([], max_length=MOST_IMAGES)


class TextPart(Body):
    text: Text


class ImagePart(Body):
    image: Image
    score: float | None = Field(None, description="How well an image in a reply fits, as a cosine.")
    name: str | None = Field(None, max_length=10_000, description="The path of an image that a reply has found.")


class ImageTerm(Body):
    image: Image


class SearchRequest(Body):
    index: IndexName = None
    text: Text | None = None
    image: Image | None = None
    plus: list[TextPart | ImageTerm] = Field([], max_length=MOST_TERMS, description="To add to the query.")
    minus: list[TextPart | ImageTerm] = Field([], max_length=MOST_TERMS, description="To subtract, at half the weight.")
    hubs: bool = Field(True, description="Correct a text search for hubs, if the model was fitted so.")
    top: int = Field(10, ge=1, le=MOST_HITS)
    offset: int = Field(0, ge=0, le=DEEPEST_HIT, description="Number of best hits to pass over.")
    where: Where = []
    min_score: float | None = Field(None, ge=-1, le=1, description="Minimum cosine similarity of a hit.")
    distinct: Short | None = Field(None, description="Return at most one hit for each value of this column.")
    copies: bool = Field(False, description="Give each copy of an image a hit of its own.")
    rerank: Short | None = Field(None, description="Name of a served fusion model that reranks the best hits.")
    rerank_weight: float | None = Field(
        None,
        ge=0,
        description="Weight of the reranker's logit, which is added to the cosine. Default: as fitted in training.",
    )


class BrowseRequest(Body):
    index: IndexName = None
    top: int = Field(60, ge=1, le=MOST_HITS)
    offset: int = Field(0, ge=0, le=10**9)
    where: Where = []
    region: Annotated[list[float], Field(min_length=4, max_length=4)] | None = Field(
        None, description="Left, top, right and bottom of a part of the map."
    )
    ids: list[Id] | None = Field(None, max_length=MOST_HITS, description="Only these images.")


class PreviewRequest(Body):
    image: Image
    size: int = Field(768, ge=16, le=2048, description="Maximum length of the longer side, in pixels.")


class ClassifyRequest(Body):
    model: ModelName = None
    image: Image
    labels: list[Short] | None = Field(None, max_length=1000, description="Default: those that the model carries.")
    multi_label: bool = False


class CaptionRequest(Body):
    model: ModelName = None
    image: Image
    lang: Short | None = None
    instruction: Instruction = None


class AskRequest(Body):
    model: ModelName = None
    image: Image
    text: str = Field(max_length=MOST_CHARACTERS)
    choices: list[Short] = Field([], max_length=100)
    top: int = Field(5, ge=1, le=100)
    instruction: Instruction = None


class ChatMessage(Body):
    role: Literal["user", "model"] = "user"
    parts: list[TextPart | ImagePart] = Field(max_length=100)


class ChatRequest(Body):
    model: ModelName = None
    index: Short | None = Field(
        None, description="An index made with this model, to retrieve images from. Optional if there is only one."
    )
    messages: list[ChatMessage] = Field(
        min_length=1, max_length=1000, description="The whole conversation so far, ending with the user's message."
    )
    picture: Literal["auto", "force", "forbid"] = "auto"
    max_length: int | None = Field(None, ge=0, le=512, description="Default: as in `diptych chat`.")
    system: str = Field("", max_length=MOST_CHARACTERS, description="A vision-language model's system prompt.")
    stream: bool = Field(False, description="Answer in JSON Lines: each part as it comes, then the whole reply.")


class EmbeddingsRequest(Body):
    """OpenAI's form."""

    model: ModelName = None
    input: Text | Annotated[list[Text], Field(min_length=1, max_length=MOST_TEXTS)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, description="If given, it must equal the model's embedding width.")
    user: str | None = Field(None, description="OpenAI's clients may send it. It is not kept.")


class ModelInfo(BaseModel):
    name: str
    kind: str
    verbs: list[Verb]
    languages: list[str]
    task: str | None
    paints: bool
    labels: list[str]  # the classes that it carries


class Progress(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    is_running: bool
    title: str
    done: int
    total: int
    problem: Logged | None
    notes: list[Logged]


class IndexInfo(BaseModel):
    name: str
    model: str
    rows: int
    columns: list[str]
    problem: str | None = Field(description="Why it cannot be used now.")
    indexing: Progress


class Catalogue(BaseModel):
    models: list[ModelInfo]
    indexes: list[IndexInfo]
    max_upload: float = Field(description="Maximum size of a request body, in megabytes.")
    labelling: str | None = Field(description="The index whose images can be labelled, if the server has --out.")


class Vectors(BaseModel):
    texts: list[list[float]]
    images: list[list[float]]
    notes: Notes


class Hit(BaseModel):
    image: str = Field(description="The image's path or name.")
    id: str
    score: float | None = Field(default=None, description="The cosine with the query, if there is one.")
    columns: dict[str, Any]
    copies: list[str] = Field(description="Other paths with the same content.")


class Hits(BaseModel):
    index: str
    hits: list[Hit]
    notes: Notes


class Page(BaseModel):
    index: str
    hits: list[Hit]
    total: int = Field(description="Number of images that pass.")


class Map(BaseModel):
    ids: list[str] = Field(description="Of a random sample of the images.")
    points: list[tuple[float, float]] = Field(description="Their places, from 0 to 1.")
    total: int


class Labels(BaseModel):
    scores: dict[str, float] = Field(description="Each label's score from 0 to 1, best first.")
    unfamiliar: bool = Field(default=False, description="Whether a classifier finds the image unlike every class.")
    notes: Notes


class Caption(BaseModel):
    text: str


class Answer(BaseModel):
    answer: str
    confidence: float


class Answers(Answer):
    answers: list[Answer]
    notes: Notes


class Reply(BaseModel):
    text: str
    parts: list[TextPart | ImagePart]
    notes: Notes


class Embedding(BaseModel):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str


class Embeddings(BaseModel):
    object: Literal["list"] = "list"
    model: str
    data: list[Embedding]
    usage: dict[str, int]
    notes: Notes


class Cause(BaseModel):
    message: str
    type: str


class Refusal(BaseModel):
    error: Cause
