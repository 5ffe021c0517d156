"""A number of tiles, in the words of each family's image processor."""

import math
from typing import Any

_PIXELS_IN_A_TILE = 512 * 512  # for the families that take any resolution


def tile_settings(image_processor: Any, tiles: int | None) -> dict[str, Any]:
    """Empty for a family that has no such setting."""

    def has(*names: str) -> bool:
        return all(hasattr(image_processor, name) for name in names)

    if tiles is None:
        return {}
    splits = tiles > 1
    if has("do_image_splitting", "max_image_size"):  # SmolVLM and Idefics3, whose grid is square
        side = max(2, math.ceil(math.sqrt(tiles))) * image_processor.max_image_size["longest_edge"]
        return {"do_image_splitting": splits, "size": {"longest_edge": side}}
    if has("do_image_splitting", "max_tiles"):  # LFM2-VL
        return {"do_image_splitting": splits, "max_tiles": max(tiles, image_processor.min_tiles)}
    if has("crop_to_patches", "max_patches"):  # InternVL and Aya Vision
        return {"crop_to_patches": splits, "max_patches": tiles}
    if has("do_pan_and_scan"):  # Gemma 3
        return {"do_pan_and_scan": splits, "pan_and_scan_max_num_crops": tiles}
    if has("merge_size", "temporal_patch_size"):  # Qwen-VL, whose "edges" count pixels
        most = tiles * _PIXELS_IN_A_TILE
        return {"size": {"shortest_edge": min(most, image_processor.size["shortest_edge"]), "longest_edge": most}}
    return {}
