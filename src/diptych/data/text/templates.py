"""Sentences that turn a class name into a caption."""

import os
from collections.abc import Sequence
from pathlib import Path

from diptych.data.text.files import read_lines
from diptych.errors import InputError

SHORT = ("a photo of a {}.",)
_SHORT_IN_VERSION_1 = (*SHORT, "an aerial photo of a {}.")
LONG = (
    *_SHORT_IN_VERSION_1,
    "{}",
    "an image that shows the {}.",
    "a picture of {}.",
    "this is a {}.",
    "there is a {} in the picture.",
    "one {}, seen from close by.",
    "a {} far away.",
    "a {} seen from above.",
    "a {} seen from the side.",
    "the {} fills the frame.",
    "a scene with a small {} in it.",
    "a {} in daylight.",
    "a {} in dim light.",
    "a snapshot of a {}, taken with a phone.",
    "a sharp, detailed view of a {}.",
    "an out-of-focus shot of a {}.",
    "a grainy old picture of a {}.",
    "a {} in shades of grey.",
    "a {}, partly hidden.",
    "a catalogue picture of a {}.",
    "a {} on a plain background.",
    "a {} drawn by hand.",
    "an icon that stands for {}.",
    "a poster that shows a {}.",
    "a scale model of a {}.",
    "a typical example of a {}.",
    "what a {} looks like.",
    "a {} among other things.",
)


def resolve_templates(choice: str | Sequence[str]) -> list[str]:
    """Each choice is `short`, `long`, a template, or a file with one template on each line."""
    choices = [choice] if isinstance(choice, str) else choice
    templates = [template for written in choices for template in _resolve(written)]
    if not templates:
        raise InputError("--templates has no template. Write sentences with {} where the class name goes.")
    return templates


def from_version_1(choices: Sequence[str]) -> list[str]:
    """The choices of a model, a run or a search that was stored in format 1, where `short` had two sentences."""
    converted: list[str] = []
    for choice in choices or ["short"]:
        converted += _SHORT_IN_VERSION_1 if choice == "short" else [choice]
    return converted


def _resolve(choice: str) -> Sequence[str]:
    if choice in ("short", "long"):
        return SHORT if choice == "short" else LONG
    if "{}" in choice:
        return [choice]
    if not os.path.isfile(choice):
        raise InputError(f"--templates is '{choice}'. Give short, long, a sentence with {{}} in it, or a file of them.")
    templates = read_lines(Path(choice))
    for template in templates:
        if "{}" not in template:
            raise InputError(f"The template '{template}' in {choice} has no {{}} for the class name.")
    return templates


def fill(template: str, label: str) -> str:
    # Folder names use underscores for spaces. `replace`, not `format`: braces in users' text stay text.
    return template.replace("{}", label.replace("_", " "))
