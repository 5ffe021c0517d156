"""`diptych check`."""

import os
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from diptych.data.dataset import Dataset, count_shared_pictures, inspect_source, read_dataset
from diptych.data.language import unreadable_language_warning
from diptych.workflows.config import CheckOptions


def check(data: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Read a source as training would, and return what `diptych check --json` prints."""
    settings = CheckOptions.parse(options)
    dataset = inspect_source(Path(data), settings, need_text=None)
    captions = [sample.caption for sample in dataset.samples if sample.caption]
    owners = defaultdict(set)
    for sample in dataset.samples:
        owners[sample.caption].add(sample.picture.key)
    result: dict[str, Any] = {
        "read_as": dataset.description,
        "samples": len(dataset.samples),
        "images": len(dataset.pictures),
        "duplicate_images": len({sample.picture.path for sample in dataset.samples}) - len(dataset.pictures),
        "captions": len(set(captions)),
        "shared_captions": sum(len(keys) > 1 for caption, keys in owners.items() if caption),
        "labels": dict(Counter(sample.label for sample in dataset.samples if sample.label).most_common()),
        "skipped": [asdict(entry) for entry in dataset.skipped],
        "warnings": [],
    }
    if captions:
        shortest, median, longest = np.percentile([len(caption.split()) for caption in captions], [0, 50, 100])
        result["caption_words"] = {"min": int(shortest), "median": float(median), "max": int(longest)}
    if settings.group is not None:
        result["groups"] = len({sample.group for sample in dataset.samples} - {""})
    if settings.val is not None:
        result["shared_with_val"] = count_shared_pictures(
            dataset, read_dataset(settings.val, settings, need_text=False, secondary=True)
        )
    if settings.model is not None:
        result |= _check_with_tokenizer(dataset, settings.model)
    return result


def _check_with_tokenizer(dataset: Dataset, model: str) -> dict[str, Any]:
    from diptych.models.loading import load_pretrained  # Only this needs torch.

    tokenizer = load_pretrained(model).tokenizer
    captions = list(dict.fromkeys(sample.caption for sample in dataset.samples if sample.caption))
    warning = unreadable_language_warning(captions, tokenizer)
    return {"truncated_captions": tokenizer.encode(captions).truncated, "warnings": [warning] if warning else []}
