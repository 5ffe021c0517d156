"""Which column of a table holds what."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from diptych import console
from diptych.data.config import DataOptions
from diptych.data.media.images import MEDIA_SUFFIXES
from diptych.errors import InputError, suggest

# Per role, tiers of usual names. An earlier tier wins; two columns of one tier are ambiguous.
_USUAL_NAMES = {
    "image": (
        ("image", "images", "imagepath", "imagefile", "imagefilename", "imagename", "img", "imgpath"),
        ("jpg", "jpeg", "png", "webp", "imagebytes"),
        ("filepath", "path"),
        ("filename", "file"),
        ("picture", "photo"),
        ("video", "videos", "videopath", "videofile", "videoname", "clip"),
        ("imageid",),
        ("videoid",),
        ("url", "imageurl"),
    ),
    "text": (
        ("caption", "captions"),
        ("text", "texts", "txt", "sentence", "sentences"),
        ("description", "title", "alttext", "alt", "prompt"),
        ("comment",),
    ),
    "label": (("label", "labels"), ("class", "classname"), ("category",), ("cls",), ("choice",)),
    "split": (("split",),),
}
MORE_TEXT = "further text"  # with a number, the role of the other columns of captions
_FLAGS = {
    "image": "--image-column",
    "text": "--text-column",
    "label": "--label-column",
    "group": "--group",
    "by": "--by",
}


def count_known(columns: Sequence[str], options: DataOptions) -> int:
    """How many of these names could play a role. It tells a header from a title or a row of data."""
    if any(column.lower().endswith(MEDIA_SUFFIXES) for column in columns):
        return 0
    known = {name for tiers in _USUAL_NAMES.values() for tier in tiers for name in tier}
    known |= {fold(name) for name in _named_by_user(options).values() if name}
    return sum(fold(column) in known for column in columns)


def assign_roles(
    columns: Sequence[str],
    options: DataOptions,
    path: str,
    secondary: bool,
    wanted: Collection[str],
    images: Sequence[str] = (),
) -> dict[str, int]:
    """The position of each column that the user named, and of the `wanted` ones that have a usual name.

    `images` are columns that hold images, whatever their names.
    """
    roles: dict[str, int] = {}
    named = _named_by_user(options)
    for role, name in named.items():
        if name is None:
            continue
        exact = [place for place, column in enumerate(columns) if column == name]
        places = exact or [place for place, column in enumerate(columns) if fold(column) == fold(name)]
        if places:
            roles[role] = _only(places, role, columns, path)
        elif not secondary:
            raise InputError(
                f"{path} has no column '{name}' ({_FLAGS[role]}). {list_columns(columns)}{suggest(name, columns)}"
            )
    if "image" in wanted and "image" not in roles and len(images) == 1:
        roles["image"] = columns.index(images[0])
    taken = {place for role, place in roles.items() if role not in ("group", "by")}
    # Naming only the label column asks for labels, whatever titles or descriptions stand beside them.
    settled = {*roles, "text"} if "label" in roles else set(roles)
    for role, tiers in _USUAL_NAMES.items():
        if role not in wanted or role in settled:
            continue
        for tier in tiers:
            places = [place for place, column in enumerate(columns) if fold(column) in tier and place not in taken]
            numbered = [place for place, column in enumerate(columns) if fold(column).rstrip("0123456789") in tier]
            numbered = [place for place in numbered if place not in taken]
            if role == "text" and _are_numbered([columns[place] for place in numbered]):
                places = numbered[:1]
                roles |= {f"{MORE_TEXT} {number}": place for number, place in enumerate(numbered[1:], start=2)}
            if places:
                roles[role] = _only(places, role, columns, path)
                if named.get(role) is not None:
                    console.warn(f"{path} has no column '{named[role]}', so its '{columns[places[0]]}' is used.")
                break
    return roles


def usual_field(fields: Collection[str], role: str) -> str | None:
    """The first of a record's fields that has a usual name for this role."""
    folded = {fold(field): field for field in fields}
    return next((folded[name] for tier in _USUAL_NAMES[role] for name in tier if name in folded), None)


def list_columns(columns: Sequence[str]) -> str:
    return "Its columns are: " + ", ".join(f"'{column[:40]}'" for column in columns[:30]) + "."


def _are_numbered(names: list[str]) -> bool:
    """Like caption, caption_2 and caption_3."""
    folded = set(map(fold, names))
    return len(folded) == len(names) > 1 and len({name.rstrip("0123456789") for name in folded}) == 1


def _only(places: list[int], role: str, columns: Sequence[str], path: str) -> int:
    if len(places) > 1:
        names = [columns[place] for place in places]
        if role in _FLAGS and len(set(names)) == len(names):
            fix = f"Choose one with {_FLAGS[role]}"
        else:
            fix = "Rename one of them"
        raise InputError(f"{path} has several possible {role} columns: {', '.join(map(repr, names))}. {fix}.")
    return places[0]


def _named_by_user(options: DataOptions) -> dict[str, str | None]:
    return {
        "image": options.image_column,
        "text": options.text_column,
        "label": options.label_column,
        "group": options.group,
        "by": options.by_column,
    }


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())
