"""Precomputed regions: UNITER's image stores, or a folder of .npz files with the same arrays."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from diptych.data.media.images import MEDIA_SUFFIXES
from diptych.data.questions.arrays import Lmdb, is_lmdb, read_npz
from diptych.errors import InputError
from diptych.files import digest, read_json

Floats = NDArray[np.float32]
_ARRAYS = ("features", "norm_bb", "conf", "soft_labels")
_PROBES = 16


class CountRule(BaseModel):
    """How many of an image's detections are kept, surest first."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    confidence: float = 0.2
    fewest: int = Field(default=10, ge=1)
    most: int = Field(default=100, ge=1)
    fixed: int | None = Field(default=None, ge=1)

    def count(self, confidences: NDArray[np.floating]) -> int:
        sure = int((confidences > self.confidence).sum())
        return min(len(confidences), self.fixed or min(self.most, max(self.fewest, sure)))


@dataclass(frozen=True)
class Regions:
    features: Floats  # [R,F]
    boxes: Floats  # [R,4] left, top, right, bottom, as fractions of the image
    classes: Floats | None = None  # [R,C] with the background first; zeros for a region that has none
    given: range = range(0)  # the row's own boxes, which its text may mention

    def __len__(self) -> int:
        return len(self.features)


class RegionStore:
    def __init__(self, path: Path, rule: CountRule) -> None:
        self.path = path
        self._rule = rule
        self._counts: dict[str, int] = {}
        inner = _inner_store(path, rule)
        self._lmdb = None if inner is None else Lmdb(inner)
        keys = self._lmdb.keys() if self._lmdb else (file.relative_to(path).as_posix() for file in path.rglob("*.npz"))
        self.keys = sorted(keys)
        if not self.keys:
            raise InputError(f"{path} has no regions. It should be an image LMDB, or a folder of .npz files.")
        self._exact = set(self.keys)
        self._by_stem: dict[str, str | None] = {}  # None where several keys have the stem
        for key in self.keys:
            self._by_stem[_stem(key)] = None if _stem(key) in self._by_stem else key
        counted = (inner or path).parent / f"nbb_{_variant(rule)}.json"
        if inner is not None and rule.fixed is None and counted.is_file():
            self._counts = {key: count for key, count in read_json(counted).items() if isinstance(count, int)}

    def key_of(self, name: str) -> str | None:
        """An image's own path or, if only one entry has it, its file name without the suffix."""
        return self.exact_key(name) or self._by_stem.get(_stem(name.replace("\\", "/")))

    def exact_key(self, name: str) -> str | None:
        path = name.replace("\\", "/")
        spellings = (name, f"{path}.npz", f"{path.rpartition('.')[0]}.npz")
        return next((key for key in spellings if key in self._exact), None)

    @property
    def fingerprint(self) -> str:
        """Stores are too large to read whole, so the features of a few entries stand for all."""
        probes = (self.record(key).get("features", ()) for key in self.keys[:: 1 + len(self.keys) // _PROBES])
        return digest(json.dumps(self.keys), *(np.asarray(features).tobytes() for features in probes))

    def count(self, key: str) -> int:
        if key not in self._counts:
            self._counts[key] = len(self.read(key))
        return self._counts[key]

    def record(self, key: str) -> dict[str, NDArray[np.floating]]:
        return self._lmdb.record(key) if self._lmdb else read_npz(self.path / key, (*_ARRAYS, "img_soft_label"), key)

    def read(self, key: str) -> Regions:
        record = self.record(key)
        rule = self._rule
        try:
            features = np.asarray(record["features"], np.float32)
            boxes = np.asarray(record["norm_bb"], np.float32)
            confidences = np.asarray(record["conf"], np.float32) if "conf" in record else np.ones(len(features))
            classes = np.asarray(record["soft_labels"], np.float32) if "soft_labels" in record else None
            arrays = [features, boxes]
            if classes is not None:
                arrays.append(classes)
            fits = all(
                array.ndim == 2 and len(array) == len(confidences) and np.isfinite(array).all() for array in arrays
            )
            fits = fits and features.size > 0 and boxes.shape[1] >= 4 and boxes.max() <= 1.5
        except (KeyError, ValueError, TypeError):
            fits = False
        if not fits:
            raise InputError(
                f"'{key}' in {self.path} needs finite features [n, width] and norm_bb [n, 6] in fractions of the "
                "image, and may have conf [n] and soft_labels [n, classes]."
            )
        rows = np.arange(len(features))
        if rule.fixed is None and np.diff(confidences).max(initial=0) > 0:
            rows = np.argsort(-confidences, kind="stable")
        rows = rows[: self._counts.get(key) or rule.count(confidences)]
        return Regions(features[rows], boxes[rows, :4], None if classes is None else classes[rows])


class RegionStores:
    """Several stores as one. A name is looked for in each, in order."""

    def __init__(self, paths: Sequence[str], rule: CountRule) -> None:
        self.stores = [RegionStore(Path(path), rule) for path in paths]

    @property
    def fingerprint(self) -> str:
        return digest(*(store.fingerprint for store in self.stores))

    def find(self, name: str) -> tuple[RegionStore, str] | None:
        lookups = RegionStore.exact_key, RegionStore.key_of
        return next(((store, key) for lookup in lookups for store in self.stores if (key := lookup(store, name))), None)

    def entry(self, name: str) -> tuple[RegionStore, str]:
        if (entry := self.find(name)) is None:
            raise InputError(
                f"There is no entry for '{name}' in {', '.join(str(store.path) for store in self.stores)}."
            )
        return entry


def _stem(name: str) -> str:
    name = PurePosixPath(name).name.lower().removesuffix(".npz")
    return name.rpartition(".")[0] if name.endswith(MEDIA_SUFFIXES) else name


def _variant(rule: CountRule) -> str:
    return f"numbb{rule.fixed}" if rule.fixed else f"th{rule.confidence:g}_max{rule.most}_min{rule.fewest}"


def _inner_store(path: Path, rule: CountRule) -> Path | None:
    if not path.is_dir():
        raise InputError(f"There is no folder of regions at {path}.")
    if is_lmdb(path):
        return path
    stores = {
        folder.name.removesuffix("_compressed"): folder
        for folder in sorted(path.iterdir(), reverse=True)
        if is_lmdb(folder)
    }
    chosen = stores.get(f"feat_{_variant(rule)}") or stores.get("all")
    if chosen is None and len(stores) > 1:
        raise InputError(f"{path} has no store feat_{_variant(rule)}, but {', '.join(stores)}. Pass one of these.")
    return chosen or next(iter(stores.values()), None)
