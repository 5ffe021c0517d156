"""Telling an image's path from a text. What looks like a missing file is an error, not a query."""

import os
import re
from pathlib import Path
from typing import Any

from diptych.data.media.images import MEDIA_SUFFIXES
from diptych.errors import InputError

_PATH_START = re.compile(r"(\.{1,2}|~)?/\w|\.{1,2}\\|[A-Za-z]:[\\/]")
# As terminals write a dropped file: in quotes, or with a backslash before each space.
_WORDS = re.compile(r"""(?<!\S)\(?(?:'([^']+)'|"([^"]+)"|((?:\\ |\S)+?))(?=[.,;:!?)。，？！]{0,9}(?!\S))""")


def text_or_image(argument: Any, is_text: bool = False, is_image: bool = False) -> Any:
    """A string that names an image becomes a `Path`. Other types stay as they are."""
    if is_text and is_image:
        raise InputError("Give --text or --image, not both.")
    if is_text and not isinstance(argument, str):
        raise InputError(f"--text takes strings, not {type(argument).__name__}.")
    if is_text or not isinstance(argument, str):
        return argument
    path = os.path.expanduser(argument) if "\0" not in argument else ""
    has_suffix = argument.lower().endswith(MEDIA_SUFFIXES)
    if is_image or (os.path.isfile(path) and (has_suffix or "." in argument or "/" in argument)):
        return Path(path)
    if argument.startswith(("http://", "https://")) and has_suffix:
        raise InputError(f"Diptych downloads no images. Save {argument[:200]} first.")
    if has_suffix or (_PATH_START.match(argument) and not re.search(r"\s", argument)):
        raise InputError(f"There is no image at {argument[:200]}. If that is meant as text, add --text.")
    return argument


def parts_of_line(line: str) -> list[str | Path]:
    """A typed line's texts, with the images that it names between them."""
    parts: list[str | Path] = []
    position = 0
    for match in _WORDS.finditer(line):
        word = match[1] or match[2] or match[3].replace("\\ ", " ")
        if word.lower().endswith(MEDIA_SUFFIXES):
            text_end = match.start()
            if match[0].startswith("("):
                text_end += 1  # The bracket stays with the text.
            parts += [line[position:text_end].strip(), text_or_image(word)]
            position = match.end()
    return [part for part in (*parts, line[position:].strip()) if part != ""]
