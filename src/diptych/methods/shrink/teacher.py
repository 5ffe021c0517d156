"""The frozen teacher. Its vectors go through the feature cache, and live ones get the same rounding."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from diptych import console
from diptych.data.images import ImageLike, Picture
from diptych.engine.feature_cache import FeatureCache, FeatureStore
from diptych.errors import InputError
from diptych.files import digest
from diptych.metrics.ranks import Vectors
from diptych.models.dual_encoder import hash_weights
from diptych.models.encoder import Encoder
from diptych.models.foreign import ForeignEncoder

_ITEMS_AT_ONCE = 64


class TeacherSide:
    def __init__(self, unit: str, embed: Callable[[Any], Vectors], width: int, store: FeatureStore | None) -> None:
        self.unit, self.store, self._embed, self._width = unit, store, embed, width

    def key(self, item: Picture | str) -> str:
        return item.key if isinstance(item, Picture) else digest(item)

    def batches(self, items: Sequence[Any]) -> list[slice]:
        return [slice(start, start + _ITEMS_AT_ONCE) for start in range(0, len(items), _ITEMS_AT_ONCE)]

    def fill_cache(self, batches: Sequence[Sequence[Any]], advance: Callable[[int], None]) -> None:
        for batch in batches:
            if self.store is not None and not self.store.is_full:
                self.vectors(batch, stores=True)
                advance(len(batch))

    def scored(self, items: Sequence[Any]) -> Vectors:
        parts = [np.empty((0, self._width), np.float32)]
        with console.progress("Embedding with the teacher", len(items), self.unit) as meter:
            for batch in self.batches(items):
                parts.append(self.vectors(items[batch], stores=True))
                meter.advance(len(parts[-1]))
        return np.concatenate(parts)

    def vectors(self, items: Sequence[Any], stores: bool = False) -> Vectors:
        keys = list(map(self.key, items))
        found = [self.store.get(key) if self.store else None for key in keys]
        missing = [place for place, values in enumerate(found) if values is None]
        computed = dict(zip(missing, self._rounded([items[place] for place in missing])[:, None], strict=True))
        if stores and self.store is not None:
            self.store.add({keys[place]: values for place, values in computed.items()})
        return _unit(np.concatenate([computed[place] if one is None else one for place, one in enumerate(found)]))

    def live(self, items: Sequence[Any]) -> Vectors:
        """For augmented pictures, which never come again."""
        return _unit(self._rounded(items))

    def _rounded(self, items: Sequence[Any]) -> Any:
        with console.silenced():
            vectors = self._embed(items)
        if not np.isfinite(vectors).all():
            raise InputError("The teacher's vectors are not numbers. Try --teacher-precision fp32.")
        return vectors.astype(np.float16)


class Teacher:
    def __init__(self, encoder: Encoder | ForeignEncoder, cache: FeatureCache | None) -> None:
        self.encoder = encoder
        if isinstance(encoder, Encoder):
            model = encoder.model.requires_grad_(False)
            self.width, self.scale = model.config.embed_width, model.log_scale.exp().item()
            self.image_size: int | None = model.config.image.preprocess.size
            self.fingerprint = fingerprint_of(encoder)
        else:
            self.width, self.scale, self.image_size = encoder.width, encoder.scale, None
            self.fingerprint = encoder.fingerprint

        def side(unit: str, embed: Callable[[Any], Vectors]) -> TeacherSide:
            name = digest(self.fingerprint, unit, encoder.runtime.precision, "float16")
            return TeacherSide(unit, embed, self.width, cache.store(name) if cache else None)

        self.sides = side("pictures", encoder.embed_images), side("texts", encoder.embed_texts)

    def embed_images(self, images: Iterable[ImageLike]) -> Vectors:
        return self.sides[0].scored(list(images))

    def embed_texts(self, texts: Iterable[str]) -> Vectors:
        return self.sides[1].scored(list(texts))


def fingerprint_of(encoder: Encoder) -> str:
    model = encoder.model
    return digest(hash_weights(model.state_dict()), model.config.model_dump_json(), encoder.tokenizer.vocabulary)


def _unit(rounded: Any) -> Vectors:
    vectors = rounded.astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
