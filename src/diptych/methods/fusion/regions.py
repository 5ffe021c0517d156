"""Where a row's regions come from: a frozen encoder, through the feature cache; a store; or nowhere."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from diptych import console
from diptych.data.dataset import Sample
from diptych.data.media.images import size_of
from diptych.data.questions.reading import Stores
from diptych.data.questions.region_stores import Floats, Regions, RegionStore
from diptych.distributed import current_world
from diptych.engine.feature_cache import FeatureCache, Features, FeatureStore
from diptych.engine.frozen_encoder import FrozenEncoder, share_store
from diptych.engine.timing import fastest_of
from diptych.errors import InputError
from diptych.evaluation.distributed import DistributedEmbedder
from diptych.files import digest
from diptych.methods.fusion.detector import Detector
from diptych.methods.fusion.pooling import grid_boxes, pool_boxes
from diptych.methods.fusion.shape import RegionConfig
from diptych.models.encoder import Encoder

_IMAGES_AT_ONCE = 64
_IMAGES_TIMED = 8
_BOX_SLACK = 1.05  # of the image's side


def view_of(sample: Sample) -> object:
    """Rows with one view have the same regions."""
    return sample.image.key, sample.details.boxes, sample.details.given_regions


def distinct_views(samples: Sequence[Sample]) -> list[Sample]:
    return list({view_of(sample): sample for sample in samples}.values())


class RegionSource(ABC):
    @abstractmethod
    def of(self, samples: Sequence[Sample]) -> Sequence[Regions | None]:
        """Any thread may call this."""

    def counts(self, samples: Sequence[Sample]) -> list[int]:
        blocks = (samples[start : start + _IMAGES_AT_ONCE] for start in range(0, len(samples), _IMAGES_AT_ONCE))
        return [len(regions or ()) for block in blocks for regions in self.of(block)]

    def prepare(self, samples: Sequence[Sample]) -> None:  # noqa: B027
        """Compute what can be kept. All processes must call this together."""

    def meanings(self, texts: Sequence[str]) -> Floats:
        """The encoder's embeddings of texts. All processes must call this together."""
        raise NotImplementedError

    def shared(self, samples: Sequence[Sample]) -> list[Regions | None]:
        """`of`, with one object for each view."""
        views = distinct_views(samples)
        by_view = dict(zip(map(view_of, views), self.of(views), strict=True))
        return [by_view[view_of(sample)] for sample in samples]


class NoRegions(RegionSource):
    def of(self, samples: Sequence[Sample]) -> Sequence[None]:
        return [None] * len(samples)


class Withheld(RegionSource):
    """Every region has the average feature."""

    def __init__(self, source: RegionSource, mean: Floats) -> None:
        self._source = source
        self._mean = mean

    def of(self, samples: Sequence[Sample]) -> Sequence[Regions | None]:
        return [
            regions and replace(regions, features=np.tile(self._mean, (len(regions), 1)))
            for regions in self._source.of(samples)
        ]

    def meanings(self, texts: Sequence[str]) -> Floats:
        return self._source.meanings(texts)


