"""Embedding a dataset's images once, through the feature cache, with the views and features that a fit asks for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from diptych import console
from diptych.data.media.images import ImageRef, open_image
from diptych.data.media.preprocess import Pixels
from diptych.data.workers import map_ahead
from diptych.distributed import current_world
from diptych.engine.feature_cache import FeatureCache
from diptych.engine.frozen import StoreNames
from diptych.engine.reuse import ReusingRunner, reusing
from diptych.errors import InputError
from diptych.evaluation.distributed import DistributedEmbedder
from diptych.evaluation.remembering import RememberingEmbedder
from diptych.files import digest
from diptych.losses.gathering import gather_rows
from diptych.methods.classifier.examples import Pooled
from diptych.metrics.ranks import Embeddings
from diptych.models.encoder import Encoder

_MARGIN = 0.15  # that the cropped view takes off each edge


def _cropped(image: Image.Image) -> Image.Image:
    across, down = (int(_MARGIN * side) for side in image.size)
    return ImageOps.crop(image, (across, down))


VIEWS: dict[str, Callable[[Image.Image], Image.Image]] = {"mirrored": ImageOps.mirror, "cropped": _cropped}


@dataclass(frozen=True)
class Observed:
    views: Tensor  # [V,N,E]
    pooled: Pooled | None


class Observer:
    def __init__(self, encoder: Encoder, is_cached: bool, is_detailed: bool, stored: Mapping[str, Embeddings]) -> None:
        """A detailed one can take views, and keeps what goes into and comes out of the tower's last matrix.

        Any other takes the `stored` embeddings, by their images' keys.
        """
        self._stored = stored
        self._encoder = encoder
        self._is_detailed = is_detailed
        self._is_cached = is_cached
        self.plain = reusing(encoder, fills=True) if is_cached else encoder
        self._store = None
        if is_cached and is_detailed:
            stages = encoder.model.image.depth + 1
            self._store = FeatureCache().store(StoreNames(encoder.image_runner).of_stages(stages, "pooled float32"))

    def observe(self, images: Sequence[ImageRef], has_views: bool = False) -> Observed:
        if not self._is_detailed:
            embedder = RememberingEmbedder(DistributedEmbedder(self.plain))
            known = [image for image in images if image.key in self._stored]
            embedder.know(known, np.array([self._stored[image.key] for image in known]))
            observed = Observed(torch.from_numpy(embedder.embed_images(images))[None], None)
        else:
            names = ["", *VIEWS] if has_views else [""]
            items = [(image, name) for name in names for image in images]
            rows = gather_rows(self._rows(items[current_world().part(len(items))])).unflatten(0, (len(names), -1))
            pooled = Pooled(*rows.tensor_split([-self._encoder.width], dim=2))
            observed = Observed(F.normalize(pooled.outputs, dim=2), pooled)
            self.remember(self._encoder, images, observed.views[0])
        if not observed.views.sum().isfinite():
            raise InputError("The encoder's embeddings are not numbers. Run it with --precision fp32.")
        return observed

    def remember(self, encoder: Encoder, images: Sequence[ImageRef], embeddings: Tensor) -> None:
        """`classify` and `eval` then find them."""
        if self._is_cached and current_world().is_main:
            runner = self.plain.image_runner if encoder is self._encoder else ReusingRunner(encoder.image_runner, True)
            assert isinstance(runner, ReusingRunner)
            runner.keep([image.cache_key for image in images], embeddings.contiguous().numpy())

    def count_missing(self, images: Sequence[ImageRef], has_views: bool) -> int:
        """Of the images and their views, as far as is known without embedding any."""
        names = ["", *VIEWS] if has_views else [""]
        if self._store is not None:
            return sum(digest(image.cache_key, name) not in self._store for image in images for name in names)
        runner = self.plain.image_runner
        held = runner.count_held([image.cache_key for image in images]) if isinstance(runner, ReusingRunner) else 0
        return len(names) * len(images) - held

    @property
    def row_bytes(self) -> int:
        return 4 * (self._row_width if self._is_detailed else self._encoder.width)

    @property
    def _row_width(self) -> int:
        layer = self._encoder.model.image.last_matrix
        return self._encoder.width + (0 if layer is None else layer.in_features)

    def _rows(self, items: Sequence[tuple[ImageRef, str]]) -> Tensor:
        """[n,I+E]"""
        rows = np.empty((len(items), self._row_width), np.float32)
        keys = [digest(image.cache_key, name) for image, name in items]
        missing = []
        for place, key in enumerate(keys):
            if self._store is not None and (values := self._store.get(key)) is not None:
                rows[place] = values[0].view(np.float32)
            else:
                missing.append(place)
        encoder = self._encoder
        batches = [missing[batch] for batch in encoder.image_batches(len(missing))]
        load = partial(encoder.load_images, prepare=lambda place: self._pixels(*items[place]))
        with console.progress("Embedding", len(missing), "images") as meter:
            for places, inputs in zip(batches, map_ahead(load, batches, min(encoder.workers, 1), ahead=2), strict=True):
                with torch.no_grad(), encoder.model.image.eval().watching_last_matrix() as watched:
                    encoder.image_runner.run(inputs)
                rows[places] = torch.cat([torch.cat(parts) for parts in watched if parts], dim=1).numpy()
                if self._store is not None:
                    self._store.add({keys[place]: rows[place].view(np.float16)[None] for place in places})
                meter.advance(len(places))
        return torch.from_numpy(rows)

    def _pixels(self, image: ImageRef, view: str) -> Pixels:
        rules = self._encoder.model.config.image.preprocess
        return rules.pixels(VIEWS[view](open_image(image, 3 * rules.size, rules.value_range)) if view else image)
