"""Images on their way in and out. A request never names a file: it holds one, or the id of an indexed one."""

import base64
import binascii
import io
from contextlib import suppress
from pathlib import Path

from PIL import Image

from diptych.data.media.images import (
    ImageRef,
    UnreadableImageError,
    as_image_ref,
    fetch_image,
    inspect_image,
    is_video,
    open_image,
)
from diptych.errors import InputError
from diptych.serving.errors import NotFoundError
from diptych.serving.registry import ModelRegistry
from diptych.serving.schemas import Indexed

# A photo unpacks to less than this many times its size. An image that is made to exhaust memory unpacks to far more.
_MOST_UNPACKED = 200
_BYTES_FOR_ANY_UPLOAD = 150_000_000  # what even the smallest file may unpack to


def image_in(image: str | Indexed, registry: ModelRegistry) -> ImageRef:
    if isinstance(image, Indexed):
        return _indexed(image, registry)
    encoded = image.partition(";base64,")[2] if image.startswith("data:") else image
    try:
        content = base64.b64decode("".join(encoded.split()), validate=True)
    except (binascii.Error, ValueError) as error:
        raise InputError("Send an image's bytes in base64, or as a data URL. Paths and links are not read.") from error
    return inspect_image("that was sent", content, max(_BYTES_FOR_ANY_UPLOAD, _MOST_UNPACKED * len(content)))


def thumbnail(image_ref: ImageRef, side: int) -> bytes:
    """Always encoded anew, so that a browser gets no file of the user's, nor its metadata."""
    image = open_image(image_ref, smallest_side=side)
    image.thumbnail((side, side))
    image.info.clear()
    content = io.BytesIO()
    image.save(content, "JPEG", quality=88)
    return content.getvalue()


def data_url(image: Image.Image) -> str:
    content = io.BytesIO()
    image.save(content, "PNG")
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()


def _indexed(image: Indexed, registry: ModelRegistry) -> ImageRef:
    """Only while the file still has the content that was indexed."""
    stored = registry.index(image.index).store.lookup(image.id)
    if stored is None:
        raise NotFoundError("The index has no image with this id.")
    hits, _ = stored
    for hit in hits:
        with suppress(UnreadableImageError):
            is_still = hit.copy is None and not is_video(hit.image)  # which is hashed without being decoded
            image_ref = fetch_image(hit.image, Path(hit.image)) if is_still else as_image_ref(hit.content)
            if image_ref.key == hit.key or hit.copy is not None:
                return image_ref
    raise NotFoundError("That image has changed or is gone. Run `diptych index` again.")
