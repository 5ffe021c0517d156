"""What the server asks of a model, whichever method trained it.

Captioning and classifying need no protocol: they are those of `CaptioningModel` and `BaseEncoder`.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol, runtime_checkable

from diptych.data.media.images import ImageLike
from diptych.metrics.ranks import Embeddings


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


@runtime_checkable
class HasLanguages(Protocol):
    @property
    def languages(self) -> list[str]: ...


@runtime_checkable
class HasTask(Protocol):
    @property
    def task(self) -> str: ...
