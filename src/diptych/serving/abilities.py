"""What the server asks of a model, whichever method trained it.

Captioning and classifying need no protocol: they are those of `CaptioningModel` and `BaseEncoder`.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from PIL.Image import Image

from diptych.data.media.images import ImageLike
from diptych.metrics.ranks import Embeddings

if TYPE_CHECKING:
    from torch import Tensor


@runtime_checkable
class EmbeddingModel(Protocol):
    @property
    def width(self) -> int: ...

    @property
    def most_tokens(self) -> int: ...

    def count_tokens(self, texts: Sequence[str]) -> list[int]: ...

    def embed_texts(self, texts: Iterable[str]) -> Embeddings: ...

    def embed_images(self, images: Iterable[ImageLike]) -> Embeddings: ...


@runtime_checkable
class ChatModel(Protocol):
    @property
    def painter(self) -> object | None:
        """None if it cannot generate images."""

    def look(self, images: list[ImageLike]) -> "Tensor":
        """[n,E] the frozen encoder's embeddings."""


@runtime_checkable
class HasLanguages(Protocol):
    @property
    def languages(self) -> list[str]: ...


@runtime_checkable
class HasTask(Protocol):
    @property
    def task(self) -> str: ...


class ReplyImage(Protocol):
    """An image that a chat model has retrieved or generated."""

    @property
    def id(self) -> str | None:
        """In its index. None if it was generated."""

    @property
    def score(self) -> float: ...

    def open(self) -> Image: ...
