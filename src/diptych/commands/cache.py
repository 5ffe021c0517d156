"""`diptych cache`."""

from typing import Any

from diptych.engine.feature_cache import FeatureCache
from diptych.files import discard


def cache(*, clear: bool = False) -> dict[str, Any]:
    """Describe the feature cache and the indexes of served data, after deleting both if `clear` is set."""
    features = FeatureCache()
    size = features.size() + _index_bytes(features)
    if clear:
        features.clear()
        for folder in features.indexes():
            discard(folder)
    return features.describe() | {"index_bytes": _index_bytes(features), "freed_bytes": size if clear else 0}


def _index_bytes(features: FeatureCache) -> int:
    return sum(path.stat().st_size for folder in features.indexes() for path in folder.rglob("*") if path.is_file())
