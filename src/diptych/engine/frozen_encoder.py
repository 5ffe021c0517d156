"""A whole frozen encoder. Its embeddings go through the feature cache, and live ones get the same rounding."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from diptych import console
from diptych.allocator import return_freed_memory
from diptych.data.media.images import ImageLike, ImageRef, is_video, open_frames, open_image
from diptych.distributed import current_world
from diptych.engine.feature_cache import FeatureCache, Features, FeatureStore
from diptych.engine.timing import fastest_of
from diptych.errors import InputError
from diptych.files import digest
from diptych.metrics.ranks import Embeddings
from diptych.models.dual_encoder import hash_weights
from diptych.models.encoder import Encoder, Pretrained
from diptych.models.transformers_encoder import AnyEncoder

_ITEMS_AT_ONCE = 64
_ITEMS_TIMED = {"images": 8, "texts": 48}


class FrozenSide:
    """The images or the texts of a frozen encoder."""

    def __init__(self, unit: str, embed: Callable[[Any], Embeddings], width: int, store: FeatureStore | None) -> None:
        self.unit = unit
        self.store = store
        self.given: Mapping[str, Features] = {}  # by text, what need not be computed
        self._embed = embed
        self._width = width
        self._seconds_each: float | None = None

    def key(self, item: ImageRef | str) -> str:
        return item.cache_key if isinstance(item, ImageRef) else digest(item)

    def batches(self, items: Sequence[Any]) -> list[slice]:
        return [slice(start, start + _ITEMS_AT_ONCE) for start in range(0, len(items), _ITEMS_AT_ONCE)]

    def fill_cache(self, batches: Sequence[Sequence[Any]], advance: Callable[[int], None]) -> None:
        for batch in batches:
            if self.store is not None and not self.store.is_full:
                self.embeddings(batch, stores=True)
                advance(len(batch))

    def has(self, item: ImageRef | str, frames: int = 1) -> bool:
        return self._is_given(item) or (self.store is not None and self._entry(item, frames) in self.store)

    def scored(self, items: Sequence[Any]) -> Embeddings:
        return self.by_frame(items, 1)[:, 0]

    def by_frame(self, items: Sequence[Any], frames: int) -> Embeddings:
        """[n,frames,E], of which an image or a text fills all alike."""
        embeddings = np.empty((len(items), frames, self._width), np.float32)
        with console.progress("Embedding", len(items), self.unit) as meter:
            for batch in self.batches(items):
                for place, values in enumerate(self._features(items[batch], frames, stores=True), batch.start):
                    embeddings[place] = _unit(values)
                meter.advance(len(items[batch]))
        return embeddings

    def embeddings(self, items: Sequence[Any], stores: bool = False) -> Embeddings:
        return _unit(np.concatenate(self._features(items, 1, stores)))

    def live(self, items: Sequence[Any]) -> Embeddings:
        """For augmented images, which never come again."""
        return _unit(self._rounded(items))

    def seconds_each(self, items: Sequence[Any]) -> float:
        """For a text, an image or a frame, from a short measurement on some of these."""
        if self._seconds_each is None:
            most = _ITEMS_TIMED[self.unit]
            timed = list(dict.fromkeys(items[:: max(1, len(items) // most)][:most]))
            timed = [open_image(item) if self.unit != "texts" and is_video(item) else item for item in timed]
            self._seconds_each = fastest_of(2, lambda: self.live(timed)) / len(timed)
        return self._seconds_each

    def seconds_for(self, items: Sequence[Any]) -> float:
        """For all ranks together to embed those that are not cached."""
        missing = [item for item in dict.fromkeys(items) if not self.has(item)]
        return len(missing) * self.seconds_each(missing) / current_world().size if missing else 0.0

    def _is_given(self, item: Any) -> bool:
        return isinstance(item, str) and item in self.given

    def _entry(self, item: Any, frames: int) -> str | None:
        """None for a path or a PIL image, whose content is not known."""
        if self.unit == "texts":
            return digest(item)
        if not isinstance(item, ImageRef):
            return None
        return digest(item.key, str(frames)) if item.is_video else item.cache_key

    def _features(self, items: Sequence[Any], frames: int, stores: bool) -> list[Features]:
        keys = [self._entry(item, frames) for item in items]
        found = {
            place: values
            for place, key in enumerate(keys)
            if self.store and (values := self.store.get(key)) is not None
        }
        found |= {place: self.given[item] for place, item in enumerate(items) if self._is_given(item)}
        missing = [place for place in range(len(items)) if place not in found]
        clips = [place for place in missing if self.unit != "texts" and is_video(items[place])]
        stills = [place for place in missing if place not in clips]
        new = dict(zip(stills, self._rounded([items[place] for place in stills])[:, None], strict=True))
        new |= {place: self._rounded(open_frames(items[place], frames)) for place in clips}
        if stores and self.store is not None:
            self.store.add({key: values for place, values in new.items() if (key := keys[place]) is not None})
        return [new[place] if place in new else found[place] for place in range(len(items))]

    def _rounded(self, items: Sequence[Any]) -> Features:
        with console.silenced():
            embeddings = self._embed(items) if items else np.zeros((0, self._width), np.float32)
        if not np.isfinite(embeddings).all():
            raise InputError("The frozen model's embeddings are not numbers. Run it in fp32 precision.")
        return embeddings.astype(np.float16)


class FrozenEncoder:
    def __init__(
        self, encoder: AnyEncoder, cache: FeatureCache | None, reopen: Callable[[], AnyEncoder] | None = None
    ) -> None:
        self._encoder: AnyEncoder | None = encoder
        self._reopen = reopen
        if isinstance(encoder, Encoder):
            model = encoder.model.requires_grad_(False)
            self.width = model.config.embed_width
            self.scale = model.log_scale.exp().item()
            self.image_size: int | None = model.config.image.preprocess.size
            self.fingerprint = fingerprint_of(encoder)
            self.arithmetic = {"images": encoder.image_runner.arithmetic(), "texts": encoder.text_runner.arithmetic()}
        else:
            self.width = encoder.width
            self.scale = encoder.scale
            self.image_size = None
            self.fingerprint = encoder.fingerprint
            self.arithmetic = dict.fromkeys(("images", "texts"), encoder.runtime.precision)

        def side(unit: str, embed: Callable[[Any], Embeddings]) -> FrozenSide:
            stored_unit = "pictures" if unit == "images" else unit  # as existing caches have it
            name = digest(self.fingerprint, stored_unit, self.arithmetic[unit], "float16")
            return FrozenSide(unit, embed, self.width, cache.store(name) if cache else None)

        self.images = side("images", lambda items: self.encoder.embed_images(items))
        self.texts = side("texts", lambda items: self.encoder.embed_texts(items))
        self.sides = (self.images, self.texts)

    @property
    def encoder(self) -> AnyEncoder:
        if self._encoder is None:
            assert self._reopen is not None
            if (again := FrozenEncoder(self._reopen(), None)).fingerprint != self.fingerprint:
                raise InputError("The encoder's files have changed since the run began. Put them back, and resume it.")
            self._encoder = again.encoder
        return self._encoder

    def release(self) -> None:
        """Give up the weights' memory, until something is asked for that the cache lacks."""
        if self._reopen is not None:
            self._encoder = None
            return_freed_memory()

    def embed_images(self, images: Iterable[ImageLike]) -> Embeddings:
        return self.images.scored(list(images))

    def embed_texts(self, texts: Iterable[str]) -> Embeddings:
        return self.texts.scored(list(texts))


def fingerprint_of(encoder: Encoder | Pretrained) -> str:
    # Without defaults, a field that a later release adds changes nothing. Labels and int8 change no weight.
    config = encoder.model.config.model_dump_json(exclude_defaults=True, exclude={"templates", "labels", "int8_blocks"})
    return digest(hash_weights(encoder.model.state_dict()), config, encoder.tokenizer.vocabulary)


def _unit(rounded: NDArray[np.float16]) -> Embeddings:
    embeddings = rounded.astype(np.float32)
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def share_store(store: FeatureStore | None) -> None:
    """Let every process see what the others have stored."""
    world = current_world()
    if world.size > 1 and store is not None:
        world.wait()
        store.refresh()
        world.wait()
