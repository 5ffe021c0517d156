"""`diptych cache`."""

from typing import Any

from diptych.engine.feature_cache import FeatureCache


def cache(*, clear: bool = False) -> dict[str, Any]:
    """Describe the feature cache, after emptying it if `clear` is set."""
    features = FeatureCache()
    size = features.size()
    if clear:
        features.clear()
    return features.describe() | {"freed_bytes": size if clear else 0}
