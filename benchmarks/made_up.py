"""Pairs and a tokenizer that need no download. They cost what Flickr8k's and BERT's do, and mean nothing."""

from pathlib import Path

import numpy as np
from PIL import Image
from transformers import BertTokenizer

_IMAGES, _CAPTIONS_EACH, _TOKENS = 256, 16, 30_522
_SPECIAL = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]"}


def write_pairs(folder: Path) -> list[tuple[Path, str]]:
    """Captions have 12 words on average, with a deviation of 4."""
    random, pairs = np.random.default_rng(0), []
    folder.mkdir()
    for number in range(_IMAGES):
        image = Image.fromarray(random.integers(256, size=(28, 37, 3), dtype=np.uint8)).resize((299, 224))
        image.save(path := folder / f"{number}.jpg")
        for length in random.gamma(9, 4 / 3, _CAPTIONS_EACH).round().clip(2, 40).astype(int):
            pairs.append((path, " ".join(f"w{word}" for word in random.integers(1000, _TOKENS, length))))
    return pairs


def write_tokenizer(folder: Path) -> str:
    BertTokenizer(vocab={_SPECIAL.get(one, f"w{one}"): one for one in range(_TOKENS)}).save_pretrained(folder)
    return str(folder)