class StoredRegions(RegionSource):
    def __init__(
        self, stores: Stores, soft_labels: RegionStore | None = None, like: RegionConfig | None = None
    ) -> None:
        """Every entry must have the width and the classes of `like`, the model's config."""
        self._stores = stores
        self._soft_labels = soft_labels
        self.like = like

    def of(self, samples: Sequence[Sample]) -> Sequence[Regions]:
        return list(map(self._of, samples))

    def counts(self, samples: Sequence[Sample]) -> list[int]:
        return [sum(store.count(key) for store, key in self._entries(sample)) for sample in samples]

    def _entries(self, sample: Sample) -> list[tuple[RegionStore, str]]:
        name = sample.image.source
        wanted = (self._stores.given, sample.details.given_regions or name), (self._stores.detected, name)
        return [stores.entry(key) for stores, key in wanted if stores.stores]

    def _of(self, sample: Sample) -> Regions:
        parts = [store.read(key) for store, key in self._entries(sample)]
        name = sample.image.source
        if self._soft_labels is not None:
            parts[-1] = replace(parts[-1], classes=self._stored_classes(self._soft_labels, name, len(parts[-1])))
        width = self.like.width if self.like else parts[0].features.shape[1]
        if odd := [part.features.shape[1] for part in parts if part.features.shape[1] != width]:
            raise InputError(f"The regions of {name} have features of width {odd[0]}, where {width} is needed.")
        if self.like:
            count = self.like.classes
        else:
            count = max(0 if part.classes is None else part.classes.shape[1] for part in parts)
        classes = None
        if count:
            blocks = [
                np.zeros((len(part), count), np.float32) if part.classes is None else part.classes for part in parts
            ]
            if any(block.shape[1] != count for block in blocks):
                raise InputError(f"The regions of {name} do not have {count} classes, as the others do.")
            classes = np.concatenate(blocks)
        features = np.concatenate([part.features for part in parts])
        boxes = np.concatenate([part.boxes for part in parts])
        return Regions(features, boxes, classes, range(len(parts[0]) if self._stores.given.stores else 0))

    def _stored_classes(self, store: RegionStore, name: str, count: int) -> Floats:
        try:
            classes = np.asarray(store.record(store.key_of(name) or name)["img_soft_label"], np.float32)
        except (KeyError, ValueError, TypeError):
            classes = np.zeros(0, np.float32)
        if classes.ndim != 2 or len(classes) < count:
            raise InputError(
                f"{store.path} needs an img_soft_label with a row for each of the {count} regions of {name}."
            )
        return classes[:count]


