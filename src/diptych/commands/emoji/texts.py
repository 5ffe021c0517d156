"""More texts about the emoji: their names in two languages, and questions that rules can answer."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from diptych.commands.emoji.images import SKIN_TONE, Emoji, write_rows
from diptych.errors import require_extra

# OpenMoji's palette, each with its shade.
_COLOURS = {
    "blue": (0x92D3F5, 0x61B2E4, 0x1E50A0),
    "red": (0xEA5A47, 0xD22F27),
    "green": (0xB1CC33, 0x5C9E31, 0x186648),
    "yellow": (0xFCEA2B, 0xF1B31C),
    "white": (0xFFFFFF,),
    "grey": (0xD0CFCE, 0x9B9B9A, 0x3F3F3F),
    "pink": (0xFFA7C0, 0xE67A94),
    "purple": (0xB399C8, 0x8967AA),
    "orange": (0xF4AA41, 0xE27022),
    "brown": (0xA57939, 0x6A462F, 0xC19A65),
    "beige": (0xFADCBC, 0xDEBB90),
}


def write_names(path: Path, chosen: Sequence[Emoji]) -> Path:
    """In English and German, without images."""
    names = require_extra("emoji", "demo")
    names.config.load_language("de")
    german = {emoji: names.EMOJI_DATA[emoji.characters].get("de", "").strip(":").replace("_", " ") for emoji in chosen}
    return write_rows(path, [{"en": emoji.name, "de": german[emoji]} for emoji in chosen if german[emoji]])


def write_questions(path: Path, chosen: Sequence[Emoji]) -> Path:
    """Their images are beside `path`."""
    rows = [
        {"image": emoji.image, "question": question, "answer": answer, "concept": emoji.concept}
        for emoji in chosen
        for question, answer in _questions(emoji, path.parent).items()
    ]
    return write_rows(path, rows)


def _questions(emoji: Emoji, folder: Path) -> dict[str, str]:
    tones = set(SKIN_TONE.findall(emoji.name))
    return {
        "What is its main colour?": _main_colour(folder / emoji.image),
        "What is the skin tone?": "mixed" if len(tones) > 1 else next(iter(tones), "none"),
        "Is it a flag?": "yes" if 0x1F1E6 <= ord(emoji.characters[0]) <= 0x1F1FF or "flag" in emoji.name else "no",
    }


def _main_colour(path: Path) -> str:
    """Black draws the outlines, so it counts only where there is no other."""
    with Image.open(path) as image:
        pixels = np.asarray(image.convert("RGBA")).reshape(-1, 4).astype(np.int64)
    colours = pixels[pixels[:, 3] == 255, :3] @ [1 << 16, 1 << 8, 1]
    areas = {"black": 0} | {name: int(np.isin(colours, shades).sum()) for name, shades in _COLOURS.items()}
    return max(areas, key=areas.__getitem__)