class EncodedRegions(RegionSource):
    """The whole image, the grid's cells, the row's own boxes, and the detector's, in this order."""

    def __init__(
        self, encoder: FrozenEncoder, detector: Detector | None, config: RegionConfig, cache: FeatureCache | None
    ) -> None:
        self.encoder = encoder
        self.detector = detector
        self.config = config
        self.class_embeddings: Floats | None = None  # [C,E] for classes that are found zero-shot
        self.pretends = False  # A dry run makes do with random features.
        self._grid = grid_boxes(config.grid)
        self._most = config.rule.fixed or config.rule.most
        self._store = None
        self._detections = None
        if cache is not None:
            detector_key = [detector.fingerprint, str(self._most)] if detector else []
            rules = [str(config.grid), *detector_key, config.rule.model_dump_json() if detector else ""]
            self._store = cache.store(digest(encoder.fingerprint, "regions", encoder.arithmetic["images"], *rules))
            self._detections = cache.store(digest("detections", *detector_key)) if detector else None

    def of(self, samples: Sequence[Sample]) -> Sequence[Regions]:
        return self._of(samples, writes_cache=True)

    def counts(self, samples: Sequence[Sample]) -> list[int]:
        if self.detector is not None and not self.pretends:
            return super().counts(samples)
        fixed = len(self._grid)
        if self.detector is not None:
            fixed += min(self._most, self.config.rule.fixed or self.config.rule.fewest)
        return [fixed + (len(sample.details.boxes) if self.config.given_boxes else 0) for sample in samples]

    def meanings(self, texts: Sequence[str]) -> Floats:
        if self.pretends:
            return self._pretended(len(texts)).features / self.config.width**0.5
        return DistributedEmbedder(self.encoder).embed_texts(texts)

    def missing(self, samples: Sequence[Sample]) -> list[Sample]:
        return [view for view in distinct_views(samples) if self._store is None or self._key(view) not in self._store]

    def prepare(self, samples: Sequence[Sample]) -> None:
        if self._store is None or self.pretends:
            return
        world = current_world()
        views = distinct_views(samples)
        missing = self.missing(views[world.part(len(views))])

        def fill(store: FeatureStore | None = self._store) -> None:
            with console.progress("Finding regions", len(missing), "images") as meter:
                for start in range(0, len(missing), _IMAGES_AT_ONCE):
                    if store is not None and not store.is_full:
                        meter.advance(len(self.of(missing[start : start + _IMAGES_AT_ONCE])))

        world.on_all_ranks(fill)
        for store in (self._store, self._detections, self.encoder.images.store):
            share_store(store)

    def seconds_for(self, samples: Sequence[Sample]) -> float:
        """The time that `prepare` would take, from a short measurement."""
        if not (missing := self.missing(samples)):
            return 0.0
        timed = missing[:_IMAGES_TIMED]
        seconds_each = fastest_of(2, lambda: self._of(timed, writes_cache=False)) / len(timed)
        return seconds_each * len(missing) / current_world().size

    def cache_bytes(self, samples: Sequence[Sample]) -> int:
        return 0 if self._store is None else 2 * (self.config.width + 4) * sum(self.counts(self.missing(samples)))

    def _key(self, sample: Sample) -> str:
        boxes = sample.details.boxes if self.config.given_boxes else ()
        return digest(sample.image.cache_key, repr(boxes)) if boxes else sample.image.cache_key

    def _of(self, samples: Sequence[Sample], writes_cache: bool) -> list[Regions]:
        if self.pretends and writes_cache:
            return list(map(self._pretended, self.counts(samples)))
        detections = [self._detected(sample, writes_cache) for sample in samples]
        cached = [self._store.get(self._key(sample)) if self._store else None for sample in samples]
        missing = [place for place, values in enumerate(cached) if values is None]
        boxes = [
            np.concatenate([self._grid, self._given(samples[place]), detections[place][:, :4]]) for place in missing
        ]
        with console.silenced():
            embeddings = pool_boxes(self.encoder.encoder, [samples[place].image for place in missing], boxes)
        for place, features, corners in zip(missing, embeddings, boxes, strict=True):
            if not np.isfinite(features).all():
                raise InputError("The frozen model's embeddings are not numbers. Run it in fp32 precision.")
            cached[place] = np.concatenate([features, corners], axis=1).astype(np.float16)
        rows: list[Features] = [values for values in cached if values is not None]
        if writes_cache and self._store is not None and missing:
            self._store.add({self._key(samples[place]): rows[place] for place in missing})
            self._share_whole({samples[place].image.cache_key: rows[place][:1, :-4] for place in missing})
        return list(map(self._regions, rows, detections))

    def _share_whole(self, embeddings: dict[str, Features]) -> None:
        """If the encoder sees images uncropped, a first stage need not embed them again."""
        model = self.encoder.encoder
        store = self.encoder.images.store
        if store is not None and isinstance(model, Encoder) and model.model.config.image.preprocess.fit == "squash":
            store.add({key: embedding for key, embedding in embeddings.items() if key not in store})

    def _regions(self, rows: Features, detections: Floats) -> Regions:
        features, boxes = np.split(rows.astype(np.float32), [-4], axis=1)
        classes = None
        if self.class_embeddings is not None:
            logits = self.encoder.scale * features @ self.class_embeddings.T
            chances = np.exp(logits - logits.max(1, keepdims=True))
            classes = np.pad(chances / chances.sum(1, keepdims=True), ((0, 0), (1, 0)))
        elif self.detector is not None:
            classes = np.pad(detections[:, 5:], ((len(rows) - len(detections), 0), (0, 0)))
        return Regions(features, boxes, classes, range(len(self._grid), len(rows) - len(detections)))

    def _detected(self, sample: Sample, writes_cache: bool) -> Floats:
        if self.detector is None:
            return np.zeros((0, 5), np.float32)
        key = sample.image.cache_key
        if (rows := self._detections.get(key) if self._detections else None) is None:
            rows = self.detector.detect([sample.image], self._most)[0].astype(np.float16)
            if writes_cache and self._detections is not None:
                self._detections.add({key: rows})
        return rows[: self.config.rule.count(rows[:, 4])].astype(np.float32)

    def _given(self, sample: Sample) -> Floats:
        boxes = np.array(sample.details.boxes if self.config.given_boxes else (), np.float32).reshape(-1, 4)
        if boxes.max(initial=0) > 1:
            size = size_of(sample.image)
            boxes /= np.tile(size, 2)
            if boxes.max() > _BOX_SLACK:
                raise InputError(
                    f"A box lies outside {sample.image.name}, which has {size[0]}×{size[1]} pixels. "
                    "If the images were resized, give the boxes as fractions from 0 to 1."
                )
        return boxes.clip(0, 1)

    def _pretended(self, count: int) -> Regions:
        random = np.random.default_rng(0)
        classes = self.config.classes
        features = random.standard_normal((count, self.config.width), np.float32)
        chances = np.full((count, classes), 1 / classes, np.float32) if classes else None
        return Regions(features, np.tile(self._grid[:1], (count, 1)), chances)
